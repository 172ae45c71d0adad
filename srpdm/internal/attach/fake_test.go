package attach

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
	"rdmastor/srpdm/internal/rules"
	"rdmastor/srpdm/internal/subnet"
	"rdmastor/verbs/umad"
)

const prefix = 0xfe80 << 48

type fakePort struct {
	lid                   uint16
	hidden, dead, foreign bool
	services              []string
	silentSlots           int // controllers that are listed and never answer
}

// A fakeSubnet is a datagram port, and everything behind it.
type fakeSubnet struct {
	inbox  chan []byte
	closed chan struct{}

	mu            sync.Mutex
	manager       uint16
	old           bool // the SA cannot filter
	pathless      bool // the SA ignores queries for paths
	mortal, dead  bool // and, after the first, all others
	needsGID      bool // the local port sends only to the right GID
	refusedPKey   uint16
	ports         []fakePort
	unitQueries   map[uint16]int
	subscriptions int
	acknowledged  int
}

func (f *fakeSubnet) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fakeSubnet) Close() error { close(f.closed); return nil }

func (f *fakeSubnet) Port() (port umad.Port, _ error) {
	f.locked(func() {
		port = umad.Port{InfiniBand: true, Active: true, LID: 2, SMLID: f.manager, GID: [16]byte{0xfe, 0x80, 15: 2}, PKeys: []uint16{0xffff, f.refusedPKey}}
	})
	return port, nil
}

func (f *fakeSubnet) Receive(time.Time) ([]byte, umad.Addr, error) {
	select {
	case b := <-f.inbox:
		return b, umad.Addr{}, nil
	case <-f.closed:
		return nil, umad.Addr{}, net.ErrClosed
	}
}

func (f *fakeSubnet) Send(b []byte, to umad.Addr, _ time.Duration) error {
	request, err := mad.Parse(b)
	f.locked(func() {
		switch port := f.port(to.LID); {
		case request.Method == mad.MethodReportResp:
			f.acknowledged++
		case f.needsGID && request.Class == mad.ClassSA && to.FallbackGID != [16]byte{0xfe, 0x80, 8: 2, 15: 2}:
		case f.needsGID && request.Class == mad.ClassDM && to.FallbackGID != [16]byte{0xfe, 0x80, 15: byte(to.LID)}:
		case request.Class == mad.ClassSA && f.dead:
		case request.Attribute == mad.AttrPathRecord && f.pathless:
			f.dead = f.mortal
		case request.Class == mad.ClassDM && request.Attribute == mad.AttrIOControllerProfile && request.Modifier > 2:
		case request.Class == mad.ClassSA && to.LID == f.manager:
			f.inbox <- f.administer(request).Append(nil)
		case request.Class == mad.ClassDM && !port.dead:
			f.inbox <- request.Response(0, f.manage(port, request)).Append(nil)
		}
	})
	return err
}

func (f *fakeSubnet) port(lid uint16) fakePort {
	if i := slices.IndexFunc(f.ports, func(p fakePort) bool { return p.lid == lid }); i >= 0 {
		return f.ports[i]
	}
	return fakePort{dead: true}
}

func (f *fakeSubnet) administer(request mad.Packet) mad.Packet {
	response := request.Response(0, nil)
	switch request.Attribute {
	case mad.AttrClassPortInfo:
		if !f.old {
			response.Data = mad.ClassPortInfo{Capabilities: mad.SAMatchesCapabilities}.Append(nil)
		}
	case mad.AttrInformInfo:
		if info, _ := mad.ParseInformInfo(request.Data); info.Subscribe {
			f.subscriptions++
		} else {
			f.subscriptions--
		}
	case mad.AttrPathRecord:
		path, _ := mad.ParsePathRecord(request.Data)
		if f.port(path.DLID).foreign {
			response.Status = mad.StatusNoRecords
		} else if path.PKey == f.refusedPKey {
			response.Status = mad.StatusBadField
		}
		path.DGID = [16]byte{0xfe, 0x80, 15: byte(path.DLID)}
		response.Data = path.Append(nil)
	default:
		for _, p := range f.ports {
			info := mad.PortInfoRecord{LID: p.lid, GIDPrefix: prefix}
			if !p.hidden {
				info.Capabilities = mad.PortIsDM
			}
			record := append(info.Append(nil), 0, 0, 0, 0)
			if request.Attribute == mad.AttrNodeRecord {
				record = append(mad.NodeRecord{LID: p.lid, Type: mad.NodeCA, PortGUID: uint64(p.lid)}.Append(nil), 0, 0, 0, 0)
			}
			if request.Method == mad.MethodGet && request.Data[1] != byte(p.lid) || request.Modifier != 0 && p.hidden {
				continue
			}
			response.Data, response.Stride = append(response.Data, record...), len(record)
		}
	}
	return response
}

