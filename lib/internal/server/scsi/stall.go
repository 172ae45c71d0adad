package scsi

import "sync/atomic"

// stallLooks is how many calls of [Unit.Stalled] a call to the store must outlast.
const stallLooks = 4

// storeCalls counts the calls that are in a store, in two generations. That finds
// an old one without a clock, even while others come and go.
type storeCalls struct {
	uncounted  bool // the store cannot hang
	generation atomic.Uint32
	counts     [2]atomic.Int32

	// These are Stalled's.
	age     int // of the older generation
	stalled bool
}

func (c *storeCalls) begin() (generation uint32) {
	if !c.uncounted {
		generation = c.generation.Load()
		c.counts[generation].Add(1)
	}
	return generation
}

func (c *storeCalls) end(generation uint32) {
	if !c.uncounted {
		c.counts[generation].Add(-1)
	}
}

// Stalled reports whether the store has left a call unanswered for four or five
// seconds. One goroutine must call it once a second.
func (u *Unit) Stalled() bool {
	c := &u.calls
	older := c.generation.Load() ^ 1
	if c.counts[older].Load() > 0 {
		c.age++
		c.stalled = c.stalled || c.age >= stallLooks
		return c.stalled
	}
	// The calls that came during a stall must end too, before it is over.
	c.stalled = c.stalled && c.age > 0 && c.counts[older^1].Load() > 0
	c.age = 0
	c.generation.Store(older)
	return c.stalled
}
