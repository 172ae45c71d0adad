package iscsid

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
)

// connect reaches a portal and binds the kernel's connection to it.
func (s *session) connect(ctx context.Context, portal initiator.Portal) error {
	address, err := s.resolve(ctx, portal.Host)
	if err != nil {
		return exit.Errorf(exit.Connection, "cannot resolve %.255q: %w", portal.Host, err)
	}
	s.peer = netip.AddrPortFrom(address, portal.Port)
	if s.config.transport == transportISER {
		if err := s.connectISER(ctx); err != nil {
			return s.unreachable(ctx, err)
		}
		return s.attach(*s.endpoint)
	}
	fd, err := s.connectTCP(ctx)
	if err != nil {
		return s.unreachable(ctx, err)
	}
	defer unix.Close(fd) // The kernel takes its own reference.
	return s.attach(netlink.Endpoint(fd))
}

// unreachable has the status of a timeout whatever the cause, as in open-iscsi.
func (s *session) unreachable(ctx context.Context, err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok && s.config.transport == transportTCP {
		err = errno
	} else if ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within %v", s.config.loginTimeout)
	}
	return exit.Errorf(exit.ConnectTimeout, "cannot connect to %v: %w", s.peer, err)
}

func (s *session) resolve(ctx context.Context, host string) (netip.Addr, error) {
	if address, err := netip.ParseAddr(host); err == nil {
		return address.Unmap(), nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.config.loginTimeout/2) // The rest is for the last known address.
	defer cancel()
	found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err == nil {
		s.addresses[host] = found[0].Unmap()
	}
	if address, known := s.addresses[host]; known {
		return address, nil
	}
	return netip.Addr{}, err
}

// connectTCP returns a connected socket that Go's poller does not watch, since the kernel will read it.
func (s *session) connectTCP(ctx context.Context) (int, error) {
	netdev, err := s.config.boundNetdev()
	if err != nil {
		return 0, err
	}
	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error {
		return withDescriptor(raw, func(fd int) error { return s.tune(fd, netdev) })
	}}
	var source netip.AddrPort
	if netdev == "" && s.config.sourceAddress.IsValid() {
		source = netip.AddrPortFrom(s.config.sourceAddress, 0)
	}
	conn, err := dialer.DialTCP(ctx, "tcp", source, s.peer)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var duplicate int
	err = withDescriptor(raw, func(fd int) (err error) {
		duplicate, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	return duplicate, err
}

func withDescriptor(raw syscall.RawConn, use func(fd int) error) error {
	var useErr error
	err := raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return cmp.Or(err, useErr)
}

// tune applies the socket options. Only the window size is not essential.
func (s *session) tune(fd int, netdev string) error {
	// A dropped connection must be reset. If it lingered, it would deliver writes that have
	// failed or been repeated since, over newer data. Linux sees to that itself only from 5.14.
	if err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return fmt.Errorf("cannot set SO_LINGER: %s", err.Error())
	}
	if size := s.config.windowSize; size > 0 {
		err := cmp.Or(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, size), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size))
		if err != nil {
			s.log.Warn("cannot set the TCP window size", "size", size, "cause", err)
		}
	}
	if netdev != "" {
		if err := unix.BindToDevice(fd, netdev); err != nil {
			return fmt.Errorf("cannot use the interface %q: %s", netdev, err.Error())
		}
	}
	return nil
}

// boundNetdev names the interface that the iface asks for, if any. It is looked
// up for each connection, because interfaces come and go.
func (c *settings) boundNetdev() (string, error) {
	if c.hardwareAddress == "" {
		return c.netdev, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", err
	}
	var found string
	for _, candidate := range interfaces {
		// VLANs and bonds share an address; the iface's own name settles it.
		if strings.EqualFold(candidate.HardwareAddr.String(), c.hardwareAddress) && (found == "" || candidate.Name == c.netdev) {
			found = candidate.Name
		}
	}
	if found == "" {
		return "", fmt.Errorf("no interface has the iface's hardware address %q", c.hardwareAddress)
	}
	return found, nil
}

func (s *session) connectISER(ctx context.Context) error {
	scope, err := scopeOf(s.peer.Addr())
	if err != nil {
		return err
	}
	endpoint, err := s.kernel.Connect(s.id.Transport, s.peer, scope)
	if err != nil {
		return err
	}
	s.endpoint = &endpoint
	for delay := time.Millisecond; ; delay = min(2*delay, 50*time.Millisecond) {
		if up, err := s.kernel.Connected(s.id.Transport, endpoint); up || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
		}
	}
}

func scopeOf(address netip.Addr) (int, error) {
	zone := address.Zone()
	if index, err := strconv.Atoi(cmp.Or(zone, "0")); err == nil {
		return index, nil
	}
	netdev, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("there is no interface %q", zone)
	}
	return netdev.Index, nil
}

// disconnect ends the current connection, if there is one. The kernel may have
// done so already, so failures are no news.
func (s *session) disconnect(mode netlink.StopMode) {
	var err error
	if s.endpoint != nil {
		err = s.kernel.Disconnect(s.id.Transport, *s.endpoint)
	}
	if s.hasConnection && (s.bound || mode == netlink.Terminate) {
		err = errors.Join(err, s.kernel.Stop(s.id, mode))
	}
	if err != nil {
		s.log.Debug("disconnecting", "cause", err)
	}
	s.endpoint, s.bound, s.up = nil, false, false
}

// explain adds the likely cause to an iSER failure, since the kernel gives none.
func (s *session) explain(err error) error {
	if s.config.transport != transportISER || exit.CodeOf(err) != exit.ConnectTimeout || s.ctx.Err() != nil {
		return err
	}
	return fmt.Errorf("%w; %s", err, s.machine.explainISER(s.peer))
}
