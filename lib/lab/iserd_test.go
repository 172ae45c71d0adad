package lab_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

const targetName = "iqn.2026-01.test.lab:iserd"

// A route is a way from the guest's kernel to iserd.
type route struct {
	name         string
	lab          func(*testing.T) *lab.Lab
	transport    lab.Transport
	provider     string // iserd runs in the guest for rdmacore, and otherwise on the host
	flags        []string
	realSegments bool
}

var (
	overTCP      = route{name: "tcp", lab: siwLab, transport: lab.TCP}
	overIWARP    = route{name: "iwarp", lab: siwLab, transport: lab.ISER, provider: "iwarp"}
	overRDMACore = route{name: "rdmacore", lab: rxeLab, transport: lab.ISER, provider: "rdmacore"}
	threeRoutes  = []route{overTCP, overIWARP, overRDMACore}
)

// A rig is a route that is ready for iserd.
type rig struct {
	route
	*lab.Lab
	server *lab.Machine
	dir    string // on the server
	target lab.Target
}

func (r route) prepare(t *testing.T) *rig {
	t.Helper()
	l := r.lab(t)
	server, ip := l.Host, lab.HostIP
	if r.provider == "rdmacore" {
		server, ip = l.Guest, lab.GuestIP
	}
	if r.realSegments {
		l.RealSegments(t)
	}
	return &rig{route: r, Lab: l, server: server, dir: server.TempDir(t), target: lab.Target{Portal: ip + ":3260", Name: targetName}}
}

// serveDisks starts iserd with DISK arguments.
func (r *rig) serveDisks(t *testing.T, disks ...string) *lab.Daemon {
	t.Helper()
	flags := []string{"--listen", r.target.Portal, "--name", targetName, "--allow", lab.GuestInitiator}
	return r.server.StartDaemon(t, "iserd", slices.Concat(flags, r.flags, disks)...)
}

// login also checks that the session takes the route, and at the end of t that it never broke.
func (r *rig) login(t *testing.T, iserd *lab.Daemon, initiator *lab.Initiator, settings ...string) *lab.Session {
	t.Helper()
	session := initiator.Login(t, r.transport, r.target, settings...)
	want := lab.SessionStatus{Initiator: lab.GuestInitiator, Target: targetName, Transport: string(r.transport), Provider: r.provider}
	if got := iserd.Session(t, targetName); got != want {
		t.Fatalf("iserd's session is %+v, want %+v", got, want)
	}
	t.Cleanup(func() {
		session.CheckHealthy(t)
		if drops := iserd.Status(t).Errors; len(drops) != 0 {
			t.Errorf("iserd reports %+v", drops)
		}
	})
	return session
}

// file creates a backing file of known content.
func (r *rig) file(t *testing.T, name string, content []byte) storageObject {
	t.Helper()
	path := filepath.Join(r.dir, name)
	r.server.WriteFile(t, path, content)
	return storageObject{Plugin: "fileio", Name: name, Dev: path, Size: int64(len(content))}
}

func (r *rig) emptyFile(t *testing.T, name string, size int64) storageObject {
	t.Helper()
	path := filepath.Join(r.dir, name)
	r.server.Run(t, `truncate -s "$2" "$1"`, path, fmt.Sprint(size))
	return storageObject{Plugin: "fileio", Name: name, Dev: path, Size: size, WriteBack: true}
}

// A host finds this disk under the WWID that LIO derives from its wwn.
var hugeRAMDisk = storageObject{Plugin: "ramdisk", Name: "huge", Size: 100 << 30, WWN: "0d15ea5e-1234-4abc-9def-0123456789ab"}

const hugeRAMDiskWWID = "naa.60014050d15ea5e12344abc9def01234"

