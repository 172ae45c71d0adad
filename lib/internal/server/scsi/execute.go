package scsi

import (
	"errors"

	"rdmastor/internal/store"
	wire "rdmastor/pdu/scsi"
)

// A longer read from the page cache goes to a worker, to run beside this connection.
const maxCachedRead = 256 << 10

// The store states of a task that is storing.
const (
	inStore        int32 = iota
	abortedInStore       // and counted in its unit's busyLevel
	leftStore
)

// execute runs a task that has its buffer and all its data.
func (q *Queue) execute(t *Task) {
	if t.status == wire.Good && !q.draining && t.apply != nil && t.mayGoOn() {
		t.apply(t)
	}
	q.dispatch(t)
}

// dispatch carries out t's plan.
func (q *Queue) dispatch(t *Task) {
	switch {
	case t.status != wire.Good:
	case q.draining:
		t.state = admitted // until an abort or Stop drops it
		return
	case t.access == accessNone:
		if t.moves == In {
			copy(t.data, t.scratch)
		}
	case t.runAtOnce():
	case t.target.unit.shared != nil && t.access.writes():
		q.admitSharedWrite(t)
		return
	default:
		if q.enterStore(t) {
			t.start()
		}
		return
	}
	q.finish(t)
}

// enterStore reports whether the caller must start t. Otherwise the guard does.
func (q *Queue) enterStore(t *Task) (mayStart bool) {
	t.state, t.storeBegan = storing, q.now()
	q.inStore++
	t.storeState.Store(inStore)
	t.target.unit.working.Add(1)
	if t.source != t.target {
		t.source.unit.working.Add(1)
	}
	return !t.claims() || t.target.unit.guard.enter(&t.claim)
}

func (t *Task) start() {
	if !t.startInBatch() {
		go t.claim.granted()
	}
}

// claims reports whether t takes a place in line. Writes to RAM only lock.
func (t *Task) claims() bool { return t.access.writes() && !t.target.unit.inMemory }

func (t *Task) meetsBusyUnit() bool {
	return t.usesStore() && t.target.unit.busy()
}

func (t *Task) unmapped() bool {
	return t.path != nil && (t.path.removed.Load() || t.source.removed.Load() || t.target.removed.Load())
}

func (t *Task) currentEpoch() uint32 { return t.path.epoch() + t.source.epoch() + t.target.epoch() }
func (t *Task) outdated() bool       { return t.epoch != t.currentEpoch() }

// mayGoOn fails a task that something has overtaken since it was decoded. A
// write asks with the guard held, so a fence either is seen here or waits for it.
func (t *Task) mayGoOn() bool {
	switch {
	case t.outdated() || t.aborted.Load():
		t.end(wire.TaskAborted)
	case t.unmapped():
		t.illegal(wire.LUNNotSupported)
	case t.access.writes():
		return t.mayChange(t.target) && (t.source == t.target || t.mayAccess(t.source, reading))
	default:
		return t.mayAccess(t.path, t.command.class)
	}
	return false
}

// runAtOnce reports whether it could run t without blocking.
func (t *Task) runAtOnce() bool {
	u := t.target.unit
	t.claim.start, t.claim.end = t.offset, t.offset+t.span
	switch {
	case t.meetsBusyUnit():
		t.end(wire.Busy)
	case u.inMemory && !t.slow && t.access.writes():
		t.locking(t.claim.shards(), t.run)
	case !t.mayGoOn():
	case t.borrowed:
		t.data = u.memory.View(t.offset, t.length)
	case u.inMemory && !t.slow:
		t.run(t)
	default:
		return t.access == accessRead && !t.durable && t.length <= maxCachedRead &&
			u.cached != nil && u.cached.TryRead(t.data, t.offset)
	}
	return true
}

// locking runs a write to RAM apart from all that overlap it.
func (t *Task) locking(shards shardSet, write func(*Task)) {
	guard := &t.target.unit.guard
	guard.lock(shards)
	if t.mayGoOn() {
		write(t)
	}
	guard.unlock(shards)
}

