package initiator

import "time"

// ticksPerTimeout sets the tick: the longest wait while anything is timed.
const ticksPerTimeout = 8

func (s *Session) tick() time.Duration { return s.options.Timeout / ticksPerTimeout }

// readClock advances s.now, by one tick at most. A longer gap means that this
// process was stopped or busy, which is not the target's fault.
func (s *Session) readClock() time.Time {
	now := time.Now().Add(-s.away)
	if limit := s.now.Add(s.tick()); !s.now.IsZero() && now.After(limit) {
		s.away += now.Sub(limit)
		now = limit
	}
	s.now = now
	return now
}

// listen handles one batch of input, waiting until deadline at most if that is set.
func (s *Session) listen(deadline time.Time) error {
	s.listened = s.now
	if !deadline.IsZero() {
		deadline = earlier(deadline, s.now.Add(s.tick())).Add(s.away)
	}
	return s.transport.receive(deadline)
}

// expired reports that the session has looked for input since deadline.
func (s *Session) expired(deadline time.Time) bool { return !s.listened.Before(deadline) }

// earlier takes the zero time for never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
