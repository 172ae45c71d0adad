package lab_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/lab"
)

// The kernel holds I/O for longer than any fault lasts.
var recoverySettings = []string{
	"node.session.timeo.replacement_timeout=600",
	"node.session.iscsi.DefaultTime2Wait=0",
}

// With pings the kernel notices a pulled cable.
var pingSettings = []string{"node.conn[0].timeo.noop_out_interval=3", "node.conn[0].timeo.noop_out_timeout=8"}

// A faultyPair is two targets on the host that can be killed and started
// again: tgt over TCP, and iserd over iSER.
type faultyPair struct {
	*lab.Lab
	t         *testing.T // the targets outlive subtests
	disks     [2]servedDisk
	processes []*lab.Process
	sessions  []*lab.Session
	devices   []string
}

func newFaultyPair(t *testing.T) *faultyPair {
	t.Helper()
	l := siwLab(t)
	p := &faultyPair{Lab: l, t: t, disks: [2]servedDisk{newDisk(t, l.Host, lab.TCP), newDisk(t, l.Host, lab.ISER)}}
	p.disks[0].Target = p.start(lab.HostIP)
	p.disks[1].Target = lab.Target{Portal: lab.HostIP + ":3261", Name: targetName}
	return p
}

// start runs both targets on ip, and returns tgt's.
func (p *faultyPair) start(ip string) lab.Target {
	iserd := p.Host.Start(p.t, `exec "$1" --state-dir "$2" --listen "$3:3261" --name "$4" --allow any "$5"`,
		p.Build(p.t, "rdmastor/iserd"), p.Host.TempDir(p.t)+"/state", ip, targetName, p.disks[1].file)
	target, tgtd := p.Host.StartTgt(p.t, lab.TCP, ip, p.disks[0].file)
	p.Host.WaitListening(p.t, 3261)
	p.processes = []*lab.Process{tgtd, iserd}
	return target
}

func (p *faultyPair) kill() {
	for _, process := range p.processes {
		process.Signal(syscall.SIGKILL)
		process.Result(p.t)
	}
}

func (p *faultyPair) login(initiator *lab.Initiator, settings ...string) {
	for _, d := range p.disks {
		session := initiator.Login(p.t, d.transport, d.Target, append(settings, recoverySettings...)...)
		p.sessions, p.devices = append(p.sessions, session), append(p.devices, session.Disk(p.t, d.LUN))
	}
}

func (p *faultyPair) awaitState(state string) {
	for _, session := range p.sessions {
		p.Guest.Until(p.t, `[[ $(<"$1/state") == "$2" ]]`, session.Sysfs(), state)
	}
}

// handOver replaces the daemon, and waits until the new one has both sessions logged in.
func (p *faultyPair) handOver(initiator *lab.Initiator, impl lab.Implementation) {
	initiator.Switch(p.t, impl)
	initiator.Guest.Until(p.t, `[[ $(iscsiadm -m session -P 1 | grep -c 'Connection State: LOGGED IN') == 2 ]]`)
}

// The job keeps rewriting 16 blocks and reads each batch back.
const steadyJob = `fio --verify=crc32c --verify_fatal=1 --verify_state_save=0 --verify_backlog=8 --size=256K --bs=16K `

// A steadyLoad is one run of fio on both disks.
type steadyLoad struct {
	*faultyPair
	fio *lab.Process
}

func (p *faultyPair) startLoad() steadyLoad {
	load := steadyLoad{p, p.Guest.Start(p.t, "exec "+steadyJob+`--ioengine=libaio --direct=1 --rw=randwrite --iodepth=4 \
		--rate_iops=40 --time_based --runtime=1h --output-format=json --thread \
		--name=tcp --filename="$1" --name=iser --filename="$2"`, p.devices...)}
	load.awaitProgress("the start")
	return load
}

// awaitProgress waits until each disk has completed two more rounds of writes.
func (s steadyLoad) awaitProgress(after string) {
	began := time.Now()
	const writes = `writes() { read -ra stat <"/sys/block/${1#/dev/}/stat"; echo "${stat[4]}"; }; `
	before := strings.Fields(s.Guest.Run(s.t, writes+`writes "$1"; writes "$2"`, s.devices...))
	s.fio.Until(s.t, writes+`(($(writes "$1") > $3 + 32 && $(writes "$2") > $4 + 32))`, append(s.devices[:2:2], before...)...)
	s.t.Logf("I/O flows %.1f s after %s", time.Since(began).Seconds(), after)
}

// finish stops fio and checks that it saw no error and that its blocks are in the backing files.
func (s steadyLoad) finish() {
	var names []string
	for _, disk := range s.disks {
		names = append(names, string(disk.transport))
	}
	finishFio(s.t, s.fio, names)
	for _, disk := range s.disks {
		s.Host.Run(s.t, steadyJob+`--rw=read --name=backing --filename="$1"`, disk.file)
	}
	checkNoFailedIO(s.t, s.Lab)
}

// finishFio interrupts a fio that reports in JSON, with a group for each path. Each must have read, with no error.
func finishFio(t *testing.T, fio *lab.Process, paths []string) {
	t.Helper()
	fio.Signal(syscall.SIGINT)
	result := fio.Result(t)
	var report struct {
		Jobs []struct {
			Error int `json:"error"`
			Read  struct {
				IOs int `json:"total_ios"`
			} `json:"read"`
		} `json:"jobs"`
	}
	_, text, _ := strings.Cut(result.Stdout, "{")
	if err := json.Unmarshal([]byte("{"+text), &report); err != nil || len(report.Jobs) != len(paths) {
		t.Fatalf("fio's report (%v): %v", err, result)
	}
	for i, job := range report.Jobs {
		if job.Error != 0 || job.Read.IOs == 0 {
			t.Errorf("fio over %s read %d blocks, with error %d\n%s", paths[i], job.Read.IOs, job.Error, result.Stderr)
		}
	}
}

