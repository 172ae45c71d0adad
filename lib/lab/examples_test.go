package lab_test

// The examples that open each page, run as they stand. Only the names of
// devices and hosts are replaced, and long measurements cut short.

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"rdmastor/lab"
)

var exampleTests = map[string]func(*testing.T, string){
	"ibstat.8": ibstatExamples, "iscsiadm.8": iscsiadmExamples, "iscsid.8": iscsidExamples, "iserd.8": iserdExamples,
	"sdpperf.1": sdpperfExamples, "srpdm.8": srpdmExamples, "srptd.8": srptdExamples,
	"rdmastor-troubleshooting.7": troubleshootingExamples, "rdmastor.7": makeExamples, "rdmastor-performance.7": makeExamples,
	"rdmastor-recipes.7": recipeExamples, "iserd-cli.8": cliExamples,
	"rdmastor-config.5": configExamples, "rdmastor-state.5": stateExamples, "rdmastor-scsi.7": scsiExamples, "rdmastor-limits.7": limitsExamples,
	"rdmastor-ceph.7": cephExamples, "rdmastor-upgrading.7": upgradingExamples,
}

func TestExamples(t *testing.T) {
	for _, file := range must(filepath.Glob(manualDir + "/*.md"))(t) {
		page := strings.TrimSuffix(filepath.Base(file), ".md")
		t.Run(page, func(t *testing.T) {
			if exampleTests[page] == nil {
				t.Fatal("no test runs this page's examples")
			}
			exampleTests[page](t, page)
		})
	}
}

// A terminal runs examples on one machine, with the tools in its PATH.
type terminal struct {
	*lab.Machine
	prelude string
}

func openTerminal(t *testing.T, l *lab.Lab, m *lab.Machine, tools ...string) terminal {
	t.Helper()
	// The mounts are the lab's own, and keep the examples off this machine's files.
	const private = `for dir in /srv /etc/rtslib-fb-target; do [[ ! -d $dir ]] || "$@" $dir; done`
	m.Run(t, private, "mount", "-t", "tmpfs", "tmpfs")
	t.Cleanup(func() { m.Run(t, private+"; rm -rf /run/iserd /run/srptd", "umount") })
	return terminal{m, toolPath(t, l, m, tools...) + "cd /srv\ntrap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"}
}

// shows runs a script whose output must match each pattern.
func (term terminal) shows(t *testing.T, script string, patterns ...string) string {
	t.Helper()
	output := term.Run(t, term.prelude+script)
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(output) {
			t.Errorf("want %q from\n%s\nwhich printed\n%s", pattern, script, output)
		}
	}
	return output
}

// leave starts a script that stays in the foreground, and returns once the condition holds.
func (term terminal) leave(t *testing.T, script, condition string) (interrupt func()) {
	t.Helper()
	p := term.Start(t, term.prelude+"trap : TERM\n"+script)
	interrupt = func() {
		p.Signal(syscall.SIGTERM)
		p.Wait(t)
	}
	t.Cleanup(interrupt)
	p.Until(t, condition)
	return interrupt
}

const (
	iserdRuns = "grep -qx running /run/iserd/state"
	srptdRuns = "grep -qx running /run/srptd/state"
	// The volume of the examples.
	volume, makeVolume = "/srv/volume", "truncate -s 8M /srv/volume\n"
)

func iserdExamples(t *testing.T, page string) {
	l := siwLab(t)
	e := examplesOf(t, page, "/dev/vg0/data", volume, "iqn.2026-01.com.example:host1", lab.GuestInitiator, "disconnect 3", "disconnect $(ls /run/iserd/sessions)")
	target := openTerminal(t, l, l.Host, "iserd", "iscsiadm")

	stop := target.leave(t, e.take("ram:1G"), iserdRuns)
	target.shows(t, e.take("-o info"), "1073741824", `state\trunning`)
	stop()

	stop = target.leave(t, makeVolume+e.take("--allow"), iserdRuns)
	initiator := l.OpenISCSI(t).Guest
	defer initiator.Try(t, "iscsiadm -m node --logout")
	initiator.Run(t, e.take("--login"))
	initiator.Until(t, `grep -qx $((100 << 21)) /sys/block/sd*/size`)
	target.shows(t, e.take("iserd reload")+"cat /run/iserd/stores/disk0/size", "214748364800")
	first := target.Until(t, "ls /run/iserd/sessions | grep .")
	target.shows(t, e.take("last_errors"))
	target.Until(t, `now=$(ls /run/iserd/sessions); [[ $now && $now != $(echo $1) ]]`, first)
	initiator.Until(t, "grep -x LOGGED_IN /sys/class/iscsi_session/*/state")
	initiator.Run(t, "iscsiadm -m node --logout")
	stop()

	target.WriteFile(t, "/etc/rtslib-fb-target/saveconfig.json", []byte(codeBlocks(t, "rdmastor-config.5", "## EXAMPLES")[0]))
	target.leave(t, e.take("iserd check"), iserdRuns)
	target.shows(t, "iscsiadm -m io -o info --initiator-name iqn.2026-01.com.example:host1 iser://192.0.2.1/iqn.2026-01.com.example:store/0", "1073741824")
}

