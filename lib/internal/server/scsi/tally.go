package scsi

import (
	"time"

	"rdmastor/internal/server/load"
	wire "rdmastor/pdu/scsi"
)

// A tally gathers what a queue has finished, so that the clock is read, and the
// shared counters are written, once for a batch.
type tally struct {
	began    time.Time
	clock    time.Duration // since began
	clockSet bool
	groups   []group
	flights  map[*Meter]flight // as last told
}

// A group is tasks that finished one after another, with the same unit and times.
type group struct {
	unit               *Unit // nil if the LUN is not mapped
	arrival, storeTime time.Duration
	counts             Counts
	timed              uint64 // how many belong in the histograms
}

// now is the time of the batch. Poll and MaySleep end one.
func (q *Queue) now() time.Duration {
	if !q.clockSet {
		q.clock, q.clockSet = time.Since(q.began), true
	}
	return q.clock
}

func (q *Queue) count(t *Task) {
	var unit *Unit
	if t.path != nil {
		unit = t.path.unit
	}
	last := len(q.groups) - 1
	if last < 0 || q.groups[last].unit != unit || q.groups[last].arrival != t.arrival || q.groups[last].storeTime != t.storeTime {
		q.groups, last = append(q.groups, group{unit: unit, arrival: t.arrival, storeTime: t.storeTime}), last+1
	}
	g := &q.groups[last]
	if t.storeFailed {
		g.counts.IOErrors++
	}
	if t.aborted.Load() {
		g.counts.Aborts++
		return
	}
	switch g.counts.Commands++; {
	case t.status != wire.Good:
		g.counts.Errors++
	case t.access == accessRead:
		g.counts.Reads++
		g.counts.ReadBytes += uint64(t.length)
	case t.access == accessWrite:
		g.counts.Writes++
		g.counts.WriteBytes += uint64(t.length)
	}
	if t.storeFailed || t.status == wire.Good && t.usesStore() {
		g.timed++
	}
}

// publishCounts takes the finished tasks to be answered now.
func (q *Queue) publishCounts() {
	if len(q.groups) == 0 {
		return
	}
	var (
		all                   Counts
		latency, storeLatency load.Histogram
	)
	for i := range q.groups {
		g := &q.groups[i]
		if all.add(&g.counts); g.unit == nil {
			continue
		}
		meter := &g.unit.meter
		if meter.add(&g.counts); g.timed > 0 {
			took := q.now() - g.arrival
			meter.latency.Observe(took, g.timed)
			meter.storeLatency.Observe(g.storeTime, g.timed)
			latency.Observe(took, g.timed)
			storeLatency.Observe(g.storeTime, g.timed)
		}
		g.unit = nil // A reload may remove it.
	}
	q.groups = q.groups[:0]
	q.nexus.stats.add(&all)
	if host := q.config.Host; host != nil {
		host.add(&all)
		host.latency.Merge(&latency)
		host.storeLatency.Merge(&storeLatency)
	}
}

// publishFlights tells the meters of the pending tasks. Doing so at a tick costs a command nothing.
func (q *Queue) publishFlights() {
	if q.pending == 0 && len(q.flights) == 0 {
		return
	}
	for meter := range q.flights {
		q.flights[meter] = flight{}
	}
	var seen time.Time
	if !q.stopped.Load() {
		seen = time.Now()
	}
	note := func(meter *Meter, t *Task) {
		f := q.flights[meter]
		if arrival := q.began.Add(t.arrival); f.commands == 0 || arrival.Before(f.oldest) {
			f.oldest = arrival
		}
		if f.commands++; t.line != nil {
			f.throttled++
		}
		f.seen = seen
		q.flights[meter] = f
	}
	for _, t := range q.tasks {
		if t.isPending() && t.path != nil {
			note(&t.path.unit.meter, t)
		}
		if t.isPending() && q.config.Host != nil {
			note(q.config.Host, t)
		}
	}
	for meter, f := range q.flights {
		if meter.setFlight(q, f); f.commands == 0 {
			delete(q.flights, meter)
		}
	}
}
