package lab

import (
	"encoding/gob"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/lab/internal/remote"
)

// patience bounds every wait. It allows for emulation on a busy machine.
const patience = 4 * time.Minute

// A Machine runs bash scripts on one end of the cable.
type Machine struct {
	name string
	lab  *Lab
	dial func() (net.Conn, error)
	// prelude runs before each script.
	prelude string
}

// OnCPU returns the same machine, with all that it starts pinned to one CPU.
func (m *Machine) OnCPU(cpu int) *Machine {
	pinned := *m
	pinned.prelude = fmt.Sprintf("taskset -pc %d $$ >/dev/null; ", cpu)
	return &pinned
}

// A Result is what a script printed and how it ended.
type Result struct {
	Stdout, Stderr string
	Status         int // 128+N after signal N
}

func (r Result) String() string {
	return fmt.Sprintf("status %d\n%s", r.Status, r.output())
}

func (r Result) output() string {
	return strings.TrimSpace(lastLines(r.Stdout, 40) + "\n" + lastLines(r.Stderr, 40))
}

// Run runs a script that must succeed, and returns its standard output.
func (m *Machine) Run(t testing.TB, script string, args ...string) string {
	t.Helper()
	return m.launch(t, script, args...).Wait(t)
}

// Try runs a script that may fail.
func (m *Machine) Try(t testing.TB, script string, args ...string) Result {
	t.Helper()
	return m.launch(t, script, args...).Result(t)
}

// Start runs a script in the background. When t ends the script is killed,
// and its output is shown if t has failed.
func (m *Machine) Start(t testing.TB, script string, args ...string) *Process {
	t.Helper()
	p := m.launch(t, script, args...)
	t.Cleanup(func() {
		if output := p.snapshot().output(); t.Failed() && output != "" {
			t.Logf("output of %v:\n%s", p, output)
		}
		if m.lab.usable.Err() == nil {
			p.Signal(syscall.SIGKILL)
			p.Result(t)
		}
	})
	return p
}

// Until repeats a script until it succeeds, and returns its standard output.
func (m *Machine) Until(t testing.TB, script string, args ...string) string {
	t.Helper()
	var result Result
	m.lab.Eventually(t, func() error {
		p := m.launch(t, script, args...)
		if result = p.Result(t); result.Status != 0 {
			return fmt.Errorf("%v: %v", p, result)
		}
		return nil
	})
	return result.Stdout
}

// WaitListening waits for a TCP or RDMA/CM listener on port, without connecting to it.
func (m *Machine) WaitListening(t testing.TB, port int) {
	t.Helper()
	m.Until(t, `[[ $(ss -Hltn "sport = :$1") || $(rdma resource show cm_id state LISTEN) == *":$1 "* ]]`, strconv.Itoa(port))
}

// TempDir returns a new directory in the machine's own RAM, which is removed when t ends.
func (m *Machine) TempDir(t testing.TB) string {
	t.Helper()
	dir := strings.TrimSpace(m.Run(t, "mktemp -d -p /dev/shm"))
	m.lab.cleanup(t, func() { m.Run(t, `rm -rf "$1"`, dir) })
	return dir
}

// ReadFile returns the content of a file or a device on the machine.
func (m *Machine) ReadFile(t testing.TB, path string) []byte {
	t.Helper()
	copied := filepath.Join(m.lab.TempDir(t), "file")
	m.Run(t, `dd if="$1" of="$2" bs=1M`, path, copied)
	data, err := os.ReadFile(copied)
	check(t, err)
	return data
}

// WriteFile creates or replaces a file on the machine.
func (m *Machine) WriteFile(t testing.TB, path string, data []byte) {
	t.Helper()
	original := filepath.Join(m.lab.TempDir(t), "file")
	check(t, os.WriteFile(original, data, 0o600))
	m.Run(t, `dd if="$1" of="$2" bs=1M`, original, path)
}

// connect retries, since a guest that is booting or busy answers late.
func (m *Machine) connect(t testing.TB) (conn net.Conn) {
	t.Helper()
	m.lab.checkUsable(t)
	defer func() {
		if conn == nil {
			m.lab.ruin(fmt.Errorf("the %s does not answer", m.name))
		}
	}()
	m.lab.Eventually(t, func() (err error) {
		conn, err = m.dial()
		return err
	})
	return conn
}

func (m *Machine) launch(t testing.TB, script string, args ...string) *Process {
	t.Helper()
	conn := m.connect(t)
	p := &Process{
		machine: m, request: remote.Request{Script: m.prelude + script, Args: args},
		encoder: gob.NewEncoder(conn), done: make(chan struct{}),
	}
	go p.receive(conn)
	check(t, p.encoder.Encode(p.request))
	return p
}