func configExamples(t *testing.T, page string) {
	lab.Install(t, "python3-rtslib-fb") // for its folder in /etc, which the terminal hides
	l, e := hostLab(t), examplesOf(t, page, lab.HostIP, "127.0.0.1")
	target := openTerminal(t, l, l.Host, "iserd", "iscsiadm")
	const (
		file  = "/etc/rtslib-fb-target/saveconfig.json"
		write = "echo data | iscsiadm -m io -o write --initiator-name iqn.2026-01.com.example:host1 iser://127.0.0.1/iqn.2026-01.com.example:store/0\n"
	)
	config := e.take("storage_objects")
	target.WriteFile(t, file, []byte(config))
	target.leave(t, "iserd --data-dir /srv/data", iserdRuns)
	target.shows(t, write)
	target.WriteFile(t, file, []byte(regexp.MustCompile(`"mapped_luns".*`).ReplaceAllLiteralString(config, e.take("write_protect"))))
	target.shows(t, strings.ReplaceAll(e.take("iserd reload"), "iserd check", "iserd check --data-dir /srv/data")+mustFail(write), "(?i)write.protect")
}

func stateExamples(t *testing.T, page string) {
	l, e := hostLab(t), examplesOf(t, page)
	root := openTerminal(t, l, l.Host, "iserd")
	root.leave(t, "iserd ram:1M --data-dir /srv/data", iserdRuns)
	root.shows(t, e.take("stores/"), "disk0/state:ready")
	root.shows(t, e.take("control"), "^ok\n$")

	metrics := root.shows(t, "cat /run/iserd/metrics.prom")
	for _, family := range regexp.MustCompile(`(?m)^# TYPE iserd_(\S+)`).FindAllStringSubmatch(metrics, -1) {
		ending := regexp.MustCompile(`^(store|host|session)_`).ReplaceAllString(family[1], "")
		if !regexp.MustCompile(`\*\*(iserd_` + family[1] + `|` + ending + `)\*\*`).MatchString(readPage(t, page)) {
			t.Errorf("the page lacks the metric iserd_%s", family[1])
		}
	}
	for name := range strings.FieldsSeq(root.shows(t, "ls /run/iserd /run/iserd/stores/disk0 | grep -v :")) {
		if !regexp.MustCompile(`\*\*` + name + `/?\*\*`).MatchString(readPage(t, page)) {
			t.Errorf("the page lacks the file %s", name)
		}
	}
}

func scsiExamples(t *testing.T, page string) {
	l, e := hostLab(t), examplesOf(t, page)
	root := openTerminal(t, l, l.Host, "iserd", "iscsiadm")
	root.leave(t, "iserd ram:1M --name iqn.2026-01.com.example:demo --data-dir /srv/data", iserdRuns)
	root.shows(t, e.take("-o info"), "RDMASTOR", "1048576")
	root.shows(t, e.take("clear-reservations"), `store\tdisk0\tready`)
}

func cephExamples(t *testing.T, page string) {
	needFull(t, "TestCephOnTheHost covers the same")
	l, e := hostLab(t), examplesOf(t, page)
	root := openTerminal(t, l, l.StartCeph(t).Admin, "iserd", "srptd")
	const ready = "grep -qx ready /run/%s/stores/disk0/state"
	root.leave(t, e.take("rbd create"), fmt.Sprintf(ready, "iserd"))()
	iserd, srptd, _ := strings.Cut(e.take("--gateway"), "\n")
	root.leave(t, iserd, fmt.Sprintf(ready, "iserd"))
	root.leave(t, srptd, fmt.Sprintf(ready, "srptd")+"; grep -q srptd /run/iserd/gateways")
	root.shows(t, e.take("rbd resize"), `gateway\trbd\t1\tself`, `gateway\trbd\t2\tup`)
	root.Until(t, "grep -x $((20 << 30)) /run/srptd/stores/disk0/size")
}

