//go:build rdmacore

package rdmacore

// #include <rdma/rdma_cma.h>
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/verbs"
)

const (
	listenBacklog = 1024
	// placeInterval is how often a listener checks that its port still has its address.
	placeInterval = 2 * time.Second
	// siwHeadStart is how long an acceptor on siw waits for the dialler to send
	// first. siw does not enforce that rule, yet drops a connection on which
	// data follows the MPA reply too closely. A dialler's Write cannot be seen.
	siwHeadStart = 500 * time.Millisecond
)

var errLoopback = errors.New("an RDMA listener on a loopback address would accept connections from every adapter; " +
	"use an adapter's address, or 0.0.0.0 for all of them")

type listener struct {
	endpoint *endpoint
	addr     verbs.Addr
	// placed ends, with the cause, once requests for addr no longer come to the endpoint.
	placed   context.Context
	displace context.CancelCauseFunc

	shutOnce sync.Once
	closed   atomic.Bool
}

// Listen accepts connection requests on addr, which must not be a loopback
// address. It fails with [verbs.ErrNoDevice] if no RDMA device has addr.
func (p Provider) Listen(addr verbs.Addr) (verbs.Listener, error) {
	l, err := p.listen(addr)
	if err != nil {
		return nil, fmt.Errorf("cannot listen for RDMA on %s: %w", addr, err)
	}
	return l, nil
}

func (p Provider) listen(addr verbs.Addr) (*listener, error) {
	if isLoopback(addr) {
		return nil, errLoopback
	}
	ep, err := newEndpoint(addr, p.Log)
	if err != nil {
		return nil, err
	}
	err = ep.bind(addr)
	ep.watchDevice()
	if err == nil {
		if rc, cause := C.rdma_listen(ep.id, listenBacklog); rc != 0 {
			err = explainBind(cause)
		}
	}
	if err != nil {
		ep.close()
		return nil, err
	}
	l := &listener{endpoint: ep, addr: ep.localAddr()}
	present := context.Background()
	if ep.device != nil {
		present = ep.device.present
	}
	l.placed, l.displace = context.WithCancelCause(present)
	if ep.device != nil && addr.IP.IsValid() {
		l.checkPlaceLater(int(ep.id.port_num))
	}
	return l, nil
}

// checkPlaceLater covers the moves of an address that the kernel does not
// announce: all but the failover of a bond whose MAC address changes.
func (l *listener) checkPlaceLater(port int) {
	time.AfterFunc(placeInterval, func() {
		if l.placed.Err() != nil {
			return
		}
		if l.hasMoved(port) {
			l.displace(errAddressMoved)
		} else {
			l.checkPlaceLater(port)
		}
	})
}

// hasMoved reports false if it cannot tell.
func (l *listener) hasMoved(port int) bool {
	probe, err := newEndpoint(l.addr, nil)
	if err != nil {
		return false
	}
	defer probe.close()
	if err := probe.bind(anyPort(l.addr)); err != nil {
		return errors.Is(err, verbs.ErrNoDevice) && !l.endpoint.device.vanished()
	}
	probe.watchDevice()
	return probe.device != l.endpoint.device || int(probe.id.port_num) != port
}

func (l *listener) Addr() verbs.Addr { return l.addr }

func (l *listener) Next() (verbs.Request, error) {
	var r *request
	err := l.endpoint.wait(l.placed, func(e event) bool {
		switch e.kind {
		case C.RDMA_CM_EVENT_CONNECT_REQUEST:
			r = l.adopt(e)
		case C.RDMA_CM_EVENT_ADDR_CHANGE:
			l.displace(errAddressMoved)
		}
		return r != nil
	})
	switch {
	case r != nil:
		return r, nil
	case l.closed.Load():
		return nil, net.ErrClosed
	case l.placed.Err() != nil:
		l.shut()
		return nil, fmt.Errorf("RDMA listener on %s: %w", l.addr, l.whyDisplaced())
	}
	return nil, err
}

