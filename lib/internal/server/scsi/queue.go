package scsi

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/buffer"
	wire "rdmastor/pdu/scsi"
)

const (
	// BufferLimit bounds the data buffers of one connection. Commands wait for room.
	BufferLimit = 8 * MaxTransfer
	// A LUN that holds this much of them gets no more, lest a hung store take all.
	// The more that hung stores hold, the nearer it comes to the least.
	lunShare, leastLUNShare = 2 * MaxTransfer, 2 << 20
)

// QueueConfig fits a queue to its connection.
type QueueConfig struct {
	// Window is how many commands the initiator may have outstanding.
	Window int
	// Register, if set, registers buffers with the connection.
	Register buffer.Registrar
	// Borrow says that the transport can send [Task.Borrowed] data.
	Borrow bool
	// Account, if set, bounds the buffers together with other connections'.
	Account *buffer.Account
	// Host, if set, measures this queue together with the initiator's others.
	Host *Meter
	// Warn, if set, is told why a command was turned away.
	Warn func(error)
	// Resume, if set, lets the connection's goroutine hand transfers to the kernel
	// itself. It must carry on with the connection when [Queue.Start] reports false.
	Resume func()
}

// A Queue runs the commands of one connection, on that connection's goroutine.
// A command that cannot block is answered before Submit returns.
type Queue struct {
	nexus     *Nexus
	transport Transport
	config    QueueConfig
	buffers   *buffer.Pool
	stashes   *buffer.Pool // for data that comes before its task has a buffer

	batch *store.Batch // nil without Resume

	held map[*path]int // bytes of buffers

	tasks, spare, waiting []*Task
	sequence              uint64
	pending               int  // tasks neither answered nor dropped
	ordered               int  // those of them that are ORDERED
	inStore               int  // those of them that are storing
	starved               bool // a waiting task needs the next free buffer
	draining              bool
	gate
	pressure
	throttle
	tally

	stopped   atomic.Bool
	polling   atomic.Bool // collect is about to look at stored
	collected []*Task
	mu        sync.Mutex
	stored    []*Task // back from the store
	calls     []func()
	closed    bool
	nudge     chan struct{} // stands in for the transport's Wake after Stop
}

