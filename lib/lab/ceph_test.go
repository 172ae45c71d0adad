package lab_test

// Ceph images, with clients on the host. gateways_test.go has those of the guest's kernel.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/lab"
	"rdmastor/pdu/scsi"
)

// A cephRig is a cluster and two machines for gateways.
type cephRig struct {
	*lab.Lab
	*lab.Ceph
	machines [2]lab.Gateway
}

func prepareCeph(t *testing.T, l *lab.Lab) *cephRig {
	t.Helper()
	ceph := l.StartCeph(t)
	return &cephRig{l, ceph, [2]lab.Gateway{ceph.Gateway(t, 1), ceph.Gateway(t, 2)}}
}

// A gateway is iserd on one of a rig's machines.
type gateway struct {
	*lab.Daemon
	machine lab.Gateway
	target  lab.Target
	args    []string
}

// serve starts iserd on machine i, and does not wait for its stores.
func (r *cephRig) serve(t *testing.T, i int, args ...string) *gateway {
	t.Helper()
	g := &gateway{machine: r.machines[i], target: lab.Target{Portal: r.machines[i].IP + ":3260", Name: targetName}}
	g.args = append([]string{"--listen", g.target.Portal, "--name", targetName, "--allow", "any", "--data-dir", r.Host.TempDir(t)}, args...)
	g.start(t)
	return g
}

func (g *gateway) start(t *testing.T) {
	t.Helper()
	g.Daemon = g.machine.StartDaemon(t, "iserd", g.args...)
	daemon := g.Daemon
	t.Cleanup(func() { daemon.Signal(syscall.SIGCONT) })
}

func (r *cephRig) servePair(t *testing.T, disks ...string) (pair [2]*gateway) {
	t.Helper()
	for i := range pair {
		pair[i] = r.serve(t, i, append([]string{"--gateway", strconv.Itoa(i + 1)}, disks...)...)
		pair[i].AwaitReady(t)
	}
	return pair
}

// awaitHealth waits for g's list of gateways, such as "1 self, 2 up".
func (r *cephRig) awaitHealth(t *testing.T, g *gateway, want string) {
	t.Helper()
	r.Eventually(t, func() error {
		var have []string
		for _, other := range g.Status(t).Gateways {
			have = append(have, fmt.Sprint(other.Number, " ", other.Health))
		}
		if strings.Join(have, ", ") != want {
			return fmt.Errorf("the gateways are %q, want %q", have, want)
		}
		return nil
	})
}

// io runs iscsiadm -m io on g's LUN 0, with input as its standard input.
func (r *cephRig) io(t *testing.T, g *gateway, input string, args ...string) lab.Result {
	t.Helper()
	return r.Host.Try(t, `printf %s "$1" | "${@:2}"`, slices.Concat([]string{input, r.Build(t, "rdmastor/iscsiadm"), "-m", "io", g.target.URL(lab.ISER)}, args)...)
}

func (r *cephRig) write(t *testing.T, g *gateway, text string) {
	t.Helper()
	if result := r.io(t, g, text, "-o", "write"); result.Status != 0 {
		t.Fatalf("writing through %s: %v", g.target.Portal, result)
	}
}

// expectImage checks the start of an image, as Ceph's own tool reads it.
func (r *cephRig) expectImage(t *testing.T, name, text string) {
	t.Helper()
	if have := r.Admin.Run(t, `{ rbd export --no-progress "rbd/$1" - || true; } | head -c "$2"`, name, strconv.Itoa(len(text))); have != text {
		t.Errorf("the image begins with %q, want %q", have, text)
	}
}

// expectRefusal starts a tool on machine 2, and looks for a pattern in why it does not serve its DISK.
func (r *cephRig) expectRefusal(t *testing.T, pattern, tool string, args ...string) {
	t.Helper()
	p := r.machines[1].Start(t, `exec "$@"`, append([]string{r.Build(t, "rdmastor/"+tool), "--state-dir", r.Host.TempDir(t), "--listen", "127.0.0.1:0"}, args...)...)
	r.Eventually(t, func() error {
		if output := p.Output(); !strings.Contains(output, "the Ceph image") {
			return fmt.Errorf("%q has not been refused: %s", args, output)
		}
		return nil
	})
	if !regexp.MustCompile(pattern).MatchString(p.Output()) {
		t.Errorf("want %q for %q, have\n%s", pattern, args, p.Output())
	}
	p.Signal(syscall.SIGTERM)
}

