package sdp

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"rdmastor/verbs"
)

// backlog bounds the connections that Accept has yet to return. Each has its buffers.
const backlog = 64

// A Listener is a net.Listener whose connections are of type *Conn.
type Listener struct {
	cfg     Config
	sources []verbs.Listener
	serving atomic.Int32 // how many of sources still do
	places  chan struct{}
	ready   chan *Conn
	ctx     context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup
}

var _ net.Listener = (*Listener)(nil)

// Listen takes over listeners, and accepts streams from all of them.
func Listen(cfg Config, listeners ...verbs.Listener) *Listener {
	l := &Listener{cfg: cfg, sources: listeners, places: make(chan struct{}, backlog), ready: make(chan *Conn)}
	l.ctx, l.end = context.WithCancelCause(context.Background())
	if len(listeners) == 0 {
		l.end(errors.New("there is no RDMA listener"))
	}
	l.serving.Store(int32(len(listeners)))
	for _, source := range listeners {
		l.workers.Go(func() { l.serve(source) })
	}
	return l
}

func (l *Listener) serve(source verbs.Listener) {
	for {
		request, err := source.Next()
		if err != nil {
			l.drop(source.Addr(), err)
			if l.serving.Add(-1) == 0 {
				l.end(err)
			}
			return
		}
		select {
		case l.places <- struct{}{}:
			l.workers.Go(func() {
				l.deliver(request)
				<-l.places
			})
		case <-l.ctx.Done():
			_ = request.Reject(nil) // nobody is left to tell
		}
	}
}

func (l *Listener) deliver(request verbs.Request) {
	peer := request.Peer().Remote
	c, err := accept(l.ctx, request, l.cfg)
	if err != nil {
		l.drop(peer, err)
		return
	}
	select {
	case l.ready <- c:
	case <-l.ctx.Done():
		c.Abort()
	}
}

func (l *Listener) drop(addr verbs.Addr, cause error) {
	if l.cfg.OnDrop != nil && l.ctx.Err() == nil {
		l.cfg.OnDrop(addr.String(), cause)
	}
}

// Accept waits for a stream. It fails only after Close, or when the last verbs
// listener has ended.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, &net.OpError{Op: "accept", Net: "sdp", Addr: l.Addr(), Err: context.Cause(l.ctx)}
	}
}

// Addr returns the verbs.Addr of the first listener.
func (l *Listener) Addr() net.Addr {
	if len(l.sources) == 0 {
		return verbs.Addr{}
	}
	return l.sources[0].Addr()
}

// Close resets the streams that Accept has not returned, and leaves the others.
func (l *Listener) Close() (err error) {
	l.end(net.ErrClosed)
	for _, source := range l.sources {
		err = errors.Join(err, source.Close())
	}
	l.workers.Wait()
	return err
}
