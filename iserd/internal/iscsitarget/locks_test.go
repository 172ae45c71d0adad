package iscsitarget_test

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

const sessionsOnOneLUN = 16

// contention returns the mutex profile's counts by the project's function that held the lock.
func contention() map[string]int64 {
	records := make([]runtime.BlockProfileRecord, 4096)
	n, _ := runtime.MutexProfile(records)
	counts := map[string]int64{}
	for _, record := range records[:min(n, len(records))] {
		frames := runtime.CallersFrames(record.Stack())
		frame, more := frames.Next()
		// The scheduler's own locks are left out, but not a channel's.
		for more && (strings.HasPrefix(frame.Function, "sync.") || strings.HasPrefix(frame.Function, "internal/sync.") ||
			strings.HasPrefix(frame.Function, "runtime.unlock") || strings.HasPrefix(frame.Function, "runtime.chan")) {
			frame, more = frames.Next()
		}
		if strings.HasPrefix(frame.Function, "rdmastor/") {
			counts[strings.TrimPrefix(frame.Function, "rdmastor/")] += record.Count
		}
	}
	return counts
}

// BenchmarkSixteenSessions shows where sessions of one LUN wait for a lock. The
// guard's are each for one stripe of the disk; all others are a connection's own.
func BenchmarkSixteenSessions(b *testing.B) {
	defer runtime.SetMutexProfileFraction(runtime.SetMutexProfileFraction(1))
	eachDisk(b, func(b *testing.B, r *rig, scheme string, write bool) {
		var loads []*load
		for range sessionsOnOneLUN {
			loads = append(loads, r.newLoad(scheme, write))
		}
		before := contention()
		b.ReportAllocs()
		b.ResetTimer()
		var all sync.WaitGroup
		for _, l := range loads {
			all.Go(func() { l.run(b.N / sessionsOnOneLUN) })
		}
		all.Wait()
		b.StopTimer()
		after := contention()
		var waits []string
		for _, holder := range slices.Sorted(maps.Keys(after)) {
			if n := after[holder] - before[holder]; n > 0 {
				waits = append(waits, fmt.Sprintf("%d for %s", n, holder))
			}
		}
		if len(waits) > 0 {
			b.Logf("waits in %d commands: %s", b.N, strings.Join(waits, ", "))
		}
	})
}
