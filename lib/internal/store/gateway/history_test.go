package gateway

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestHistoryMissesNoOverlap(t *testing.T) {
	random, refusalCount := rand.New(rand.NewPCG(1, 0)), 0
	const writeCount = 20 * historyLength
	var history writeHistory
	var all []admittedWrite
	var connections [3]Connection
	for i := range connections {
		connections[i].Confirm(NewStamp())
	}
	for range writeCount {
		// The last connection writes seldom, so the ring wraps between its writes.
		c, start := &connections[random.IntN(2)], random.Int64N(1<<12)
		if random.IntN(historyLength) == 0 {
			c = &connections[2]
		}
		overlaps := slices.ContainsFunc(all, func(write admittedWrite) bool {
			return write.connection != c && write.admitted > c.confirmed && write.start < start+8 && start < write.end
		})
		if history.mayHaveOverwritten(c, start, start+8) {
			refusalCount++
			c.Confirm(NewStamp())
		} else if overlaps {
			t.Fatalf("write %d was admitted over a newer one", len(all))
		}
		all = append(all, admittedWrite{c, NewStamp(), start, start + 8})
		history.add(all[len(all)-1])
	}
	if refusalCount > writeCount/10 {
		t.Errorf("%d of %d writes needed a confirmation, expected under a tenth", refusalCount, writeCount)
	}
}
