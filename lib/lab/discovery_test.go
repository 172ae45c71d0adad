package lab_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"rdmastor/lab"
)

const fabricGUID = "0200000000c0ffee"

// sixPorts has three dual-port adapters.
func sixPorts() lab.Subnet {
	subnet := lab.Subnet{Initiator: lab.Node{Name: "ini", PortGUID: 0x0200_0000_0000_0101}}
	for adapter := range uint64(3) {
		for port := uint64(1); port <= 2; port++ {
			subnet.Targets = append(subnet.Targets,
				lab.Node{Name: fmt.Sprintf("t%dp%d", adapter, port), PortGUID: 0x0200_0000_0000_0a00 + adapter<<8 + 2*port})
		}
	}
	return subnet
}

func loginLine(node lab.Node) string {
	return "id_ext=" + fabricGUID + ",ioc_guid=" + fabricGUID + ",dgid=" + node.GID() + ",pkey=ffff,service_id=00000000013f15b3"
}

// listsExactly compares login lines in any order.
func listsExactly(result lab.Result, nodes ...lab.Node) error {
	var want []string
	for _, node := range nodes {
		want = append(want, loginLine(node))
	}
	got := strings.Fields(result.Stdout)
	slices.Sort(got)
	slices.Sort(want)
	if result.Status != 0 || !slices.Equal(got, want) {
		return fmt.Errorf("want the ports %v, got %v", nodes, result)
	}
	return nil
}

// A fabricRig is srptd on every target node of a fabric.
type fabricRig struct {
	*lab.Lab
	*lab.Fabric
	srptd *lab.Daemon
	bin   string // has srpdm under all its names
}

func startFabric(t *testing.T, capability lab.Capability, subnets ...lab.Subnet) *fabricRig {
	t.Helper()
	r := &fabricRig{Lab: hostLab(t)}
	r.Fabric = r.StartFabric(t, capability, subnets...)
	r.srptd = r.StartSrptd(t, "ram:1M", "--guid", fabricGUID, "--rdma", "iwarp")
	r.bin = r.Host.TempDir(t)
	r.Host.Run(t, `for name in srpdm ibsrpdm srp_daemon run_srp_daemon; do ln -s "$1" "$2/$name"; done`, r.Build(t, "rdmastor/srpdm"), r.bin)
	return r
}

// ours runs srpdm, under the name that starts the command, where Stock would.
func (r *fabricRig) ours(t *testing.T, command ...string) lab.Result {
	t.Helper()
	return r.Host.Try(t, `exec "$1/$2" -d sim:ini "${@:3}"`, append([]string{r.bin}, command...)...)
}

// awaitStock waits until the subnet manager knows of just these targets.
func (r *fabricRig) awaitStock(t *testing.T, nodes ...lab.Node) {
	t.Helper()
	r.Eventually(t, func() error { return listsExactly(r.Stock(t, "ibsrpdm", "-c"), nodes...) })
}

// An outcome is what a command did, apart from its diagnostics.
type outcome struct {
	status          int
	stdout, written string
}

func (r *fabricRig) outcome(t *testing.T, result lab.Result) outcome {
	t.Helper()
	return outcome{result.Status, result.Stdout, r.Host.Run(t, `cat "$1"; : >"$1"`, lab.FabricAddTarget)}
}

// matchesStock returns the outcome that both had.
func (r *fabricRig) matchesStock(t *testing.T, command ...string) outcome {
	t.Helper()
	want, result := r.outcome(t, r.Stock(t, command...)), r.ours(t, command...)
	if got := r.outcome(t, result); got != want {
		t.Errorf("%q:\n ours %+v\nstock %+v\n%s", command, got, want, result.Stderr)
	}
	return want
}

