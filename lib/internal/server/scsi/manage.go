package scsi

import (
	"math"
	"slices"
	"sync/atomic"
)

// A countdown calls done at its last tick.
type countdown struct {
	left atomic.Int32
	done func()
}

// newCountdown has one tick to come, which is its maker's.
func newCountdown(done func()) *countdown {
	c := &countdown{done: done}
	c.left.Store(1)
	return c
}

func (c *countdown) tick() {
	if c.left.Add(-1) == 0 {
		c.done()
	}
}

// UnlessStopped keeps an answer from going to a closed connection.
func (q *Queue) UnlessStopped(done func()) func() {
	return func() {
		if !q.stopped.Load() {
			done()
		}
	}
}

// Abort drops, unanswered, the nexus's pending tasks that match; other queues
// call match on their own goroutines. It calls done, at once or from a later
// call on this queue, when none of them can reach the store or the initiator's
// memory any more.
func (q *Queue) Abort(match func(*Task) bool, done func()) {
	all := newCountdown(q.UnlessStopped(done))
	q.abortIn(q.nexus, match, all)
	all.tick()
}

// abortIn holds all back, on q's goroutine, until n has no task that matches.
func (q *Queue) abortIn(n *Nexus, match func(*Task) bool, all *countdown) {
	n.mu.Lock()
	queues := slices.Clone(n.queues)
	n.mu.Unlock()
	for _, other := range queues {
		if other == q {
			q.abortHere(match, all, false)
			continue
		}
		all.left.Add(1)
		other.Do(func() {
			there := newCountdown(func() { q.Do(all.tick) })
			other.abortHere(match, there, true)
			there.tick()
		})
	}
}

// abortHere also waits for replies if the answer will go by another connection,
// where it could overtake their data.
func (q *Queue) abortHere(match func(*Task) bool, all *countdown, elsewhere bool) {
	for _, t := range q.tasks {
		if (t.isPending() || elsewhere && t.state == replying) && match(t) {
			all.left.Add(1)
			if t.aborts = append(t.aborts, all); t.isPending() {
				q.abort(t)
			}
		}
	}
}

func (q *Queue) abort(t *Task) {
	if t.aborted.Swap(true) {
		return
	}
	switch t.state {
	case storing:
		t.target.unit.busyLevel.Add(t.weight())
		if !t.storeState.CompareAndSwap(inStore, abortedInStore) {
			t.target.unit.busyLevel.Add(-t.weight())
		}
		return
	case admitted:
		q.removeHeldWrites(func(held heldWrite) bool { return held.task == t })
	case waiting:
		q.leaveLine(t)
		q.waiting = slices.DeleteFunc(q.waiting, func(w *Task) bool { return w == t })
	}
	if t.state != fetching && !t.Deferred || q.transport.Abandon(t) {
		q.finish(t)
	}
}

// Reset resets a LUN (SAM-5 6.3.3). This nexus's tasks for it are dropped
// as by Abort; those of others end in TASK ABORTED unless the store has them
// already. done is called, from a later call on the queue, when no older write
// from anyone can reach the store.
func (q *Queue) Reset(lun uint64, done func()) {
	all := newCountdown(q.UnlessStopped(done))
	if p := q.nexus.path(lun); p != nil { // else it has just been removed
		q.reset(p, all)
	}
	q.Do(all.tick)
}

// ResetAll resets every LUN of the nexus, as a target reset does.
func (q *Queue) ResetAll(done func()) {
	all := newCountdown(q.UnlessStopped(done))
	for _, p := range *q.nexus.paths.Load() {
		q.reset(p, all)
	}
	q.Do(all.tick)
}

func (q *Queue) reset(through *path, all *countdown) {
	u := through.unit
	all.left.Add(1)
	u.fence(func() {
		u.resets.Add(1)
		u.reservations.spc2Holder.Store(nil)
		u.eachPath(func(p *path) { p.raise(wasReset) })
	}, func() { q.Do(all.tick) })
	if u.shared != nil {
		all.left.Add(1)
		go func() {
			q.resetShared(through)
			q.Do(all.tick)
		}()
	}
	q.abortIn(q.nexus, func(t *Task) bool { return t.path != nil && t.path.unit == u && t.outdated() }, all)
}

// fence calls advance, which must change the epoch of the tasks to be stopped,
// and then done, from a goroutine of its own, once every write that was past
// stopping has left the store. The unit is busy in between.
func (u *Unit) fence(advance, done func()) {
	u.busyLevel.Add(busyWeight)
	advance()
	whole := &claim{end: math.MaxInt64}
	whole.granted = func() {
		u.guard.leave(whole)
		u.busyLevel.Add(-busyWeight)
		done()
	}
	if u.guard.enter(whole) {
		go whole.granted()
	}
}

// awaitRemoved holds all back while a task uses the store of a removed path.
// Tasks that have not got so far never will.
func (q *Queue) awaitRemoved(all *countdown) {
	for _, t := range q.tasks {
		if (t.state == storing || t.state == replying && t.borrowed) && t.unmapped() {
			all.left.Add(1)
			t.aborts = append(t.aborts, all)
		}
	}
}

// Do has a later Poll, or Close, call f; after Close it does so itself. Any
// goroutine may call it.
func (q *Queue) Do(f func()) {
	q.mu.Lock()
	if q.closed {
		q.mu.Unlock()
		f()
		return
	}
	q.calls = append(q.calls, f)
	q.mu.Unlock()
	q.wake()
}

// Stop aborts every task of a connection that has been closed. It does not
// block: writes that are in the store keep their units BUSY. Only Close may follow.
func (q *Queue) Stop() {
	q.stopped.Store(true)
	for _, t := range q.tasks {
		switch t.state {
		case free:
		case storing:
			q.abort(t)
		case replying:
			q.Release(t)
		default:
			t.aborted.Store(true)
			q.leaveLine(t)
			q.finish(t)
		}
	}
	if q.timer != nil {
		q.timer.Stop()
	}
	q.publishCounts()
	if q.waiting, q.heldWrites = nil, nil; q.batch != nil {
		q.batch.Withdraw()
	}
}

// Close waits for the store to return a stopped queue's tasks, for as long as
// that takes, and frees the buffers. Meanwhile it serves [Queue.Do].
func (q *Queue) Close() {
	_ = q.Unsent(0) // only growth fails
	q.stashes.Close()
	for {
		q.collect()
		q.publishCounts()
		if q.publishFlights(); q.pending == 0 {
			break
		}
		q.buffers.Trim() // a hung store keeps only those that it has
		if q.batch != nil {
			q.batch.MaySleep(false)
		}
		<-q.nudge
	}
	q.buffers.Close()

	n := q.nexus
	n.mu.Lock()
	n.queues = slices.DeleteFunc(n.queues, func(other *Queue) bool { return other == q })
	n.mu.Unlock()
	q.mu.Lock()
	calls := q.calls
	q.stored, q.calls, q.closed = nil, nil, true
	q.mu.Unlock()
	for _, call := range calls {
		call()
	}
}
