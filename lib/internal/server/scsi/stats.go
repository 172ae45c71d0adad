package scsi

import (
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/load"
)

// Counts is a snapshot of [Stats]. Reads and Writes count those that succeeded;
// Commands counts all that were answered, and Aborts those that were not. Errors counts
// every status but GOOD, and IOErrors the commands that a store failed.
type Counts struct {
	Commands, Reads, Writes, ReadBytes, WriteBytes, Errors, Aborts, IOErrors uint64
}

func (c *Counts) add(more *Counts) {
	c.Commands += more.Commands
	c.Reads += more.Reads
	c.Writes += more.Writes
	c.ReadBytes += more.ReadBytes
	c.WriteBytes += more.WriteBytes
	c.Errors += more.Errors
	c.Aborts += more.Aborts
	c.IOErrors += more.IOErrors
}

// Stats counts commands. It is safe for concurrent use.
type Stats struct {
	reads, writes, others, errors, aborts atomic.Uint64
	readBytes, writeBytes, ioErrors       atomic.Uint64
}

// Counts reads the counters, one after another.
func (s *Stats) Counts() Counts {
	c := Counts{
		Reads: s.reads.Load(), Writes: s.writes.Load(),
		ReadBytes: s.readBytes.Load(), WriteBytes: s.writeBytes.Load(),
		Errors: s.errors.Load(), Aborts: s.aborts.Load(), IOErrors: s.ioErrors.Load(),
	}
	c.Commands = c.Reads + c.Writes + c.Errors + s.others.Load()
	return c
}

func (s *Stats) add(c *Counts) {
	load.Add(&s.reads, c.Reads)
	load.Add(&s.writes, c.Writes)
	load.Add(&s.others, c.Commands-c.Reads-c.Writes-c.Errors)
	load.Add(&s.errors, c.Errors)
	load.Add(&s.aborts, c.Aborts)
	load.Add(&s.readBytes, c.ReadBytes)
	load.Add(&s.writeBytes, c.WriteBytes)
	load.Add(&s.ioErrors, c.IOErrors)
}

// A Meter measures the load of a unit or a host. It is safe for concurrent use.
type Meter struct {
	Stats
	latency, storeLatency load.SharedHistogram

	mu      sync.Mutex
	flights map[*Queue]flight
}

// A flight is one queue's pending tasks for one meter, as of the queue's last tick.
type flight struct {
	commands, throttled uint64
	oldest              time.Time
	// seen is zero for a stopped queue, which has no ticks: its tasks age until it says otherwise.
	seen time.Time
}

// setFlight forgets a queue whose flight is empty.
func (m *Meter) setFlight(q *Queue, f flight) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f.commands == 0 {
		delete(m.flights, q)
		return
	}
	if m.flights == nil {
		m.flights = map[*Queue]flight{}
	}
	m.flights[q] = f
}

// Read returns the latencies so far, and what was in flight at most a second ago.
func (m *Meter) Read() load.Reading {
	r := load.Reading{Latency: m.latency.Read(), StoreLatency: m.storeLatency.Read()}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, f := range m.flights {
		if f.seen.IsZero() {
			f.seen = time.Now()
		}
		r.Commands += f.commands
		r.Throttled += f.throttled
		r.Oldest = max(r.Oldest, f.seen.Sub(f.oldest))
	}
	return r
}
