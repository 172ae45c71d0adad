package aio

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A longer transfer would hold up the others of its batch.
	maxBatched = 256 << 10
	// The disk sees nothing of a call until all of it is prepared, so a longer one would leave it idle.
	submitSize = 16

	// A loop is taken over once it has been in one call for one to two of these.
	patience = 10 * time.Millisecond
	// After a call that took longer than slowCall, as when a device's queue is full,
	// its volume is left out for avoidance times as long, up to maxAvoidance.
	slowCall, avoidance, maxAvoidance = 2 * time.Millisecond, 4, time.Second

	// spinTime covers a fast disk's answer, which a sleep and a wake-up would delay by a third.
	spinTime = 300 * time.Microsecond
	// awakeTime is how long a loop may poll without a real sleep. Go looks at
	// other sockets only when a processor has nothing to run.
	awakeTime = 2 * time.Millisecond
	// A loop polls only once it has had its ring to itself for so long.
	aloneTime = 10 * time.Millisecond
	// maxBackoff is the most sleeps that follow a spin in vain, as all are on a slow disk.
	maxBackoff = 255
)

var started = time.Now()

// now reads only the monotonic clock, which time.Now does not.
func now() time.Duration { return time.Since(started) }

// A volume says when submitting to its files is likely to block.
type volume struct {
	blocked    atomic.Int32 // calls whose loops have been taken over
	avoidUntil atomic.Int64
}

var volumes sync.Map // by number

func volumeOf(number uint64) *volume {
	v, _ := volumes.LoadOrStore(number, new(volume))
	return v.(*volume)
}

func (v *volume) mayBlock(at time.Duration) bool {
	return v.blocked.Load() > 0 || int64(at) < v.avoidUntil.Load()
}

var batchCount atomic.Int64

// A Batch is one loop's requests. Only the goroutine that runs the loop may use it.
type Batch struct {
	id       int64
	ring     *ring
	waiting  []*Request
	inFlight atomic.Int32 // those waiting too
	sleeping bool

	// The watch on Submit. calls is odd during one.
	resume      func()
	watch       *time.Timer
	watching    atomic.Bool
	calls, seen atomic.Uint64
	volume      atomic.Pointer[volume]

	activeAt, sleptAt time.Duration
	lastInFlight      int32
	skips, backoff    int // sleeps to come before the next spin, and after the next one in vain
}

// NewBatch is for a loop that another goroutine can take over by calling resume.
func NewBatch(resume func()) *Batch { return &Batch{id: batchCount.Add(1), resume: resume} }

// Add has the next Submit start r. If it reports false, use a blocking call.
func (b *Batch) Add(r *Request, f *File, op Op, p []byte, offset int64, owner Owner) bool {
	if f.ring == nil || len(p) == 0 || len(p) > maxBatched || f.unbatchable.Load() {
		return false
	}
	if b.ring == nil {
		b.ring, b.watch = nextRing(), time.AfterFunc(time.Hour, b.check)
		b.watch.Stop()
	}
	r.prepare(f, op, p, offset, owner)
	r.batch, r.block.keyAndFlags = b, r.block.keyAndFlags|f.flags
	b.inFlight.Add(1)
	b.waiting = append(b.waiting, r)
	return true
}

// Len counts the requests that have been added and have not completed.
func (b *Batch) Len() int { return int(b.inFlight.Load()) }

// Submit starts the requests. It reports false if it blocked for so long that resume
// has been called. The caller must then touch nothing of the loop's, and return.
func (b *Batch) Submit() bool {
	for len(b.waiting) > 0 {
		// A call that blocks must hold up no other file, nor reads from a frozen filesystem.
		var room [submitSize]*Request
		alike, f, op := room[:0], b.waiting[0].file, b.waiting[0].block.op
		b.waiting = slices.DeleteFunc(b.waiting, func(r *Request) bool {
			joins := len(alike) < len(room) && r.file == f && r.block.op == op
			if joins {
				alike = alike[:len(alike)+1]
				alike[len(alike)-1] = r
			}
			return joins
		})
		if began := now(); f.volume.mayBlock(began) || !f.threads.TryTake() {
			refuse(alike)
		} else if !b.submit(f, alike, began) {
			return false
		}
	}
	return true
}

func (b *Batch) submit(f *File, requests []*Request, began time.Duration) bool {
	g := b.ring
	if b.activeAt = began; g.user.Load() != b.id {
		g.user.Store(b.id)
		g.userSince.Store(int64(began))
	}
	b.volume.Store(f.volume)
	call := b.calls.Add(1)
	if !b.watching.Load() && !b.watching.Swap(true) {
		b.watch.Reset(patience)
	}
	if requests[0].block.op == opRead || f.MayWrite == nil || f.MayWrite() {
		g.submit(requests)
	} else {
		refuse(requests)
	}
	f.threads.Give()
	if ended := now(); ended-began > slowCall {
		f.volume.avoidUntil.Store(int64(ended + min(avoidance*(ended-began), maxAvoidance)))
	}
	if b.calls.CompareAndSwap(call, call+1) {
		return true
	}
	f.volume.blocked.Add(-1)
	return false
}

// check runs while calls are being made, and takes over from one that has not returned.
func (b *Batch) check() {
	call, v := b.calls.Load(), b.volume.Load()
	if b.seen.Swap(call) == call {
		b.watching.Store(false)
		if call%2 == 1 && b.calls.CompareAndSwap(call, call+1) {
			v.blocked.Add(1)
			b.resume()
			return
		}
		if b.calls.Load() == call || b.watching.Swap(true) {
			return
		}
	}
	b.watch.Reset(patience)
}

func refuse(requests []*Request) {
	for _, r := range requests {
		r.complete(-int64(unix.EAGAIN))
	}
}

// Withdraw hands back, as not done, the requests that have not been submitted.
func (b *Batch) Withdraw() {
	refuse(b.waiting)
	b.waiting = nil
}

// Poll completes the requests whose results have come. Call it after every sleep.
func (b *Batch) Poll() {
	if b.sleeping {
		b.sleeping = false
		b.ring.sleepers.Add(-1)
	}
	if b.inFlight.Load() > 0 {
		b.ring.collect()
	}
}

// MaySleep must precede every sleep of the loop. It reports false if the loop is to
// submit and poll again instead, which it does for a short time if maySpin is set.
func (b *Batch) MaySleep(maySpin bool) bool {
	inFlight := b.inFlight.Load()
	switch {
	case len(b.waiting) > 0:
		return false
	case inFlight == 0 || b.sleeping:
		return true
	}
	g, at := b.ring, now()
	if inFlight < b.lastInFlight {
		b.activeAt = at
	}
	switch b.lastInFlight = inFlight; {
	case !maySpin || g.user.Load() != b.id || at-time.Duration(g.userSince.Load()) < aloneTime:
	case b.skips > 0:
		b.skips--
	case at-b.activeAt > spinTime:
		b.skips, b.backoff = b.backoff, min(2*b.backoff+1, maxBackoff)
	case at-b.sleptAt > awakeTime:
		if at-b.sleptAt < 2*awakeTime { // It has been polling with success all that time.
			b.backoff = 0
		}
	default:
		return false
	}
	b.sleeping, b.sleptAt = true, at
	g.addSleeper()
	return true
}
