package divert

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/rules"
)

const (
	launchCommand = "launch"
	// supervisedVariable is set in a test binary that runs under the supervisor.
	supervisedVariable = "DIVERT_TEST_SUPERVISED"
)

func init() { runtime.LockOSThread() } //nolint:gochecknoinits // Run needs the first thread.

// TestMain lets the test binary stand in for sdpperf: "launch RULES ARG..." runs itself under the supervisor.
func TestMain(m *testing.M) {
	var err error
	switch append(os.Args, "")[1] {
	case DetachCommand:
		err = Detach()
	case SuperviseCommand:
		err = Supervise()
	case launchCommand:
		settings := Settings{Options: link.Options{RDMA: rdma.IWARP}}
		if settings.File, err = rules.Parse(strings.NewReader(os.Args[2] + "\nlog min-level 7")); err == nil {
			_, err = Run(os.Args[0], slices.Delete(os.Args, 1, 3), settings)
		}
	default:
		m.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func supervised() bool { return os.Getenv(supervisedVariable) != "" }

// underSupervisor runs tests there, and returns their output and its log once it has exited too.
func underSupervisor(t *testing.T, ruleText, tests string, env ...string) string {
	t.Helper()
	cmd := exec.Command(os.Args[0], launchCommand, ruleText, "-test.timeout=2m", "-test.v", "-test.run="+tests)
	cmd.Env = append(append(os.Environ(), supervisedVariable+"=1", "GORACE=atexit_sleep_ms=0"), env...)
	// The supervisor would leave a pipe before it exits.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	reader, writer := os.NewFile(uintptr(pair[0]), "reader"), os.NewFile(uintptr(pair[1]), "writer")
	defer reader.Close()
	cmd.Stdout, cmd.Stderr = writer, writer
	check(t, errors.Join(cmd.Start(), writer.Close()))
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	output, err := io.ReadAll(reader)
	err = errors.Join(err, <-exited)
	if strings.Contains(string(output), "needs Linux 5.19") && os.Getenv("CI") != "true" {
		t.Skipf("%s", output)
	}
	if err != nil || !strings.Contains(string(output), "--- PASS") || strings.Contains(string(output), "DATA RACE") {
		t.Fatalf("%v:\n%s", err, output)
	}
	return string(output)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("%s gave %v, want %v", what, got, want)
	}
}

// A testSocket is closed at the end of the test, if not before.
type testSocket struct {
	socket
	t *testing.T
}

func own(t *testing.T, fd int, err error) *testSocket {
	t.Helper()
	check(t, err)
	s := &testSocket{socket(fd), t}
	t.Cleanup(s.close)
	return s
}

func (s *testSocket) close() {
	s.socket.close()
	s.socket = -1
}

func (s *testSocket) fd() int { return int(s.socket) }

func open(t *testing.T, family, flags int) *testSocket {
	t.Helper()
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|flags, 0)
	return own(t, fd, err)
}

// serverIP is not the address of the loopback connections to the supervisor, so those would show.
var serverIP = netip.MustParseAddr("127.0.0.7")

func bound(t *testing.T, flags int) *testSocket {
	t.Helper()
	s := open(t, unix.AF_INET, flags)
	check(t, s.bind(netip.AddrPortFrom(serverIP, 0)))
	return s
}

func listening(t *testing.T, flags int) *testSocket {
	t.Helper()
	s := bound(t, flags)
	check(t, unix.Listen(s.fd(), 16))
	return s
}

func (s *testSocket) connect(addr netip.AddrPort) error {
	return unix.Connect(s.fd(), sockaddr(s.family(), addr))
}

// awaited returns the address that the kernel is connecting to, which /proc/net/tcp shows to every user.
func (s *testSocket) awaited() netip.AddrPort {
	table, err := os.ReadFile("/proc/net/tcp")
	check(s.t, err)
	var info unix.Stat_t
	check(s.t, unix.Fstat(s.fd(), &info))
	var port uint16
	for line := range strings.Lines(string(table)) {
		if words := strings.Fields(line); words[9] == fmt.Sprint(info.Ino) {
			_, err = fmt.Sscanf(words[2], "0100007F:%X", &port)
		}
	}
	if err != nil || port == 0 {
		s.t.Fatalf("the socket is not connecting to loopback: %v", err)
	}
	return netip.AddrPortFrom(loopback4, port)
}

func dialled(t *testing.T, addr netip.AddrPort) *testSocket {
	t.Helper()
	s := open(t, unix.AF_INET, 0)
	check(t, s.connect(addr))
	return s
}

func (s *testSocket) accept(flags int) (*testSocket, unix.Sockaddr) {
	s.t.Helper()
	fd, from, err := unix.Accept4(s.fd(), flags)
	return own(s.t, fd, err), from
}

func pair(t *testing.T) (client, server *testSocket) {
	t.Helper()
	l := listening(t, 0)
	defer l.close() // of many open listeners, two would need the same UDP port
	client = dialled(t, l.local())
	server, _ = l.accept(0)
	return client, server
}

// poll returns the events that came within the milliseconds.
func (s *testSocket) poll(events int16, milliseconds int) int16 {
	for {
		fds := []unix.PollFd{{Fd: int32(s.socket), Events: events}}
		if _, err := unix.Poll(fds, milliseconds); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents
		}
	}
}

const patience = 30_000 // milliseconds

func (s *testSocket) send(text string) {
	s.t.Helper()
	for rest := []byte(text); len(rest) > 0; {
		n, err := unix.Write(s.fd(), rest)
		check(s.t, err)
		rest = rest[n:]
	}
}

// expect reads the text. An empty one stands for the end of the stream.
func (s *testSocket) expect(text string) {
	s.t.Helper()
	s.poll(unix.POLLIN, patience)
	got := make([]byte, max(1, len(text)))
	n, _, err := unix.Recvfrom(s.fd(), got, unix.MSG_WAITALL)
	if err != nil || string(got[:n]) != text {
		s.t.Fatalf("read %d bytes, %.80q, %v; want %.80q", n, got[:max(n, 0)], err, text)
	}
}

// watch registers the socket with a new epoll set, and returns a function that awaits its next event.
func (s *testSocket) watch(events uint32) (next func() uint32) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	epoll := own(s.t, fd, err)
	check(s.t, unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, s.fd(), &unix.EpollEvent{Events: events}))
	return func() uint32 {
		epoll.poll(unix.POLLIN, patience)
		got := make([]unix.EpollEvent, 1)
		_, err := unix.EpollWait(fd, got, 0)
		check(s.t, err)
		return got[0].Events
	}
}
