package load

import (
	"sync/atomic"
	"time"
)

// Bounds are the upper bounds of a histogram's buckets. One more bucket has the rest.
var Bounds = [...]time.Duration{
	50 * time.Microsecond, 100 * time.Microsecond, 250 * time.Microsecond, 500 * time.Microsecond,
	time.Millisecond, 2500 * time.Microsecond, 5 * time.Millisecond, 10 * time.Millisecond,
	25 * time.Millisecond, 100 * time.Millisecond, 250 * time.Millisecond, time.Second, 5 * time.Second,
}

// A Histogram counts latencies. Its buckets are not cumulative.
type Histogram struct {
	Buckets [len(Bounds) + 1]uint64 `json:"buckets"`
	// Microseconds is the sum. In nanoseconds, a deep queue would overflow it within a year.
	Microseconds uint64 `json:"microseconds"`
}

func place(latency time.Duration) (bucket int, microseconds uint64) {
	for bucket < len(Bounds) && latency > Bounds[bucket] {
		bucket++
	}
	return bucket, uint64((latency + time.Microsecond/2) / time.Microsecond)
}

// Observe counts n commands of one latency.
func (h *Histogram) Observe(latency time.Duration, n uint64) {
	bucket, microseconds := place(latency)
	h.Buckets[bucket] += n
	h.Microseconds += n * microseconds
}

// Count is the number of commands.
func (h Histogram) Count() (count uint64) {
	for _, n := range h.Buckets {
		count += n
	}
	return count
}

// Since returns what has been counted since an earlier reading.
func (h Histogram) Since(earlier Histogram) Histogram {
	for i, n := range earlier.Buckets {
		h.Buckets[i] -= n
	}
	h.Microseconds -= earlier.Microseconds
	return h
}

// Mean is 0 if nothing was counted.
func (h Histogram) Mean() time.Duration {
	return time.Duration(h.Microseconds/max(h.Count(), 1)) * time.Microsecond
}

// Quantile returns the bound of the bucket that has the given share of the commands at or
// below it. For the last bucket that is the highest bound, or the mean if that is more.
// It is 0 if nothing was counted.
func (h Histogram) Quantile(share float64) time.Duration {
	left := share * float64(h.Count())
	if left == 0 {
		return 0
	}
	for i, bound := range Bounds {
		if left -= float64(h.Buckets[i]); left <= 0 {
			return bound
		}
	}
	return max(Bounds[len(Bounds)-1], h.Mean())
}

// A SharedHistogram is a [Histogram] for concurrent use.
type SharedHistogram struct {
	buckets      [len(Bounds) + 1]atomic.Uint64
	microseconds atomic.Uint64
}

// Observe counts n commands of one latency.
func (s *SharedHistogram) Observe(latency time.Duration, n uint64) {
	bucket, microseconds := place(latency)
	s.buckets[bucket].Add(n)
	Add(&s.microseconds, n*microseconds)
}

// Merge counts all that h has.
func (s *SharedHistogram) Merge(h *Histogram) {
	for i, n := range &h.Buckets {
		Add(&s.buckets[i], n)
	}
	Add(&s.microseconds, h.Microseconds)
}

// Read reads the buckets, one after another.
func (s *SharedHistogram) Read() (h Histogram) {
	for i := range s.buckets {
		h.Buckets[i] = s.buckets[i].Load()
	}
	h.Microseconds = s.microseconds.Load()
	return h
}

// Add spares a counter the locked instruction if n is 0.
func Add(counter *atomic.Uint64, n uint64) {
	if n != 0 {
		counter.Add(n)
	}
}

// Flight describes the commands that have come and have not been answered.
type Flight struct {
	Commands uint64 `json:"in_flight"`
	// Throttled counts those of them that wait for a limit.
	Throttled uint64        `json:"throttled"`
	Oldest    time.Duration `json:"oldest_nanoseconds"`
}

// A Reading is what a host or a store shows beside its counters.
type Reading struct {
	Flight
	// Latency runs from a command's arrival to its answer, and StoreLatency is the store's part.
	Latency      Histogram `json:"latency"`
	StoreLatency Histogram `json:"store_latency"`
}
