package divert

// In these tests one end is under the supervisor, and the other is not.

import (
	"bytes"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
)

const (
	serverVariable = "DIVERT_TEST_SERVER"
	onlySDP        = "use sdp client * *:*"
)

func givenServer() netip.AddrPort { return netip.MustParseAddrPort(os.Getenv(serverVariable)) }

// against runs the same test under the supervisor, where givenServer is server.
func against(t *testing.T, server netip.AddrPort, ruleText string) (log string) {
	t.Helper()
	return underSupervisor(t, ruleText, "^"+t.Name()+"$", serverVariable+"="+server.String())
}

func serveSDP(t *testing.T, handle func(link.Conn)) netip.AddrPort {
	l, err := link.Listen(link.ListenConfig{Addr: netip.AddrPortFrom(serverIP, 0), SDP: true, Options: link.Options{RDMA: rdma.IWARP}, Log: slog.Default()})
	check(t, err)
	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	serving.Go(func() { l.Serve(t.Context(), handle) })
	return l.Addr()
}

func wantLog(t *testing.T, log string, words ...string) {
	t.Helper()
	for _, w := range words {
		if !strings.Contains(log, w) {
			t.Errorf("no %q in\n%s", w, log)
		}
	}
}

func TestFallbackSendsAPlainServerNothingElse(t *testing.T) {
	if supervised() {
		for range 2 {
			client := dialled(t, givenServer())
			client.send(client.local().String())
		}
		return
	}
	for _, firewalled := range []bool{false, true} {
		l, words := listening(t, unix.SOCK_NONBLOCK), []string{"because the server offers no SDP"}
		if firewalled {
			deaf, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(serverIP, 0xf000|l.local().Port())))
			check(t, err)
			defer deaf.Close()
			words = []string{"TCP through the supervisor, because no answer from UDP port", "because the server gave no answer"}
		}
		wantLog(t, against(t, l.local(), ""), words...)
		for range 2 {
			server, from := l.accept(0)
			server.expect(netip.AddrPortFrom(loopback4, uint16(from.(*unix.SockaddrInet4).Port)).String())
			server.expect("")
		}
		_, _, err := unix.Accept(l.fd())
		wantError(t, "a third accept", err, unix.EAGAIN)
	}
}

func TestSlowConnectStaysInProgressAndThenFails(t *testing.T) {
	if supervised() {
		client := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
		wantError(t, "connect", client.connect(givenServer()), unix.EINPROGRESS)
		wantError(t, "connect again", client.connect(givenServer()), unix.EALREADY)
		if client.poll(unix.POLLOUT, 0) != 0 {
			t.Fatal("the socket is ready before the server has answered")
		}
		var strangers sync.WaitGroup
		defer strangers.Wait()
		gate, stranger := client.awaited(), open(t, unix.AF_INET, 0)
		stranger.set(reuseAddr, 1)
		strangers.Go(func() { // listens at the gate's port, if that comes free while the client still tries it
			for client.poll(unix.POLLOUT, 10) == 0 {
				if stranger.bind(gate) == nil {
					_ = unix.Listen(stranger.fd(), 1)
				}
			}
		})
		second := open(t, unix.AF_INET, 0) // the second connection has the server hang up on both
		wantError(t, "a blocking connect", second.connect(givenServer()), unix.ECONNREFUSED)
		client.poll(unix.POLLOUT, patience)
		wantError(t, "SO_ERROR", unix.Errno(client.get(option{unix.SOL_SOCKET, unix.SO_ERROR})), unix.ECONNREFUSED)
		return
	}
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: serverIP.AsSlice()})
	check(t, err)
	defer l.Close()
	go func() {
		for range 2 {
			if conn, err := l.Accept(); err == nil {
				defer conn.Close()
			}
		}
		time.Sleep(2 * holdTime)
	}()
	wantLog(t, against(t, l.Addr().(*net.TCPAddr).AddrPort(), onlySDP+"\nuse tcp server * *:*"), "failed: ")
}

