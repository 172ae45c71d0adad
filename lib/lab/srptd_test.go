package lab_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/lab"
)

const (
	srpCredits = 128
	manyLUNs   = 30
	// siw cannot register more than 256 segments, and ib_srp would retry for ever.
	largeCommands = "queue_size=128,max_cmd_per_lun=32,max_sect=32768,allow_ext_sg=1,cmd_sg_entries=1,sg_tablesize=256"
)

// An srpRig is srptd and the guest's ib_srp. The server has two addresses.
type srpRig struct {
	*rig
	srptd *lab.Daemon
	gid   string // of the guest's port
	ports [2]netip.AddrPort
}

func prepareSRP(t *testing.T, route route) *srpRig {
	t.Helper()
	r := &srpRig{rig: route.prepare(t)}
	r.gid = r.PortGID(t)
	first, second, link := lab.HostIP, "192.0.2.3", "data"
	if r.server == r.Guest {
		first, link = lab.GuestIP, "eth0"
	}
	r.ports = [2]netip.AddrPort{netip.MustParseAddrPort(first + ":5555"), netip.MustParseAddrPort(second + ":5555")}
	r.server.Run(t, `ip addr add "$1/24" dev "$2"`, second, link)
	t.Cleanup(func() { r.server.Run(t, `ip addr del "$1/24" dev "$2"`, second, link) })
	return r
}

// initiator returns the name that the guest has with an initiator_ext.
func (r *srpRig) initiator(extension string) string { return "ib." + extension + r.gid[16:] }

// getExtension returns the guest's initiator_ext at a port. That of login_info identifies no host on iWARP.
func (r *srpRig) getExtension(port netip.AddrPort) string {
	prefix := "0004"
	if r.provider == "iwarp" {
		prefix = "00a1"
	}
	return fmt.Sprintf("%s%04x%x", prefix, port.Port(), port.Addr().AsSlice())
}

// initiatorAt returns the name that the guest has at a port.
func (r *srpRig) initiatorAt(port netip.AddrPort) string { return r.initiator(r.getExtension(port)) }

// saveconfig writes a target that is named by the guest's port, with the LUNs of each ACL.
func (r *srpRig) saveconfig(t *testing.T, acls map[string][]storageObject) string {
	t.Helper()
	type object = map[string]any
	var objects []storageObject
	var luns, entries []object
	for name, mapped := range acls {
		var mappings []object
		for index, o := range mapped {
			if !slices.Contains(objects, o) {
				luns = append(luns, object{"index": len(objects), "storage_object": "/backstores/" + o.Plugin + "/" + o.Name})
				objects = append(objects, o)
			}
			mappings = append(mappings, object{"index": index, "tpg_lun": slices.Index(objects, o)})
		}
		entries = append(entries, object{"node_wwn": name, "mapped_luns": mappings})
	}
	text, err := json.Marshal(object{"storage_objects": objects, "targets": []object{{
		"fabric": "srpt", "wwn": "ib." + r.gid, "tpgs": []object{{"tag": 1, "enable": true, "luns": luns, "node_acls": entries}},
	}}})
	if err != nil {
		t.Fatal(err)
	}
	r.server.WriteFile(t, r.dir+"/saveconfig.json", text)
	return r.dir + "/saveconfig.json"
}

// serve starts srptd. In the guest it has only the file to go by, and the adapter comes later.
func (r *srpRig) serve(t *testing.T, config string) {
	t.Helper()
	if r.server == r.Host {
		r.srptd = r.Host.StartDaemon(t, "srptd", "--config", config, "--listen", r.ports[0].String(), "--listen", r.ports[1].String())
		return
	}
	const addAdapter = `[[ -e /sys/class/infiniband/rxe0 ]] || rdma link add rxe0 type rxe netdev eth0`
	t.Cleanup(func() { r.Guest.Run(t, addAdapter) })
	r.Guest.Run(t, "rdma link delete rxe0")
	r.srptd = r.Guest.StartDaemon(t, "srptd", "--config", config, "--debug-level", "1")
	r.srptd.WaitOutput(t, "waiting for an RDMA adapter")
	if ports := r.srptd.SRPStatus(t).Ports; len(ports) != 0 {
		t.Errorf("without an adapter, srptd offers %+v", ports)
	}
	r.Guest.Run(t, addAdapter)
	r.srptd.WaitOutput(t, `msg="listening on RDMA adapters" address=0.0.0.0:5555`)
	// rdma counts the listener for native InfiniBand, but cannot list its address.
	r.srptd.WaitOutput(t, `msg="listening on RDMA adapters" address=[::]:0x00000000013f15b3`)
	r.Guest.Until(t, `[[ $(rdma resource show) =~ cm_id\ ([0-9]+) ]]; ((BASH_REMATCH[1] > $(rdma resource show cm_id | wc -l)))`)
}

// An srpPath is one login.
type srpPath struct {
	*srpRig
	host *lab.SRPHost
	name string // the initiator's
}

