package link

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"rdmastor/internal/net/portal"
	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
)

// ListenConfig says what a listener answers. One port can serve both transports.
type ListenConfig struct {
	Addr     netip.AddrPort
	TCP, SDP bool
	Options
	Log *slog.Logger
}

// A Listener is bound from Listen on, and answers during Serve.
type Listener struct {
	config ListenConfig
	portal *portal.Portal
}

// Listen binds the address. Port 0 picks one.
func Listen(config ListenConfig) (*Listener, error) {
	answers := portal.Config{Addr: verbs.Addr{IP: config.Addr}, PlainTCP: config.TCP, Log: config.Log}
	answers.Report = func(peer, stage string, cause error) { LogDrop(config.Log.With("stage", stage), peer, cause) }
	if config.SDP {
		answers = answers.WithRDMA(config.RDMA, config.CRC)
	}
	p, err := portal.Open(answers)
	if err != nil {
		return nil, err
	}
	return &Listener{config, p}, nil
}

// Addr returns the address that is bound.
func (l *Listener) Addr() netip.AddrPort { return l.portal.Addr().IP }

// Serve calls handle, on a goroutine of its own, with each connection, which
// handle must close. When ctx ends it stops listening and waits for those calls.
func (l *Listener) Serve(ctx context.Context, handle func(Conn)) {
	var workers sync.WaitGroup
	requests := newRequestQueue(l.portal.Addr())
	streams := sdp.Listen(sdp.Config{ZcopyThreshold: l.config.ZcopyThreshold, OnDrop: l.logDrop}, requests)
	workers.Go(func() {
		for {
			conn, err := streams.Accept()
			if err != nil { // closed: requests cannot fail
				return
			}
			workers.Go(func() { handle(sdpConn{conn.(*sdp.Conn)}) })
		}
	})
	l.portal.Serve(ctx, func(caller portal.Caller) {
		workers.Go(func() {
			switch tcp, request, err := l.identify(ctx, caller); {
			case tcp != nil:
				handle(NewTCPConn(tcp))
			case err == nil:
				requests.put(request)
			case !errors.Is(err, io.EOF) && ctx.Err() == nil:
				l.logDrop(caller.Remote.String(), err)
			}
		})
	})
	_ = streams.Close()
	workers.Wait()
}

func (l *Listener) identify(ctx context.Context, caller portal.Caller) (*net.TCPConn, verbs.Request, error) {
	// Behind a relay the server may speak first, and a client may begin as iWARP does.
	if !l.config.SDP {
		return caller.TCP(), nil, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, setupTime, errors.New("the peer said nothing for "+setupTime.String()))
	defer cancel()
	return caller.Identify(ctx)
}

func (l *Listener) logDrop(peer string, cause error) { LogDrop(l.config.Log, peer, cause) }

// LogDrop tells why a peer was not served to the end.
func LogDrop(log *slog.Logger, peer string, cause error) {
	log.Warn("refused or dropped", "peer", peer, "cause", cause)
}

// A requestQueue is the verbs.Listener through which a portal's RDMA peers reach SDP.
type requestQueue struct {
	addr      verbs.Addr
	requests  chan verbs.Request
	closed    chan struct{}
	closeOnce sync.Once
}

func newRequestQueue(addr verbs.Addr) *requestQueue {
	return &requestQueue{addr: addr, requests: make(chan verbs.Request), closed: make(chan struct{})}
}

func (q *requestQueue) put(request verbs.Request) {
	select {
	case q.requests <- request:
	case <-q.closed:
		_ = request.Reject(nil)
	}
}

func (q *requestQueue) Next() (verbs.Request, error) {
	select {
	case request := <-q.requests:
		return request, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *requestQueue) Addr() verbs.Addr { return q.addr }

func (q *requestQueue) Close() error {
	q.closeOnce.Do(func() { close(q.closed) })
	return nil
}
