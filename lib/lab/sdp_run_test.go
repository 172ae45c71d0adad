package lab_test

import (
	"crypto/rand"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"rdmastor/lab"
)

// An sdpRig runs programs under sdpperf run, as a user with no privileges.
type sdpRig struct {
	*lab.Machine
	// prelude defines $sdpperf, $run, $echo and $server, and enters a directory that holds the file "sent".
	prelude string
}

func newSDPRig(t *testing.T, l *lab.Lab, m *lab.Machine, server string) sdpRig {
	t.Helper()
	if lab.OldKernel() && m == l.Guest {
		t.Skip("sdpperf run needs Linux 5.19")
	}
	sdpperf := l.Build(t, "rdmastor/sdpperf")
	t.Setenv("CGO_ENABLED", "0")
	echo, dir := l.Build(t, "rdmastor/lab/internal/sdpecho"), m.TempDir(t)
	sent := make([]byte, 1<<20)
	_, _ = rand.Read(sent)
	m.WriteFile(t, dir+"/sent", sent)
	m.Run(t, `chmod -R a+rwX "$1"; [[ $(ldd "$2" 2>&1) == *"not a dynamic"* ]]`, dir, echo)
	return sdpRig{m, "cd " + dir + "; echo=" + echo + "; server=" + server + "; sdpperf=" + sdpperf +
		"; run='setpriv --reuid 65534 --regid 65534 --clear-groups " + sdpperf + " run -v'\n"}
}

func (r sdpRig) run(t *testing.T, script string) string {
	t.Helper()
	return r.Run(t, r.prelude+script)
}

func (r sdpRig) serve(t *testing.T, program string) *lab.Process {
	t.Helper()
	p := r.Start(t, r.prelude+"exec $run -- "+program)
	if p.WaitOutput(t, ": listen on "); !strings.Contains(p.Output(), ": TCP, and SDP on ") {
		t.Fatal("the server does not listen for SDP")
	}
	return p
}

const supervisors = `pgrep -f '^[^ ]*sdpperf run-supervisor$'`

// The programs make this many connections: iperf3 two, curl two and sdpecho one.
const programConnections = 5

func (r sdpRig) runPrograms(t *testing.T, way string) {
	for name, c := range map[string]struct{ server, client string }{
		"iperf3": {
			"iperf3 --server --port 7001 --file sent",
			"$run -- iperf3 --client $server --port 7001 --reverse --bytes 512K --length 64K --file iperf3.out; cmp -n 512K sent iperf3.out",
		},
		"curl and a forking server": {
			"busybox httpd -f -p 7002",
			"$run -- curl -qsS --noproxy '*' -o 1.out -o 2.out http://$server:7002/sent{,}; cmp sent 1.out; cmp sent 2.out",
		},
		"static Go": {"$echo :7003", "$run -- $echo $server:7003 1 1000000"},
	} {
		t.Run(name, func(t *testing.T) {
			server := r.serve(t, c.server)
			if log := r.run(t, "{ "+c.client+"; } 2>&1 | cat"); !strings.Contains(log, way) || strings.Contains(log, ": TCP") {
				t.Fatalf("want only %q from the client, which printed\n%s", way, log)
			}
			server.WaitOutput(t, ": accept from ")
		})
	}
	r.Until(t, "! "+supervisors)
}

// record captures the start of each packet while run runs, and returns a way to count frames by a display filter.
func (r sdpRig) record(t *testing.T, l *lab.Lab, device string, run func()) (count func(filter string) int) {
	const marker = "end of the capture"
	tcpdump := r.Start(t, r.prelude+`exec tcpdump -i "$1" --immediate-mode -U -s 400 -B 32768 -w - portrange 7001-7003 or udp port 4791 >capture`, device)
	tcpdump.WaitOutput(t, "listening on")
	run()
	tcpdump.Until(t, r.prelude+`echo "$1" >/dev/udp/$server/7001; grep -qF "$1" capture`, marker)
	tcpdump.Signal(syscall.SIGINT)
	tcpdump.Wait(t)
	file := l.TempDir(t) + "/capture"
	r.run(t, "cp capture "+file)
	return func(filter string) int {
		return strings.Count(l.Host.Run(t, tshark+`-o tcp.try_heuristic_first:TRUE -Y "$2"`, file, filter), "\n")
	}
}

// sdpHello matches a Hello's header: message 0, 32 buffers, 32 bytes, and no sequence numbers yet.
const sdpHello = "frame contains 00:00:00:20:00:00:00:20:00:00:00:00:00:00:00:00"

