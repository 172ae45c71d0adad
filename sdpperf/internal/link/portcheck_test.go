package link

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listenTCP(t *testing.T) (*net.TCPListener, netip.AddrPort) {
	t.Helper()
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 11)})
	requireNoError(t, err)
	t.Cleanup(func() { _ = tcp.Close() })
	return tcp, normalizeAddrPort(tcp.Addr().(*net.TCPAddr).AddrPort())
}

// forgeOffer answers UDP queries about server, which it does not own.
func forgeOffer(t *testing.T, server netip.AddrPort, offers byte) {
	t.Helper()
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(locatorAddr(server)))
	requireNoError(t, err)
	t.Cleanup(func() { _ = udp.Close() })
	go answerLocator(udp, server.Port(), offers)
}

// shareWithFakeAdapter uses software iWARP on another port as the adapter, and returns a dialer for it.
func shareWithFakeAdapter(t *testing.T, tcp *net.TCPListener, server netip.AddrPort) (verbs.Listener, sdp.Dialer) {
	t.Helper()
	adapter, err := iwarp.Provider{}.Listen(verbs.Addr{IP: netip.AddrPortFrom(server.Addr(), 0)})
	requireNoError(t, err)
	t.Cleanup(startSharedListener(tcp, SharedConfig{
		ListenConfig: ListenConfig{Addr: server, TCP: true, Options: Options{RDMA: rdma.Auto}, Log: slog.New(slog.DiscardHandler)},
		OnTCP: func(conn *net.TCPConn) {
			t.Error("the program received a plain TCP connection")
			_ = conn.Close()
		},
		OnSDP: func(conn Conn, _ Path) { conn.Abort() },
	}, []verbs.Listener{adapter}).Close)
	return adapter, func(ctx context.Context, _ verbs.Addr, config verbs.Config) (verbs.Conn, error) {
		return iwarp.Provider{}.Dial(ctx, adapter.Addr(), config)
	}
}

func TestForgedOfferDoesNotSelectAdapters(t *testing.T) {
	for name, serve := range map[string]func(net.Conn){
		"silent server": func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) },
		"echo server":   func(conn net.Conn) { _, _ = io.CopyN(conn, conn, int64(len(portCheckKey))) },
		"translated address": func(conn net.Conn) {
			_, _ = io.CopyN(io.Discard, conn, int64(len(portCheckKey)))
			_, _ = io.WriteString(conn, portCheckReply+"192.0.2.1:80")
		},
	} {
		t.Run(name, func(t *testing.T) {
			tcp, server := listenTCP(t)
			forgeOffer(t, server, 0xff)
			go func() {
				if conn, err := tcp.Accept(); err == nil {
					serve(conn)
					_ = conn.Close()
				}
			}()
			if mode, err := Locate(t.Context(), server, rdma.Auto); err == nil && mode != rdma.IWARP {
				t.Errorf("Locate selected --rdma %s", mode)
			}
		})
	}
}

func TestAdaptersAreSelectedOnlyWhileTheServerOwnsThePort(t *testing.T) {
	tcp, server := listenTCP(t)
	adapter, _ := shareWithFakeAdapter(t, tcp, server)
	if mode, err := Locate(t.Context(), server, rdma.Auto); err != nil || mode != rdma.Auto {
		t.Fatalf("Locate returned %s, %v; expected auto", mode, err)
	}
	requireNoError(t, adapter.Close())
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		mode, err := Locate(t.Context(), server, rdma.Auto)
		if requireNoError(t, err); mode == rdma.IWARP {
			break
		}
		if time.Since(start) > 5*time.Second {
			t.Fatal("Locate still selects adapters after their listener has closed")
		}
	}
}

func TestAdaptersAdmitOnlyClientsThatReachTheTCPPort(t *testing.T) {
	tcp, server := listenTCP(t)
	_, dial := shareWithFakeAdapter(t, tcp, server)
	// For a client behind a firewall, the TCP port behaves like this closed one.
	closed, blocked := listenTCP(t)
	requireNoError(t, closed.Close())
	conn, err := dialSDP(t.Context(), dial, blocked, sdp.Config{})
	if err == nil {
		conn.Abort()
	}
	if _, rejected := errors.AsType[*verbs.RejectedError](err); !rejected || !strings.Contains(err.Error(), "the port check failed") {
		t.Errorf("got %v, expected a rejection and a failed port check", err)
	}
	conn, err = dialSDP(t.Context(), dial, server, sdp.Config{})
	requireNoError(t, err)
	conn.Abort()
}

func TestPortCheckExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var checked checkedClients
		first, second := netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("[::ffff:192.0.2.2]:1")
		checked.add(first)
		time.Sleep(portCheckLifetime + time.Second)
		checked.add(second)
		if checked.contains(first) || !checked.contains(netip.MustParseAddrPort("192.0.2.2:2")) || len(checked.expiry) != 1 {
			t.Errorf("expected only the second address, got %v", checked.expiry)
		}
	})
}
