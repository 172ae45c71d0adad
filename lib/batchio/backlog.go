package batchio

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkSize = 64 << 10
	// stallLimit ends a connection whose peer takes nothing for so long.
	stallLimit = 60 * time.Second
)

type chunk [chunkSize]byte

var chunkPool = sync.Pool{New: func() any { return new(chunk) }}

// The backlog is flushed output that the socket has not taken.
type backlog struct {
	sent     atomic.Uint64
	kept     atomic.Int64
	mostKept atomic.Int64 // since the last rest; chunkPool keeps that much
	failed   atomic.Bool  // writeErr is set

	drainer      sync.WaitGroup
	drainFunc    func()
	tryDrainFunc func(fd uintptr) bool

	mu         sync.Mutex // also guards outVector
	chunks     []*chunk
	head       int      // where the backlog starts in chunks[0]
	recordEnds []uint64 // in terms of sent
	draining   bool
	writeErr   error
}

// Sent counts the bytes that the socket has taken.
func (c *Conn) Sent() uint64 { return c.sent.Load() }

// Backlog counts the flushed bytes that the socket has not taken.
func (c *Conn) Backlog() int { return int(c.kept.Load()) }

func (c *Conn) keepLocked(p []byte) {
	for len(p) > 0 {
		end := c.head + c.Backlog()
		if end == len(c.chunks)*chunkSize {
			c.chunks = append(c.chunks, chunkPool.Get().(*chunk))
		}
		n := copy(c.chunks[end/chunkSize][end%chunkSize:], p)
		c.kept.Add(int64(n))
		p = p[n:]
	}
	c.mostKept.Store(max(c.mostKept.Load(), c.kept.Load()))
}

// sendBacklogLocked reports whether the backlog is gone.
func (c *Conn) sendBacklogLocked(fd uintptr) bool {
	for c.Backlog() > 0 {
		length, endsRecord := min(c.Backlog(), (maxVectors-1)*chunkSize), false
		if len(c.recordEnds) > 0 && c.recordEnds[0] <= c.Sent()+uint64(length) {
			length, endsRecord = int(c.recordEnds[0]-c.Sent()), true
		}
		for at, end := c.head, c.head+length; at < end; {
			part := c.chunks[at/chunkSize][at%chunkSize:]
			part = part[:min(len(part), end-at)]
			c.outVector = append(c.outVector, iovec(part))
			at += len(part)
		}
		n := c.sendLocked(fd, endsRecord)
		if n > 0 {
			c.dropLocked(n)
			c.waiter.Wake()
		}
		if n < length {
			break
		}
		if endsRecord {
			c.recordEnds = slices.Delete(c.recordEnds, 0, 1)
		}
	}
	return c.Backlog() == 0
}

func (c *Conn) dropLocked(n int) {
	c.head += n
	used := c.head / chunkSize
	c.head %= chunkSize
	if c.kept.Add(-int64(n)) == 0 {
		used, c.head = len(c.chunks), 0
	}
	for _, spent := range c.chunks[:used] {
		chunkPool.Put(spent)
	}
	c.chunks = slices.Delete(c.chunks, 0, used)
}

// failLocked keeps the first cause, for Flush and Fill to report.
func (c *Conn) failLocked(cause error) {
	if c.writeErr != nil {
		return
	}
	c.writeErr, c.recordEnds = cause, nil
	c.failed.Store(true)
	c.dropLocked(c.Backlog())
	c.waiter.Wake()
}

// drain runs while there is a backlog.
func (c *Conn) drain() {
	defer c.drainer.Done()
	for {
		before := c.Sent()
		err := c.file.SetWriteDeadline(time.Now().Add(stallLimit))
		if err == nil {
			err = c.raw.Write(c.tryDrainFunc)
		}
		c.mu.Lock()
		switch {
		case err == nil:
		case !errors.Is(err, os.ErrDeadlineExceeded):
			c.failLocked(err)
		case c.Sent() == before:
			c.failLocked(fmt.Errorf("the peer has taken no data for %v", stallLimit))
		}
		done := c.Backlog() == 0
		c.draining = !done
		c.mu.Unlock()
		if done {
			return
		}
	}
}

func (c *Conn) tryDrain(fd uintptr) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sendBacklogLocked(fd)
}
