package rdmalink

import (
	"fmt"
	"slices"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/sys/buffer"
	"rdmastor/verbs"
)

// maxPull lets a long write on a slow link show progress.
const maxPull = 1 << 20

// pulls holds RDMA Reads back until the initiator can take them. In the send
// queue they would delay every reply behind them, and could not be recalled.
type pulls struct {
	limit, running int
	waiting        []verbs.Work // whose IDs are tasks' slots
	started        int          // of waiting
	tasks          []taskPulls  // by slot
	owned          *buffer.Pool // apart from the outboxes, which the peer must not reach
}

type taskPulls struct {
	task *scsi.Task
	open int // Reads, waiting or running
	own  buffer.Buffer
}

// LimitPulls lowers the number of Reads in flight, and returns the new limit.
func (l *Link) LimitPulls(limit int) int {
	l.pulls.limit = max(1, min(l.pulls.limit, limit))
	return l.pulls.limit
}

// Pull asks for an RDMA Read into data, which is not empty and lies in the
// registration key. It starts at a Flush.
func (l *Link) Pull(t *scsi.Task, data []byte, key uint32, from Remote) {
	p := &l.pulls
	state := scsi.SlotOf(&p.tasks, t)
	state.task = t
	for len(data) > 0 {
		n := min(len(data), l.info.MaxMessage, maxPull)
		state.open++
		p.waiting = append(p.waiting, verbs.Work{
			ID: uint64(t.Slot()), Op: verbs.OpRead, Data: data[:n], LocalKey: key, RemoteKey: from.Key, RemoteAddr: from.Addr,
		})
		data, from.Addr = data[n:], from.Addr+uint64(n)
	}
}

// Abandon recalls t's Reads that have not started, and reports whether that was
// all of them. If not, Handler.Pulled is still to come.
func (l *Link) Abandon(t *scsi.Task) bool {
	p := &l.pulls
	state := scsi.SlotOf(&p.tasks, t)
	if state.open > 0 {
		p.compact()
		before := len(p.waiting)
		p.waiting = slices.DeleteFunc(p.waiting, func(w verbs.Work) bool { return w.ID == uint64(t.Slot()) })
		if state.open -= before - len(p.waiting); state.open > 0 {
			return false
		}
	}
	p.owned.Put(&state.own)
	return true
}

// PullOwn is a Pull of size bytes into the link's own memory. It must be
// the only one for t until it has ended.
func (l *Link) PullOwn(t *scsi.Task, size int, from Remote) error {
	own, err := l.pulls.owned.Get(size)
	if err != nil {
		return fmt.Errorf("no room for a table of descriptors: %w", err)
	}
	scsi.SlotOf(&l.pulls.tasks, t).own = own
	l.Pull(t, own.Data, own.Key, from)
	return nil
}

func (l *Link) startPulls() {
	p := &l.pulls
	n := max(0, min(len(p.waiting)-p.started, p.limit-p.running))
	l.work = append(l.work, p.waiting[p.started:][:n]...)
	p.running += n
	// Not every time, or a long table would take quadratic time.
	if p.started += n; 2*p.started >= len(p.waiting) {
		p.compact()
	}
}

func (p *pulls) compact() { p.waiting, p.started = slices.Delete(p.waiting, 0, p.started), 0 }

func (l *Link) pulled(slot int) {
	l.pulls.running--
	state := &l.pulls.tasks[slot]
	if state.open--; state.open == 0 {
		own := state.own
		state.own = buffer.Buffer{}
		l.handler.Pulled(state.task, own.Data)
		l.pulls.owned.Put(&own)
	}
}