func (r *srpRig) login(t *testing.T, port netip.AddrPort, login lab.SRPLogin) srpPath {
	t.Helper()
	login.Line = r.srptd.LoginInfo(t, port.String())
	if r.provider == "iwarp" {
		line, _, _ := strings.Cut(login.Line, ",initiator_ext=")
		login.Line = line + ",initiator_ext=" + r.getExtension(port)
	}
	return srpPath{r, r.LoginSRP(t, login), r.initiatorAt(port)}
}

// await waits until srptd's view of the session is as described, and returns it.
func (p srpPath) await(t *testing.T, description string, holds func(lab.SRPSession) bool) (found lab.SRPSession) {
	t.Helper()
	p.Eventually(t, func() error {
		sessions := p.srptd.SRPStatus(t).Sessions
		for _, found = range sessions {
			if found.Initiator == p.name && found.Transport == "srp" && found.Provider == p.provider && holds(found) {
				return nil
			}
		}
		return fmt.Errorf("want %s over %s with %s, have %+v", p.name, p.provider, description, sessions)
	})
	return found
}

// awaitCredits waits until both ends agree that every channel has all its credits.
func (p srpPath) awaitCredits(t *testing.T) lab.SRPSession {
	t.Helper()
	return p.await(t, "every credit back, in the kernel too", func(s lab.SRPSession) bool {
		for _, channel := range s.Channels {
			if channel.Credits != srpCredits {
				return false
			}
		}
		// req_lim is that of the poorest channel.
		return p.host.Attribute(t, "req_lim") == fmt.Sprint(srpCredits) && p.host.Attribute(t, "ch_count") == fmt.Sprint(len(s.Channels))
	})
}

func (r *srpRig) store(t *testing.T, name string) lab.StoreStatus {
	t.Helper()
	stores := r.srptd.SRPStatus(t).Stores
	index := slices.IndexFunc(stores, func(s lab.StoreStatus) bool { return s.Name == name })
	if index < 0 {
		t.Fatalf("no store %s in %+v", name, stores)
	}
	return stores[index]
}

func (r *srpRig) checkNothingBroke(t *testing.T) {
	t.Helper()
	r.CheckSRPHealthy(t)
	if drops := r.srptd.Status(t).Errors; len(drops) != 0 {
		t.Errorf("srptd reports %+v", drops)
	}
}

// stallableFile returns a store, and a function that stalls its writes or lets
// them go on. In the guest that freezes its filesystem. On the host, where a
// killed test would leave one frozen, it stops srptd.
func (r *srpRig) stallableFile(t *testing.T, name string, size int64) (storageObject, func(*testing.T, bool)) {
	t.Helper()
	if r.server == r.Host {
		return r.emptyFile(t, name, size), func(_ *testing.T, stalled bool) {
			r.srptd.Signal(map[bool]syscall.Signal{true: syscall.SIGSTOP, false: syscall.SIGCONT}[stalled])
		}
	}
	r.Guest.Run(t, `
		cd "$1"
		modprobe -a loop ext4 crc32c_generic
		mkdir mnt
		mkfs.ext4 -q -O ^has_journal ext4 64M
		mount -o loop ext4 mnt`, r.dir)
	t.Cleanup(func() { r.Guest.Run(t, `umount "$1/mnt"`, r.dir) })
	object := r.emptyFile(t, "mnt/"+name, size)
	object.Name = name
	return object, func(t *testing.T, stalled bool) {
		r.Guest.Run(t, `fsfreeze "$1" "$2/mnt"`, map[bool]string{true: "--freeze", false: "--unfreeze"}[stalled], r.dir)
	}
}

