package session

import "rdmastor/internal/store/gateway"

// A ping is the latest that was sent. Its answer confirms that the host still used the connection afterwards.
type ping struct {
	tag      uint32
	sent     gateway.Stamp
	answered bool
}

// NewPing returns the tag for a ping that is being added to the batch. It is never all ones.
func (c *Conn) NewPing() uint32 {
	c.ping = ping{tag: (c.ping.tag + 1) % (1 << 31), sent: gateway.NewStamp()}
	return c.ping.tag
}

// PingAnswered takes the tag of an answer.
func (c *Conn) PingAnswered(tag uint32) {
	if tag == c.ping.tag && !c.ping.answered && c.Queue != nil {
		c.ping.answered = true
		c.Queue.Confirm(c.ping.sent)
	}
}

// countLoginAsPing comes before the login is answered, and so before any command.
func (c *Conn) countLoginAsPing() { c.PingAnswered(c.NewPing()) }

func (c *Conn) writesNeedPing() bool { return c.ping.answered && c.Queue.NeedsConfirmation() }
