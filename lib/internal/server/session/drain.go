package session

import (
	"errors"
	"time"

	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/statetree"
)

const (
	// FinishLimit is how long a drain lets commands finish and initiators leave, and drainLimit how long it
	// then waits for the stores to return those of connections that it had to end.
	FinishLimit, drainLimit = 2 * time.Second, 3 * time.Second
	// drainLinger lets the last answers arrive, which closing with input unread could discard.
	drainLinger = 50 * time.Millisecond
)

var errDraining = errors.New("the target is restarting")

// Drain ends every session once the commands that it has begun are answered, and refuses
// logins until Resume. It reports whether no command is left in any store.
func (h *Host) Drain() bool {
	h.eachConn(func(c *Conn) {
		if c.Queue != nil {
			c.Queue.Do(c.Queue.UnlessStopped(func() { c.draining = true }))
		}
	})
	h.awaitIdle(FinishLimit)
	h.eachConn(func(c *Conn) { c.End(errDraining) })
	return h.awaitIdle(drainLimit)
}

// eachConn also keeps others from joining.
func (h *Host) eachConn(f func(*Conn)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.draining.Store(true)
	for _, s := range h.sessions {
		for _, c := range s.conns {
			f(c)
		}
	}
}

func (h *Host) awaitIdle(limit time.Duration) bool {
	for began := time.Now(); h.joined.Load() > 0 && time.Since(began) < limit; {
		time.Sleep(time.Millisecond)
	}
	return h.joined.Load() == 0
}

// Resume admits logins again.
func (h *Host) Resume() { h.draining.Store(false) }

// dismissIfDrained asks the initiator to come back, after the last answer.
func (c *Conn) dismissIfDrained() {
	if !c.draining || c.dismissed || c.closing || !c.Queue.Drain() {
		return
	}
	if c.dismissed = true; c.protocol.Dismiss() {
		c.Finish(nil)
		c.deadline = time.Now().Add(drainLinger)
	}
}

// A History is what a Host's successor goes on from.
type History struct {
	// LastSession keeps an ID that a script holds from coming to mean another session.
	LastSession uint64             `json:"last_session"`
	Reports     []statetree.Report `json:"last_errors"`
	// LUNRecords are for [lunhistory.History.Load]. The file lacks the latest if it could not be written.
	LUNRecords []lunhistory.Record `json:"lun_records"`
}

// History is for a Host that has been drained.
func (h *Host) History() History {
	h.mu.Lock()
	defer h.mu.Unlock()
	return History{h.lastNumber, h.Reports(), h.LUNHistory.ListRecords()}
}

// Continue is for a Host that has no server yet.
func (h *Host) Continue(from History) {
	h.lastNumber, h.reports, h.Inherited = from.LastSession, from.Reports, true
}
