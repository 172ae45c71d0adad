package divert

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// A socket is a descriptor that Go's poller does not know, since its file may be the program's too.
type socket int

func newSocket(family int) (socket, error) {
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	return socket(fd), err
}

func (s socket) close() { _ = unix.Close(int(s)) }

// An option is a socket option whose value is an int.
type option struct{ level, name int }

var (
	reuseAddr = option{unix.SOL_SOCKET, unix.SO_REUSEADDR}
	reusePort = option{unix.SOL_SOCKET, unix.SO_REUSEPORT}
	v6Only    = option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY}
	device    = option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX}

	// bindOptions decide where a socket may be bound.
	bindOptions = []option{reusePort, v6Only, {unix.IPPROTO_IP, unix.IP_FREEBIND}}
	// inheritedOptions pass from a listener to the sockets that it accepts.
	inheritedOptions = []option{
		reuseAddr, {unix.SOL_SOCKET, unix.SO_KEEPALIVE}, {unix.SOL_SOCKET, unix.SO_OOBINLINE},
		{unix.IPPROTO_IP, unix.IP_TOS}, {unix.IPPROTO_IPV6, unix.IPV6_TCLASS},
		{unix.IPPROTO_TCP, unix.TCP_NODELAY}, {unix.IPPROTO_TCP, unix.TCP_CORK}, {unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT},
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL}, {unix.IPPROTO_TCP, unix.TCP_KEEPCNT},
	}
)

// get returns 0 for an option that the socket lacks.
func (s socket) get(o option) int {
	value, _ := unix.GetsockoptInt(int(s), o.level, o.name)
	return value
}

// set is for values that Linux has accepted on a socket of the same kind.
func (s socket) set(o option, value int) { _ = unix.SetsockoptInt(int(s), o.level, o.name, value) }

func (s socket) copyOptions(from socket, options []option) {
	for _, o := range options {
		if value := from.get(o); value != s.get(o) {
			s.set(o, value)
		}
	}
}

// inherit gives s the options that accept would have copied from the listener.
func (s socket) inherit(listener socket) {
	s.copyOptions(listener, inheritedOptions)
	if linger, err := unix.GetsockoptLinger(int(listener), unix.SOL_SOCKET, unix.SO_LINGER); err == nil {
		_ = unix.SetsockoptLinger(int(s), unix.SOL_SOCKET, unix.SO_LINGER, linger)
	}
	for _, name := range []int{unix.SO_RCVTIMEO, unix.SO_SNDTIMEO} {
		limit := unix.NsecToTimeval(int64(listener.timeout(name)))
		_ = unix.SetsockoptTimeval(int(s), unix.SOL_SOCKET, name, &limit)
	}
}

func (s socket) timeout(name int) time.Duration {
	limit, err := unix.GetsockoptTimeval(int(s), unix.SOL_SOCKET, name)
	if err != nil {
		return 0
	}
	return time.Duration(limit.Nano())
}

// bufferSizes are read before a socket connects, which lets Linux tune them.
type bufferSizes map[option]int

func (s socket) bufferSizes() bufferSizes {
	send, receive := option{unix.SOL_SOCKET, unix.SO_SNDBUF}, option{unix.SOL_SOCKET, unix.SO_RCVBUF}
	return bufferSizes{send: s.get(send), receive: s.get(receive)}
}

// resize leaves a default size alone, since setting one ends its tuning.
func (s socket) resize(sizes bufferSizes) {
	for o, size := range sizes {
		if size != s.get(o) {
			s.set(o, size/2) // Linux doubles it
		}
	}
}

// cookie returns a number that Linux never reuses: the socket's or its network namespace's.
func (s socket) cookie(name int) uint64 {
	cookie, _ := unix.GetsockoptUint64(int(s), unix.SOL_SOCKET, name)
	return cookie
}

func (s socket) family() int { return s.get(option{unix.SOL_SOCKET, unix.SO_DOMAIN}) }

func (s socket) isTCP() bool {
	family := s.family()
	return (family == unix.AF_INET || family == unix.AF_INET6) &&
		s.get(option{unix.SOL_SOCKET, unix.SO_TYPE}) == unix.SOCK_STREAM &&
		s.get(option{unix.SOL_SOCKET, unix.SO_PROTOCOL}) == unix.IPPROTO_TCP
}

// idle reports that the socket neither listens nor has a connection.
func (s socket) idle() bool {
	info, err := unix.GetsockoptTCPInfo(int(s), unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.State == unix.BPF_TCP_CLOSE
}

// shutDown reports that nothing more can arrive.
func (s socket) shutDown() bool {
	events := []unix.PollFd{{Fd: int32(s), Events: unix.POLLRDHUP}}
	n, _ := unix.Poll(events, 0)
	return n > 0
}

func (s socket) blocking() bool {
	flags, _ := unix.FcntlInt(uintptr(s), unix.F_GETFL, 0)
	return flags&unix.O_NONBLOCK == 0
}

func (s socket) local() netip.AddrPort {
	switch name, _ := unix.Getsockname(int(s)); name := name.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(name.Addr), uint16(name.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(scoped(name.Addr, name.ZoneId), uint16(name.Port))
	}
	return netip.AddrPort{}
}

func (s socket) bind(addr netip.AddrPort) error { return unix.Bind(int(s), sockaddr(s.family(), addr)) }

// startConnecting does not wait, even on a blocking socket.
func (s socket) startConnecting(addr netip.AddrPort) error {
	if s.blocking() {
		if err := unix.SetNonblock(int(s), true); err != nil {
			return err
		}
		defer func() { _ = unix.SetNonblock(int(s), false) }()
	}
	if err := unix.Connect(int(s), sockaddr(s.family(), addr)); !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	return nil
}
