package iscsid

import (
	"log/slog"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
)

func TestConnectTCP(t *testing.T) {
	for name, c := range map[string]struct {
		config       settings
		listen, from string
	}{
		"IPv6":           {settings{}, "[::1]:0", "::1"},
		"source address": {settings{sourceAddress: netip.MustParseAddr("127.0.0.2")}, "127.0.0.1:0", "127.0.0.2"},
		"interface":      {settings{netdev: "lo", sourceAddress: netip.MustParseAddr("127.0.0.2")}, "127.0.0.1:0", "127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.listen)))
			if err != nil {
				t.Skipf("no such loopback address: %v", err)
			}
			defer listener.Close()
			s := &session{config: c.config, log: slog.New(slog.DiscardHandler), peer: netip.MustParseAddrPort(listener.Addr().String())}
			fd, err := s.connectTCP(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			defer unix.Close(fd)
			conn, err := listener.Accept()
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if from := netip.MustParseAddrPort(conn.RemoteAddr().String()).Addr().String(); from != c.from {
				t.Errorf("connected from %s, want %s", from, c.from)
			}
			if linger, err := unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER); err != nil || *linger != (unix.Linger{Onoff: 1}) {
				t.Errorf("closing would not reset the connection: %+v, %v", linger, err)
			}
			if netdev, err := unix.GetsockoptString(fd, unix.SOL_SOCKET, unix.SO_BINDTODEVICE); err == nil && netdev != c.config.netdev {
				t.Errorf("bound to %q, want %q", netdev, c.config.netdev)
			}
		})
	}
}
