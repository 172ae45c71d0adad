package soak

import (
	"net"
	"net/netip"
	"sync"
	"testing"

	"rdmastor/internal/testkit/daemontest"
)

// A direction is one half of a cable.
type direction int

const (
	toTarget direction = iota
	toInitiator
)

// A cable is a TCP proxy on loopback for one connection.
type cable struct {
	listener *net.TCPListener
	gone     chan struct{} // closed once both ends have hung up

	mu                sync.Mutex
	thawed            sync.Cond
	initiator, target *net.TCPConn
	frozen            bool
	// silent keeps everything from the target, even that the initiator has left.
	silent bool
	// cutAfter counts down the bytes that may still pass, if it is not negative.
	cutAfter [2]int
}

// newCable leads to target whoever first connects to addr.
func newCable(t testing.TB, target netip.AddrPort) (c *cable, addr netip.AddrPort) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	daemontest.Must(t, err)
	c = &cable{listener: listener, gone: make(chan struct{}), cutAfter: [2]int{-1, -1}}
	c.thawed.L = &c.mu
	go c.run(target)
	return c, listener.Addr().(*net.TCPAddr).AddrPort()
}

func (c *cable) run(addr netip.AddrPort) {
	defer close(c.gone)
	initiator, err := c.listener.AcceptTCP()
	_ = c.listener.Close()
	if err != nil {
		return
	}
	defer initiator.Close()
	target, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return
	}
	defer target.Close()
	c.change(func() { c.initiator, c.target = initiator, target })
	var pumps sync.WaitGroup
	pumps.Go(func() { c.pump(toTarget, initiator, target) })
	c.pump(toInitiator, target, initiator)
	pumps.Wait()
}

// pump reads on when its writes fail, so that the other half loses nothing.
func (c *cable) pump(way direction, from, to *net.TCPConn) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		n, cut, silent := c.pass(way, n)
		if !silent {
			_, _ = to.Write(buffer[:n])
		}
		switch {
		case cut:
			_, _ = from.Close(), to.Close()
			return
		case err == nil:
		case silent:
			return
		default:
			_ = to.CloseWrite()
			return
		}
	}
}

// pass waits out a freeze, and says how many of n bytes get through.
func (c *cable) pass(way direction, n int) (passed int, cut, silent bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.frozen {
		c.thawed.Wait()
	}
	if left := &c.cutAfter[way]; *left >= 0 {
		n = min(n, *left)
		*left -= n
		cut = *left == 0
	}
	return n, cut, c.silent
}

func (c *cable) change(edit func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
	c.thawed.Broadcast()
}

func (c *cable) freeze() { c.change(func() { c.frozen = true }) }
func (c *cable) thaw()   { c.change(func() { c.frozen = false }) }

// cut closes both ends once so many more bytes have gone one way.
func (c *cable) cut(way direction, after int) { c.change(func() { c.cutAfter[way] = after }) }

// halfOpen resets the initiator's end, and leaves the target's open and silent.
func (c *cable) halfOpen() {
	c.change(func() {
		c.silent = true
		abort(c.initiator)
	})
}

// reset sends both ends a TCP reset.
func (c *cable) reset() {
	c.change(func() {
		_ = c.listener.Close()
		abort(c.initiator)
		abort(c.target)
		c.frozen = false
	})
}

func abort(end *net.TCPConn) {
	if end != nil {
		_, _ = end.SetLinger(0), end.Close() // it may be closed already
	}
}

func (c *cable) isGone() bool {
	select {
	case <-c.gone:
		return true
	default:
		return false
	}
}