func limitsExamples(t *testing.T, page string) {
	l, e := hostLab(t), examplesOf(t, page)
	root := openTerminal(t, l, l.Host, "iserd")
	root.leave(t, e.take("--max-connections"), iserdRuns)
	root.shows(t, e.take("buffer_bytes"), "(?m)^iserd_sessions 0$", `(?m)^iserd_buffer_bytes \d+$`)
}

func upgradingExamples(t *testing.T, page string) {
	lab.Install(t, "python3-rtslib-fb") // for its directory in /etc, which the terminal hides
	l, e := hostLab(t), examplesOf(t, page)
	root := openTerminal(t, l, l.Host, "iserd")
	root.leave(t, "iserd --start-empty --config /etc/rtslib-fb-target/saveconfig.json --data-dir /srv/data", iserdRuns)
	root.shows(t, "iserd cli saveconfig\n"+e.take("iserd check")+e.take("iserd restart")+"iserd status", "(?m)^configuration ", `(?m)^state\trunning$`)
}

func cliExamples(t *testing.T, page string) {
	lab.Install(t, "python3-rtslib-fb") // for its folder in /etc, which the terminal hides
	l, e := hostLab(t), examplesOf(t, page)
	target := openTerminal(t, l, l.Host, "iserd", "iscsiadm")
	target.leave(t, "iserd --start-empty --config /etc/rtslib-fb-target/saveconfig.json --data-dir /srv/data", iserdRuns)
	const info = "iscsiadm -m io -o info --initiator-name iqn.2026-01.com.example:host1 " +
		"iser://host1%choose-a-secret@127.0.0.1/iqn.2026-01.com.example:store/0"
	target.shows(t, e.take("<<'EOF'")+info, "10737418240")
	target.shows(t, e.take("resize")+info+"; cat /etc/rtslib-fb-target/saveconfig.json", "o- lun0", `(?s)21474836480.*"size": 21474836480`)
}

func iscsiadmExamples(t *testing.T, page string) {
	const name = "iqn.2026-01.com.example:disks"
	lab.Install(t, "zstd")
	l, e := siwLab(t), examplesOf(t, page)
	l.Host.StartDaemon(t, "iserd", "ram:1G", "--listen", lab.HostIP, "--name", name, "--allow", "any")

	kernel := terminal{l.Initiator(t, lab.Ours).Guest, "T=" + name + "\n"}
	defer kernel.Try(t, "iscsiadm -m node --logout")
	kernel.shows(t, e.take("-P 3"), "Attached scsi disk sd", "Logout of .* successful")
	kernel.shows(t, e.take("--loginall")+"iscsiadm -m node --logout", "Login to .* successful")
	kernel.shows(t, e.take("-o new -o delete")+"iscsiadm -m node -T $T", "username = host1")
	kernel.shows(t, e.take("-I iser")+"iscsiadm -m session; iscsiadm -m node --logout", `(?m)^iser: `)
	kernel.shows(t, e.take("jq"), "(?m)^"+name+"$")

	user := openTerminal(t, l, l.Host, "iscsiadm")
	user.shows(t, e.take("URL="), "192.0.2.1:3260,1 "+name, "1073741824")
	user.prelude += "URL=iser://192.0.2.1/" + name + "/0\n"
	user.shows(t, `printf '\x55\xaa' | iscsiadm -m io -o write --offset 510 $URL`+"\n"+e.take("zstd")+e.take("od -t"), "0000000 55 aa")
	user.shows(t, strings.ReplaceAll(e.take("bench"), "bench", "bench --time 0.2"), "(?s)IOPS.*IOPS")
	user.shows(t, strings.ReplaceAll(e.take("--compare"), "bench", "bench --time 5ms"), "(?s)1 MiB +32 TCP.*iSER on software iWARP is ")
}

