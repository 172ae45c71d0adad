package scsi

import (
	"math"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
)

// The disk is cut into stripes, which are dealt out to the shards in turn.
const (
	stripeShift = 20
	shardCount  = 64
)

// A guard keeps overlapping writes to one unit apart and in order. It is never
// held while waiting for a peer.
type guard struct {
	shards [shardCount]struct {
		mu     sync.Mutex
		claims []*claim // oldest first
		_      [32]byte // to a cache line
	}
}

// A claim is a place in line for a range of bytes.
type claim struct {
	start, end int64
	// granted runs in a goroutine of its own, once every older claim that
	// overlaps has left. It must call leave.
	granted  func()
	blockers atomic.Int32
}

// A shardSet has one bit for each shard.
type shardSet uint64

func (c *claim) shards() shardSet {
	first, last := c.start>>stripeShift, max(c.start, c.end-1)>>stripeShift
	if last-first >= shardCount-1 {
		return math.MaxUint64
	}
	return shardSet(bits.RotateLeft64(1<<(last-first+1)-1, int(first%shardCount)))
}

func (c *claim) overlaps(other *claim) bool { return c.start < other.end && other.start < c.end }

// all yields the shards in ascending order, which is the locking order.
func (s shardSet) all(yield func(int) bool) {
	for rest := uint64(s); rest != 0 && yield(bits.TrailingZeros64(rest)); rest &= rest - 1 {
	}
}

// lock alone guards a write that cannot block.
func (g *guard) lock(set shardSet) {
	for i := range set.all {
		g.shards[i].mu.Lock()
	}
}

func (g *guard) unlock(set shardSet) {
	for i := range set.all {
		g.shards[i].mu.Unlock()
	}
}

// enter reports whether c is first in line. Then granted is not called for it.
func (g *guard) enter(c *claim) bool {
	set := c.shards()
	g.lock(set)
	defer g.unlock(set)
	for i := range set.all {
		shard := &g.shards[i]
		for _, older := range shard.claims {
			if c.overlaps(older) {
				c.blockers.Add(1)
			}
		}
		shard.claims = append(shard.claims, c)
	}
	return c.blockers.Load() == 0
}

func (g *guard) leave(c *claim) {
	set := c.shards()
	g.lock(set)
	defer g.unlock(set)
	for i := range set.all {
		shard := &g.shards[i]
		at := slices.Index(shard.claims, c)
		shard.claims = slices.Delete(shard.claims, at, at+1)
		for _, newer := range shard.claims[at:] {
			if c.overlaps(newer) && newer.blockers.Add(-1) == 0 {
				go newer.granted()
			}
		}
	}
}