// A client is our own initiator, for commands that no tool sends.
type client struct{ *initiator.Session }

func (r *cephRig) login(t *testing.T, g *gateway, transport lab.Transport, name string) (c client) {
	t.Helper()
	url := must(initiator.ParseURL(g.target.URL(transport)))(t)
	if err := r.OnHostNetwork(func() (err error) {
		c.Session, err = initiator.Dial(url, initiator.Options{InitiatorName: lab.GuestInitiator + name, Timeout: time.Minute})
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

func (c client) send(opcode scsi.Opcode, write bool, data []byte) error {
	return c.Do(&initiator.Command{CDB: [16]byte{0: byte(opcode), 13: 1}, Write: write, Data: data})
}

func TestCephOnTheHost(t *testing.T) {
	t.Parallel() // with TestGatewaysUnderMultipath, which has another lab. Both mostly wait.
	lab.Install(t, "libiscsi-bin")
	r := prepareCeph(t, hostLab(t))
	for _, test := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"one server", r.testOneServer}, {"refusals", r.testRefusals}, {"targetcli", r.testTargetcli}, {"unreachable", r.testUnreachable},
		{"two gateways", r.testTwoGateways}, {"counting", r.testCounting}, {"conformance", r.testConformance},
	} {
		t.Run(test.name, test.run)
	}
}

func (r *cephRig) testOneServer(t *testing.T) {
	const disk = "rbd:rbd/alone:id=gateway"
	r.Admin.Run(t, "rbd create --size 8M rbd/alone") // with the exclusive lock
	g := r.serve(t, 0, disk)
	g.AwaitReady(t)
	wwid := g.Status(t).Stores[0].WWID
	if plan := r.Admin.Run(t, `"$@"`, r.Build(t, "rdmastor/iserd"), "check", disk); !strings.Contains(plan, "rbd rbd/alone, 8 MiB") || !strings.Contains(plan, wwid) {
		t.Errorf("want the size and the WWID %s from check, have\n%s", wwid, plan)
	}
	r.write(t, g, "first")
	r.expectImage(t, "alone", "first")

	r.expectRefusal(t, `in use by "iserd" on .*--gateway`, "srptd", disk)
	if other := r.Admin.Try(t, "timeout 20 rbd bench --io-type write --io-total 4K rbd/alone"); other.Status == 0 {
		t.Errorf("another Ceph client can write: %v", other)
	}

	t.Log("a restart, and then a crash")
	r.Admin.Run(t, "rbd rename rbd/alone rbd/known; rbd create --size 8M rbd/alone")
	g.Restart(t)
	g.AwaitReady(t)
	r.write(t, g, "second")
	r.expectImage(t, "known", "second")
	if entries := r.Admin.Run(t, "ceph osd blocklist ls"); strings.Contains(entries, g.machine.IP+":") {
		t.Errorf("a restart has left a blocklist entry: %s", entries)
	}
	g.Kill(t)
	g = r.serve(t, 1, strings.Replace(disk, "alone", "known", 1))
	g.AwaitReady(t)
	r.write(t, g, "third")
	r.expectImage(t, "known", "third")
	if now := g.Status(t).Stores[0].WWID; now != wwid {
		t.Errorf("on another machine, and under another name, the WWID is %s, not %s", now, wwid)
	}
}

func (r *cephRig) testRefusals(t *testing.T) {
	disk := r.Create(t, "refused", "8M")
	r.Admin.Run(t, `rbd create --size 8M rbd/locked; rbd create --size 8M rbd/cached; rbd config image set rbd/cached rbd_cache true`)
	g := r.serve(t, 0, "--gateway", "1", disk)
	g.AwaitReady(t)
	for pattern, args := range map[string][]string{
		`gateway 1 \("iserd" on .*a number of its own`:                    {"--gateway", "1", disk},
		`in use by gateway 1`:                                             {disk},
		`block_size is "4096" here, but "512" at gateway 1`:               {"--gateway", "2", "--block-size", "4096", disk},
		`rbd feature disable rbd/locked exclusive-lock fast-diff object-`: {"--gateway", "2", "rbd:rbd/locked"},
		`sets rbd_cache to "true"`:                                        {"rbd:rbd/cached"},
		`there is none; make it`:                                          {"rbd:rbd/absent"},
		`there is no pool "absent"`:                                       {"rbd:absent/image"},
		`as "client.nobody".*keyring`:                                     {"rbd:rbd/refused:id=nobody"},
		`configuration "/absent.conf"`:                                    {"rbd:rbd/refused:conf=/absent.conf"},
	} {
		r.expectRefusal(t, pattern, "srptd", args...)
	}
	r.write(t, g, "unharmed")

	const hideLibrary = `exec unshare --mount sh -ec 'mount --bind /dev/null "$(realpath /usr/lib/*/librbd.so.1)"; exec "$@"' - "$@"`
	iserd := r.Build(t, "rdmastor/iserd")
	r.Host.Run(t, hideLibrary, iserd, "check", "ram:1M")
	if result := r.Host.Try(t, hideLibrary, iserd, "check", disk); result.Status != 1 || !strings.Contains(result.Stderr, "install Ceph's library librbd1") {
		t.Errorf("without the library: %v", result)
	}
}

func (r *cephRig) testTargetcli(t *testing.T) {
	r.Create(t, "managed", "8M")
	var pair [2]*gateway
	for i, machine := range r.machines {
		dir := r.Host.TempDir(t)
		g := &gateway{machine: machine, target: lab.Target{Portal: machine.IP + ":3260", Name: targetName}}
		pair[i], g.args = g, []string{"--gateway", strconv.Itoa(i + 1), "--start-empty", "--config", dir + "/saved.json", "--data-dir", dir}
		g.start(t)
		machine.Run(t, `TARGETCLI_HOME=$3 "$1" cli --state-dir "$2" >"$3/log" 2>&1 <<-END
			/backstores/user:rbd create disk 8M rbd/managed;osd_op_timeout=30;id=gateway
			/iscsi create $4
			cd /iscsi/$4/tpg1
			set attribute generate_node_acls=1 demo_mode_write_protect=0
			luns/ create /backstores/user:rbd/disk
			portals/0.0.0.0:3260 enable_iser true
			ls /backstores/user:rbd
		END
		grep 'rbd/managed.* activated' "$3/log" || { cat "$3/log"; false; }`, r.Build(t, "rdmastor/iserd"), g.StateDir, dir, targetName)
	}
	r.write(t, pair[0], "by targetcli")
	r.expectImage(t, "managed", "by targetcli")
	if first, second := pair[0].Status(t).Stores[0], pair[1].Status(t).Stores[0]; first != second || first.WWID == "" {
		t.Errorf("the gateways show %+v and %+v", first, second)
	}
	if result := pair[1].Command(t, "cli", "/backstores/user:rbd/disk", "set", "attribute", "emulate_pr=0"); result.Status == 0 {
		t.Errorf("one gateway has switched reservations off: %v", result)
	}
	if result := pair[1].Command(t, "cli", "/backstores/user:rbd", "delete", "disk"); result.Status != 0 {
		t.Fatal(result)
	}
	r.awaitHealth(t, pair[0], "1 self")
}

func (r *cephRig) testUnreachable(t *testing.T) {
	disk, mend := r.Create(t, "far", "8M"), r.machines[0].CutOff(t)
	g := r.serve(t, 0, "ram:1M", disk)
	g.Reload(t)
	r.write(t, g, "to RAM")
	if store := g.Status(t).Stores[1]; store.State != "stalled" || !strings.Contains(store.Error, "Ceph cluster does not answer") {
		t.Errorf("the store is %+v", store)
	}
	mend()
	g.AwaitReady(t)
	g.target.LUN = 1
	r.write(t, g, "to Ceph")
	r.expectImage(t, "far", "to Ceph")
}

func (r *cephRig) testTwoGateways(t *testing.T) {
	pair := r.servePair(t, r.Create(t, "shared", "8M"))
	r.awaitHealth(t, pair[0], "1 self, 2 up")
	for _, g := range pair {
		r.Host.Until(t, `[[ $(iscsi-ls "iscsi://$1" | grep -o 'Portal:.*' | sort | xargs) == "Portal:$2,257 Portal:$3,513" ]]`,
			g.target.Portal, pair[0].target.Portal, pair[1].target.Portal)
	}

	t.Log("growth, and a cut")
	r.Admin.Run(t, "rbd resize --size 16M rbd/shared")
	for _, g := range pair {
		g.Until(t, `grep -x $((16 << 20)) "$1/stores/disk0/size"`, g.StateDir)
	}
	r.Admin.Run(t, "rbd resize --allow-shrink --size 8M rbd/shared")
	pair[0].Until(t, `grep 'has shrunk' "$1/stores/disk0/error"`, pair[0].StateDir)
	if result := r.io(t, pair[0], strings.Repeat("x", 512), "-o", "write", "--offset", "12M"); result.Status == 0 {
		t.Error("a write past the image's new end has succeeded")
	}
	r.Admin.Run(t, "rbd resize --size 16M rbd/shared")
	pair[0].AwaitReady(t)

	t.Log("a clean exit")
	pair[1].Stop(t)
	r.awaitHealth(t, pair[0], "1 self")
	r.write(t, pair[0], "alone")
	if log := pair[0].Output(); strings.Contains(log, "expelling") {
		t.Errorf("a gateway that stopped has been expelled:\n%s", log)
	}
}

func (r *cephRig) testCounting(t *testing.T) {
	const goal = 10_000
	pair := r.servePair(t, r.Create(t, "counter", "8M"))
	var hosts sync.WaitGroup
	var won, lost [2]int
	for i, g := range pair {
		c := r.login(t, g, lab.ISER, strconv.Itoa(i))
		hosts.Go(func() {
			for seen := make([]byte, 512); won[i] < goal/2; {
				next := bytes.Clone(seen)
				binary.BigEndian.PutUint64(next, binary.BigEndian.Uint64(seen)+1)
				err := c.send(scsi.CompareAndWrite, true, slices.Concat(seen, next))
				if status, ok := errors.AsType[*initiator.StatusError](err); ok && status.Sense.Key == scsi.Miscompare {
					lost[i]++
					err = c.send(scsi.Read16, false, seen)
				} else {
					won[i], seen = won[i]+1, next
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	hosts.Wait()
	r.expectImage(t, "counter", string(binary.BigEndian.AppendUint64(nil, goal)))
	if t.Logf("the hosts lost %d and %d races", lost[0], lost[1]); lost[0]+lost[1] < 10 {
		t.Error("they hardly raced")
	}
}

func (r *cephRig) testConformance(t *testing.T) {
	cases, suites := conformanceCases(t, r.Lab, "SCSI", "iSCSI")
	least := 187     // all that pass on a file, but the six of ORWRITE
	if !lab.Full() { // Those in which the second gateway has a part, or Ceph does more than read and write.
		concerned := regexp.MustCompile(`Multipath|Prin|Prout|Reserve6|Compare|Unmap|GetLBA|ModeSense|TMF`)
		cases = slices.DeleteFunc(cases, func(name string) bool { return !concerned.MatchString(name[:strings.LastIndexByte(name, '.')]) })
		suites, least = slices.DeleteFunc(suites, func(name string) bool { return !concerned.MatchString(name) }), 47
	}
	pair := r.servePair(t, r.Create(t, "suite", conformanceDiskSize))
	var output strings.Builder
	for _, suite := range suites {
		if suite == "SCSI.MultipathIO" { // Its CompareAndWrite zeroes 256 blocks, and counts on zeros in the next.
			r.Host.Run(t, `head -c 1M /dev/zero | "$1" -m io -o write "$2"`, r.Build(t, "rdmastor/iscsiadm"), pair[0].target.URL(lab.TCP))
		}
		output.WriteString(r.Host.Run(t, runSuites, suite, pair[0].target.URL(lab.TCP), pair[1].target.URL(lab.TCP)))
	}
	checkConformance(t, cases, output.String(), least, wrongCases)
}