// whyDisplaced prefers the device's removal, which takes its addresses too.
func (l *listener) whyDisplaced() error {
	if dev := l.endpoint.device; dev != nil && dev.present.Err() != nil {
		return verbs.ErrDeviceRemoved
	}
	return context.Cause(l.placed)
}

// adopt moves a request's identifier to a channel of its own, so that it can
// outlive the listener. If that fails, the request is refused and Accept says why.
func (l *listener) adopt(e event) *request {
	ep := &endpoint{id: e.id, log: l.endpoint.log}
	r := &request{event: e}
	if r.failure = ep.holdDevice(); r.failure == nil {
		r.peer = ep.peer(e.privateData)
		ep.watchDevice()
		r.failure = ep.openChannel()
	}
	if r.failure == nil {
		if rc, err := C.rdma_migrate_id(ep.id, ep.channel); rc != 0 {
			r.failure = fmt.Errorf("cannot take over the request: %w", err)
		}
	}
	if r.failure != nil {
		_ = ep.reject(nil)
		ep.close()
		return r
	}
	r.endpoint.Store(ep)
	return r
}

func (l *listener) Close() error {
	l.closed.Store(true)
	l.shut()
	return nil
}

// shut destroys the identifier, upon which the kernel refuses waiting requests.
func (l *listener) shut() {
	l.displace(net.ErrClosed)
	l.shutOnce.Do(l.endpoint.close)
}

type request struct {
	event event
	peer  verbs.Peer
	// failure is why the request has been refused already.
	failure error
	// endpoint is nil once the request has been answered.
	endpoint atomic.Pointer[endpoint]
}

func (r *request) Peer() verbs.Peer { return r.peer }

func (r *request) take() (*endpoint, error) {
	if r.failure != nil {
		return nil, r.failure
	}
	if ep := r.endpoint.Swap(nil); ep != nil {
		return ep, nil
	}
	return nil, fmt.Errorf("the request has been answered already: %w", net.ErrClosed)
}

func (r *request) Accept(ctx context.Context, config verbs.Config) (verbs.Conn, error) {
	ep, err := r.take()
	if err == nil {
		c := newConn(ep, r.peer, config)
		if err = c.accept(ctx, r.event, config); err == nil {
			return c, nil
		}
		_ = c.Close()
	}
	return nil, fmt.Errorf("RDMA connection from %s: %w", r.peer.Remote, err)
}

func (c *conn) accept(ctx context.Context, offer event, config verbs.Config) error {
	ctx, cancel := boundSetUp(ctx)
	defer cancel()
	dev := c.device
	outbound, inbound := dev.offeredReads(offer)
	outbound = min(outbound, config.OutboundReads, dev.maxOutboundReads)
	inbound = min(inbound, config.InboundReads, dev.maxInboundReads)

	err := checkConfig(config, verbs.MaxAcceptData)
	if err == nil {
		err = c.prepare(config, outbound)
	}
	if err != nil {
		if !c.closed() {
			_ = c.endpoint.reject(nil)
		}
		return err
	}
	if err := c.endpoint.accept(config.PrivateData, outbound, inbound); err != nil {
		return fmt.Errorf("cannot accept on %s (the peer may have given up): %w", dev.name, err)
	}
	// Sends that arrive before this event wait in the completion queue.
	if _, err := c.endpoint.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED); err != nil {
		return err
	}
	if dev.siw {
		c.start(siwHeadStart)
	} else {
		c.start(0)
	}
	return nil
}

func (r *request) Reject(privateData []byte) error {
	ep, err := r.take()
	if err == nil {
		defer ep.close()
		// Too long an answer is dropped, and the peer is refused all the same.
		if err = checkPrivateData(privateData, verbs.MaxRejectData); err != nil {
			privateData = nil
		}
		err = errors.Join(err, ep.reject(privateData))
	}
	if err != nil {
		return fmt.Errorf("rejecting the RDMA connection from %s: %w", r.peer.Remote, err)
	}
	return nil
}