// NewQueue starts a queue for one of the nexus's connections.
func (n *Nexus) NewQueue(transport Transport, config QueueConfig) *Queue {
	q := &Queue{
		nexus: n, transport: transport, config: config, nudge: make(chan struct{}, 1), held: map[*path]int{},
		buffers:  buffer.NewPool(BufferLimit, config.Register, config.Account),
		stashes:  buffer.NewPool(BufferLimit, nil, config.Account),
		gate:     gate{connection: &gateway.Connection{}, acquiring: map[*Unit]bool{}},
		pressure: pressure{outOfWindowOn: map[*path]int{}},
		tally:    tally{began: time.Now(), flights: map[*Meter]flight{}},
	}
	if config.Resume != nil {
		q.batch = store.NewBatch(config.Resume)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.queues = append(n.queues, q)
	return q
}

// Has reports whether lun, as on the wire, is mapped.
func (q *Queue) Has(lun uint64) bool { return q.nexus.path(lun) != nil }

// Pending counts the tasks that have been neither answered nor aborted.
func (q *Queue) Pending() int { return q.pending }

// Task returns the task in a slot, or nil if there is no such slot.
func (q *Queue) Task(slot int) *Task {
	if slot >= len(q.tasks) {
		return nil
	}
	return q.tasks[slot]
}

// Find returns the pending task with a tag, or nil.
func (q *Queue) Find(tag uint64) *Task {
	for _, t := range q.tasks {
		if t.Tag == tag && t.isPending() {
			return t
		}
	}
	return nil
}

func (t *Task) isPending() bool { return t.state != free && t.state != replying }

// NewTask returns a task for the caller to fill the Request of, and Submit.
func (q *Queue) NewTask() (*Task, error) {
	if last := len(q.spare) - 1; last >= 0 {
		t := q.spare[last]
		q.spare = q.spare[:last]
		return t, nil
	}
	// Beside the window there are commands that go round it, those of stalled
	// stores, throttled ones, and answered ones, of whose leaving a transport may learn late.
	if limit := 6*q.config.Window + 16 + q.mostOutOfWindow + q.mostLenders; len(q.tasks) >= limit {
		return nil, fmt.Errorf("more than %d commands at once", limit)
	}
	t := &Task{slot: len(q.tasks), queue: q}
	t.claim.granted, t.request.Done = t.work, t.transferred
	q.tasks = append(q.tasks, t)
	return t, nil
}

// Submit starts a task.
func (q *Queue) Submit(t *Task) {
	immediate := t.Immediate
	t.Immediate = nil
	t.collecting = t.Deferred || t.Unsolicited > len(immediate)
	t.decode(q.nexus.path(t.LUN))
	q.sequence++
	t.sequence, t.state, t.ticks = q.sequence, waiting, 0
	t.arrival, t.storeTime, t.storeFailed = q.now(), 0, false
	if t.status == wire.Good && q.meetsStall(t) {
		t.end(wire.TaskSetFull)
	}
	q.pending++
	if t.Ordered {
		q.ordered++
	}

	switch {
	case q.throttles(t):
		q.stashData(t, immediate)
		q.lendPlace(t)
	case q.writesInPlace(t, immediate):
		t.data = immediate[:t.length]
		q.execute(t)
	case q.admit(t):
		t.Place(immediate)
		q.advance(t)
	default:
		q.stashData(t, immediate)
		q.waiting = append(q.waiting, t)
	}
}

// stashData makes room for the data that comes unasked while t waits.
func (q *Queue) stashData(t *Task, immediate []byte) {
	if size := min(t.length, max(t.Unsolicited, len(immediate))); size > 0 && t.moves == Out {
		var err error
		if t.stash, err = q.stashes.Get(size); err != nil {
			q.answerBusy(t, err)
		}
	}
	t.Place(immediate)
}

// writesInPlace reports whether t can go from the transport's own buffer to the store.
func (q *Queue) writesInPlace(t *Task, immediate []byte) bool {
	return t.access == accessWrite && t.status == wire.Good && t.path.unit.inMemory &&
		!t.collecting && len(immediate) >= t.length && q.inTurn(t)
}

// inTurn applies the task attributes (SAM-5 8.6).
func (q *Queue) inTurn(t *Task) bool {
	if q.ordered == 0 || t.HeadOfQueue {
		return true
	}
	return !slices.ContainsFunc(q.tasks, func(older *Task) bool {
		unfinished := older.isPending() || older.borrowed // whose bytes may not have been taken yet
		return unfinished && older.sequence < t.sequence && older.path == t.path && (older.Ordered || t.Ordered)
	})
}

// admit gives t what it needs to run, if it can now.
func (q *Queue) admit(t *Task) bool {
	if t.status == wire.Good && t.meetsBusyUnit() {
		t.end(wire.Busy)
	}
	if !q.inTurn(t) || t.length > 0 && t.moves == In && q.transport.Congested() {
		return false
	}
	t.borrowed = t.access == accessRead && !t.Ordered && q.config.Borrow &&
		t.path.unit.memory != nil && t.path.unit.memory.CanView(t.offset, t.length)
	if t.borrowed && !q.config.Account.Allows(0, t.length) {
		q.answerBusy(t, errNoMemory) // what the socket does not take would be copied
	}
	if t.length > 0 && !t.borrowed && !q.giveBuffer(t) {
		return false
	}
	t.state = admitted
	return true
}

// giveBuffer reports false if t must wait for one of this queue's.
func (q *Queue) giveBuffer(t *Task) bool {
	if q.starved || q.held[t.path] >= max(leastLUNShare, lunShare-q.buffers.SetAside(0)/4) {
		return false
	}
	var err error
	switch t.buffer, err = q.buffers.Get(t.length); {
	case errors.Is(err, buffer.ErrFull):
		q.starved = true
		return false
	case err != nil:
		q.answerBusy(t, err)
		return true
	}
	t.data, t.key = t.buffer.Data, t.buffer.Key
	q.held[t.path] += cap(t.data)
	copy(t.data, t.stash.Data[:min(t.arrived, len(t.stash.Data))])
	q.stashes.Put(&t.stash)
	return true
}

// advance takes an admitted task as far as its data allows.
func (q *Queue) advance(t *Task) {
	switch {
	case t.collecting:
	case t.moves == Out && t.arrived < t.length:
		t.state = fetching
		q.transport.Fetch(t)
	default:
		q.execute(t)
	}
}

// Received says that t's unsolicited data or its deferral has ended, or that
// its Fetch is complete.
func (q *Queue) Received(t *Task) {
	t.collecting, t.Deferred = false, false
	switch {
	case t.aborted.Load():
		q.finish(t)
	case t.state == fetching:
		q.execute(t)
	case t.state == admitted:
		q.advance(t)
	}
}

// finish answers t, or drops it if it was aborted.
func (q *Queue) finish(t *Task) {
	q.pending--
	if t.Ordered {
		q.ordered--
	}
	if t.outOfWindow {
		q.returnToWindow(t)
	}
	q.endLoan(t)
	q.count(t)
	if t.aborted.Load() {
		q.Release(t)
		return
	}
	if t.moves != In || t.length == 0 {
		t.data = nil
	}
	t.state = replying
	q.transport.Reply(t)
}

// Release ends a task that has been answered.
func (q *Queue) Release(t *Task) {
	if t.buffer.Data != nil {
		q.held[t.path] -= cap(t.buffer.Data)
		q.buffers.Put(&t.buffer)
	}
	q.stashes.Put(&t.stash)
	aborts := t.aborts
	t.state, t.data, t.arrived, t.borrowed, t.aborts = free, nil, 0, false, nil
	if t.aborted.Load() {
		t.aborted.Store(false)
	}
	if q.spare = append(q.spare, t); len(q.spare) == len(q.tasks) {
		q.buffers.Yield()
		q.stashes.Yield()
	}
	for _, abort := range aborts {
		abort.tick()
	}
}

// Start hands the transfers that are ready to the kernel. Call it before Poll. If that
// blocks, it reports false in the end: Resume has been called meanwhile, and the
// caller must return without touching the connection.
func (q *Queue) Start() bool { return q.batch == nil || q.batch.Submit() }

// MaySleep must precede every wait for input. If it reports false, only look for
// input, and then call Start and Poll again: a disk is about to answer.
func (q *Queue) MaySleep() bool {
	q.clockSet = false
	// A worker may need the processor that polling would take.
	return q.batch == nil || q.batch.MaySleep(q.inStore == q.batch.Len())
}

// Poll answers the tasks that the store has finished and starts those that no
// longer have to wait. Call it after every Wake and Release, and whenever
// congestion may have eased.
func (q *Queue) Poll() {
	q.collect()
	q.releaseThrottled()
	q.starved = false
	q.waiting = slices.DeleteFunc(q.waiting, func(t *Task) bool {
		if !q.admit(t) {
			return false
		}
		q.advance(t)
		return true
	})
	q.publishCounts()
	q.clockSet = false
}

func (q *Queue) wake() {
	if !q.stopped.Load() {
		q.transport.Wake()
		return
	}
	select {
	case q.nudge <- struct{}{}:
	default:
	}
}

// collect takes what other goroutines have left for this one.
func (q *Queue) collect() {
	workers := q.inStore
	if q.batch != nil {
		workers -= q.batch.Len()
		q.polling.Store(true)
		q.batch.Poll()
		q.polling.Store(false)
	}
	// Go would run one worker and then this again. Letting the others run first
	// makes their answers one batch.
	if workers > 1 {
		runtime.Gosched()
	}
	q.mu.Lock()
	q.collected, q.stored = q.stored, q.collected[:0]
	calls := q.calls
	q.calls = nil
	q.mu.Unlock()
	q.inStore -= len(q.collected)
	q.clockSet = false
	for _, t := range q.collected {
		t.storeTime = q.now() - t.storeBegan
		q.finish(t)
	}
	for _, call := range calls {
		call()
	}
}

// Waiting reports whether some task might start at the next Poll.
func (q *Queue) Waiting() bool { return len(q.waiting) > 0 }

// Drain has the queue run no more commands. It reports whether all that it has run
// have been answered, after which the initiator can safely repeat the rest elsewhere.
func (q *Queue) Drain() (drained bool) {
	q.draining = true
	return q.inStore == 0
}