func TestLinuxUsesIserd(t *testing.T) {
	for _, route := range threeRoutes {
		t.Run(route.name, func(t *testing.T) {
			r := route.prepare(t)
			content := noise(1, knownContentSize)
			known := r.file(t, "known", content)
			verified, ext4, reset := r.emptyFile(t, "fio", 64*mib), r.emptyFile(t, "ext4", 64*mib), r.emptyFile(t, "reset", 64*mib)
			iserd := r.server.StartDaemon(t, "iserd", "--config", saveconfig(t, r.Lab, []string{targetName}, hugeRAMDisk, known, verified, ext4, reset))

			initiator := r.OpenISCSI(t)
			if found := initiator.Discover(t, r.transport, r.target.Portal); !slices.Equal(found, []lab.Target{r.target}) {
				t.Fatalf("discovered %v, want %v", found, r.target)
			}
			session := r.login(t, iserd, initiator)

			t.Run("identity", func(t *testing.T) {
				got := strings.Fields(r.Guest.Run(t, `blockdev --getsize64 "$1"; cat "/sys/block/${1#/dev/}/device/wwid"`, session.Disk(t, 0)))
				if want := []string{fmt.Sprint(hugeRAMDisk.Size), hugeRAMDiskWWID}; !slices.Equal(got, want) {
					t.Errorf("size and WWID are %q, want %q", got, want)
				}
			})
			t.Run("far end", func(t *testing.T) { checkFarEnd(t, r.Lab, session.Disk(t, 0), hugeRAMDisk.Size) })
			t.Run("known content", func(t *testing.T) { checkKnownContent(t, r.Lab, session.Disk(t, 1), r.server, known.Dev, content) })
			t.Run("fio verify", func(t *testing.T) { checkFioVerify(t, r.Lab, session.Disk(t, 2), r.server, verified.Dev) })
			slow := func(name string, test func(*testing.T)) {
				t.Run(name, func(t *testing.T) {
					if route.name == overTCP.name {
						needFull(t, "the other routes run it")
					}
					test(t)
				})
			}
			slow("ext4", func(t *testing.T) { checkExt4(t, r.Lab, session.Disk(t, 3), r.server, ext4.Dev) })
			slow("40 readers", func(t *testing.T) { checkFortyReaders(t, r.Lab, session.Disk(t, 0)) })
			slow("LUN reset", func(t *testing.T) { checkResetUnderLoad(t, r.Lab, session.Disk(t, 4), r.server, reset.Dev) })
		})
	}
}

// checkRoute moves known content over a route, with DISK arguments.
func checkRoute(t *testing.T, route route, settings ...string) *lab.Session {
	t.Helper()
	r := route.prepare(t)
	content := noise(2, knownContentSize)
	file := r.file(t, "disk", content).Dev
	session := r.login(t, r.serveDisks(t, file), r.OpenISCSI(t), settings...)
	checkKnownContent(t, r.Lab, session.Disk(t, 0), r.server, file, content)
	return session
}

// With CRC, siw drops a connection whose FPDU trailer straddles two TCP segments.
func TestIWARPFraming(t *testing.T) {
	for _, c := range []struct{ crc, realSegments bool }{{true, false}, {true, true}, {false, true}} {
		t.Run(fmt.Sprintf("crc=%t,1500=%t", c.crc, c.realSegments), func(t *testing.T) {
			route := overIWARP
			route.realSegments = c.realSegments
			if c.crc {
				route.flags = []string{"--crc"}
			}
			checkRoute(t, route)
		})
	}
}

func TestUnsolicitedData(t *testing.T) {
	type keys struct{ immediateData, initialR2T string }
	for _, c := range []struct {
		route           route
		offered, agreed keys
	}{
		{overTCP, keys{"Yes", "No"}, keys{"Yes", "No"}},
		{overTCP, keys{"Yes", "Yes"}, keys{"Yes", "Yes"}},
		{overTCP, keys{"No", "No"}, keys{"No", "No"}},
		{overTCP, keys{"No", "Yes"}, keys{"No", "Yes"}},
		// Over iSER, Linux may send no unsolicited Data-Out.
		{overIWARP, keys{"Yes", "No"}, keys{"Yes", "Yes"}},
		{overIWARP, keys{"No", "No"}, keys{"No", "Yes"}},
	} {
		immediateData, initialR2T := "ImmediateData="+c.offered.immediateData, "InitialR2T="+c.offered.initialR2T
		t.Run(c.route.name+","+immediateData+","+initialR2T, func(t *testing.T) {
			session := checkRoute(t, c.route, "node.session.iscsi."+immediateData, "node.session.iscsi."+initialR2T)
			word := map[string]string{"1": "Yes", "0": "No"}
			if got := (keys{word[session.Attribute(t, "immediate_data")], word[session.Attribute(t, "initial_r2t")]}); got != c.agreed {
				t.Errorf("agreed on %+v, want %+v", got, c.agreed)
			}
		})
	}
}

