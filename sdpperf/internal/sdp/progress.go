package sdp

import (
	"fmt"
	"sync"
	"syscall"
	"time"

	"rdmastor/verbs"
)

// takeoverTime is how often the background goroutine looks whether calls still poll.
const takeoverTime = 5 * time.Millisecond

// progress decides who polls the link. A call that must wait does so itself,
// which spares every message a hand-over between goroutines; further calls
// sleep until it has news. When no call has waited for a while, a background
// goroutine polls, so that the peer's cancels and closes are still answered.
type progress struct {
	polling  bool
	sleepers int
	awaits   uint64
	changed  sync.Cond

	background   sync.WaitGroup
	pollReturned sync.Cond // wakes the background goroutine alone
	ended        chan struct{}

	readDeadline, writeDeadline deadline
	completions                 [receiveCount + sendCount]verbs.Completion
}

// await returns when something may have changed. The link must not have ended.
func (c *Conn) await() {
	c.awaits++
	if !c.polling {
		c.poll()
		return
	}
	c.sleepers++
	c.changed.Wait()
	c.sleepers--
}

// awaitPeer waits until done or the link's end, which it brings about after
// PeerTimeout.
func (c *Conn) awaitPeer(to string, done func() bool) {
	waiting := true
	timer := time.AfterFunc(c.cfg.PeerTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if waiting {
			// Not a time-out to net.Error's eyes, which would invite another try.
			c.fail(fmt.Errorf("the peer did not %s within %v: %w", to, c.cfg.PeerTimeout, syscall.ECONNABORTED))
		}
	})
	for c.err == nil && !done() {
		c.await()
	}
	waiting = false
	timer.Stop()
}

// wakeAll is for a change that did not come from the link.
func (c *Conn) wakeAll() {
	c.changed.Broadcast()
	if c.polling && c.err == nil {
		c.link.Wake()
	}
}

func (c *Conn) poll() {
	c.polling = true
	c.mu.Unlock()
	n, err := c.link.Poll(c.completions[:], time.Time{})
	c.mu.Lock()
	c.polling = false
	for i := 0; i < n && c.err == nil; i++ {
		c.complete(c.completions[i])
	}
	if err != nil {
		c.fail(err)
	}
	c.sendControl()
	c.changed.Broadcast()
	c.pollReturned.Signal()
}

func (c *Conn) complete(done verbs.Completion) {
	switch done.Op {
	case verbs.OpReceive:
		if err := c.receive(int(done.ID), done.Len); err != nil {
			c.fail(err)
		}
	case verbs.OpRead:
		c.fetchCompleted()
	case verbs.OpWrite:
		c.probeInFlight = false
	default:
		c.sendsCompleted = done.ID
	}
}

// pollInBackground takes the lock, and runs until the link ends.
func (c *Conn) pollInBackground() {
	rest := time.NewTimer(takeoverTime)
	defer rest.Stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.err == nil {
		seen := c.awaits
		rest.Reset(takeoverTime)
		c.mu.Unlock()
		select {
		case <-rest.C:
		case <-c.ended:
		}
		c.mu.Lock()
		for c.err == nil && c.awaits == seen && !c.polling && c.sleepers == 0 {
			c.poll()
		}
		if c.err == nil && c.awaits == seen && c.polling {
			c.pollReturned.Wait() // an idle connection costs no wake-ups
		}
	}
}

// A turn lets one Read, or one Write, run at a time.
type turn struct {
	taken   bool
	callers int // running or waiting
}

// takeTurn waits for t, unless interrupted gives a reason not to.
func (c *Conn) takeTurn(t *turn, interrupted func() error) error {
	t.callers++
	for t.taken {
		if err := interrupted(); err != nil {
			t.callers--
			return err
		}
		if c.err != nil {
			c.changed.Wait() // what was received is still to be read
		} else {
			c.await()
		}
	}
	t.taken = true
	return nil
}

func (c *Conn) endTurn(t *turn) {
	t.taken = false
	if t.callers--; t.callers > 0 {
		c.wakeAll()
	}
}
