package sdp

import (
	"time"

	"rdmastor/verbs"
)

// A prober distinguishes a dead peer from a slow one while a Write or a Flush is blocked.
//
// A connection without credits sends nothing, so an adapter would never detect that its peer is
// unreachable. The probe is a zero-length RDMA Write. The peer's adapter or kernel acknowledges
// it even if the peer's process is stopped. Without that acknowledgement the link fails.
type prober struct {
	probeTimer                    *time.Timer
	probeScheduled, probeInFlight bool
	// sendsAtSchedule is the value of sends when probeTimer was started.
	sendsAtSchedule uint64
	flushCallers    int
}

// scheduleProbe must precede a wait for the peer that has no timeout.
func (c *Conn) scheduleProbe() {
	if c.probeScheduled || c.err != nil {
		return
	}
	c.probeScheduled, c.sendsAtSchedule = true, c.sends
	c.probeTimer = time.AfterFunc(c.cfg.PeerTimeout, c.probePeer)
}

// probePeer takes the lock.
func (c *Conn) probePeer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.probeScheduled = false
	if c.err != nil || !c.writing.taken && c.flushCallers == 0 {
		return
	}
	if c.sends == c.sendsAtSchedule && !c.probeInFlight {
		c.probeInFlight = true
		c.batch = append(c.batch, verbs.Work{Op: verbs.OpWrite})
		c.flush()
	}
	c.scheduleProbe()
}

func (c *Conn) stopProbeTimer() {
	if c.probeTimer != nil {
		c.probeTimer.Stop()
	}
}
