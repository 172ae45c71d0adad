package batchio

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	minStaging = 4 << 10
	maxStaging = 256 << 10
	// Below this size a copy is cheaper than another element in the vector.
	copyBelow = 1024
)

// A batch is the output since the last flush.
type batch struct {
	staging       []byte
	parts         [][]byte
	extendable    bool // the last part ends where staging does
	endsRecord    bool
	outVector     []unix.Iovec
	queued        uint64
	rested        atomic.Bool // set by the reader
	sendBatchFunc func(fd uintptr)
}

// Reserve appends n bytes to the batch. The caller sets every one of them
// before its next writing call.
func (c *Conn) Reserve(n int) []byte {
	if n == 0 {
		return nil
	}
	if len(c.parts) == maxVectors || len(c.staging)+n > maxStaging {
		c.flush()
	}
	if len(c.staging)+n > cap(c.staging) {
		// Earlier parts keep the old array alive until the flush.
		c.staging, c.extendable = make([]byte, 0, max(n, minStaging, min(2*cap(c.staging), maxStaging))), false
	}
	start := len(c.staging)
	c.staging = c.staging[:start+n]
	if c.extendable {
		last := &c.parts[len(c.parts)-1]
		*last = (*last)[:len(*last)+n]
	} else {
		c.parts, c.extendable = append(c.parts, c.staging[start:]), true
	}
	c.queued += uint64(n)
	return c.staging[start : start+n : start+n]
}

// Borrow appends p to the batch, as a rule without a copy. p is the caller's
// again when Flush or EndRecord returns.
func (c *Conn) Borrow(p []byte) {
	if len(p) < copyBelow {
		copy(c.Reserve(len(p)), p)
		return
	}
	if len(c.parts) == maxVectors {
		c.flush()
	}
	c.parts, c.extendable = append(c.parts, p), false
	c.queued += uint64(len(p))
}

// EndRecord flushes the batch so that no later byte shares a TCP segment with
// it. The next Flush reports any error.
func (c *Conn) EndRecord() {
	c.endsRecord = true
	c.flush()
	c.endsRecord = false
}

// Queued counts the bytes ever appended. They have left once [Conn.Sent] is as large.
func (c *Conn) Queued() uint64 { return c.queued }

// Flush sends the batch without waiting: what the socket does not take at once
// is copied to the backlog, which drains by itself. The caller keeps that
// bounded, by producing no more while [Conn.Backlog] is large.
func (c *Conn) Flush() error {
	c.flush()
	if c.rested.Load() && c.rested.Swap(false) && cap(c.staging) > minStaging {
		released.Add(int64(cap(c.staging)))
		c.staging, c.parts = nil, nil
	}
	if !c.failed.Load() {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.writeErr
}

func (c *Conn) flush() {
	if len(c.parts) == 0 {
		return
	}
	_ = c.raw.Control(c.sendBatchFunc) // fails only after Close, which has set writeErr
	clear(c.parts)
	c.parts, c.staging, c.extendable = c.parts[:0], c.staging[:0], false
}

func (c *Conn) sendBatch(fd uintptr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := 0
	if c.sendBacklogLocked(fd) && c.writeErr == nil {
		for _, part := range c.parts {
			c.outVector = append(c.outVector, iovec(part))
		}
		taken = c.sendLocked(fd, c.endsRecord)
	}
	if c.writeErr != nil {
		return
	}
	for _, part := range c.parts {
		skip := min(taken, len(part))
		taken -= skip
		c.keepLocked(part[skip:])
	}
	if c.Backlog() == 0 {
		return
	}
	if c.endsRecord {
		c.recordEnds = append(c.recordEnds, c.queued)
	}
	if !c.draining {
		c.draining = true
		c.drainer.Add(1)
		go c.drainFunc()
	}
}

// sendLocked offers outVector to the socket, empties it, and returns how many
// bytes were taken.
func (c *Conn) sendLocked(fd uintptr, endsRecord bool) int {
	n, errno := send(fd, c.outVector, endsRecord)
	clear(c.outVector)
	c.outVector = c.outVector[:0]
	if errno != 0 && errno != unix.EAGAIN {
		c.failLocked(errno)
	}
	c.sent.Add(uint64(n))
	return n
}
