package batchio

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// MaxBuffered is the most input that a Conn holds.
	MaxBuffered = 512 << 10
	minBuffered = 8 << 10

	// After a long direct read, more of the same is likely: take little beyond
	// the next header, so that its payload too is spared a copy.
	longDirect = 16 << 10
	lookAhead  = 256

	// A connection that has waited this long in vain is idle. The targets look
	// a second after the last input.
	idleTime = 800 * time.Millisecond
)

var errBufferFull = errors.New("a message is longer than the input buffer")

var released atomic.Int64

// Released counts the bytes that idle and closed connections have left to the garbage collector.
func Released() int64 { return released.Load() }

type reader struct {
	waiter     *Waiter
	in         []byte
	start, end int // of the unread bytes of in
	filled     bool
	grownInput atomic.Int64 // the length of in, for Close
	quietSince time.Time    // when the waits in vain began, or zero

	// The read under way.
	vector   [2]unix.Iovec
	vectors  int
	received int
	readErr  error
}

// Buffered returns the bytes read and not yet discarded. They, and discarded
// ones, stay in place until the next Fill.
func (c *Conn) Buffered() []byte { return c.in[c.start:c.end] }

// Discard consumes n buffered bytes.
func (c *Conn) Discard(n int) { c.start += n }

// Wake makes the current Fill return, or else the next one.
func (c *Conn) Wake() { c.waiter.Wake() }

// Fill reads once, first into direct and then into the buffer, and returns how
// much went into direct. Pass direct only when nothing is buffered.
//
// It may return with nothing read and no error: at deadline (never if that is
// zero), on Wake, or when the backlog has shrunk. The end of input is io.EOF.
func (c *Conn) Fill(direct []byte, deadline time.Time) (int, error) {
	room := c.makeRoom()
	if len(room) == 0 {
		return 0, errBufferFull
	}
	c.vectors, c.received = 0, 0
	if len(direct) > 0 {
		c.vector[0], c.vectors = iovec(direct), 1
	}
	if len(direct) >= longDirect {
		room = room[:min(len(room), lookAhead)]
	}
	c.vector[c.vectors] = iovec(room)
	c.vectors++
	if c.Backlog() > 0 {
		c.waiter.busy = false // the draining goroutine may need this processor
	}
	err := c.waiter.Wait(deadline)
	c.vector[0].Base = nil
	switch {
	case c.received > 0:
		n := min(c.received, len(direct))
		c.end += c.received - n
		c.filled, c.quietSince = c.end == len(c.in), time.Time{}
		return n, nil
	case c.readErr != nil:
		return 0, c.readErr
	case err != nil || c.failed.Load():
		c.mu.Lock()
		defer c.mu.Unlock()
		return 0, c.writeErr
	}
	if c.quietSince.IsZero() {
		c.quietSince = c.waiter.idleSince
	}
	if c.waiter.lastSleep.Sub(c.quietSince) > idleTime {
		c.rest()
	}
	return 0, nil
}

// rest gives back what a busy time made the buffers grow to.
func (c *Conn) rest() {
	if c.start == c.end && len(c.in) > minBuffered {
		released.Add(c.grownInput.Swap(0))
		c.in, c.start, c.end, c.filled, c.vector = nil, 0, 0, false, [2]unix.Iovec{}
	}
	released.Add(c.mostKept.Swap(0))
	c.rested.Store(true)
}

// makeRoom moves the unread bytes to the front, of a larger buffer if the last
// read ran out of space.
func (c *Conn) makeRoom() []byte {
	unread := c.Buffered()
	if c.in == nil || c.filled && len(c.in) < MaxBuffered {
		c.in, c.filled = make([]byte, max(minBuffered, 2*len(c.in))), false
		copy(c.in, unread)
		c.grownInput.Store(int64(len(c.in)))
	} else if c.start > 0 {
		copy(c.in, unread)
	}
	c.start, c.end = 0, len(unread)
	return c.in[c.end:]
}

func (c *Conn) tryRead(fd uintptr, _ bool) bool {
	n, errno := receive(fd, c.vector[:c.vectors])
	switch {
	case errno == unix.EAGAIN:
		return false
	case errno != 0:
		c.readErr = errno
	case n == 0 && c.readErr == nil:
		c.readErr = io.EOF
	}
	c.received = n
	return true
}
