package conformance

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"rdmastor/verbs"
)

const (
	// patience bounds every wait. It suits an emulated guest on a busy machine.
	patience = 60 * time.Second
	// settle gives another goroutine time to block. No result depends on it.
	settle = 50 * time.Millisecond
)

// A rig is one test's listener.
type rig struct {
	*testing.T
	provider verbs.Provider
	listen   verbs.Addr
	listener verbs.Listener
}

func newRig(t *testing.T, p verbs.Provider, listen verbs.Addr) *rig {
	listener, err := p.Listen(listen)
	if err != nil {
		t.Fatalf("Listen: %v", err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return &rig{T: t, provider: p, listen: listen, listener: listener}
}

func (r *rig) sub(name string, run func(*rig)) {
	r.Run(name, func(t *testing.T) {
		sub := *r
		sub.T = t
		run(&sub)
	})
}

func (r *rig) must(what string, err error) {
	r.Helper()
	if err != nil {
		r.Fatalf("%s: %v", what, err)
	}
}

func (r *rig) context() context.Context {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	r.Cleanup(cancel)
	return ctx
}

func (r *rig) equal(what string, got, want []byte) {
	r.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	r.Fatalf("%s: got %d bytes, want %d; they first differ at byte %d", what, len(got), len(want), at)
}

type outcome[T any] struct {
	value T
	err   error
}

// background runs f in a goroutine.
func background[T any](f func() (T, error)) <-chan outcome[T] {
	done := make(chan outcome[T], 1)
	go func() {
		value, err := f()
		done <- outcome[T]{value, err}
	}()
	return done
}

func await[T any](r *rig, what string, done <-chan outcome[T]) (T, error) {
	r.Helper()
	select {
	case o := <-done:
		return o.value, o.err
	case <-time.After(patience):
		r.Fatalf("%s did not return within %v", what, patience)
		panic("unreachable")
	}
}

func defaultConfig() verbs.Config {
	return verbs.Config{SendDepth: 16, ReceiveDepth: 256, OutboundReads: 4, InboundReads: 4}
}

func (r *rig) startDial(ctx context.Context, config verbs.Config) <-chan outcome[verbs.Conn] {
	return background(func() (verbs.Conn, error) { return r.provider.Dial(ctx, r.listener.Addr(), config) })
}

func (r *rig) nextRequest() verbs.Request {
	r.Helper()
	request, err := await(r, "Next", background(r.listener.Next))
	r.must("Next", err)
	return request
}

// own closes conn when the test ends.
func (r *rig) own(conn verbs.Conn) {
	r.Cleanup(func() { _ = conn.Close() })
}

// connect returns two ends that nobody polls yet.
func (r *rig) connect(ctx context.Context, dial, accept verbs.Config) (dialler, acceptor verbs.Conn) {
	r.Helper()
	dialled := r.startDial(ctx, dial)
	acceptor, err := r.nextRequest().Accept(ctx, accept)
	r.must("Accept", err)
	r.own(acceptor)
	dialler, err = await(r, "Dial", dialled)
	r.must("Dial", err)
	r.own(dialler)
	return dialler, acceptor
}

// pair returns two polled ends with the same configuration.
func (r *rig) pair(config verbs.Config) (dialler, acceptor *end) {
	r.Helper()
	d, a := r.connect(r.context(), config, config)
	return r.poll(d), r.poll(a)
}

// An end is a connection whose completions a goroutine collects.
type end struct {
	verbs.Conn
	r              *rig
	sent, received chan verbs.Completion
	// cause is what ended Poll. It is set before the channels are closed.
	cause error
}

// maxUnread is more completions than any test leaves unread.
const maxUnread = 4096

func (r *rig) poll(conn verbs.Conn) *end {
	e := &end{Conn: conn, r: r, sent: make(chan verbs.Completion, maxUnread), received: make(chan verbs.Completion, maxUnread)}
	go func() {
		defer close(e.sent)
		defer close(e.received)
		// Fewer than most tests post, so that Poll must keep the rest.
		into := make([]verbs.Completion, 7)
		for e.cause == nil {
			var n int
			n, e.cause = conn.Poll(into, time.Time{})
			for _, c := range into[:n] {
				if c.Op == verbs.OpReceive {
					e.received <- c
				} else {
					e.sent <- c
				}
			}
		}
	}()
	return e
}

// expect takes the next completion of op's queue, which must be that of id.
func (e *end) expect(op verbs.Op, id uint64) verbs.Completion {
	e.r.Helper()
	queue := e.sent
	if op == verbs.OpReceive {
		queue = e.received
	}
	select {
	case c, open := <-queue:
		if !open {
			e.r.Fatalf("the connection ended before %v %d completed: %v", op, id, e.cause)
		}
		if c.Op != op || c.ID != id {
			e.r.Fatalf("%v %d completed, want %v %d", c.Op, c.ID, op, id)
		}
		return c
	case <-time.After(patience):
		e.r.Fatalf("%v %d did not complete within %v", op, id, patience)
		panic("unreachable")
	}
}

// ended waits for Poll to fail. It returns the unread completions and the cause.
func (e *end) ended() ([]verbs.Completion, error) {
	e.r.Helper()
	return await(e.r, "Poll on a connection that should end", background(func() ([]verbs.Completion, error) {
		var unread []verbs.Completion
		for c := range e.sent {
			unread = append(unread, c)
		}
		for c := range e.received {
			unread = append(unread, c)
		}
		return unread, e.cause
	}))
}

func (e *end) post(work ...verbs.Work) {
	e.r.Helper()
	e.r.must("Post", e.Post(work))
}

func (e *end) postReceive(receives ...verbs.Receive) {
	e.r.Helper()
	e.r.must("PostReceive", e.PostReceive(receives))
}

func (e *end) register(buf []byte, access verbs.Access) memory {
	e.r.Helper()
	m, err := register(e, buf, access)
	e.r.must("Register", err)
	return m
}

// signal sends a message to peer and waits for it. Every earlier Write has
// then landed, and the peer's program is ordered after this end's.
func (e *end) signal(peer *end) {
	e.r.Helper()
	const id = 1 << 63
	peer.postReceive(peer.register(make([]byte, 1), 0).receive(id))
	e.post(e.register([]byte{1}, 0).send(id))
	e.expect(verbs.OpSend, id)
	peer.expect(verbs.OpReceive, id)
}

// memory is a part of a registered buffer.
type memory struct {
	verbs.Region
	data []byte
}

func register(conn verbs.Conn, buf []byte, access verbs.Access) (memory, error) {
	region, err := conn.Register(buf, access)
	return memory{region, buf}, err
}

func (m memory) part(offset, size int) memory {
	m.Addr += uint64(offset)
	m.data = m.data[offset : offset+size]
	return m
}

// slot is the i-th of m's equal parts.
func (m memory) slot(i, size int) memory { return m.part(i*size, size) }

func (m memory) receive(id uint64) verbs.Receive {
	return verbs.Receive{ID: id, Data: m.data, LocalKey: m.LocalKey}
}

func (m memory) send(id uint64) verbs.Work { return m.work(verbs.OpSend, id, memory{}) }

func (m memory) work(op verbs.Op, id uint64, remote memory) verbs.Work {
	return verbs.Work{ID: id, Op: op, Data: m.data, LocalKey: m.LocalKey, RemoteKey: remote.RemoteKey, RemoteAddr: remote.Addr}
}

func quiet(w verbs.Work) verbs.Work {
	w.Quiet = true
	return w
}

// pattern returns bytes that differ by seed and by position.
func pattern(seed byte, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}