func iscsidExamples(t *testing.T, page string) {
	l, e := siwLab(t), examplesOf(t, page)
	l.Host.StartDaemon(t, "iserd", "ram:1M", "--listen", lab.HostIP, "--name", targetName, "--allow", "any")
	stock := l.OpenISCSI(t)
	session := stock.Login(t, lab.TCP, lab.Target{Portal: lab.HostIP + ":3260", Name: targetName})
	root := terminal{Machine: l.Guest.With(t, lab.Ours)}

	// There is no systemd here, so the test stops the stock daemon.
	stock.Kill(t)
	root.shows(t, "systemctl() { :; }\n"+e.take("systemctl stop")+"iscsiadm -m session -P 1", "Internal iscsid Session State: NO CHANGE")
	stop := root.leave(t, e.take("iscsid -f"), `pgrep -fx 'iscsid -f -d 1' && grep -q ISCSIADM /proc/net/unix`)
	session.CheckHealthy(t)
	stop()
	stock.Switch(t, lab.Ours)
}

func srptdExamples(t *testing.T, page string) {
	e := examplesOf(t, page, "/dev/vg0/data", volume)
	t.Run("software iWARP", func(t *testing.T) {
		l := siwLab(t)
		target, initiator := openTerminal(t, l, l.Host, "srptd"), openTerminal(t, l, l.Guest)
		target.leave(t, makeVolume+e.take("--allow"), srptdRuns)
		initiator.WriteFile(t, "/srv/login_info", []byte(target.shows(t, e.take("cat /run/srptd/ports"), "dest=192.0.2.1:5555")))
		for _, script := range []string{"rdma link delete siw0\n" + e.take("rdma link add"), e.take("max_sect")} {
			t.Run("login", func(t *testing.T) {
				initiator.shows(t, script)
				disks := l.AdoptSRPHosts(t)[0].Disks(t, 2)
				initiator.shows(t, "blockdev --getsize64 "+disks[0], "107374182400")
			})
		}
		target.shows(t, `echo this is not a login request >/dev/tcp/192.0.2.1/5555; until [[ -s /run/srptd/last_errors ]]; do sleep 0.1; done`)
		target.shows(t, e.take("last_errors"), "192.0.2.1")
	})
	t.Run("after ib_srpt", func(t *testing.T) {
		l := rxeLab(t)
		target := openTerminal(t, l, l.Guest, "srptd")
		device := strings.TrimSpace(target.Run(t, makeVolume+"modprobe -a loop ib_srpt; losetup --find --show "+volume))
		t.Cleanup(func() { target.Run(t, `losetup --detach "$1"`, device) })
		config := strings.NewReplacer("/dev/vg0/data", device, "fe800000000000000002c90300001679", l.PortGID(t)).Replace(codeBlocks(t, page, "## CONFIGURATION")[0])
		target.WriteFile(t, "/etc/rtslib-fb-target/saveconfig.json", []byte(config))
		target.leave(t, e.take("--guid"), srptdRuns)
		target.Until(t, `guid=$(</sys/module/ib_srpt/parameters/srpt_service_guid); grep "id_ext=${guid#0x}," /run/srptd/ports/*/login_info`)
	})
}

func srpdmExamples(t *testing.T, page string) {
	e := examplesOf(t, page, "srpdm -c", "srpdm -d sim:ini -c", "srpdm --explain", "srpdm -d sim:ini --explain", "-i mlx5_0 -p 1", "-d sim:ini")
	t.Run("InfiniBand", func(t *testing.T) {
		subnet := sixPorts()
		r := startFabric(t, lab.Forged, subnet)
		r.awaitStock(t, subnet.Targets...)
		root, last := openTerminal(t, r.Lab, r.Host, "srpdm"), subnet.Targets[len(subnet.Targets)-1]
		root.shows(t, e.take("--all-ports"), loginLine(last))
		root.shows(t, e.take("--explain"), "listed: ", last.GID()[16:]+subnet.Initiator.GID()[16:])
		root.leave(t, e.take("srp_daemon"), "grep -q initiator_ext= "+lab.FabricAddTarget)
	})
	t.Run("iWARP", func(t *testing.T) {
		l := siwLab(t)
		line := l.Host.StartDaemon(t, "srptd", "ram:1M", "--listen", lab.HostIP, "--allow", "any").LoginInfo(t, lab.HostIP+":5555")
		attach := "ssh() { printf %s '" + line + "'; }\n" + e.take("ssh")
		openTerminal(t, l, l.Guest, "srpdm").shows(t, "modprobe ib_srp\n"+attach+attach)
		if hosts := l.AdoptSRPHosts(t); len(hosts) != 1 {
			t.Errorf("%d SRP hosts, want 1", len(hosts))
		}
	})
}

