package iwarp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"rdmastor/internal/batchio"
	"rdmastor/verbs"
)

const (
	maxMessage = 1 << 30
	// maxUnreadPolls is how many Polls in a row may hand out ready completions
	// without a look at the socket.
	maxUnreadPolls = 8
)

type conn struct {
	sock *batchio.Conn

	// mu guards the rest, and sock's writing calls. Nothing waits for the peer
	// while holding it.
	mu      sync.Mutex
	info    verbs.Info
	terms   terms
	regions regionTable
	sender
	receiver

	filling       bool // Poll is at the socket, without mu
	unreadPolls   int
	receivesFirst bool
	// peerGone is set when a write finds the socket reset. The connection ends
	// only after the remaining input, where a Terminate may say why.
	peerGone bool
	closed   bool
	err      error // why the connection ended
}

func newConn(sock *batchio.Conn, peer verbs.Peer, config verbs.Config) *conn {
	return &conn{
		sock:     sock,
		info:     verbs.Info{Peer: peer, Provider: Provider{}.Name(), MaxInline: maxMessage, MaxMessage: maxMessage, SendInvalidate: true},
		regions:  newRegionTable(),
		receiver: receiver{receiveDepth: config.ReceiveDepth, lends: config.Borrow},
	}
}

func (c *conn) establishLocked(agreed terms) {
	c.terms = agreed
	c.info.CRC, c.info.OutboundReads = agreed.crc, agreed.ord
}

func (c *conn) Info() verbs.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.info
}

func (c *conn) Register(buf []byte, access verbs.Access) (verbs.Region, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return verbs.Region{}, net.ErrClosed
	}
	return c.regions.add(buf, access)
}

func (c *conn) Deregister(region verbs.Region) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	if len(c.unplaced) > 0 && c.segment.op == opWrite && c.segment.stag == region.LocalKey {
		// The rest of the segment has nowhere to go, and Poll may be reading
		// into the region this moment. Closing the socket waits for that.
		c.failLocked(c.blame(faultf(taggedBadSTag, "key %#x was deregistered during the peer's RDMA Write", region.LocalKey), nil))
	}
	return c.regions.remove(region.LocalKey)
}

// Poll reads at most once, so that the socket's Wake is the connection's.
func (c *conn) Poll(into []verbs.Completion, deadline time.Time) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.progressLocked()
	ready := c.completionReady()
	if ready && c.unreadPolls < maxUnreadPolls {
		c.unreadPolls++
	} else if c.err == nil {
		if ready {
			deadline = time.Unix(1, 0)
		}
		c.unreadPolls = 0
		c.fillLocked(deadline)
		c.progressLocked()
	}
	if n := c.harvest(into); n > 0 || c.completionReady() {
		return n, nil
	}
	return 0, c.err
}

// fillLocked lets go of the lock while it reads. The rest of a segment that is
// under way goes straight to its place.
func (c *conn) fillLocked(deadline time.Time) {
	c.keepLent()
	direct := c.unplaced
	c.filling = true
	c.mu.Unlock()
	n, err := c.sock.Fill(direct, deadline)
	c.mu.Lock()
	c.filling = false
	switch {
	case c.err != nil:
	case err == nil:
		c.unplaced = direct[n:]
	case !disconnected(err):
		c.failLocked(fmt.Errorf("iwarp: connection lost: %w", err))
	case c.inSegment || len(c.sock.Buffered()) > 0:
		c.failLocked(fmt.Errorf("iwarp: the peer disconnected in the middle of a frame: %w", io.EOF))
	default:
		c.failLocked(io.EOF)
	}
}

// progressLocked acts on all buffered input, then sends what can be sent.
func (c *conn) progressLocked() {
	if c.err != nil {
		return
	}
	used, err := c.consume(c.sock.Buffered())
	c.sock.Discard(used)
	if err != nil {
		c.failLocked(err)
	}
	c.transmitLocked()
}

func (c *conn) completionReady() bool { return c.workFinished() || c.received > 0 }

// harvest lets the two queues take turns to go first when into is too short
// for both.
func (c *conn) harvest(into []verbs.Completion) int {
	n := 0
	if c.receivesFirst {
		n = c.harvestReceives(into)
	}
	n += c.harvestWork(into[n:])
	n += c.harvestReceives(into[n:])
	c.receivesFirst = !c.receivesFirst && c.received > 0
	return n
}

func (c *conn) Wake() { c.sock.Wake() }

// failLocked ends the connection; the first cause is kept. When it returns,
// nothing touches a caller's buffer again.
func (c *conn) failLocked(cause error) {
	if c.err != nil {
		return
	}
	c.err = cause
	if f, ok := errors.AsType[*fault](cause); ok {
		// A peer that is not reading misses this: nothing waits for it.
		h, payload := f.terminate()
		c.emit(&h, nil, payload)
		c.flushLocked()
	}
	if c.nudger != nil {
		c.nudger.Stop()
	}
	_ = c.sock.Close() // the cause above is the one to report
	c.unplaced = nil
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(net.ErrClosed)
	c.closed, c.regions = true, regionTable{}
	return nil
}
