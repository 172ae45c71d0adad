package srptarget

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/verbs/device"
	"rdmastor/verbs/umad"
)

// A fakePort stands in for a umad device on InfiniBand, which no software driver has.
type fakePort struct {
	capabilities      uint32
	queries, answers  chan []byte
	closed, unplugged chan struct{}
	once              sync.Once
}

var querier = umad.Addr{LID: 9, QP: 77, PKeyIndex: 2}

func (p *fakePort) Send(packet []byte, to umad.Addr, _ time.Duration) error {
	if to != querier {
		packet = nil
	}
	p.answers <- packet
	return nil
}

func (p *fakePort) Receive(time.Time) ([]byte, umad.Addr, error) {
	select {
	case packet := <-p.queries:
		return packet, querier, nil
	case <-p.unplugged:
		return nil, umad.Addr{}, errNoAdapter
	case <-p.closed:
		return nil, umad.Addr{}, net.ErrClosed
	}
}

func (p *fakePort) Port() (umad.Port, error) { return umad.Port{Capabilities: p.capabilities}, nil }

func (p *fakePort) Close() error {
	p.once.Do(func() { close(p.closed) })
	return nil
}

type discoveryRig struct {
	*discovery
	log    bytes.Buffer
	opened []*fakePort
}

func newDiscoveryRig(t *testing.T, capabilities uint32) *discoveryRig {
	t.Helper()
	r := &discoveryRig{discovery: fileServer().newDiscovery()}
	r.server.host.Log = slog.New(slog.NewTextHandler(&r.log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	r.open = func(string, int) (umad.Conn, error) {
		p := &fakePort{
			capabilities: capabilities, queries: make(chan []byte), answers: make(chan []byte),
			closed: make(chan struct{}), unplugged: make(chan struct{}),
		}
		r.opened = append(r.opened, p)
		return p, nil
	}
	t.Cleanup(r.close)
	return r
}

// adapter has a port with a target, one without, and one on Ethernet.
func adapter(state int) []device.Device {
	return []device.Device{{Name: "mlx5_0", Ports: []device.Port{
		{Number: 1, State: state, LinkLayer: "InfiniBand", GID: gid(1)},
		{Number: 2, State: state, LinkLayer: "InfiniBand", GID: gid(2)},
		{Number: 3, State: state, LinkLayer: "Ethernet", GID: gid(3)},
	}}}
}

func TestAgentsFollowThePorts(t *testing.T) {
	r := newDiscoveryRig(t, 0)
	r.server.config.Load().Targets[0].TPGs[0].SRP.MaxRDMA = 1 << 20
	expect := func(when string, state, opened, running int) {
		t.Helper()
		if r.update(adapter(state)); len(r.opened) != opened || len(r.agents) != running {
			t.Fatalf("%s: %d opened and %d running, want %d and %d", when, len(r.opened), len(r.agents), opened, running)
		}
	}
	expect("down", device.PortDown, 0, 0)
	expect("up", device.PortActive, 1, 1)
	expect("still up", device.PortActive, 1, 1)
	expect("down again", device.PortDown, 1, 0)
	<-r.opened[0].closed
	expect("up again", device.PortActive, 2, 1)
	close(r.opened[1].unplugged)
	<-r.agents["mlx5_0-1"].done
	expect("after a reset of the adapter", device.PortActive, 3, 1)

	r.opened[2].queries <- mad.Request(mad.ClassDM, mad.MethodGet, mad.AttrIOControllerProfile, 1).Append(nil)
	response, err := mad.Parse(<-r.opened[2].answers)
	got, _ := mad.ParseIOControllerProfile(response.Data)
	if err != nil || got.GUID != 0x0102 || got.RDMASize != 1<<20 || got.SendDepth != 128 || got.SendSize != 66560 {
		t.Errorf("the profile is %+v, %v", got, err)
	}
	if log := r.log.String(); strings.Count(log, "srpdm --probe") != 1 || !strings.Contains(log, "ports=mlx5_0-1 ") {
		t.Errorf("the clear bit should be explained once:\n%s", log)
	}
}

func TestAnswersFollowAReload(t *testing.T) {
	r := newDiscoveryRig(t, mad.PortIsDM)
	r.update(adapter(device.PortActive))
	port, query := r.opened[0], mad.Request(mad.ClassDM, mad.MethodGet, mad.AttrIOControllerProfile, 1).Append(nil)
	cfg := fileServer().config.Load()
	cfg.Targets[0].TPGs[0].SRP.MaxRDMA = 1 << 17
	r.server.config.Store(cfg)
	port.queries <- query
	response, err := mad.Parse(<-port.answers)
	if got, _ := mad.ParseIOControllerProfile(response.Data); got.RDMASize != 1<<17 {
		t.Errorf("the profile is %+v, %v", got, err)
	}

	cfg = fileServer().config.Load()
	cfg.Targets = nil
	r.server.config.Store(cfg)
	port.queries <- query
	select {
	case port.queries <- nil:
	case <-port.answers:
		t.Error("a port without a target answered")
	}
}

// FuzzDiscoveryAnswer checks that an answer is one datagram, for the asker, and provokes none.
func FuzzDiscoveryAnswer(f *testing.F) {
	for _, attribute := range []mad.Attribute{mad.AttrClassPortInfo, mad.AttrIOUnitInfo, mad.AttrIOControllerProfile, mad.AttrServiceEntries} {
		f.Add(mad.Request(mad.ClassDM, mad.MethodGet, attribute, 1).Append(nil))
		f.Add(mad.Request(mad.ClassDM, mad.MethodGet, attribute, 1<<16).Append(nil))
	}
	s := fileServer()
	c := s.controllerOf(s.config.Load().Targets[0])
	f.Fuzz(func(t *testing.T, packet []byte) {
		response := c.answer(packet)
		if response != nil && (len(response) != mad.Length || !bytes.Equal(response[8:18], packet[8:18]) || c.answer(response) != nil) {
			t.Errorf("%x got %x", packet, response)
		}
	})
}

func TestNoWarningWithTheBitSet(t *testing.T) {
	r := newDiscoveryRig(t, mad.PortIsDM)
	if r.update(adapter(device.PortActive)); len(r.agents) != 1 || r.log.Len() != 0 {
		t.Errorf("%d agents, and the log:\n%s", len(r.agents), &r.log)
	}
}

func TestAPortThatCannotBeOpenedIsNamedOnce(t *testing.T) {
	for want, cause := range map[string]error{
		"modprobe -r ib_srpt": fmt.Errorf("umad0: %w", umad.ErrTaken),
		"permission denied":   errors.New("permission denied"),
	} {
		r := newDiscoveryRig(t, mad.PortIsDM)
		working := r.open
		r.open = func(string, int) (umad.Conn, error) { return nil, cause }
		r.update(adapter(device.PortActive))
		clear(r.taken)
		r.update(adapter(device.PortActive))
		clear(r.taken)
		r.open = working
		if r.update(adapter(device.PortActive)); strings.Count(r.log.String(), want) != 1 || len(r.agents) != 1 {
			t.Errorf("%v: %d agents once it passed, and the log:\n%s", cause, len(r.agents), &r.log)
		}
	}
}

func TestDiscoveryStatuses(t *testing.T) {
	s := fileServer()
	c := s.controllerOf(s.config.Load().Targets[0])
	get := func(attribute mad.Attribute, modifier uint32) mad.Packet {
		return mad.Request(mad.ClassDM, mad.MethodGet, attribute, modifier)
	}
	newer := get(mad.AttrIOUnitInfo, 0)
	newer.ClassVersion = 2
	for _, test := range []struct {
		request mad.Packet
		want    mad.Status
	}{
		{get(mad.AttrClassPortInfo, 0), 0},
		{get(mad.AttrServiceEntries, 0x0001_0300), 0},
		{get(mad.AttrServiceEntries, 0x0001_0101), mad.StatusBadField},
		{get(mad.AttrServiceEntries, 0x0001_0400), mad.StatusBadField},
		{get(mad.AttrServiceEntries, 0x0002_0000), mad.StatusBadField},
		{get(mad.AttrIOControllerProfile, 0), mad.StatusBadField},
		{get(mad.AttrIOControllerProfile, 2), mad.StatusBadField},
		{get(0x20, 0), mad.StatusBadAttribute},
		{mad.Request(mad.ClassDM, mad.MethodSet, mad.AttrIOUnitInfo, 0), mad.StatusBadAttribute},
		{newer, mad.StatusBadVersion},
	} {
		test.request.TID = 0x1122334455667788
		packet := c.answer(test.request.Append(nil))
		got, err := mad.ParseHeader(packet)
		if err != nil || got.Status != test.want || got.Method != mad.MethodGetResp || got.TID != test.request.TID {
			t.Errorf("%+v got %+v, %v", test.request.Header, got, err)
		}
		if c.answer(packet) != nil || c.answer(packet[:10]) != nil {
			t.Error("a response or a fragment was answered")
		}
	}
}
