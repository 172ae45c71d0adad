package divert

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/relay"
)

// carryConnection runs carry until abortDelivery is called, and records an abort.
func (s *supervisor) carryConnection(open context.Context, program link.TCPConn, conn link.Conn) {
	// Both ends learn of any other failure by a reset.
	if abort, ok := errors.AsType[*abortError](carry(s.delivery, open, program, conn)); ok {
		s.abort.Store(abort)
	}
}

// carry joins the supervisor's end of a program's socket to the peer. What the program
// wrote is delivered even after open has ended, for as long as the peer is reachable.
// If delivery ends first, both ends are reset.
func carry(delivery, open context.Context, program link.TCPConn, conn link.Conn) error {
	local, remote := &programEnd{TCPConn: program}, &peer{Conn: conn, open: open}
	defer context.AfterFunc(open, func() {
		remote.stopReadingIfDone()
		local.bufferInput()
	})()
	return relay.Join(delivery, local, remote)
}

// A programEnd is the supervisor's end of a program's socket.
type programEnd struct {
	link.TCPConn

	mu       sync.Mutex // held throughout a Read
	buffered bytes.Buffer
	finalErr error // returned once buffered is empty
}

// bufferInput reads the rest of the stream from a socket that the program has closed. Linux would
// discard that socket's send queue after a few minutes with a zero window. The two sockets' buffers bound the size.
func (p *programEnd) bufferInput() {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, err := p.buffered.ReadFrom(p.TCPConn)
	p.finalErr = cmp.Or(p.finalErr, err, io.EOF)
}

func (p *programEnd) Read(b []byte) (n int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.buffered.Len() > 0:
		return p.buffered.Read(b)
	case p.finalErr == nil:
		n, p.finalErr = p.TCPConn.Read(b)
	}
	return n, p.finalErr
}

// A peer is not waited for once the program has closed its socket and all it wrote is acknowledged.
type peer struct {
	link.Conn
	open    context.Context
	flushed atomic.Bool
}

func (p *peer) stopReadingIfDone() {
	if p.open.Err() != nil && p.flushed.Load() {
		_ = p.SetReadDeadline(time.Now()) // fails only on a closed connection
	}
}

// CloseWrite succeeds, as on TCP, even if the peer has already closed. If data was lost, Flush fails.
func (p *peer) CloseWrite() error {
	_ = p.Conn.CloseWrite()
	return nil
}

func (p *peer) Flush() error {
	err := p.Conn.Flush()
	p.flushed.Store(true)
	p.stopReadingIfDone()
	return err
}

func (p *peer) Read(b []byte) (int, error) {
	n, err := p.Conn.Read(b)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return n, io.EOF
	}
	return n, err
}