// Two logins from one initiator port, alive together, have opposite settings.
func TestLinuxUsesSrptd(t *testing.T) {
	for _, route := range []route{overIWARP, overRDMACore} {
		t.Run(route.name, func(t *testing.T) {
			r := prepareSRP(t, route)
			content := noise(6, knownContentSize)
			known, verified := r.file(t, "known", content), r.emptyFile(t, "fio", 64*mib)
			stalling, stall := r.stallableFile(t, "stalling", 16*mib)
			few := []storageObject{known, verified, stalling}
			var many []storageObject
			for lun := range manyLUNs { // srptd creates them
				name := fmt.Sprint("lun", lun)
				many = append(many, storageObject{Plugin: "fileio", Name: name, Dev: r.dir + "/" + name, Size: 64 * mib, WriteBack: true})
			}
			if r.server == r.Host {
				held := r.emptyFile(t, "held", mib)
				r.Host.StartDaemon(t, "iserd", held.Dev)
				few = append(few, held)
			}
			// With a port GUID, the first path is admitted by an ACL without an extension.
			firstACL := r.initiator("0000000000000000")
			if r.provider == "iwarp" {
				firstACL = r.initiatorAt(r.ports[0])
			}
			r.serve(t, r.saveconfig(t, map[string][]storageObject{firstACL: few, r.initiatorAt(r.ports[1]): many}))

			plain := r.login(t, r.ports[0], lab.SRPLogin{})
			disks := plain.host.Disks(t, 3)
			tuned := r.login(t, r.ports[1], lab.SRPLogin{
				NoImmediateData: true,
				Options:         "ch_count=1," + largeCommands,
			})
			manyDisks := tuned.host.Disks(t, manyLUNs)

			if r.server == r.Host {
				t.Run("held by iserd", func(t *testing.T) { checkHeldStore(t, r, disks[0]) })
			}
			t.Run("immediate data, 2 channels", func(t *testing.T) {
				checkKnownContent(t, r.Lab, disks[0], r.server, known.Dev, content)
				checkOnBothCPUs(t, r, disks[1], verified.Dev)
				plain.await(t, "immediate data and load on 2 channels", func(s lab.SRPSession) bool {
					c := s.Channels
					return len(c) == 2 && min(c[0].Immediate, c[1].Immediate) >= smallWrites && min(c[0].Commands, c[1].Commands) >= 2*smallWrites
				})
			})
			t.Run("no immediate data, 1 channel", func(t *testing.T) {
				checkLargestCommands(t, r, manyDisks[0], many[0])
				checkOnBothCPUs(t, r, manyDisks[1], many[1].Dev)
				// rxe registers 2 MiB at a time. For siw, see TestOutsideTablesOverIWARP.
				tuned.await(t, "no immediate data on 1 channel, and on rxe fetched tables", func(s lab.SRPSession) bool {
					return len(s.Channels) == 1 && s.Channels[0].Immediate == 0 && (s.Channels[0].Tables > 0 || r.server == r.Host)
				})
			})
			t.Run("30 LUNs", func(t *testing.T) {
				if route.name == overRDMACore.name {
					needFull(t, "the other route runs it")
				}
				checkManyLUNs(t, r, manyDisks, many)
			})
			if lab.Full() {
				t.Run("idle for a minute", func(t *testing.T) { checkIdle(t, plain, disks[0]) })
			}
			tuned.awaitCredits(t)
			r.checkNothingBroke(t)

			t.Run("aborts", func(t *testing.T) { checkAborts(t, plain, disks[2], stalling.Dev, stall) })
			t.Run("resets", func(t *testing.T) {
				if route.name == overIWARP.name {
					needFull(t, "the other route runs it")
				}
				checkSRPResets(t, plain, disks[1], verified.Dev)
			})
			t.Run("refusal", func(t *testing.T) { checkRefusal(t, r) })
		})
	}
}

// siw takes any command in one registration, so only without them does a command have a table.
func TestOutsideTablesOverIWARP(t *testing.T) {
	r := prepareSRP(t, overIWARP)
	const unload = "modprobe ib_srp; modprobe -r ib_srp"
	r.Guest.Until(t, unload)
	t.Cleanup(func() { r.Guest.Until(t, unload) })
	r.Guest.Run(t, "modprobe ib_srp never_register=Y")
	file := r.emptyFile(t, "disk", 8*mib).Dev
	r.srptd = r.Host.StartDaemon(t, "srptd", "--listen", r.ports[0].String(), "--allow", lab.GuestIP, file)
	path := r.login(t, r.ports[0], lab.SRPLogin{Options: largeCommands})
	checkScatteredMemory(t, r, path.host.Disks(t, 1)[0], file)
	path.await(t, "fetched tables", func(s lab.SRPSession) bool {
		return len(s.Channels) == 2 && s.Channels[0].Tables+s.Channels[1].Tables > 0
	})
	path.awaitCredits(t)
	r.checkNothingBroke(t)
}

func checkHeldStore(t *testing.T, r *srpRig, sibling string) {
	t.Helper()
	if held := r.store(t, "held"); held.State != "failed" || !strings.Contains(held.Error, "iserd") {
		t.Errorf("the store that iserd holds is %+v", held)
	}
	if luns := r.Guest.Run(t, `sg_luns -q "$1"`, sibling); len(strings.Fields(luns)) != 3 {
		t.Errorf("want the other 3 LUNs, have\n%s", luns)
	}
}

func checkRefusal(t *testing.T, r *srpRig) {
	t.Helper()
	const extension = "00000000000000aa"
	line, _, _ := strings.Cut(r.srptd.LoginInfo(t, r.ports[0].String()), ",initiator_ext=")
	if host, _ := r.TrySRP(t, lab.SRPLogin{Line: line, Options: "initiator_ext=" + extension}); host != nil {
		t.Fatal("an initiator without an ACL has logged in")
	}
	remedy := fmt.Sprintf("add one with node_wwn %q", r.initiator(extension))
	r.srptd.Until(t, `grep -F "$1" "$2/last_errors"`, remedy, r.srptd.StateDir)
	r.srptd.WaitOutput(t, r.initiator(extension))
}

// srptd pings after 15 seconds of silence, and gives up after 45.
func checkIdle(t *testing.T, p srpPath, disk string) {
	t.Helper()
	before := p.awaitCredits(t)
	time.Sleep(time.Minute)
	p.Guest.Run(t, `dd if="$1" iflag=direct of=/dev/null count=1`, disk)
	if after := p.awaitCredits(t); after.ID != before.ID {
		t.Errorf("session %d has become %d", before.ID, after.ID)
	}
}
