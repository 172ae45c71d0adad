package scsi

import (
	"errors"

	"rdmastor/internal/sys/buffer"
	wire "rdmastor/pdu/scsi"
)

const (
	// A queue gives its unused buffers back after idleTicks without a command.
	idleTicks = 4
	// A task is overdue once it has seen overdueTicks.
	overdueTicks = 3
	// maxOutOfWindow bounds what one connection can leave in hung stores.
	maxOutOfWindow = 16384
	// Less unsent data than this is not worth a write to the shared budget.
	leastCharged = 256 << 10
)

var (
	errNoMemory   = errors.New("a command was answered BUSY: the buffers in use leave this host no room under --buffer-limit")
	errUnsentData = errors.New("the initiator is not taking the data that it asked for, and --buffer-limit has been reached")
)

// pressure is what a queue knows of scarce memory and stalled stores.
type pressure struct {
	quietTicks int
	ticked     uint64 // the sequence at the last tick
	unsent     int    // bytes, as charged

	// Overdue tasks that take no room in the window, in all and by path.
	outOfWindow     int
	outOfWindowOn   map[*path]int
	mostOutOfWindow int
}

// Occupied counts the pending tasks that take room in the initiator's window.
func (q *Queue) Occupied() int { return q.pending - q.outOfWindow - q.lenders }

// Tick is for about once a second while it reports busy, and after a command
// has come. awaitsData says that the initiator owes some task its data.
func (q *Queue) Tick() (busy, awaitsData bool) {
	q.publishFlights()
	if q.quietTicks++; q.sequence != q.ticked || q.pending > 0 {
		q.ticked, q.quietTicks = q.sequence, 0
	}
	if q.quietTicks >= idleTicks {
		q.buffers.Trim()
		q.stashes.Trim()
		return false, false
	}
	overdue := false
	for _, t := range q.tasks {
		if t.isPending() {
			if t.line == nil { // A limit is not a stall.
				t.ticks++
			}
			overdue = overdue || t.ticks >= overdueTicks
			awaitsData = awaitsData || t.collecting || t.state == fetching
		}
	}
	if overdue && len(*q.nexus.paths.Load()) > 1 {
		q.takeStalledOutOfWindow()
	}
	return true, awaitsData
}

// takeStalledOutOfWindow keeps hung stores from taking the window and the buffers of
// the other LUNs. Commands that have not reached such a store go back to the initiator.
func (q *Queue) takeStalledOutOfWindow() {
	for _, t := range q.tasks {
		if t.state == storing && t.ticks >= overdueTicks && !t.outOfWindow && q.outOfWindow < maxOutOfWindow {
			q.endLoan(t)
			t.outOfWindow = true
			q.outOfWindow++
			q.outOfWindowOn[t.path]++
			q.buffers.SetAside(cap(t.buffer.Data))
		}
	}
	q.mostOutOfWindow = max(q.mostOutOfWindow, q.outOfWindow)
	for _, t := range q.waiting {
		if t.status == wire.Good && t.ticks >= overdueTicks && t.usesStore() && q.outOfWindowOn[t.path] > 0 {
			t.end(wire.TaskSetFull)
		}
	}
	q.transport.Wake() // for a Poll, since there may be room now
}

// meetsStall reports whether t would only join the tasks of a stalled store, of
// which the queue has many already.
func (q *Queue) meetsStall(t *Task) bool {
	return 4*q.outOfWindow >= q.config.Window && t.usesStore() && q.outOfWindowOn[t.path] > 0
}

func (t *Task) usesStore() bool { return t.access != accessNone && t.access != accessReserve }

func (q *Queue) returnToWindow(t *Task) {
	t.outOfWindow = false
	q.buffers.SetAside(-cap(t.buffer.Data))
	q.outOfWindow--
	if q.outOfWindowOn[t.path]--; q.outOfWindowOn[t.path] == 0 {
		delete(q.outOfWindowOn, t.path)
	}
}

// answerBusy answers BUSY for want of memory. The initiator tries again.
func (q *Queue) answerBusy(t *Task, cause error) {
	if errors.Is(cause, buffer.ErrNoBudget) || errors.Is(cause, buffer.ErrFull) {
		cause = errNoMemory
	}
	t.end(wire.Busy)
	t.borrowed = false
	if q.config.Warn != nil {
		q.config.Warn(cause)
	}
}

// Unsent tells the budget of the bytes that the transport has had to copy, and
// still holds. After an error the queue must be stopped.
func (q *Queue) Unsent(bytes int) error {
	if bytes < leastCharged {
		bytes = 0
	}
	more := bytes - q.unsent
	if more == 0 {
		return nil
	}
	q.unsent = bytes
	q.config.Account.Charge(more)
	if more > 0 && q.config.Account.Overdrawn() {
		return errUnsentData
	}
	return nil
}