func TestRunOnSoftwareIWARP(t *testing.T) {
	lab.Install(t, "iperf3", "curl", "busybox-static", "tcpdump", "tshark")
	l := hostLab(t)
	r := newSDPRig(t, l, l.Host, "127.0.0.7")
	count := r.record(t, l, "lo", func() { r.runPrograms(t, "SDP on software iWARP") })
	if all, hellos := count("tcp.flags == 2 && ip.dst == 127.0.0.7"), count(mpaRequest+" && "+sdpHello); all != programConnections || hellos != all {
		t.Errorf("of %d connections, %d began with SDP's Hello; want %d", all, hellos, programConnections)
	}

	server := r.serve(t, "busybox httpd -f -p 7002")
	r.run(t, "curl -qsS --noproxy '*' http://$server:7002/sent | cmp - sent")
	server.WaitOutput(t, ":7002: TCP")
}

// cableToItself joins two rxe devices by a veth pair. Between addresses of one device, no packet would leave the driver.
const cableToItself = `
ip link add sdp1 type veth peer name sdp2
for n in 1 2; do
	ip addr add 203.0.113.$n/24 dev sdp$n
	sysctl -qw net.ipv4.conf.sdp$n.{accept_local=1,rp_filter=0} net.ipv6.conf.sdp$n.disable_ipv6=1
	ip link set sdp$n up
	rdma link add rxe$n type rxe netdev sdp$n
done
for n in 1 2; do
	ip route add 203.0.113.$((3 - n)) dev sdp$n src 203.0.113.$n table 100
done
ip rule add pref 1 iif lo lookup 100
ip rule add pref 2 lookup local
ip rule del pref 0`

const unplugCable = `
ip rule add pref 0 lookup local protocol kernel
ip rule del pref 1
ip rule del pref 2
rdma link delete rxe1
rdma link delete rxe2
ip link delete sdp1`

func TestRunOnRXE(t *testing.T) {
	l := rxeLab(t)
	r := newSDPRig(t, l, l.Guest, lab.GuestIP)
	r.serve(t, "$echo :7003")
	if log := r.run(t, "$run -- $echo $server:7003 1 1000000 2>&1 | cat"); !strings.Contains(log, "SDP on rxe0") {
		t.Errorf("the client printed\n%s", log)
	}
}

// A client with the rule sdp sends no UDP query, so it makes the port check only once the server has rejected it.
func TestRunWithTheRuleSDPOnRXE(t *testing.T) {
	l := rxeLab(t)
	r := newSDPRig(t, l, l.Guest, lab.GuestIP)
	r.serve(t, "$echo :7003")
	if log := r.run(t, "echo 'use sdp client * *:*' >rules; $run --rules rules -- $echo $server:7003 1 1000 2>&1 | cat"); !strings.Contains(log, "SDP on rxe0") {
		t.Errorf("the client printed\n%s", log)
	}
}

// Another user owns the RDMA port and the UDP port that correspond to a plain server's TCP port.
func TestRunIgnoresAnotherUsersOffer(t *testing.T) {
	l := rxeLab(t)
	for name, server := range map[string]string{"local client": lab.GuestIP, "client across a link": "203.0.113.2"} {
		t.Run(name, func(t *testing.T) {
			r := newSDPRig(t, l, l.Guest, server)
			if server != lab.GuestIP {
				r.Run(t, cableToItself)
				t.Cleanup(func() { r.Run(t, unplugCable) })
			}
			const asOtherUser = "exec setpriv --reuid 65533 --regid 65533 --clear-groups "
			r.Start(t, r.prelude+"exec $echo $server:7003")
			r.Start(t, r.prelude+asOtherUser+"$echo offer $server:$((61440 + 7003 % 4096))").WaitOutput(t, "listening on")
			r.Start(t, r.prelude+asOtherUser+"$sdpperf relay --rdma verbs sdp:$server:7003 - <sent").WaitOutput(t, "listening on")
			r.Until(t, "ss -Hltn sport = 7003 | grep -q .")
			if log := r.run(t, "$run -- $echo $server:7003 1 1000 2>&1 | cat"); !strings.Contains(log, "did not confirm the offer") || strings.Contains(log, "SDP on") {
				t.Errorf("expected a fallback to TCP, but the client printed\n%.1000q", log)
			}
		})
	}
}

func TestRunProgramsOnRXE(t *testing.T) {
	if !lab.Full() {
		t.Skip("only in make test-full")
	}
	lab.Install(t, "tshark")
	l := rxeLab(t)
	r := newSDPRig(t, l, l.Guest, "203.0.113.2")
	r.Run(t, cableToItself)
	t.Cleanup(func() { r.Run(t, unplugCable) })
	count := r.record(t, l, "sdp1", func() { r.runPrograms(t, " (rdmacore)") })
	// A request may be repeated.
	tcp := count(`tcp.len > 0 && !(frame contains "SDP Port Re")`)
	if hellos := count("infiniband.cm.req && " + sdpHello); tcp != 0 || hellos < programConnections {
		t.Errorf("the cable carried %d TCP segments with data other than port checks, and %d of SDP's Hellos; expected 0 and %d", tcp, hellos, programConnections)
	}
}

