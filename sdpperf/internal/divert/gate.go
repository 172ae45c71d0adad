package divert

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/link"
)

const (
	// openTime bounds a handshake on loopback, which only a firewall can delay.
	openTime = 5 * time.Second
	// A gate drops packets whose TTL is below gateTTL. A socket filter would need privileges on recent kernels.
	gateTTL = 255
)

// A gate keeps a socket connecting until the supervisor knows the outcome.
//
// It is a loopback listener that drops the SYN, so the socket stays in SYN-SENT.
// To open it, the supervisor connects back from the gate's port: TCP's simultaneous
// open. No other process can get in between. After [gate.refuse], the
// socket's next SYN is refused.
type gate struct {
	listener     socket
	addr, waiter netip.AddrPort
}

// newGate starts to connect sock.
func newGate(sock socket) (g gate, err error) {
	family, ip, leastTTL := unix.AF_INET, loopback4, option{unix.IPPROTO_IP, unix.IP_MINTTL}
	if bound := sock.local().Addr(); bound.Is6() && (!bound.IsUnspecified() || sock.get(v6Only) != 0) {
		family, ip, leastTTL = unix.AF_INET6, netip.IPv6Loopback(), option{unix.IPPROTO_IPV6, unix.IPV6_MINHOPCOUNT}
	}
	if g.listener, err = newSocket(family); err != nil {
		return g, err
	}
	err = errors.Join(
		unix.SetsockoptInt(int(g.listener), leastTTL.level, leastTTL.name, gateTTL),
		g.listener.bind(netip.AddrPortFrom(ip, 0)), unix.Listen(int(g.listener), 1))
	if err == nil {
		g.listener.set(reusePort, 1) // only now, so that the port is this gate's alone
		g.addr = g.listener.local()
		err = sock.startConnecting(g.addr)
	}
	if err != nil {
		g.close()
		return g, fmt.Errorf("connecting the program's socket over loopback: %w", err)
	}
	g.waiter = sock.local()
	return g, nil
}

// open completes the connection, and returns the supervisor's end.
func (g gate) open() (link.TCPConn, error) {
	dialer := net.Dialer{Timeout: openTime, KeepAlive: -1, LocalAddr: net.TCPAddrFromAddrPort(g.addr)}
	dialer.Control = func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { socket(fd).set(reusePort, 1) })
	}
	conn, err := dialer.DialContext(context.Background(), "tcp", g.waiter.String())
	if err != nil {
		return link.TCPConn{}, err
	}
	return link.NewTCPConn(conn.(*net.TCPConn)), nil
}

func (g gate) close() { g.listener.close() }

// refuse closes the gate, but keeps its port until open ends. The socket
// is still sending SYNs there, and any user could listen on a free port.
func (g gate) refuse(open context.Context) {
	keeper, err := newSocket(g.listener.family())
	if err == nil {
		defer keeper.close()
		keeper.set(reusePort, 1)
		err = keeper.bind(g.addr)
	}
	if err == nil {
		g.close()
	} else {
		defer g.close() // the connect times out instead
	}
	<-open.Done()
}

// attach connects sock to the supervisor at once.
func attach(sock socket) (link.TCPConn, error) {
	g, err := newGate(sock)
	if err != nil {
		return link.TCPConn{}, err
	}
	defer g.close()
	return g.open()
}
