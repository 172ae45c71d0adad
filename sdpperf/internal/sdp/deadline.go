package sdp

import (
	"net"
	"time"
)

// A deadline turns a time into a flag, so that the data path reads no clock.
type deadline struct {
	passed bool
	timer  *time.Timer
}

func (d *deadline) stop() {
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
}

// SetDeadline sets both deadlines. A call that is in the middle of a zero-copy
// transfer returns only once the peer has let go of its buffer, and ends the
// connection if that takes PeerTimeout. The count that it returns is exact.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline is SetDeadline for Read alone.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline is SetDeadline for Write alone.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

// setDeadlines takes the lock.
func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		c.setDeadline(d, t)
	}
	return nil
}

func (c *Conn) setDeadline(d *deadline, t time.Time) {
	d.stop()
	d.passed = false
	if t.IsZero() {
		return
	}
	expire := func() {
		d.passed = true
		c.wakeAll()
	}
	wait := time.Until(t)
	if wait <= 0 {
		expire()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if d.timer == timer {
			expire()
		}
	})
	d.timer = timer
}
