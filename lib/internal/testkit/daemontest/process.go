package daemontest

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/storetest"
)

// BuildSetting returns a flag, such as -race, that the test was built with.
func BuildSetting(flag string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == flag {
				return setting.Value
			}
		}
	}
	return ""
}

// Build compiles the program whose package is being tested, with the test's
// tags but without the race detector, and returns its path.
func Build(t testing.TB) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "daemon")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-tags", BuildSetting("-tags"), "-o", binary).CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	return binary
}

// A Process is a daemon that serves on loopback.
type Process struct {
	Addr     netip.AddrPort
	StateDir string

	t      testing.TB
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// ownFlags keep a daemon to loopback, software RDMA and a directory.
func ownFlags(dir string) []string {
	return []string{
		"--listen", "127.0.0.1:0", "--rdma", "iwarp", "--state-dir", filepath.Join(dir, "run"), "--data-dir", filepath.Join(dir, "data"),
	}
}

// Start returns once the daemon serves, and kills it when the test ends. Its
// state and its log go in dir, which an earlier one may have used.
func Start(t testing.TB, dir string, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{StateDir: filepath.Join(dir, "run"), t: t, cmd: cmd, log: filepath.Join(dir, "log"), exited: make(chan struct{})}
	log, err := os.Create(p.log)
	Must(t, err)
	defer log.Close()
	cmd.Args, cmd.Stderr = append(cmd.Args, ownFlags(dir)...), log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	Must(t, cmd.Start())
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // End reports the status
	}()
	t.Cleanup(func() { p.End(syscall.SIGKILL) })
	p.Eventually("the daemon to run", func() bool {
		return p.State("pid") == strconv.Itoa(cmd.Process.Pid) && p.State("state") == "running"
	})
	p.Addr, err = netip.ParseAddrPort(p.State("portals"))
	Must(t, err)
	return p
}

// End sends a signal and returns the exit status, which is -1 if that killed it.
func (p *Process) End(signal syscall.Signal) int {
	_ = p.cmd.Process.Signal(signal) // it may have exited
	<-p.exited
	return p.cmd.ProcessState.ExitCode()
}

// Log returns the end of what the daemon has printed.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log)
	return string(text[max(0, len(text)-4096):])
}

// State returns a file of the state tree, or "" if there is none.
func (p *Process) State(name string) string {
	text, _ := os.ReadFile(filepath.Join(p.StateDir, name))
	return strings.TrimSpace(string(text))
}

// Metric returns a value without labels, such as "sessions".
func (p *Process) Metric(name string) int64 {
	return p.number(p.State("metrics.prom"), p.State("daemon")+"_"+name)
}

// Memory returns the bytes of a field of proc_pid_status(5), such as "VmRSS".
func (p *Process) Memory(field string) int64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	Must(p.t, err)
	return p.number(string(text), field+":") << 10
}

func (p *Process) number(text, name string) int64 {
	for line := range strings.Lines(text) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == name {
			number, err := strconv.ParseInt(fields[1], 10, 64)
			Must(p.t, err)
			return number
		}
	}
	p.t.Fatalf("the daemon shows no %s; its log ends\n%s", name, p.Log())
	return 0
}

// Threads counts the daemon's threads.
func (p *Process) Threads() int { return int(p.Memory("Threads") >> 10) }

// Descriptors counts the daemon's open files.
func (p *Process) Descriptors() int {
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))
	Must(p.t, err)
	return len(open)
}

// CPU returns the processor time that the daemon has used.
func (p *Process) CPU() time.Duration {
	const scheduled = 2 // the clock that clock_getcpuclockid(3) names
	var used unix.Timespec
	Must(p.t, unix.ClockGettime(int32(^p.cmd.Process.Pid<<3|scheduled), &used))
	return time.Duration(used.Nano())
}

// Eventually waits until something holds. The daemon must live meanwhile.
func (p *Process) Eventually(what string, holds func() bool) {
	p.t.Helper()
	for began := time.Now(); !holds(); {
		select {
		case <-p.exited:
			p.t.Fatalf("waiting for %s: %v; its log ends\n%s", what, p.cmd.ProcessState, p.Log())
		case <-time.After(time.Millisecond + time.Since(began)/32):
		}
		if time.Since(began) > storetest.Patience {
			p.t.Fatalf("waited in vain for %s; the log ends\n%s", what, p.Log())
		}
	}
}
