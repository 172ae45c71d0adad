package relay

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startRelay returns the port on which a new relay listens.
func startRelay(t *testing.T, from, to link.Transport, port uint16) uint16 {
	log, options := slog.New(slog.DiscardHandler), link.Options{RDMA: rdma.IWARP}
	listener, err := link.Listen(link.ListenConfig{
		Addr: netip.MustParseAddrPort("127.0.0.1:0"), TCP: from == link.TCP, SDP: from == link.SDP, Options: options, Log: log,
	})
	must(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		Forward(t.Context(), listener, link.Target{Transport: to, Host: "127.0.0.1", Port: port, Options: options}, log)
	})
	t.Cleanup(running.Wait)
	return listener.Addr().Port()
}

// throughRelays returns two TCP sockets with a pair of relays between them.
func throughRelays(t *testing.T) (client, server *net.TCPConn) {
	deadline, localhost := time.Now().Add(30*time.Second), net.IPv4(127, 0, 0, 1)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: localhost})
	must(t, err)
	defer listener.Close()
	far := startRelay(t, link.SDP, link.TCP, listener.Addr().(*net.TCPAddr).AddrPort().Port())
	client, err = net.DialTCP("tcp", nil, &net.TCPAddr{IP: localhost, Port: int(startRelay(t, link.TCP, link.SDP, far))})
	must(t, err)
	must(t, listener.SetDeadline(deadline))
	server, err = listener.AcceptTCP()
	must(t, err)
	for _, conn := range []*net.TCPConn{client, server} {
		must(t, conn.SetDeadline(deadline))
		t.Cleanup(func() { _ = conn.Close() })
	}
	return client, server
}

func sayAll(t *testing.T, from, to *net.TCPConn, text string) {
	t.Helper()
	_, err := io.WriteString(from, text)
	must(t, errors.Join(err, from.CloseWrite()))
	if got, err := io.ReadAll(to); err != nil || string(got) != text {
		t.Errorf("got %q, %v; want %q", got, err, text)
	}
}

func TestServerSpeaksFirstAndHalfCloses(t *testing.T) {
	client, server := throughRelays(t)
	sayAll(t, server, client, "220 ready")
	sayAll(t, client, server, "MPA ID Req Frame")
}

func TestResetIsNotTakenForTheEnd(t *testing.T) {
	for _, reversed := range []bool{false, true} {
		a, b := throughRelays(t)
		if reversed {
			a, b = b, a
		}
		must(t, errors.Join(a.SetLinger(0), a.Close()))
		if _, err := io.ReadAll(b); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("reversed %v: got %v, want a reset", reversed, err)
		}
	}
}
