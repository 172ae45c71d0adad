package scsi

import (
	"slices"
	"time"

	"rdmastor/internal/server/load"
	wire "rdmastor/pdu/scsi"
)

const (
	// limitRecheck is how soon a waiting task learns of a new limit, a reset or a removed LUN.
	limitRecheck = 100 * time.Millisecond
	// Throttled tasks are outside the window until they weigh maxLent together.
	// Each weighs the data that came with it, and at least leastLent.
	maxLent, leastLent = BufferLimit / 4, BufferLimit / 4096
)

// A throttle holds back the tasks that a limit does not allow yet. They have no buffer.
type throttle struct {
	lines []*line // none is empty
	spent []*line // for reuse
	timer *time.Timer
	alarm time.Duration // when it fires, on the queue's clock

	// A task that has lent its place in the window to other LUNs does not take it back,
	// since the initiator may have used it.
	lenders, lentWeight int
	mostLenders         int // Their tasks outlast their loans, until the replies have left.
	newlyLent           int // since WindowOpened last reported true
}

// A line is the throttled tasks of one path, oldest first. Only the first takes a turn, so
// lines share a limit equally, and an abort wastes at most one turn.
type line struct {
	path  *path
	tasks []*Task
}

// throttling is a task's part of the throttle.
type throttling struct {
	line   *line // nil unless it is in one
	passed int   // how many limiters have let it go
	turn   load.Turn
	lent   int // its weight, if it has lent its place
}

// isLimited leaves out what a host needs to find, check and fence its disks.
func (t *Task) isLimited() bool {
	return t.status == wire.Good && (t.usesStore() || t.command.writes || wire.Opcode(t.CDB[0]) == wire.ExtendedCopy)
}

// throttles reports whether it has put a new task in line.
func (q *Queue) throttles(t *Task) bool {
	p := t.path
	if p == nil || len(q.lines) == 0 && !p.unit.limiter.Active() && !p.limiter.Load().Active() || !t.isLimited() {
		return false
	}
	t.passed, t.turn = 0, load.Turn{}
	at := slices.IndexFunc(q.lines, func(l *line) bool { return l.path == p })
	switch {
	case at >= 0:
		t.line = q.lines[at]
	case q.hasTurn(t):
		return false
	default:
		t.line = q.newLine(p)
	}
	if t.HeadOfQueue {
		t.line.tasks = slices.Insert(t.line.tasks, 0, t)
	} else {
		t.line.tasks = append(t.line.tasks, t)
	}
	return true
}

func (q *Queue) newLine(p *path) (l *line) {
	if last := len(q.spent) - 1; last >= 0 {
		l, q.spent = q.spent[last], q.spent[:last]
	} else {
		l = &line{}
	}
	l.path, q.lines = p, append(q.lines, l)
	return l
}

// hasTurn takes t past the host's limiter and then the unit's, as far as the time allows.
func (q *Queue) hasTurn(t *Task) bool {
	now := q.began.Add(q.now())
	for limiters := [...]*load.Limiter{t.path.limiter.Load(), &t.path.unit.limiter}; t.passed < len(limiters); t.passed++ {
		limiter := limiters[t.passed]
		if !limiter.Active() {
			continue
		}
		if !limiter.Honours(t.turn) {
			t.turn = limiter.Take(now, t.length)
		}
		if t.turn.At.After(now) {
			return false
		}
	}
	return true
}

// lendPlace keeps a throttled task from filling the window that other LUNs need.
func (q *Queue) lendPlace(t *Task) {
	weight := max(cap(t.stash.Data), leastLent)
	if len(*q.nexus.paths.Load()) > 1 && q.lentWeight+weight <= maxLent {
		t.lent = weight
		q.lentWeight += weight
		q.lenders++
		q.mostLenders = max(q.mostLenders, q.lenders)
		q.newlyLent++
	}
}

func (q *Queue) endLoan(t *Task) {
	if t.lent > 0 {
		q.lentWeight -= t.lent
		q.lenders--
		t.lent = 0
	}
}

// WindowOpened reports that throttled tasks have made room in the window, of which
// the initiator should be told: their answers may be long in coming.
func (q *Queue) WindowOpened() bool {
	if 4*q.newlyLent < q.config.Window {
		return false
	}
	q.newlyLent = 0
	return true
}

// releaseThrottled moves the tasks whose turn has come to the waiting ones, and sets the timer for the rest.
func (q *Queue) releaseThrottled() {
	if len(q.lines) == 0 {
		return
	}
	next := q.now() + limitRecheck
	for _, l := range q.lines {
		gone := 0
		for _, t := range l.tasks {
			// One that is bound to fail needs no turn.
			if t.status == wire.Good && !t.unmapped() && !t.outdated() && !q.hasTurn(t) {
				next = min(next, t.turn.At.Sub(q.began))
				break
			}
			t.line, q.waiting = nil, append(q.waiting, t)
			gone++
		}
		l.tasks = slices.Delete(l.tasks, 0, gone)
	}
	q.dropEmptyLines()
	if len(q.lines) == 0 || q.now() < q.alarm && q.alarm <= next {
		return
	}
	if q.alarm = next; q.timer == nil {
		q.timer = time.AfterFunc(next-q.now(), q.wake)
	} else {
		q.timer.Reset(next - q.now())
	}
}

func (q *Queue) leaveLine(t *Task) {
	if l := t.line; l != nil {
		l.tasks, t.line = slices.DeleteFunc(l.tasks, func(other *Task) bool { return other == t }), nil
		q.dropEmptyLines()
	}
}

func (q *Queue) dropEmptyLines() {
	q.lines = slices.DeleteFunc(q.lines, func(l *line) bool {
		if len(l.tasks) == 0 {
			l.path, q.spent = nil, append(q.spent, l)
		}
		return len(l.tasks) == 0
	})
}