func TestDiscoveryOfManyTargets(t *testing.T) {
	var names []string
	for i := range 300 {
		names = append(names, fmt.Sprintf("%s-%03d", targetName, i))
	}
	for _, route := range threeRoutes {
		t.Run(route.name, func(t *testing.T) {
			r := route.prepare(t)
			r.server.StartDaemon(t, "iserd", "--config", saveconfig(t, r.Lab, names, hugeRAMDisk))
			var found []string
			for _, target := range r.OpenISCSI(t).Discover(t, r.transport, r.target.Portal) {
				if target.Portal != r.target.Portal {
					t.Fatalf("%s is on %s, want %s", target.Name, target.Portal, r.target.Portal)
				}
				found = append(found, target.Name)
			}
			if slices.Sort(found); !slices.Equal(found, names) {
				t.Errorf("discovered %d targets, want %d: %v", len(found), len(names), found)
			}
		})
	}
}

func TestBlockStore(t *testing.T) {
	r := overRDMACore.prepare(t)
	content := noise(3, knownContentSize)
	file := r.file(t, "disk", content).Dev
	loop := strings.TrimSpace(r.Guest.Run(t, `modprobe loop; losetup --find --show "$1"`, file))
	t.Cleanup(func() { r.Guest.Run(t, `losetup --detach "$1"`, loop) })
	session := r.login(t, r.serveDisks(t, loop), r.OpenISCSI(t))
	// The file is below the loop device's cache, so this also shows that a flush gets through.
	checkKnownContent(t, r.Lab, session.Disk(t, 0), r.Guest, file, content)
}

func TestHugeRAMDiskStartsSmall(t *testing.T) {
	l := hostLab(t)
	iserd := l.Host.StartDaemon(t, "iserd", "--config", saveconfig(t, l, []string{targetName}, hugeRAMDisk))
	if peak := iserd.PeakMemory(t); peak >= 64*mib {
		t.Errorf("iserd took %d MiB to start, want under 64", peak/mib)
	}
}

// RDMA/CM takes a loopback address for "every adapter", so listening there
// would offer the disk to the whole fabric.
func TestLoopbackIsClosedToAdapters(t *testing.T) {
	l := rxeLab(t)
	listeners := func(t *testing.T) string { return l.Guest.Run(t, "rdma resource show cm_id state LISTEN") }
	t.Run("a listener would show", func(t *testing.T) {
		overRDMACore.prepare(t).serveDisks(t, "ram:16M")
		if got := listeners(t); !strings.Contains(got, ":3260") {
			t.Fatalf("the RDMA/CM listeners are %q", got)
		}
	})

	iserd := l.Guest.StartDaemon(t, "iserd", "--name", targetName, "ram:16M")
	if got := listeners(t); got != "" {
		t.Errorf("iserd listens on RDMA/CM: %s", got)
	}
	// The kernel gives the reason for a failed connection only when asked to.
	const debugLevel = `echo "$1" >/sys/module/ib_iser/parameters/debug_level`
	l.Guest.Run(t, debugLevel, "2")
	t.Cleanup(func() { l.Guest.Run(t, debugLevel, "0") })
	initiator := l.OpenISCSI(t)
	refused := initiator.TryLogin(t, lab.ISER, lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName},
		"node.conn[0].timeo.login_timeout=8")
	if refused.Status == 0 {
		t.Error("a login over rxe succeeded")
	}
	if !strings.Contains(l.KernelLog(t), "Connection rejected: invalid service ID") {
		t.Errorf("the login did not fail for want of a listener: %v", refused)
	}
	initiator.Login(t, lab.TCP, lab.Target{Portal: "127.0.0.1:3260", Name: targetName})
	if got := iserd.Session(t, targetName); got.Transport != "tcp" {
		t.Errorf("the session on loopback is %+v", got)
	}
}
