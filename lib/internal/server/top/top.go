// Package top turns two readings of a daemon's load into rates, and prints them.
package top

import (
	"cmp"
	"math"
	"slices"
	"time"

	"rdmastor/internal/server/statetree"
)

// version numbers the JSON form of a [Frame].
const version = 1

// A Frame is the load during one interval. The busiest come first.
type Frame struct {
	Version int       `json:"version"`
	Daemon  string    `json:"daemon"`
	Time    time.Time `json:"time"`
	Hosts   []Row     `json:"hosts"`
	Stores  []Row     `json:"stores"`
}

// A Row is one host or store. A latency is 0 if no command ended in the interval.
type Row struct {
	Name         string  `json:"name"`
	IOPS         float64 `json:"iops"`
	ReadBytes    float64 `json:"read_bytes_per_sec"`
	WriteBytes   float64 `json:"write_bytes_per_sec"`
	Latency      float64 `json:"latency_seconds"`
	StoreLatency float64 `json:"disk_latency_seconds"`
	P99          float64 `json:"p99_latency_seconds"`
	InFlight     uint64  `json:"in_flight"`
	Throttled    uint64  `json:"throttled"`
	Oldest       float64 `json:"oldest_seconds"`
	// IOErrors is the total since the daemon began.
	IOErrors uint64 `json:"io_errors"`
}

// Between returns the load from one reading to a later one with the same Began.
func Between(daemon string, before, after statetree.Loads, now time.Time) Frame {
	interval := after.Clock - before.Clock
	return Frame{
		Version: version, Daemon: daemon, Time: now.Truncate(time.Second),
		Hosts: rows(before.Hosts, after.Hosts, interval), Stores: rows(before.Stores, after.Stores, interval),
	}
}

func rows(before, after []statetree.Load, interval time.Duration) []Row {
	earlier := make(map[string]statetree.Load, len(before))
	for _, l := range before {
		earlier[l.Name] = l
	}
	rate := func(from, to uint64) float64 {
		if interval <= 0 {
			return 0
		}
		return math.Round(10*float64(to-from)/interval.Seconds()) / 10
	}
	all := make([]Row, len(after))
	for i, l := range after {
		was := earlier[l.Name]
		if !follows(l, was) {
			was = statetree.Load{}
		}
		latency := l.Latency.Since(was.Latency)
		all[i] = Row{
			Name: l.Name, IOPS: rate(0, latency.Count()),
			ReadBytes: rate(was.Stat.ReadBytes, l.Stat.ReadBytes), WriteBytes: rate(was.Stat.WriteBytes, l.Stat.WriteBytes),
			Latency: latency.Mean().Seconds(), StoreLatency: l.StoreLatency.Since(was.StoreLatency).Mean().Seconds(),
			P99:      latency.Quantile(0.99).Seconds(),
			InFlight: l.Commands, Throttled: l.Throttled, Oldest: l.Oldest.Round(time.Microsecond).Seconds(), IOErrors: l.Stat.IOErrors,
		}
	}
	// One whose commands hang has no rate, and matters most.
	slices.SortFunc(all, func(a, b Row) int {
		return cmp.Or(cmp.Compare(int(b.Oldest), int(a.Oldest)), cmp.Compare(b.IOPS, a.IOPS), cmp.Compare(b.IOErrors, a.IOErrors), cmp.Compare(a.Name, b.Name))
	})
	return all
}

// follows is false if l was removed and made anew since it was read as was.
func follows(l, was statetree.Load) bool {
	for i, n := range was.Latency.Buckets {
		if l.Latency.Buckets[i] < n || l.StoreLatency.Buckets[i] < was.StoreLatency.Buckets[i] {
			return false
		}
	}
	return l.Stat.ReadBytes >= was.Stat.ReadBytes && l.Stat.WriteBytes >= was.Stat.WriteBytes &&
		l.Latency.Microseconds >= was.Latency.Microseconds && l.StoreLatency.Microseconds >= was.StoreLatency.Microseconds
}
