package iwarp

import (
	"container/list"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"rdmastor/verbs"
)

const (
	// maxPending bounds the clients that Next has yet to deliver. One more
	// displaces the oldest, so that silent ones cannot keep others out.
	maxPending = 256
	// acceptPause is the rest after a failed accept, as when out of descriptors.
	acceptPause = 50 * time.Millisecond
)

type listener struct {
	provider Provider
	tcp      *net.TCPListener
	requests chan verbs.Request
	closed   <-chan struct{}
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	mu      sync.Mutex
	pending list.List // of context.CancelFunc, oldest first
}

// Listen accepts requests on addr, which must be an IP address. Clients that
// send no valid MPA request are dropped; use [Provider.Handshake] to learn why.
func (p Provider) Listen(addr verbs.Addr) (verbs.Listener, error) {
	if err := checkAddr(addr); err != nil {
		return nil, err
	}
	network := "tcp"
	if addr.IP.Addr().Is4() {
		network = "tcp4" // or else 0.0.0.0 would mean IPv6 as well
	}
	tcp, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(addr.IP))
	if err != nil {
		return nil, fmt.Errorf("iwarp: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	l := &listener{provider: p, tcp: tcp, requests: make(chan verbs.Request), closed: ctx.Done(), cancel: cancel}
	l.workers.Go(func() { l.serve(ctx) })
	return l, nil
}

func (l *listener) serve(ctx context.Context) {
	for ctx.Err() == nil {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
			continue
		}
		clientCtx, release := l.admit(ctx)
		l.workers.Go(func() {
			defer release()
			l.deliver(clientCtx, tcp)
		})
	}
}

// admit gives a client a place among the pending. Its context ends if it loses it.
func (l *listener) admit(ctx context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancel(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending.Len() == maxPending {
		l.pending.Remove(l.pending.Front()).(context.CancelFunc)()
	}
	place := l.pending.PushBack(cancel)
	return ctx, func() {
		cancel()
		l.mu.Lock()
		defer l.mu.Unlock()
		l.pending.Remove(place)
	}
}

func (l *listener) deliver(ctx context.Context, tcp *net.TCPConn) {
	request, err := l.provider.Handshake(ctx, tcp)
	if err != nil {
		return
	}
	select {
	case l.requests <- request:
	case <-ctx.Done():
		_ = request.Reject(nil)
	}
}

func (l *listener) Next() (verbs.Request, error) {
	select {
	case request := <-l.requests:
		return request, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Addr() verbs.Addr { return addrOf(l.tcp.Addr()) }

func (l *listener) Close() error {
	l.cancel()
	_ = l.tcp.Close() // fails only when repeated
	l.workers.Wait()
	return nil
}
