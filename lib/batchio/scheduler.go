package batchio

import (
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
	_ "unsafe" // for go:linkname
)

const (
	// turnTime is under the 10 ms after which Go preempts a goroutine. Each preemption
	// that meets a system call has Go's monitor thread wake fifty times.
	turnTime = 6 * time.Millisecond
	// spareTime is the longest that a busy waiter goes without waking a spare thread. Only
	// such a thread runs the timers of idle processors, and it goes on until it finds work.
	spareTime = 100 * time.Millisecond
)

// goyield starts a new turn. Unlike runtime.Gosched it wakes no spare thread, which would
// take the goroutine to another core, and it serves little but this processor's own queue.
// Go keeps it for outside users: go.dev/issue/67401.
//
//go:linkname goyield runtime.goyield
func goyield()

// crowd is the latest look at the scheduler. All waiters share one, because it takes the scheduler's lock.
var crowd = struct {
	mu       sync.Mutex
	lookedAt time.Time
	counts   [3]metrics.Sample
	found    atomic.Bool
}{counts: [...]metrics.Sample{
	{Name: "/sched/goroutines/running:goroutines"}, {Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/gomaxprocs:threads"},
}}

// lookForCrowd reports whether goroutines with work outnumbered the processors, at most a turn ago.
func lookForCrowd(now time.Time) bool {
	if crowd.mu.TryLock() {
		defer crowd.mu.Unlock()
		if now.Sub(crowd.lookedAt) > turnTime {
			metrics.Read(crowd.counts[:])
			running, runnable, processors := crowd.counts[0].Value, crowd.counts[1].Value, crowd.counts[2].Value
			crowd.lookedAt = now
			crowd.found.Store(running.Uint64()+runnable.Uint64() > processors.Uint64())
		}
	}
	return crowd.found.Load()
}
