package lab

import (
	"context"
	"encoding/gob"
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/lab/internal/remote"
)

// A Process is a running script. One that begins with exec is the program itself.
type Process struct {
	machine *Machine
	request remote.Request
	encoder *gob.Encoder
	done    chan struct{} // closed once the script has ended or the lab is ruined

	mu             sync.Mutex
	pid, status    int
	stdout, stderr strings.Builder
}

func (p *Process) String() string {
	return fmt.Sprintf("%s: `%s` %q", p.machine.name, strings.TrimSpace(p.request.Script), p.request.Args)
}

func (p *Process) receive(conn net.Conn) {
	defer close(p.done)
	defer conn.Close()
	l := p.machine.lab
	defer context.AfterFunc(l.usable, func() { conn.Close() })()
	for decoder := gob.NewDecoder(conn); ; {
		var event remote.Event
		if err := decoder.Decode(&event); err != nil {
			l.ruin(fmt.Errorf("lost the agent during %v: %w", p, err))
			return
		}
		p.mu.Lock()
		p.pid, p.status = max(p.pid, event.PID), event.Status
		p.stdout.Write(event.Stdout)
		p.stderr.Write(event.Stderr)
		p.mu.Unlock()
		if event.Exited {
			return
		}
	}
}

func (p *Process) snapshot() Result {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Result{Stdout: p.stdout.String(), Stderr: p.stderr.String(), Status: p.status}
}

// Output returns the standard output so far, followed by the standard error.
func (p *Process) Output() string {
	so := p.snapshot()
	return so.Stdout + so.Stderr
}

// Running reports whether the script has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// PID returns the process ID as the script's machine knows it.
func (p *Process) PID(t testing.TB) (pid int) {
	t.Helper()
	p.machine.lab.Eventually(t, func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if pid = p.pid; pid == 0 {
			return fmt.Errorf("%s has not started the script", p.machine.name)
		}
		return nil
	})
	return pid
}

// Signal signals the script and its children, if they still run.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.encoder.Encode(remote.Signal{Number: int(signal)})
}

// Until repeats another script on the same machine until it succeeds, and
// fails at once if p ends first.
func (p *Process) Until(t testing.TB, script string, args ...string) string {
	t.Helper()
	var result Result
	p.machine.lab.Eventually(t, func() error {
		if result = p.machine.Try(t, script, args...); result.Status == 0 {
			return nil
		}
		p.checkRunning(t)
		return fmt.Errorf("`%s` %q: %v", script, args, result)
	})
	return result.Stdout
}

// WaitOutput waits until the script has printed text, on either stream.
func (p *Process) WaitOutput(t testing.TB, text string) {
	t.Helper()
	p.machine.lab.Eventually(t, func() error {
		running := p.Running()
		if strings.Contains(p.Output(), text) {
			return nil
		}
		if !running {
			p.checkRunning(t)
		}
		return fmt.Errorf("%v has not printed %q", p, text)
	})
}

func (p *Process) checkRunning(t testing.TB) {
	t.Helper()
	if !p.Running() {
		t.Fatalf("%v ended early with %v", p, p.Result(t))
	}
}

// Result waits for the script to end.
func (p *Process) Result(t testing.TB) Result {
	t.Helper()
	l := p.machine.lab
	select {
	case <-p.done:
	case <-time.After(patience):
		l.ruin(fmt.Errorf("%v hangs, after printing:\n%s", p, p.snapshot().output()))
	}
	l.checkUsable(t)
	return p.snapshot()
}

// Wait waits for the script to succeed, and returns its standard output.
func (p *Process) Wait(t testing.TB) string {
	t.Helper()
	result := p.Result(t)
	if result.Status != 0 {
		t.Fatalf("%v: %v", p, result)
	}
	return result.Stdout
}

// PeakMemory returns the most bytes that the process has had resident.
func (p *Process) PeakMemory(t testing.TB) int {
	t.Helper()
	var kib int
	line := p.machine.Run(t, `grep VmHWM: "/proc/$1/status"`, fmt.Sprint(p.PID(t)))
	_, err := fmt.Sscan(strings.TrimPrefix(line, "VmHWM:"), &kib)
	check(t, err)
	return kib << 10
}

// CPUTime returns the user and system time of all the process's threads so far.
func (p *Process) CPUTime(t testing.TB) time.Duration {
	t.Helper()
	const tick = 10 * time.Millisecond // USER_HZ
	stat := p.machine.Run(t, `cat "/proc/$1/stat"`, fmt.Sprint(p.PID(t)))
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	var user, system int64
	_, err := fmt.Sscan(fields[11]+" "+fields[12], &user, &system)
	check(t, err)
	return time.Duration(user+system) * tick
}