// TestRunOnTheGuestsKernel runs the supervisor's own tests there too, since they depend on the kernel's ways.
func TestRunOnTheGuestsKernel(t *testing.T) {
	if !lab.Full() {
		t.Skip("only in make test-full")
	}
	l := rxeLab(t)
	if lab.OldKernel() {
		if result := l.Guest.Try(t, `"$1" run -- true`, l.Build(t, "rdmastor/sdpperf")); result.Status != 1 || !strings.Contains(result.Stderr, "needs Linux 5.19") {
			t.Errorf("want a refusal, got %v", result)
		}
		return
	}
	l.Guest.Run(t, `"$1" -test.timeout 5m`, l.BuildTest(t, "rdmastor/sdpperf/internal/divert"))

	// Under Ubuntu's setting, the first process has SDP, and its child has TCP and a warning.
	r := newSDPRig(t, l, l.Guest, "127.0.0.7")
	before := strings.TrimSpace(r.Run(t, "sysctl -n kernel.yama.ptrace_scope; sysctl -qw kernel.yama.ptrace_scope=1"))
	defer r.Run(t, "sysctl -qw kernel.yama.ptrace_scope=$1", before)
	server := r.serve(t, "$echo :7003")
	if log := r.run(t, `$run -- sh -c "$echo $server:7003 1 1; exec $echo $server:7003 1 1" 2>&1 | cat`); !strings.Contains(log, "ptrace_scope") || strings.Count(log, ": SDP on ") != 1 {
		t.Errorf("want a warning and one connection by SDP, got\n%s", log)
	}
	server.WaitOutput(t, "127.0.0.7:7003: TCP")
}

func TestRunLeavesNothingBehind(t *testing.T) {
	l := hostLab(t)
	r := newSDPRig(t, l, l.Host, "127.0.0.7")
	r.Until(t, "! "+supervisors)
	const sockets = `ss -Hatun exclude time-wait | wc -l`
	socketsBefore := r.Run(t, sockets)
	server := r.serve(t, "$echo :7003")
	supervisor := strings.TrimSpace(r.Run(t, supervisors))
	// The last figure counts the sockets that the supervisor remembers, and those that it polls.
	const holdings = `cd /proc/$1; echo $(ls fd | wc -l) $(cat fdinfo/* | grep -c ^tfd)`
	idle := strings.TrimSpace(r.Run(t, holdings, supervisor))

	const connections = 1000
	if log := r.run(t, "$run -- $echo $server:7003 "+strconv.Itoa(connections)+" 3000 2>&1 | cat"); strings.Count(log, ": SDP on ") != connections {
		t.Errorf("not every connection was SDP:\n%.2000s", log)
	}
	r.Until(t, `now=$(`+holdings+`); echo "$now, want $2"; [[ $now == "$2" ]]`, supervisor, idle)
	const mostKiB = 256 << 10 // the connections' buffers add up to 1.5 GiB
	if mapped, _ := strconv.Atoi(strings.TrimSpace(r.Run(t, `awk '/^VmData/ { print $2 }' /proc/$1/status`, supervisor))); mapped == 0 || mapped > mostKiB {
		t.Errorf("the supervisor has %d KiB of data", mapped)
	}

	client := r.Start(t, r.prelude+`exec $run -- bash -c "exec cat </dev/tcp/$server/7003"`)
	client.WaitOutput(t, " 127.0.0.7:7003\n")
	r.Run(t, `kill -KILL $1`, strconv.Itoa(server.PID(t)))
	client.Wait(t)
	r.Until(t, "! "+supervisors+` && (($(`+sockets+`) <= $1))`, socketsBefore)
}

func TestRunWhenTheSupervisorIsKilled(t *testing.T) {
	l := hostLab(t)
	r := newSDPRig(t, l, l.Host, "127.0.0.7")
	r.Until(t, "! "+supervisors)
	server := r.serve(t, "$echo :7003")
	supervisor := strings.TrimSpace(r.Run(t, supervisors))
	client := r.Start(t, r.prelude+`exec $run -- bash -c "exec cat </dev/tcp/$server/7003"`)
	client.WaitOutput(t, " 127.0.0.7:7003\n")
	r.Run(t, `kill -KILL $1`, supervisor)
	if result := client.Result(t); !strings.Contains(result.Stderr, "reset by peer") {
		t.Errorf("the client did not see a reset: %v", result)
	}
	if result := server.Result(t); !strings.Contains(result.Stderr, "not implemented") {
		t.Errorf("the server's accept did not fail: %v", result)
	}
}