func TestDataOutlivesTheProgram(t *testing.T) {
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	if supervised() {
		dialled(t, givenServer()).send(string(data))
		return
	}
	server := serveSDP(t, func(conn link.Conn) {
		defer conn.Abort()
		var got bytes.Buffer
		var err error
		for ; err == nil; time.Sleep(4 * time.Millisecond) { // slower than the writer, which exits first
			_, err = io.CopyN(&got, conn, 128<<10)
		}
		if err != io.EOF || !bytes.Equal(got.Bytes(), data) { //nolint:errorlint // A wrapped io.EOF is a cut stream.
			t.Errorf("got %d of %d bytes, and %v", got.Len(), len(data), err)
		}
		<-t.Context().Done() // the supervisor must not wait for this end to close
	})
	wantLog(t, against(t, server, onlySDP), "SDP on software iWARP")
}

func TestHalfCloseAfterThePeerHasLeftLosesNothing(t *testing.T) {
	text := strings.Repeat("0123456789", 20000)
	if supervised() {
		client := open(t, unix.AF_INET, 0)
		client.set(option{unix.SOL_SOCKET, unix.SO_RCVBUF}, 16384) // so that most of the text waits in the supervisor
		check(t, client.connect(givenServer()))
		client.poll(unix.POLLIN, patience)
		time.Sleep(100 * time.Millisecond)
		check(t, unix.Shutdown(client.fd(), unix.SHUT_WR))
		time.Sleep(100 * time.Millisecond)
		client.expect(text)
		client.expect("")
		return
	}
	against(t, serveSDP(t, func(conn link.Conn) {
		_, _ = io.WriteString(conn, text) // the client checks
		_ = conn.Close()
	}), onlySDP)
}

func TestPlainClients(t *testing.T) {
	if !supervised() {
		log := underSupervisor(t, "use tcp client * *:*\nuse sdp server * 127.0.0.8:*", "^"+t.Name()+"$")
		wantLog(t, log, "TCP, by rule", ": TCP\n", "the rule for this port is sdp")
		return
	}
	l := listening(t, 0)
	for _, first := range []string{"", "MKCOL /", "MPA ID", "GET /"} {
		client := dialled(t, l.local())
		client.send(first)
		server, _ := l.accept(0)
		server.send("220 hello")
		client.expect("220 hello")
		client.send(".")
		server.expect(first + ".")
		if server.local() != l.local() || !server.blocking() || server.get(option{unix.IPPROTO_TCP, unix.TCP_NODELAY}) != 0 {
			t.Errorf("after %q the socket is not as accept would make it", first)
		}
	}

	strict := open(t, unix.AF_INET, 0)
	check(t, strict.bind(netip.MustParseAddrPort("127.0.0.8:0")))
	check(t, unix.Listen(strict.fd(), 1))
	client := dialled(t, strict.local())
	client.send("GET /")
	_, err := unix.Read(client.fd(), make([]byte, 1))
	wantError(t, "reading from a port for SDP alone", err, unix.ECONNRESET)
	if strict.poll(unix.POLLIN, 0) != 0 {
		t.Error("the plain client was queued")
	}
}

func TestRegistryForgetsOnlyClosedSockets(t *testing.T) {
	r, err := newRegistry()
	check(t, err)
	defer unix.Close(r.epoll)
	first := open(t, unix.AF_INET, 0)
	stillOpen, err := r.add(first.socket, entry{})
	check(t, err)
	fd, err := unix.Dup(first.fd())
	second := own(t, fd, err)
	first.close()
	if r.sweep(); stillOpen.Err() != nil {
		t.Fatal("forgot a socket that has a descriptor left")
	}
	second.close()
	if r.sweep(); stillOpen.Err() == nil || len(r.entries) != 0 {
		t.Fatal("kept a closed socket")
	}
}

func TestAbandonedConnectIsNotGivenToAnother(t *testing.T) {
	if supervised() {
		stranger := open(t, unix.AF_INET, 0)
		for bound := false; !bound; { // an old connection in TIME-WAIT may share the client's port
			client := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
			wantError(t, "connect", client.connect(givenServer()), unix.EINPROGRESS)
			name := client.local()
			client.close()
			bound = stranger.bind(name) == nil
		}
		check(t, unix.Listen(stranger.fd(), 1))
		if stranger.poll(unix.POLLIN, 650) != 0 { // the fallback comes after 500 ms
			t.Error("the next owner of the client's port got its connection")
		}
		return
	}
	server := listening(t, 0).local()
	deaf, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(serverIP, 0xf000|server.Port())))
	check(t, err)
	defer deaf.Close()
	against(t, server, "use tcp server * *:*")
}
