package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// The two ends of the cable.
const (
	HostIP  = "192.0.2.1"
	GuestIP = "192.0.2.2"
)

// Kind is the guest's RDMA driver. The two cannot share a boot.
type Kind string

// The kinds of lab.
const (
	HostOnly Kind = "host" // no guest and no cable, only loopback
	SIW      Kind = "siw"  // Soft-iWARP, as siw0
	RXE      Kind = "rxe"  // Soft-RoCE, as rxe0
)

// A Lab is a host and, unless it is HostOnly, a guest.
type Lab struct {
	Host, Guest *Machine
	// Dir is seen live by the test and by both machines, and removed with the lab.
	Dir string

	kind     Kind
	init     *exec.Cmd // process 1 of the host's namespaces
	lifeline io.Closer // init's standard input: the lab ends when it closes
	programs map[string]string

	usable context.Context // ends, with the cause, once the lab is closed or beyond use
	ruin   context.CancelCauseFunc
}

// Shared starts a lab on first use and keeps it for the tests that follow.
// Two that use it must not run in parallel.
type Shared struct {
	Kind Kind
	lab  *Lab
}

// Get returns the lab, or a new one if an earlier test has ruined it. The
// guest's kernel log starts empty, and is shown if t fails.
func (s *Shared) Get(t testing.TB) *Lab {
	t.Helper()
	skipUnlessChosen(t, s.Kind)
	if s.lab != nil && s.lab.usable.Err() != nil {
		s.Close()
	}
	if s.lab == nil {
		s.lab = start(t, s.Kind)
	}
	if s.lab.Guest != nil {
		s.lab.watchKernel(t)
	}
	return s.lab
}

var kinds = []Kind{HostOnly, SIW, RXE}

// chosenPeers is the list in "make test-lab PEERS=host,siw". An empty list chooses all.
func chosenPeers() []string {
	return strings.FieldsFunc(os.Getenv("RDMASTOR_TEST_PEERS"), func(c rune) bool { return c == ',' || c == ' ' })
}

func leftOut(kind Kind) bool {
	chosen := chosenPeers()
	return len(chosen) > 0 && !slices.Contains(chosen, string(kind))
}

// AllPeers reports whether PEERS leaves out no kind of lab.
func AllPeers() bool { return !slices.ContainsFunc(kinds, leftOut) }

func skipUnlessChosen(t testing.TB, kind Kind) {
	t.Helper()
	for _, name := range chosenPeers() {
		if !slices.Contains(kinds, Kind(name)) {
			t.Fatalf("PEERS has %q; the peers are host, siw and rxe", name)
		}
	}
	if leftOut(kind) {
		t.Skipf("PEERS leaves out %s", kind)
	}
}

// Close ends the lab, if there is one.
func (s *Shared) Close() {
	if s.lab != nil {
		s.lab.close()
		s.lab = nil
	}
}

// New starts a lab that ends with t.
func New(t testing.TB, kind Kind) *Lab {
	t.Helper()
	own := &Shared{Kind: kind}
	t.Cleanup(own.Close)
	return own.Get(t)
}

func start(t testing.TB, kind Kind) *Lab {
	t.Helper()
	Install(t, strings.Fields(hostPackages)...)
	// Not TMPDIR, which may lie under a directory that the lab mounts over.
	dir, err := os.MkdirTemp("/tmp", "rdmastor-lab-")
	check(t, err)
	l := &Lab{Dir: dir, kind: kind, programs: map[string]string{}}
	l.usable, l.ruin = context.WithCancelCause(context.Background())
	started := false
	defer func() {
		if !started {
			l.close()
		}
	}()
	l.startHost(t)
	if kind != HostOnly {
		l.startGuest(t)
	}
	started = true
	return l
}

// hostInit is process 1 of the host. The kernel kills the rest when it ends.
const hostInit = `
trap 'rm -rf "$1"' EXIT
trap '' PIPE
mount --make-rprivate /
mount -t proc proc /proc
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
env --default-signal "$1/agent" unix "$1/agent.sock"`

func (l *Lab) startHost(t testing.TB) {
	t.Helper()
	goTool(t, []string{"CGO_ENABLED=0"}, "build", "-o", filepath.Join(l.Dir, "agent"), "rdmastor/lab/internal/agent")
	cmd := exec.Command("bash", "-ec", hostInit, "lab", l.Dir)
	cmd.Dir = "/"
	cmd.Env = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root"}
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &unix.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWNS,
		Setsid:     true, // ^C must not stop it from cleaning up
	}
	lifeline, err := cmd.StdinPipe()
	check(t, err)
	if err := cmd.Start(); err != nil {
		Unavailable(t, fmt.Sprintf("cannot create namespaces: %v", err))
	}
	l.init, l.lifeline = cmd, lifeline
	l.Host = &Machine{name: "host", lab: l, dial: func() (net.Conn, error) {
		return net.Dial("unix", filepath.Join(l.Dir, "agent.sock"))
	}}
	l.Host.Run(t, "ip link set lo up")
}

func (l *Lab) close() {
	l.ruin(errors.New("the lab is closed"))
	if l.init != nil {
		l.lifeline.Close()
		_ = l.init.Wait() // it has reported any failure on stderr
	}
	_ = os.RemoveAll(l.Dir)
}

// TempDir returns a new directory in Dir, which is removed when t ends.
func (l *Lab) TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(l.Dir, "test-")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// OnHostNetwork calls f in the host's network namespace, so that code in the
// test binary can talk to the guest. Sockets stay there once made, but only f's
// own goroutine makes them there. It is not the test's: f must not call t.Fatal.
func (l *Lab) OnHostNetwork(f func() error) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", l.init.Process.Pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so no other goroutine inherits the namespace
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			result <- fmt.Errorf("entering the lab's network: %w", err)
			return
		}
		result <- f()
	}()
	return <-result
}

// Eventually waits until ready returns nil, and fails with its last error otherwise.
func (l *Lab) Eventually(t testing.TB, ready func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		err := ready()
		if err == nil {
			return
		}
		l.checkUsable(t)
		if time.Now().After(deadline) {
			t.Fatalf("still after %v: %v%s", patience, err, l.console())
		}
		time.Sleep(pause)
	}
}

func (l *Lab) checkUsable(t testing.TB) {
	t.Helper()
	if l.usable.Err() != nil {
		t.Fatalf("%v%s", context.Cause(l.usable), l.console())
	}
}

// cleanup runs f when t ends, unless the lab is ruined and about to be replaced.
func (l *Lab) cleanup(t testing.TB, f func()) {
	t.Cleanup(func() {
		if l.usable.Err() == nil {
			f()
		}
	})
}
