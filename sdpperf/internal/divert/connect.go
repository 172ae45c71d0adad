package divert

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/rules"
	"rdmastor/sdpperf/internal/seccomp"
)

const (
	// holdTime is how long connect is kept waiting for SDP's outcome. Within it, a fallback is
	// the kernel's own TCP connect. After it, the call goes on at a gate.
	holdTime = 50 * time.Millisecond
	// silenceMemory is how long a server that did not answer is not asked again.
	silenceMemory = 30 * time.Second
)

// A dial is one attempt to reach a server by SDP.
type dial struct {
	program string
	server  netip.AddrPort
	use     rules.Use
	began   time.Time
	cancel  context.CancelFunc

	done chan struct{} // closed when the rest is set
	conn link.Conn
	path link.Path
	err  error
}

func (d *dial) abandon() {
	d.cancel()
	if <-d.done; d.err == nil {
		d.conn.Abort()
	}
}

func (s *supervisor) connect(call seccomp.Call, sock socket) error {
	if known, _ := s.sockets.find(sock); known.listener != nil {
		return unix.EISCONN
	}
	if !sock.idle() {
		return errUntouched
	}
	s.sockets.remove(sock)
	s.closeAbandonedListeners()
	server, ok := readAddress(call, sock.family())
	if !ok || server.Addr().Is4() && sock.get(v6Only) != 0 {
		return errUntouched
	}
	d := &dial{program: call.Program(), server: reachable(server), began: time.Now(), done: make(chan struct{})}
	switch d.use = s.Choose(rules.Client, d.program, d.server); {
	case d.use == rules.TCP:
		s.report(d.program, "connect to %v: TCP, by rule", d.server)
		return errUntouched
	case d.use == rules.Both && (sock.local().Port() != 0 || !sock.local().Addr().IsUnspecified()):
		return s.withoutSDP(d, errors.New("the program chose its own address, which SDP would not keep"))
	case d.use == rules.Both && sock.hasOtherOwner():
		return s.withoutSDP(d, errors.New("the socket's user or group is not the supervisor's, so SDP would bypass firewall rules that match them"))
	}
	if err := s.checkDivertible(sock); err != nil {
		return s.withoutSDP(d, err)
	}
	s.startDial(d)
	select {
	case <-d.done:
		if d.err != nil {
			return s.withoutSDP(d, d.err)
		}
	case <-time.After(holdTime):
	}
	return s.divert(d, sock)
}

// reachable replaces a wildcard with loopback, as connect does.
func reachable(server netip.AddrPort) netip.AddrPort {
	switch server.Addr() {
	case netip.IPv4Unspecified():
		return netip.AddrPortFrom(loopback4, server.Port())
	case netip.IPv6Unspecified():
		return netip.AddrPortFrom(netip.IPv6Loopback(), server.Port())
	}
	return server
}

// withoutSDP returns connect's answer where SDP is not to be had.
func (s *supervisor) withoutSDP(d *dial, cause error) error {
	if d.use == rules.Both {
		s.report(d.program, "connect to %v: TCP, because %v", d.server, cause)
		return errUntouched
	}
	s.report(d.program, "connect to %v: failed: %v", d.server, cause)
	return errnoOf(cause, unix.ECONNREFUSED)
}

func (s *supervisor) startDial(d *dial) {
	var ctx context.Context
	ctx, d.cancel = context.WithCancel(context.Background())
	s.work.Go(func() {
		defer close(d.done)
		defer d.cancel()
		target := d.target(link.SDP, s.Options)
		if d.use == rules.Both {
			if d.err = s.locate(ctx, d.server, &target); d.err != nil {
				return
			}
		}
		d.conn, d.path, d.err = target.Dial(ctx)
	})
}

func (d *dial) target(transport link.Transport, options link.Options) link.Target {
	return link.Target{Transport: transport, Host: d.server.Addr().String(), Port: d.server.Port(), Options: options}
}

// locate narrows the target's providers to those that the server offers.
func (s *supervisor) locate(ctx context.Context, server netip.AddrPort, target *link.Target) (err error) {
	s.mu.Lock()
	silent := time.Now().Before(s.silentUntil[server])
	s.mu.Unlock()
	if silent {
		return fmt.Errorf("the server gave no answer about SDP within the last %v", silenceMemory)
	}
	if target.RDMA, err = link.Locate(ctx, server, target.RDMA); errors.Is(err, link.ErrUnanswered) {
		s.mu.Lock()
		defer s.mu.Unlock()
		now := time.Now()
		maps.DeleteFunc(s.silentUntil, func(_ netip.AddrPort, until time.Time) bool { return now.After(until) })
		s.silentUntil[server] = now.Add(silenceMemory)
	}
	return err
}

// divert puts the socket at a gate, where it awaits the dial's outcome.
func (s *supervisor) divert(d *dial, sock socket) error {
	var known entry
	select {
	case <-d.done:
		if d.err == nil { // the program may ask for its name as soon as connect returns
			known.local, _ = ends(d.conn)
			known.remote = d.server
		}
	default:
	}
	open, err := s.sockets.add(sock, known)
	var g gate
	if err == nil {
		g, err = newGate(sock)
	}
	if err != nil {
		s.sockets.remove(sock)
		s.work.Go(d.abandon)
		s.report(d.program, "connect to %v: failed: %v", d.server, err)
		return err
	}
	cookie := sock.cookie(unix.SO_COOKIE)
	s.work.Go(func() {
		program, err := s.complete(open, d, g, cookie)
		if err != nil {
			s.report(d.program, "connect to %v: failed: %v", d.server, err)
			g.refuse(open)
			return
		}
		g.close()
		s.carryConnection(open, program, d.conn)
	})
	if sock.blocking() {
		return errUntouched // on a socket that is connecting, the kernel ignores the address and waits
	}
	return unix.EINPROGRESS
}

// complete opens the gate if the server can be reached.
func (s *supervisor) complete(open context.Context, d *dial, g gate, cookie uint64) (link.TCPConn, error) {
	defer context.AfterFunc(open, d.cancel)()
	<-d.done
	way := d.path.String()
	if d.err != nil && d.use == rules.Both {
		way = fmt.Sprintf("TCP through the supervisor, because %v", d.err)
		d.conn, _, d.err = d.target(link.TCP, s.Options).Dial(open)
	}
	if d.err != nil {
		return link.TCPConn{}, d.err
	}
	if time.Since(d.began) >= holdTime {
		s.sockets.sweep() // the program may have given up, and its port may now be another user's
	}
	if open.Err() != nil {
		d.conn.Abort()
		return link.TCPConn{}, errors.New("the program gave up")
	}
	local, _ := ends(d.conn)
	s.sockets.setEnds(cookie, local, d.server)
	program, err := g.open()
	if err != nil {
		d.conn.Abort()
		return program, err
	}
	s.report(d.program, "connect to %v: %s", d.server, way)
	return program, nil
}
