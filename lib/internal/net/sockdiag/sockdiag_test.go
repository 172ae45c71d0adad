package sockdiag

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listenTCP(t *testing.T, address string) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT) {
		t.Skip(err)
	}
	requireNoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func connectPair(t *testing.T, listener net.Listener, dialer net.Dialer) (client, server *net.TCPConn) {
	t.Helper()
	dialed, err := dialer.Dial("tcp", listener.Addr().String())
	requireNoError(t, err)
	accepted, err := listener.Accept()
	requireNoError(t, err)
	t.Cleanup(func() { _, _ = dialed.Close(), accepted.Close() })
	return dialed.(*net.TCPConn), accepted.(*net.TCPConn)
}

// newDialer applies configure to each socket before it connects.
func newDialer(configure func(fd int) error) net.Dialer {
	return net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = configure(int(fd)) })
		return errors.Join(controlErr, err)
	}}
}

func TestLookUpPeerUID(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("changing a socket's owner requires root")
	}
	for _, address := range []string{"127.0.0.1:0", "127.0.0.2:0", "[::1]:0"} {
		t.Run(address, func(t *testing.T) {
			listener := listenTCP(t, address)
			for expected, device := range map[uint32]string{0: "", 1234: "", 1235: "lo"} {
				client, server := connectPair(t, listener, newDialer(func(fd int) error {
					return errors.Join(unix.Fchown(fd, int(expected), -1), unix.BindToDevice(fd, device))
				}))
				for _, state := range []string{"established", "half-closed"} {
					if uid, err := LookUpPeerUID(server); uid != expected || err != nil {
						t.Errorf("%s, device %q: got uid %d and error %v, expected uid %d", state, device, uid, err, expected)
					}
					requireNoError(t, client.CloseWrite())
				}
			}
		})
	}
}

func TestClosedPeerHasNoUID(t *testing.T) {
	resetConnection := func(t *testing.T, client, server *net.TCPConn) {
		requireNoError(t, errors.Join(client.SetLinger(0), client.Close(), server.SetReadDeadline(time.Now().Add(30*time.Second))))
		if _, err := server.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
			t.Fatalf("got %v, expected ECONNRESET", err)
		}
	}
	for name, closePeer := range map[string]func(*testing.T, net.Listener, *net.TCPConn, *net.TCPConn){
		"closed": func(t *testing.T, _ net.Listener, client, _ *net.TCPConn) { requireNoError(t, client.Close()) },
		"reset":  func(t *testing.T, _ net.Listener, client, server *net.TCPConn) { resetConnection(t, client, server) },
		"port reused by a listener": func(t *testing.T, _ net.Listener, client, server *net.TCPConn) {
			resetConnection(t, client, server)
			listenTCP(t, client.LocalAddr().String())
		},
		"port reused by a connection": func(t *testing.T, listener net.Listener, client, server *net.TCPConn) {
			resetConnection(t, client, server)
			connectPair(t, listener, net.Dialer{LocalAddr: client.LocalAddr()})
		},
	} {
		t.Run(name, func(t *testing.T) {
			listener := listenTCP(t, "127.0.0.1:0")
			client, server := connectPair(t, listener, net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 77)}})
			closePeer(t, listener, client, server)
			if uid, err := LookUpPeerUID(server); !errors.Is(err, ErrNoPeerSocket) {
				t.Errorf("got uid %d and error %v, expected ErrNoPeerSocket", uid, err)
			}
		})
	}
}

// The child process has an empty uid map, so its own socket has the overflow uid.
func TestUnmappedPeerHasNoUID(t *testing.T) {
	const childVariable = "SOCKDIAG_TEST_CHILD"
	if os.Getenv(childVariable) != "" {
		_, server := connectPair(t, listenTCP(t, "127.0.0.1:0"), net.Dialer{})
		if uid, err := LookUpPeerUID(server); err == nil || !strings.Contains(err.Error(), "does not map") {
			t.Errorf("got uid %d and error %v, expected an error about the uid map", uid, err)
		}
		return
	}
	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env, child.SysProcAttr = append(os.Environ(), childVariable+"=1"), &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER}
	if output, err := child.CombinedOutput(); child.ProcessState == nil {
		t.Skipf("cannot create a user namespace: %v", err)
	} else if err != nil {
		t.Errorf("%v:\n%s", err, output)
	}
}