func (f *fakeSubnet) manage(port fakePort, request mad.Packet) (data []byte) {
	services := port.services
	if services == nil {
		services = []string{"SRP.T10:00000000000000Ab"}
	}
	switch request.Attribute {
	case mad.AttrIOUnitInfo:
		f.unitQueries[port.lid]++
		present := slices.Repeat([]mad.Slot{mad.SlotPresent}, 1+port.silentSlots)
		return mad.IOUnitInfo{ChangeID: 1, Slots: append([]mad.Slot{mad.SlotEmpty}, present...)}.Append(nil)
	case mad.AttrIOControllerProfile:
		return mad.IOControllerProfile{
			GUID: 0xcd, VendorID: 0x2c9, DeviceID: 7, IOClass: 0x100, SendSize: 4148, ID: "two\nlines", ServiceEntries: uint8(len(services)),
		}.Append(nil)
	}
	wanted := mad.ParseServiceRange(request.Modifier)
	for _, name := range services[wanted.First : wanted.Last+1] {
		data = mad.ServiceEntry{Name: name, ID: 0xef}.Append(data)
	}
	return data
}

// A fakeKernel keeps ib_srp's rule about duplicates, and its files in sysfs.
type fakeKernel struct {
	kernel.Sysfs
	mu      sync.Mutex
	writes  int
	refusal error
}

func (k *fakeKernel) Devices() fs.FS {
	return fstest.MapFS{"hca0/ports/1/state": {Data: []byte("4: ACTIVE")}}
}

func (k *fakeKernel) hostDir(l login.Login) string {
	return filepath.Join(string(k.Sysfs), "class/scsi_host", fmt.Sprint("host", l.InitiatorExt()))
}

func (k *fakeKernel) AddTarget(port kernel.Port, l login.Login) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.writes++; k.refusal != nil {
		return k.refusal
	}
	if os.Mkdir(k.hostDir(l), 0o755) != nil {
		return kernel.ErrExists
	}
	files := map[string]string{"id_ext": "0x" + l.IDExt, "ioc_guid": fmt.Sprintf("%#x", l.IOCGUID), "local_ib_device": port.Device}
	if !l.Dest.IsValid() {
		files["orig_dgid"], files["service_id"] = net.IP(l.DGID[:]).String(), fmt.Sprintf("%#x", l.ServiceID)
	}
	for name, value := range files {
		if err := os.WriteFile(filepath.Join(k.hostDir(l), name), []byte(value+"\n"), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// A rig belongs in a synctest bubble, where timeouts take no time.
type rig struct {
	*Scanner
	t              *testing.T
	subnet         *fakeSubnet
	kernel         *fakeKernel
	client         *subnet.Client
	stdout, stderr strings.Builder
}

func newRig(t *testing.T, ports ...fakePort) *rig {
	r := &rig{t: t, kernel: &fakeKernel{Sysfs: kernel.Sysfs(t.TempDir())}}
	if err := os.MkdirAll(filepath.Join(string(r.kernel.Sysfs), "class/scsi_host"), 0o755); err != nil {
		t.Fatal(err)
	}
	r.subnet = &fakeSubnet{inbox: make(chan []byte, 1024), closed: make(chan struct{}), manager: 1, ports: ports, unitQueries: map[uint16]int{}}
	r.client = subnet.NewClient(r.subnet, subnet.Patience{Timeout: 5 * time.Second, Tries: 3})
	r.Scanner = &Scanner{Port: kernel.Port{Device: "hca0", Number: 1}, Label: "hca0", Straggle: time.Second, Options: &Options{
		Console: &Console{Name: "srpdm", Stdout: &r.stdout, Stderr: &r.stderr},
		Format:  Logins, Kernel: r.kernel, Rules: &rules.Set{}, Poll: 2 * time.Second, Recheck: 20 * time.Second,
	}}
	return r
}

// take returns what has been written to stdout or stderr since the last call.
func (r *rig) take(stream *strings.Builder) string {
	r.Console.mu.Lock()
	defer r.Console.mu.Unlock()
	defer stream.Reset()
	return stream.String()
}

func (r *rig) wantOutput(want string) {
	r.t.Helper()
	if got := r.take(&r.stdout); got != want {
		r.t.Errorf("got output\n%s\nwant\n%s", got, want)
	}
}

func (r *rig) wantOnce(stream *strings.Builder, wants ...string) {
	r.t.Helper()
	got := r.take(stream)
	for _, want := range wants {
		if strings.Count(got, want) != 1 {
			r.t.Errorf("want %q once in\n%s", want, got)
		}
	}
}

func lines(lids ...int) (text string) {
	for _, lid := range lids {
		text += fmt.Sprintf("id_ext=00000000000000Ab,ioc_guid=00000000000000cd,dgid=fe80%028x,pkey=ffff,service_id=00000000000000ef\n", lid)
	}
	return text
}
