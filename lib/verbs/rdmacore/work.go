//go:build rdmacore

package rdmacore

import (
	"errors"
	"fmt"
	"time"

	"rdmastor/verbs"
)

func (c *conn) Post(work []verbs.Work) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 0; i < len(work) && c.cause == nil; i++ {
		w := work[i]
		err := c.checkLocked(&w)
		if err == nil && w.Op == verbs.OpRead && c.exposeSinks && len(w.Data) > 0 {
			w.LocalKey, err = c.sinkKeyLocked(w.LocalKey)
		}
		if err != nil {
			c.endLocked(fmt.Errorf("cannot post %v of %d bytes: %w", w.Op, len(w.Data), err))
			break
		}
		c.sends.push(w)
	}
	c.flushLocked()
	return c.cause
}

func (c *conn) checkLocked(w *verbs.Work) error {
	switch {
	case w.Op < verbs.OpSend || w.Op > verbs.OpRead:
		return errors.New("it is not work for the send queue")
	case w.Op == verbs.OpRead && c.info.OutboundReads == 0:
		return errors.New("no RDMA Reads were agreed with the peer")
	case w.Inline && len(w.Data) > 0, len(w.Header) > 0:
		return errors.New("this provider takes no inline data")
	case len(w.Data) > c.info.MaxMessage:
		return fmt.Errorf("%s carries at most %d", c.device.name, c.info.MaxMessage)
	}
	return c.checkBufferLocked(w.Data, w.LocalKey)
}

func (c *conn) PostReceive(receives []verbs.Receive) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n := c.receives.entries.len + len(receives); n > c.receives.limit {
		c.endLocked(fmt.Errorf("cannot post %d receives at once with a depth of %d", n, c.receives.limit))
	}
	if c.cause != nil {
		return c.cause
	}
	for _, r := range receives {
		if err := c.checkBufferLocked(r.Data, r.LocalKey); err != nil {
			c.endLocked(fmt.Errorf("cannot post a receive of %d bytes: %w", len(r.Data), err))
			break
		}
		// No Send is longer, and the device's length has only 32 bits.
		r.Data = r.Data[:min(len(r.Data), c.info.MaxMessage)]
		c.receives.entries.push(r)
	}
	c.flushLocked()
	return c.cause
}

func (c *conn) runningLocked() bool { return c.cause == nil && c.stopped == nil }

// flushLocked gives the device all the waiting work that it has room for.
func (c *conn) flushLocked() {
	for c.runningLocked() && c.batchReceivesLocked() {
		if err := c.pair.postReceives(); err != nil {
			c.stoppedLocked(fmt.Errorf("%s refused a receive: %w", c.device.name, err))
		}
	}
	for c.runningLocked() && !c.held && c.batchSendsLocked() {
		if err := c.pair.postSends(); err != nil {
			c.stoppedLocked(fmt.Errorf("%s refused work for the send queue: %w", c.device.name, err))
		}
	}
}

func (c *conn) batchReceivesLocked() (some bool) {
	for !c.pair.batchFull() {
		r := c.receives.start()
		if r == nil {
			break
		}
		c.pair.addReceive(receiveID, r.Data, r.LocalKey)
		some = true
	}
	return some
}

func (c *conn) batchSendsLocked() (some bool) {
	for !c.pair.batchFull() {
		w, sequence, signalled := c.sends.start()
		if w == nil {
			break
		}
		c.pair.addSend(sequence, w, signalled)
		some = true
	}
	return some
}

func (c *conn) Poll(into []verbs.Completion, deadline time.Time) (int, error) {
	if n, err := c.take(into); n > 0 || err != nil {
		return n, err
	}
	// Wait fails only after release, and take then knows the cause.
	_ = c.waiter.Wait(deadline)
	return c.take(into)
}

func (c *conn) take(into []verbs.Completion) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ready.len == 0 {
		return 0, c.cause
	}
	n := min(len(into), c.ready.len)
	for i := range n {
		into[i] = c.ready.pop()
	}
	return n, nil
}

// look reports whether Poll has something to return. If not, and the waiter is
// about to sleep, it asks for a notice and covers what completed meanwhile.
func (c *conn) look(_ uintptr, last bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.reapLocked(last) {
		c.flushLocked()
		// What came may have been for the provider alone, with no notice asked for.
		if !last || c.ready.len > 0 {
			break
		}
	}
	return c.ready.len > 0 || c.cause != nil
}

// reapLocked empties the completion queue, and reports whether it held anything.
// It posts nothing, so the depths bound its work.
func (c *conn) reapLocked(notify bool) (some bool) {
	for n := batchSize; n == batchSize && c.cause == nil; {
		if n = c.pair.poll(notify && !some); n < 0 {
			c.stoppedLocked(fmt.Errorf("a completion queue of %s failed", c.device.name))
		}
		for i := 0; i < n && c.cause == nil; i++ {
			c.recordLocked(c.pair.result(i))
			some = true
		}
	}
	return some
}

func (c *conn) recordLocked(r result) {
	var op verbs.Op
	var size int
	if r.id == receiveID && c.receives.started > 0 {
		op, size = verbs.OpReceive, len(c.receives.entries.at(0).Data)
	} else if e := c.sends.find(r.id); e != nil {
		op, size = e.Op, len(e.Data)
	}

	switch {
	case r.status == statusFlushed,
		// So siw fails the work that it was sending when its socket closed.
		r.status == statusOperationError && c.device.siw && op != verbs.OpReceive:
		c.stoppedLocked(errFlushed)
	case op == 0:
		c.failLocked(fmt.Errorf("%s completed work that it was not given (number %d, status %d)", c.device.name, r.id, r.status))
	case r.status != statusSuccess:
		c.failLocked(explainCompletion(op, size, c.device.name, r.status, r.vendorCode))
	case op == verbs.OpReceive:
		c.held = false
		c.ready.push(verbs.Completion{
			ID: c.receives.complete().ID, Op: op, Len: r.len,
			Invalidated: r.invalidated, InvalidatedKey: r.invalidatedKey,
		})
	default:
		c.sends.complete(r.id, &c.ready)
	}
}