// useAdapters gives the host the adapters of ibstatTree.
func useAdapters(t *testing.T, l *lab.Lab) {
	t.Helper()
	class := l.TempDir(t)
	ibstatTree(t, class)
	l.Host.Run(t, `mount --bind "$1" /sys/class`, class)
	t.Cleanup(func() { l.Host.Run(t, "umount /sys/class") })
}

// mustFail runs an example that is to find a fault.
func mustFail(script string) string { return "if (\n" + script + ") 2>&1; then false; fi" }

func ibstatExamples(t *testing.T, page string) {
	lab.Install(t, "jq")
	l, e := hostLab(t), examplesOf(t, page, "mlx5_0", "hca_2")
	useAdapters(t, l)
	user := openTerminal(t, l, l.Host, "ibstat")
	user.shows(t, e.take("--all"), "'hca_2'", "'iw0'")
	user.shows(t, mustFail(e.take("--check")), "40 Gb")
	user.shows(t, e.take("jq"), "(?m)^0xf200000000000001$")
}

// briefly shortens measurements, unless the long tests were asked for.
const briefly = `
sdpperf() {
	case $1 in
	sweep) command sdpperf "$@" --sizes 1K,256K --repeats 1 -l 0.05 ;;
	stream | rr) command sdpperf "$@" -l 0.2 ;;
	esac
}
`

func sdpperfExamples(t *testing.T, page string) {
	lab.Install(t, "iperf3")
	l, e := siwLab(t), examplesOf(t, page, "--client 127.0.0.1", "--client 127.0.0.1 --time 1 2>&1")
	near, far := openTerminal(t, l, l.Host, "sdpperf"), openTerminal(t, l, l.Guest, "sdpperf")
	near.shows(t, e.take("iperf3"), "receiver", ":5201: SDP on ")
	near.shows(t, e.take("/etc/services")+"wait $!; cmp copy /etc/services")
	near.leave(t, e.take("sdpperf serve"), `ss -Hltn 'sport = :12866' | grep -q .`)
	if !lab.Full() {
		near.prelude += briefly
		far.prelude += briefly
	}
	near.shows(t, e.take("sweep.png")+"head -c 4 sweep.png | tail -c 3", "(?s)MiB/s.*\tzcopy\t.*PNG$")
	far.shows(t, e.take("link.svg")+"cat link.tsv; grep -o '<svg' link.svg", "(?s)MiB/s.*\tzcopy\t.*<svg")
}

func troubleshootingExamples(t *testing.T, page string) {
	lab.Install(t, "tshark")
	subnet := sixPorts()
	r, e := startFabric(t, lab.Clear, subnet), examplesOf(t, page, "srpdm --explain", "srpdm -d sim:ini --explain")
	root := openTerminal(t, r.Lab, r.Host, "iserd", "iscsiadm", "ibstat", "srpdm")
	root.leave(t, "iserd ram:1M --name "+targetName+" --allow "+lab.GuestInitiator, iserdRuns)
	root.shows(t, e.take("trace on"))
	root.shows(t, mustFail("iscsiadm -m io -o info iser://127.0.0.1/"+targetName+"/0\n"))
	root.Until(t, "[[ -s /run/iserd/last_errors ]]")
	root.shows(t, e.take("tshark"), `Login Response \(Authori[sz]ation failure\)`)
	root.shows(t, e.take("iserd status"), `state\trunning`, "is not listed")
	root.shows(t, "set +e; exec 2>&1\n"+e.take("ibstat --check"), "no RDMA device", "skipped: it does not advertise")
}

// makeExamples only asks make for its plan, since these are the commands that run the tests.
func makeExamples(t *testing.T, page string) {
	lab.Install(t, "make")
	e := examplesOf(t, page)
	for len(e.unused) > 0 {
		script := e.take("make ")
		if plan := onThisMachine(t, "../..", `make() { command make --dry-run "$@"; }`+"\n"+script); !strings.Contains(plan, "lib/lab") {
			t.Errorf("%s would run\n%s", script, plan)
		}
	}
}