// startInBatch reports whether t needs no worker. A write has its place in the guard.
func (t *Task) startInBatch() bool {
	u, q, r := t.target.unit, t.queue, &t.request
	if u.async == nil || q.batch == nil || !t.plain || t.access == accessRead && t.durable {
		return false
	}
	if !t.mayGoOn() {
		t.leaveStore()
		return true
	}
	r.Write, r.Durable, r.Data, r.Offset = t.access == accessWrite, t.durable, t.data, t.offset
	t.call = u.calls.begin()
	if u.async.Start(q.batch, r) {
		return true
	}
	u.calls.end(t.call)
	return false
}

// transferred ends t's request, on any goroutine.
func (t *Task) transferred(err error) {
	u := t.target.unit
	switch u.calls.end(t.call); {
	case err == nil:
	case errors.Is(err, store.ErrMustBlock):
		go t.claim.granted()
		return
	case t.access == accessWrite:
		u.storeFailed(t, "writing", wire.WriteError, err)
	default:
		u.storeFailed(t, "reading", wire.UnrecoveredReadError, err)
	}
	t.leaveStore()
}

// work runs t on a goroutine of its own.
func (t *Task) work() {
	defer t.leaveStore()
	// A preemption must get through when writes have taken every thread.
	if u := t.target.unit; t.access != accessReserve {
		call := u.calls.begin()
		u.threads.Take()
		u.calls.end(call)
		defer u.threads.Give()
		t.failedFlushes = u.failedFlushes()
	}
	if t.mayGoOn() {
		t.run(t)
	}
}

// leaveStore hands t back to its queue, from any goroutine.
func (t *Task) leaveStore() {
	u, q := t.target.unit, t.queue
	if t.claims() {
		u.guard.leave(&t.claim)
		t.ticket.Finish()
	}
	if t.storeState.Swap(leftStore) == abortedInStore {
		u.busyLevel.Add(-t.weight())
	}
	if u.working.Done(); t.source != t.target {
		t.source.unit.working.Done()
	}

	q.mu.Lock()
	q.stored = append(q.stored, t)
	q.mu.Unlock()
	if !q.polling.Load() {
		q.wake()
	}
}

// These call the store, and fail the task if it does.

func (t *Task) read(p []byte, offset int64) bool {
	u := t.source.unit
	defer u.calls.end(u.calls.begin())
	err := u.store.Read(p, offset)
	if err != nil {
		u.storeFailed(t, "reading", wire.UnrecoveredReadError, err)
	}
	return err == nil
}

// findExtent is [store.Store.Extent] of the source.
func (t *Task) findExtent(offset int64) (length int64, allocated, ok bool) {
	u := t.source.unit
	defer u.calls.end(u.calls.begin())
	length, allocated, err := u.store.Extent(offset)
	if err != nil {
		u.storeFailed(t, "finding holes", wire.UnrecoveredReadError, err)
	}
	return length, allocated, err == nil
}

func (t *Task) write(p []byte, offset int64, durable bool) bool {
	u := t.target.unit
	defer u.calls.end(u.calls.begin())
	return t.stored("writing", u.store.Write(p, offset, durable))
}

func (t *Task) discard(offset, length int64) bool {
	u := t.target.unit
	defer u.calls.end(u.calls.begin())
	return t.stored("discarding", u.store.Discard(offset, length))
}

func (t *Task) flush() bool {
	u := t.target.unit
	defer u.calls.end(u.calls.begin())
	return t.stored("flushing", u.store.Flush())
}

// settle flushes if the command must be durable.
func (t *Task) settle() bool {
	if !t.durable || !t.flush() {
		return !t.durable
	}
	return t.target.unit.failedFlushes() == t.failedFlushes || t.stored("flushing", errOtherFlushFailed)
}

var errOtherFlushFailed = errors.New("another command's flush failed meanwhile")

func (u *Unit) failedFlushes() uint64 {
	if counter, ok := u.store.(store.FlushCounter); ok && !u.inMemory {
		return counter.FailedFlushes()
	}
	return 0
}

func (t *Task) stored(action string, err error) bool {
	if err != nil {
		t.target.unit.storeFailed(t, action, wire.WriteError, err)
	}
	return err == nil
}
