package divert

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/rules"
	"rdmastor/sdpperf/internal/seccomp"
)

// maxWaiting bounds the clients that wait for accept here. More wait in the kernel's backlog.
const maxWaiting = 128

// An arrival is a client that the program has yet to accept.
type arrival struct {
	sock   socket
	remote netip.AddrPort
}

// A listener listens in place of a socket of the program's.
type listener struct {
	program string
	addr    netip.AddrPort
	family  int
	buffers bufferSizes
	use     rules.Use
	// tcp listens at addr, and belongs to port.
	tcp *net.TCPListener
	// restrictions is the state of the program's socket, which has none.
	restrictions restrictionState
	// bell is connected to the program's socket, which holds one byte for each of waiting.
	bell link.TCPConn
	port *link.SharedListener

	places  chan struct{} // one is taken for each of waiting
	arrived chan struct{} // wakes a blocked accept
	ready   chan struct{} // closed once bell is set
	closed  chan struct{}
	close   func()

	mu      sync.Mutex
	waiting []arrival
}

func (s *supervisor) listen(call seccomp.Call, sock socket) error {
	s.listening.Lock()
	defer s.listening.Unlock()
	if known, _ := s.sockets.find(sock); known.listener != nil {
		if sock.shutDown() {
			return unix.EINVAL
		}
		return nil
	}
	if !sock.idle() {
		return errUntouched
	}
	s.sockets.remove(sock)
	s.closeAbandonedListeners()
	if sock.local().Port() == 0 {
		sock.set(option{unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT}, 0)
		if err := sock.bind(sock.local()); err != nil {
			return err
		}
	}
	program, addr := call.Program(), sock.local()
	use := s.Choose(rules.Server, program, addr)
	if use == rules.TCP {
		s.report(program, "listen on %v: TCP, by rule", addr)
		return errUntouched
	}
	switch l, err := s.startListener(program, sock, use, int(int32(call.Args[1]))); {
	case err == nil:
		s.report(program, "listen on %v: %v", addr, l.port)
		return nil
	case use == rules.Both:
		s.report(program, "listen on %v: TCP, because %v", addr, err)
		return errUntouched
	default:
		s.log.Warn("cannot listen for SDP", "program", program, "address", addr.String(), "cause", err)
		return errnoOf(err, unix.EOPNOTSUPP)
	}
}

// startListener leaves the socket idle if it fails.
func (s *supervisor) startListener(program string, sock socket, use rules.Use, backlog int) (*listener, error) {
	if err := s.checkDivertible(sock); err != nil {
		return nil, err
	}
	tcp, err := listenBeside(sock, backlog)
	if err != nil {
		return nil, err
	}
	l := &listener{
		program: program, addr: sock.local(), family: sock.family(), buffers: sock.bufferSizes(), use: use, tcp: tcp,
		places: make(chan struct{}, maxWaiting), arrived: make(chan struct{}, 1), ready: make(chan struct{}), closed: make(chan struct{}),
	}
	l.close = sync.OnceFunc(l.release)
	l.port, err = link.Share(tcp, link.SharedConfig{
		ListenConfig: link.ListenConfig{Addr: l.addr, TCP: use == rules.Both, Options: s.Options, Log: s.log.Logger},
		V6Only:       sock.get(v6Only) != 0, ReusePort: sock.get(reusePort) != 0,
		OnTCP: func(tcp *net.TCPConn) { s.admitTCP(l, tcp) },
		OnSDP: func(conn link.Conn, path link.Path) { s.admitSDP(l, conn, path) },
	})
	if err != nil {
		return nil, err
	}
	var open context.Context
	if l.bell, err = attach(sock); err == nil {
		l.restrictions = sock.readRestrictions()
		open, err = s.sockets.add(sock, entry{local: l.addr, listener: l})
	}
	if err != nil {
		l.close()
		_ = unix.Shutdown(int(sock), unix.SHUT_RDWR) // ends a connect that has begun
		return nil, err
	}
	sock.set(option{unix.IPPROTO_TCP, unix.TCP_LINGER2}, -1) // or else, once closed, it could hold the port in FIN-WAIT-2
	close(l.ready)
	s.closeWithSocket(l)
	context.AfterFunc(open, l.close) // a restriction from another process can keep the socket's FIN from reaching bell
	return l, nil
}

// listenBeside listens at sock's own address, which Linux allows while both have SO_REUSEADDR.
func listenBeside(sock socket, backlog int) (*net.TCPListener, error) {
	twin, err := newSocket(sock.family())
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(twin), "listener")
	defer file.Close()
	defer sock.set(reuseAddr, sock.get(reuseAddr))
	sock.set(reuseAddr, 1)
	twin.set(reuseAddr, 1)
	twin.copyOptions(sock, bindOptions)
	twin.resize(sock.bufferSizes())
	if err := twin.bind(sock.local()); err != nil {
		return nil, err
	}
	if err := unix.Listen(int(twin), backlog); err != nil {
		return nil, err
	}
	tcp, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	return tcp.(*net.TCPListener), nil
}

func (s *supervisor) closeWithSocket(l *listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners[l] = struct{}{}
	s.work.Go(func() {
		_, _ = l.bell.Read(make([]byte, 1))
		l.close()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, l)
	})
}

// closeAbandonedListeners does now what closeWithSocket would do soon. A program
// that closes a listener expects its very next call to find the port free.
func (s *supervisor) closeAbandonedListeners() {
	s.mu.Lock()
	listeners := slices.Collect(maps.Keys(s.listeners))
	s.mu.Unlock()
	for _, l := range listeners {
		if l.abandoned() {
			l.close()
		}
	}
}

func (l *listener) abandoned() bool {
	state := net.ErrClosed
	if raw, err := l.bell.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _, state = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK) })
	}
	return !errors.Is(state, unix.EAGAIN)
}

// release frees the port, and resets the clients that wait.
func (l *listener) release() {
	close(l.closed)
	l.port.Close()
	if l.bell.TCPConn != nil {
		l.bell.Abort() // a reset leaves no TIME-WAIT on the port
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range l.waiting {
		a.reset()
	}
	l.waiting = nil
}

func (a arrival) reset() {
	_ = unix.SetsockoptLinger(int(a.sock), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	a.sock.close()
}

// admitTCP queues the client's own socket, so a plain client never passes through the supervisor.
func (s *supervisor) admitTCP(l *listener, tcp *net.TCPConn) {
	local, remote := ends(tcp)
	fd := -1
	raw, err := tcp.SyscallConn()
	if err == nil {
		_ = raw.Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }) // tcp is open
	}
	_ = tcp.Close()
	if err != nil {
		link.LogDrop(s.log.Logger, remote.String(), err)
		return
	}
	s.report(l.program, "accept from %v on %v: TCP", remote, local)
	l.enqueue(arrival{socket(fd), remote})
}

func (s *supervisor) admitSDP(l *listener, conn link.Conn, path link.Path) {
	local, remote := ends(conn)
	sock, err := newSocket(l.family)
	var open context.Context
	var program link.TCPConn
	if err == nil {
		sock.resize(l.buffers)
		if open, err = s.sockets.add(sock, entry{local: local, remote: remote}); err == nil {
			program, err = attach(sock)
		}
		if err != nil {
			sock.close()
		}
	}
	if err != nil {
		conn.Abort()
		link.LogDrop(s.log.Logger, remote.String(), err)
		return
	}
	s.work.Go(func() { s.carryConnection(open, program, conn) })
	s.report(l.program, "accept from %v on %v: %v", remote, local, path)
	l.enqueue(arrival{sock, remote})
}
