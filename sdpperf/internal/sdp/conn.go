// Package sdp is a byte stream over an RDMA connection, by the Sockets Direct
// Protocol. Short writes are copied through registered buffers under credit
// flow control. A long one is advertised with a SrcAvail, and the peer's Read
// fetches it by RDMA from the writer's buffer straight into its own.
//
// # Locking
//
// One mutex guards a connection. It is held throughout every function here
// whose receiver is a Conn and whose name is not exported, unless its comment
// says otherwise, and is let go only to wait. See progress.go for who polls.
package sdp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"rdmastor/verbs"
)

// DefaultZcopyThreshold is OFED's.
const DefaultZcopyThreshold = 64 << 10

const (
	defaultPeerTimeout = 10 * time.Second
	defaultOfferLife   = 100 * time.Millisecond
)

// Config holds the options of a connection, or of those that a listener accepts.
type Config struct {
	// ZcopyThreshold is the shortest Write that goes by SrcAvail. Zero means
	// DefaultZcopyThreshold, and a negative number never.
	ZcopyThreshold int
	// OnDrop, if set, is told of a handshake that a listener refused or that
	// failed, and of a verbs listener that ended. Calls may overlap.
	OnDrop func(peer string, cause error)
	// PeerTimeout bounds the wait for the peer in a handshake, a cancel and
	// Close. It is also the interval between probes of a peer that blocks a
	// Write or a Flush. Zero means 10 seconds.
	PeerTimeout time.Duration

	// offerLife is how long the peer's SrcAvail waits for a Read.
	offerLife time.Duration
}

func (cfg Config) withDefaults() Config {
	cfg.PeerTimeout = cmp.Or(cfg.PeerTimeout, defaultPeerTimeout)
	cfg.offerLife = cmp.Or(cfg.offerLife, defaultOfferLife)
	return cfg
}

// Stats counts what a connection has carried.
type Stats struct {
	// Bytes of the stream, by the way that they travelled. Received bytes count
	// once Read has returned them.
	BcopySent, BcopyReceived int64
	ZcopySent, ZcopyReceived int64
	// Cancels counts the SrcAvails that this end withdrew, at a deadline or a close.
	Cancels int64
	// Declined counts those that the peer turned down unasked, and whose rest
	// therefore went by buffer copy.
	Declined int64
}

// A Conn is one end of a stream, and a net.Conn. No buffer passed to Read or
// Write stays registered after the call. Call Close or Abort to free it.
type Conn struct {
	link verbs.Conn
	info verbs.Info
	cfg  Config

	mu sync.Mutex
	progress
	memory
	credits
	sender
	receiver
	prober
	stats Stats

	closed bool  // by Close or Abort
	err    error // why the link ended
}

var _ net.Conn = (*Conn)(nil)

// newConn needs no lock.
func newConn(cfg Config) *Conn {
	c := &Conn{cfg: cfg.withDefaults()}
	c.changed.L, c.pollReturned.L = &c.mu, &c.mu
	c.ended = make(chan struct{})
	return c
}

// LocalAddr returns a verbs.Addr.
func (c *Conn) LocalAddr() net.Addr { return c.info.Local }

// RemoteAddr returns a verbs.Addr.
func (c *Conn) RemoteAddr() net.Addr { return c.info.Remote }

// Provider is "iwarp" or "rdmacore".
func (c *Conn) Provider() string { return c.info.Provider }

// Device names the adapter, and is empty in software.
func (c *Conn) Device() string { return c.info.Device }

// CRC reports whether software computes MPA's checksum on this connection.
func (c *Conn) CRC() bool { return c.info.CRC }

// Stats returns the counts so far. It works after Close too.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// SetZcopyThreshold changes [Config.ZcopyThreshold] for later Writes.
func (c *Conn) SetZcopyThreshold(threshold int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cfg.ZcopyThreshold = threshold
}

// CloseWrite ends this direction of the stream after what has been written, and
// interrupts a Write in progress. It does not wait.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.err != nil && !c.writeClosed:
		return c.opError("close", c.err)
	}
	c.writeClosed = true
	c.sendControl()
	c.wakeAll()
	return nil
}

// Flush follows CloseWrite. It waits, with no timeout, until the peer has acknowledged
// the whole stream. It fails if the link ends with unacknowledged data.
func (c *Conn) Flush() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flushCallers++
	c.scheduleProbe()
	for c.err == nil && (!c.disconnSent || !c.acknowledged(c.disconnSeq)) {
		c.await()
	}
	c.flushCallers--
	return c.checkAcknowledged("flush")
}

// checkAcknowledged follows a wait for the acknowledgement of the DisConn.
func (c *Conn) checkAcknowledged(op string) error {
	if c.dataInFlight {
		return c.opError(op, fmt.Errorf("the last bytes written may not have arrived: %w", c.err))
	}
	return nil
}

// Close ends the stream, interrupts Read and Write, and discards unread input.
// It waits, for at most PeerTimeout, until the peer's end holds all that was
// written, whether or not its program has read it, and fails if that is in doubt.
func (c *Conn) Close() error {
	defer c.background.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.closed, c.writeClosed = true, true
	c.discardInput()
	c.ackDue = c.ungranted() > 0 // the peer's own Close will want to know what came
	c.sendControl()
	c.wakeAll()
	c.awaitPeer("acknowledge the close", func() bool {
		return c.disconnSent && c.acknowledged(c.disconnSeq) && !c.offer.open && !c.ackDue && c.sendsCompleted >= c.lastSignalled
	})
	c.release()
	return c.checkAcknowledged("close")
}

// Abort resets the connection without waiting, and frees it. What the peer has
// not received is lost. It may be repeated, and cuts a Close short.
func (c *Conn) Abort() {
	defer c.background.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.sendAbort()
	c.release()
}

// release frees all that the connection holds. It may be repeated.
func (c *Conn) release() {
	c.fail(net.ErrClosed)
	c.readDeadline.stop()
	c.writeDeadline.stop()
	c.inbox = inbox{}
	c.unmap()
	c.wakeAll()
}

var errReset = fmt.Errorf("the peer disconnected: %w", syscall.ECONNRESET)

// fail ends the link; the first cause is kept. When it returns, nothing touches
// a caller's buffer again. What has been received can still be read.
func (c *Conn) fail(cause error) {
	if c.err != nil {
		return
	}
	if errors.Is(cause, io.EOF) {
		cause = errReset // only a DisConn is the end of the stream
	}
	c.err = cause
	if c.link != nil {
		_ = c.link.Close() // the cause above is the one to report
	}
	c.countRegistered(-c.registered)
	c.stopOfferTimer()
	c.stopProbeTimer()
	close(c.ended)
	c.changed.Broadcast()
	c.pollReturned.Signal()
}

// opError needs no lock.
func (c *Conn) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: "sdp", Source: c.info.Local, Addr: c.info.Remote, Err: err}
}
