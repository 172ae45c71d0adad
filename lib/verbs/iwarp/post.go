package iwarp

import (
	"errors"
	"fmt"
	"io"

	"rdmastor/verbs"
)

// A queuedWork is posted work that has not been retired.
type queuedWork struct {
	verbs.Work
	size int
	// sinkAddr is the address of a Read's Data.
	sinkAddr uint64
	// held is set once inline data has moved from Data to the sender's copies.
	held bool
	// end is the position in the stream after the work, once it is framed.
	end uint64
}

func (c *conn) Post(work []verbs.Work) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.postError(); err != nil {
		return err
	}
	first := c.queue.len
	for i := range work {
		if err := c.enqueue(&work[i]); err != nil {
			c.failLocked(faultf(rdmapCatastrophic, "cannot post %v %d: %v", work[i].Op, work[i].ID, err))
			return c.err
		}
	}
	c.transmitLocked()
	if err := c.postError(); err != nil {
		return err
	}
	for i := max(first, c.framed); i < c.queue.len; i++ {
		if w := c.queue.at(i); w.Inline {
			c.copies.Write(w.Header)
			c.copies.Write(w.Data)
			w.Header, w.Data, w.held = nil, nil, true
		}
	}
	if c.workFinished() && c.filling {
		c.sock.Wake()
	}
	return nil
}

func (c *conn) postError() error {
	if c.err == nil && c.peerGone {
		return io.EOF
	}
	return c.err
}

func (c *conn) enqueue(w *verbs.Work) (err error) {
	var addr uint64
	size := len(w.Header) + len(w.Data)
	switch {
	case w.Op < verbs.OpSend || w.Op > verbs.OpRead:
		return errors.New("it is not work for the send queue")
	case size > maxMessage:
		return fmt.Errorf("%d bytes are over the limit of %d", size, maxMessage)
	case len(w.Header) > 0 && !w.Inline:
		return errors.New("only inline work can have a header")
	case w.Op == verbs.OpRead && w.Inline:
		return errors.New("a Read cannot be inline")
	case w.Op == verbs.OpRead && c.terms.ord == 0:
		return errors.New("no Reads were agreed for this end of the connection")
	case !w.Inline:
		if addr, err = c.regions.local(w.LocalKey, w.Data); err != nil {
			return err
		}
	}
	queued := c.queue.push()
	queued.Work, queued.size, queued.sinkAddr = *w, size, addr
	return nil
}

// workFinished retires finished quiet work, and reports whether the oldest
// that remains is finished too.
func (c *conn) workFinished() bool {
	for c.framed > 0 {
		w := c.queue.at(0)
		if w.end > c.sock.Sent() || w.Op == verbs.OpRead && c.readsAnswered == 0 {
			return false
		}
		if !w.Quiet {
			return true
		}
		c.retire()
	}
	return false
}

func (c *conn) retire() {
	if c.queue.at(0).Op == verbs.OpRead {
		c.readsAnswered--
	}
	c.queue.pop()
	c.framed--
}

func (c *conn) harvestWork(into []verbs.Completion) int {
	n := 0
	for ; n < len(into) && c.workFinished(); n++ {
		w := c.queue.at(0)
		into[n] = verbs.Completion{ID: w.ID, Op: w.Op}
		c.retire()
	}
	return n
}

func (c *conn) PostReceive(receives []verbs.Receive) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.err
	}
	if total := c.receives.len + len(receives); total > c.receiveDepth {
		return fmt.Errorf("iwarp: %d receives are over the queue's depth of %d", total, c.receiveDepth)
	}
	for _, r := range receives {
		if _, err := c.regions.local(r.LocalKey, r.Data); err != nil {
			return fmt.Errorf("iwarp: cannot post receive %d: %w", r.ID, err)
		}
	}
	for _, r := range receives {
		*c.receives.push() = postedReceive{buf: r.Data, completion: verbs.Completion{ID: r.ID, Op: verbs.OpReceive}}
	}
	return nil
}

// keepLent moves the Sends that Poll has not handed out to their own buffers,
// before the socket's is used again.
func (c *conn) keepLent() {
	for i := range c.received {
		if r := c.receives.at(i); r.completion.Lent != nil {
			copy(r.buf, r.completion.Lent)
			r.completion.Lent = nil
		}
	}
}

func (c *conn) harvestReceives(into []verbs.Completion) int {
	n := min(len(into), c.received)
	for i := range n {
		into[i] = c.receives.at(0).completion
		c.receives.pop()
	}
	c.received -= n
	return n
}
