package daemon

import (
	"context"
	"runtime"
	"runtime/debug"
	"time"

	"rdmastor/internal/batchio"
)

const (
	reclaimInterval = 2 * time.Second
	worthReclaiming = 16 << 20
)

// reclaim returns idle and closed connections' buffers to the system. I/O allocates
// nothing, so the collector would not run by itself for minutes.
func reclaim(ctx context.Context) {
	tick := time.NewTicker(reclaimInterval)
	defer tick.Stop()
	for reclaimed := batchio.Released(); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		if released := batchio.Released(); released-reclaimed >= worthReclaiming {
			reclaimed = released
			runtime.GC() // a sync.Pool lasts for two
			debug.FreeOSMemory()
		}
	}
}