func checkNoFailedIO(t *testing.T, l *lab.Lab) {
	t.Helper()
	if log := l.KernelLog(t); strings.Contains(log, "I/O error") {
		t.Errorf("the guest's kernel failed I/O:\n%s", log)
	}
}

// checkUndisturbed fails if either session makes a new connection during change.
// On the old kernel the one over TCP must: its socket might linger.
func (s steadyLoad) checkUndisturbed(what string, change func()) {
	peers := func() []string {
		return strings.Fields(s.Host.Run(s.t, `for port in 3260 3261; do ss -Htn state established sport = :$port; done | awk '{ print $4 }'`))
	}
	before := peers()
	change()
	s.awaitProgress(what)
	after := peers()
	if len(before) != 2 || len(after) != 2 || (after[0] != before[0]) != lab.OldKernel() || after[1] != before[1] {
		s.t.Errorf("the connections over TCP and iSER were %q, and after %s are %q", before, what, after)
	}
}

// breakNextLogins stands in for the killed targets until each session has sent
// a Login Request, and hangs up on it. What comes before, the iWARP handshake,
// is relayed to the targets on loopback.
func (p *faultyPair) breakNextLogins() {
	p.start("127.0.0.1")
	defer p.kill()
	done := make(chan error, len(p.disks))
	for _, d := range p.disks {
		go func() { done <- p.OnHostNetwork(func() error { return breakLogin(d.Portal) }) }()
	}
	for range p.disks {
		if err := <-done; err != nil {
			p.t.Fatalf("waiting for a login: %v", err)
		}
	}
}

func breakLogin(portal string) error {
	deadline := time.Now().Add(3 * time.Minute)
	address, err := net.ResolveTCPAddr("tcp", portal)
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return err
	}
	defer listener.Close()
	_ = listener.SetDeadline(deadline)
	initiator, err := listener.Accept()
	if err != nil {
		return err
	}
	defer initiator.Close()
	_ = initiator.SetDeadline(deadline)
	target, err := net.Dial("tcp", "127.0.0.1:"+strconv.Itoa(address.Port))
	if err != nil {
		return err
	}
	defer target.Close()
	go func() { _, _ = io.Copy(initiator, target) }()
	var sent []byte
	for chunk := make([]byte, 4*kib); ; {
		n, err := initiator.Read(chunk)
		if err != nil {
			return fmt.Errorf("%s: %w", portal, err)
		}
		if sent = append(sent, chunk[:n]...); bytes.Contains(sent, []byte("InitiatorName=")) {
			return nil
		}
		if _, err := target.Write(chunk[:n]); err != nil {
			return err
		}
	}
}

func TestRecoveryUnderLoad(t *testing.T) {
	p := newFaultyPair(t)
	initiator := p.Initiator(t, lab.Ours)
	p.login(initiator, pingSettings...)
	// The sessions end first, while the restarted targets still run.
	defer func() { initiator.Guest.Try(t, "iscsiadm -m node -u") }()
	load := p.startLoad()

	outage := time.After(20 * time.Second)
	plug := p.PullCable(t)
	p.awaitState("FAILED")
	<-outage
	plug()
	load.awaitProgress("a cable pull")

	p.kill()
	p.awaitState("FAILED")
	p.start(lab.HostIP)
	load.awaitProgress("a restart of the targets")

	p.kill()
	p.breakNextLogins()
	p.start(lab.HostIP)
	load.awaitProgress("a second break during login")

	initiator.Kill(t)
	load.awaitProgress("kill -9 of the daemon")
	p.kill()
	p.start(lab.HostIP)
	initiator.Switch(t, lab.Ours)
	load.awaitProgress("a break that no daemon saw")

	// open-iscsi logs adopted sessions in again. Version 2.1.8 ignores a break
	// between its bind and its login, and the kernel then refuses every later bind.
	p.handOver(initiator, lab.Stock)
	load.awaitProgress("open-iscsi took the sessions")
	p.kill()
	p.start(lab.HostIP)
	load.awaitProgress("a restart of the targets under open-iscsi")
	load.finish()
}

func TestTakeoverFromOpenISCSI(t *testing.T) {
	p := newFaultyPair(t)
	initiator := p.Initiator(t, lab.Stock)
	p.login(initiator)
	load := p.startLoad()
	adopt := func() { p.handOver(initiator, lab.Ours) }
	load.checkUndisturbed("the takeover", adopt)
	load.checkUndisturbed("kill -9 and a new daemon", adopt)
	p.kill()
	p.start(lab.HostIP)
	load.awaitProgress("a restart of the targets")
	load.finish()

	p.kill()
	p.awaitState("FAILED")
	checkPromptLogout(t, initiator)
}

// The kernel still believes in these sessions, and would wait ten minutes to flush their disks.
func TestLogoutWithTheCablePulled(t *testing.T) {
	p := newFaultyPair(t)
	initiator := p.Initiator(t, lab.Ours)
	p.login(initiator)
	p.PullCable(t)
	checkPromptLogout(t, initiator)
}

func checkPromptLogout(t *testing.T, initiator *lab.Initiator) {
	t.Helper()
	began := time.Now()
	initiator.Guest.Run(t, `iscsiadm -m node -u; [[ -z $(ls /sys/class/iscsi_session) ]]`)
	took := time.Since(began)
	t.Logf("logging out took %.1f s", took.Seconds())
	if took > 10*time.Second {
		t.Error("that is more than 10 s")
	}
}