func TestDiscoveryOfSixPorts(t *testing.T) {
	targets := sixPorts().Targets
	r := startFabric(t, lab.Forged, sixPorts())
	r.awaitStock(t, targets...)

	t.Run("login_info", func(t *testing.T) {
		for _, node := range targets {
			if got, want := r.srptd.LoginInfo(t, node.Name+"-1"), loginLine(node)+",initiator_ext="+node.GID()[16:]+"\n"; got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	})
	t.Run("listings", func(t *testing.T) {
		for _, command := range [][]string{{"ibsrpdm", "-c"}, {"ibsrpdm", "stray", "-c"}, {"ibsrpdm"}, {"srp_daemon", "-o", "-f", "/dev/null"}} {
			if got := r.matchesStock(t, command...); strings.Count(got.stdout, "fe80") != len(targets) {
				t.Errorf("%q listed %+v", command, got)
			}
		}
		verbose, pid := strings.Fields("srp_daemon -o -v -n -R 30 -T 0 -f /dev/null"), regexp.MustCompile(`Current pid.*`)
		if got, want := r.ours(t, verbose...), r.Stock(t, verbose...); pid.ReplaceAllString(got.Stdout, "") != pid.ReplaceAllString(want.Stdout, "") {
			t.Errorf("%q:\n ours %v\nstock %v", verbose, got, want)
		}
		if got, want := r.ours(t, "srpdm"), r.Stock(t, "ibsrpdm"); got.Stdout != want.Stdout || got.Stderr != "" {
			t.Errorf("under its own name: %v", got)
		}
	})
	t.Run("a reader that leaves", func(t *testing.T) {
		if got := r.Host.Run(t, `"$1/ibsrpdm" -d sim:ini -c | head -n 1`, r.bin); strings.Count(got, "id_ext=") != 1 {
			t.Errorf("got %q", got)
		}
		r.Host.Run(t, unread+`unread "$1/srp_daemon" -d sim:ini -o -c -e -n -f /dev/null`, r.bin)
		if written := r.outcome(t, lab.Result{}).written; strings.Count(written, "id_ext=") != len(targets) {
			t.Errorf("connected only %q", written)
		}
	})
	t.Run("rules", func(t *testing.T) { testRules(t, r, targets) })
	t.Run("relink", func(t *testing.T) { testRelink(t, r, targets) })
}

// connectedHost makes the files by which ib_srp shows a connection.
const connectedHost = `
mkdir -p /sys/class/scsi_host/host7
cd /sys/class/scsi_host/host7
echo "0x$1" | tee id_ext >ioc_guid
echo 0x00000000013f15b3 >service_id
sed -E 's/..../&:/g; s/:$//' <<<"$2" | tee dgid >orig_dgid
echo "$3" >pkey
echo ibsim0 >local_ib_device
echo 1 >local_ib_port`

func testRules(t *testing.T, r *fabricRig, targets []lab.Node) {
	t.Helper()
	const refused = -1
	first, file := "dgid="+targets[0].GID(), r.Host.TempDir(t)+"/rules"
	only := "a " + first + "\nd\n"
	for _, c := range []struct {
		rules, flags string
		// connected is the P_Key of a connection to the first port, if there is one.
		connected string
		// logins counts those printed and those written.
		logins int
	}{
		{rules: only, flags: "-c", logins: 1},
		{rules: only, flags: "-c -n -l 5", logins: 1},
		{rules: only, flags: "-c -j ibsim0:1", logins: 1},
		{rules: "a " + first + ",max_sect=4096 queue_size=64\nd\n", flags: "-e -n -l 5", logins: 1},
		{rules: "a ch_count=2\n", flags: "-c -i ibsim0", logins: 6},
		{rules: "# not the first\n\nD " + first + "\n", flags: "-c", logins: 5},
		{rules: "a pkey=8001,pkey=ffff," + first + "\nd\n", flags: "-c", logins: 1},
		{rules: "d " + first + ",pkey=8001\n", flags: "-c", logins: 6},
		{rules: "A id_ext=" + fabricGUID + ",service_id=13f15b3 pkey=ffff\nd\n", flags: "-c", logins: 6},
		{rules: "d ioc_guid=" + fabricGUID + "\na\n", flags: "-c", logins: 0},
		{rules: "a " + first + ",queue_size=128,max_cmd_per_lun=32,max_sect=32768\nd\n", flags: "-R 30 -T 10 -t 7000 -ance -i ibsim0 -p 1", logins: 2},
		{rules: only, flags: "-c --sys -R 60s -T 5s -t 900ms -r 2x -l 5x -j ibsim0:1x stray", logins: 1},
		{rules: only, flags: "-cc --s -R -1 -T -1 -- -x", logins: 1},
		{rules: "a " + first + "\nd dgid=\n", flags: "-c", logins: 1},
		{rules: "a dgid=fe80000000000000" + targets[0].GID()[17:] + ",pkey=1ffff\nd\n", flags: "-c", logins: 1},
		{rules: "a dgid=fe80\nd\n", flags: "-c", logins: 0},
		{rules: "d queue_size=\n", flags: "-c", logins: refused},
		{rules: only, flags: "-R soon", logins: refused},
		{rules: only, flags: "-T soon", logins: refused},
		{rules: "d max_sect=1\n", flags: "-c", logins: refused},
		{rules: "a bogus=1\n", flags: "-c", logins: refused},
		{rules: "a pkey=0xffff\n", flags: "-c", logins: refused},
		{rules: "allow\n", flags: "-c", logins: refused},
		{rules: only, flags: "-l 9", logins: refused},
		{rules: only, flags: "-c", connected: "0xffff", logins: 0},
		{rules: only, flags: "-c -a -e", connected: "0xffff", logins: 1},
		{rules: only, flags: "-c", connected: "0x8001", logins: 1},
		{rules: only, flags: "-c -e", connected: "0x8001", logins: 0},
	} {
		r.Host.WriteFile(t, file, []byte(c.rules))
		if c.connected != "" {
			r.Host.Run(t, connectedHost, fabricGUID, targets[0].GID(), c.connected)
		}
		got := r.matchesStock(t, append([]string{"srp_daemon", "-o", "-f", file}, strings.Fields(c.flags)...)...)
		if (got.status != 0) != (c.logins == refused) || strings.Count(got.stdout+got.written, "id_ext=") != max(c.logins, 0) {
			t.Errorf("%+v gave %+v", c, got)
		}
		r.Host.Run(t, "rm -rf /sys/class/scsi_host/host7")
	}

	// Stock refuses this file, but its meaning is plain.
	r.Host.WriteFile(t, file, []byte("\ufeff \r\na dgid="+strings.ToUpper(targets[0].GID())+"\r\nd"))
	if err := listsExactly(r.ours(t, "srp_daemon", "-o", "-c", "-f", file), targets[0]); err != nil {
		t.Error(err)
	}
}

// testRelink turns the periodic scans off, so that only a change can prompt one.
func testRelink(t *testing.T, r *fabricRig, targets []lab.Node) {
	t.Helper()
	daemon := r.Host.Start(t, `exec "$1/run_srp_daemon" -d sim:ini -V -f /dev/null -T 0 -t 7000 -ance -i ibsim0 -p 1`, r.bin)
	const connected = `grep -q "$2" "$1"`
	for _, node := range targets {
		daemon.Until(t, connected, lab.FabricAddTarget, node.GID())
	}
	r.Unlink(t, targets[0])
	r.awaitStock(t, targets[1:]...)
	r.Host.Run(t, `: >"$1"`, lab.FabricAddTarget)
	r.srptd.Until(t, `[[ ! -e $1/ports/$2-1 ]]`, r.srptd.StateDir, targets[0].Name)

	r.Relink(t, targets[0])
	daemon.Until(t, connected, lab.FabricAddTarget, targets[0].GID())
	r.srptd.LoginInfo(t, targets[0].Name+"-1")
	daemon.Signal(syscall.SIGTERM)
	daemon.Wait(t)
}

func TestDiscoveryWithTheBitClear(t *testing.T) {
	subnet := sixPorts()
	r := startFabric(t, lab.Clear, subnet)
	if err := listsExactly(r.ours(t, "srpdm", "--probe", "-c"), subnet.Targets...); err != nil {
		t.Errorf("--probe: %v", err)
	}
	if got := r.matchesStock(t, "ibsrpdm", "-c"); got != (outcome{}) {
		t.Errorf("stock gave %+v", got)
	}
	if got := r.ours(t, "srpdm"); got != (lab.Result{}) {
		t.Errorf("in a pipe: %v", got)
	}
	if got := r.Host.Run(t, `script -qec "$1/srpdm -d sim:ini" /dev/null`, r.bin); !strings.Contains(got, "found no") || !strings.Contains(got, "--probe") {
		t.Errorf("on a terminal: %q", got)
	}
	if log := r.srptd.Output(); strings.Count(log, "srpdm --probe") != 1 {
		t.Errorf("srptd should explain the bit once:\n%s", log)
	}
}

func TestDiscoveryOnTwoSubnets(t *testing.T) {
	near, far := sixPorts(), lab.Subnet{Initiator: lab.Node{Name: "ini2", PortGUID: 0x0200_0000_0000_0201}}
	near.Targets, far.Targets = near.Targets[:2], near.Targets[2:4]
	r := startFabric(t, lab.Forged, near, far)
	r.awaitStock(t, near.Targets...)
	r.Eventually(t, func() error {
		return listsExactly(r.ours(t, "srpdm", "-c", "-d", "sim:ini2", "--all-ports"), slices.Concat(near.Targets, far.Targets)...)
	})
}

func TestSrpdmAttachesOnce(t *testing.T) {
	l := rxeLab(t)
	const port = lab.GuestIP + ":5555"
	srptd := l.Guest.StartDaemon(t, "srptd", "ram:8M", "--listen", port, "--allow", "any", "--rdma", "verbs")
	line, srpdm := srptd.LoginInfo(t, port), l.Build(t, "rdmastor/srpdm")
	l.Guest.Run(t, "modprobe ib_srp")
	for range 3 {
		l.Guest.Run(t, `printf %s "$2" | "$1"`, srpdm, line)
	}
	hosts := l.AdoptSRPHosts(t)
	if sessions := srptd.SRPStatus(t).Sessions; len(hosts) != 1 || len(sessions) != 1 {
		t.Fatalf("%d SCSI hosts, and the sessions %+v", len(hosts), sessions)
	}
	if size := l.Guest.Run(t, `blockdev --getsize64 "$1"`, hosts[0].Disks(t, 1)[0]); size != "8388608\n" {
		t.Errorf("the disk has %q bytes", size)
	}
	l.CheckSRPHealthy(t)
}
