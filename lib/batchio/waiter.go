package batchio

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// spinTime covers a round trip to a fast peer, which a sleep and a wake-up
	// would otherwise double.
	spinTime = 60 * time.Microsecond
	// awakeTime is how long a waiter may go on spinning without a real sleep.
	// Go looks at other sockets only when a processor has nothing to run.
	awakeTime = 2 * time.Millisecond
	// maxBackoff is the most spins skipped after several in a row were in vain,
	// as all are when the peer is waiting for this very core.
	maxBackoff = 63
)

// spinners counts the process's spinning waiters, so that they leave
// processors for work.
var spinners atomic.Int32

// A Waiter polls briefly while its file is busy and sleeps while it is idle.
// One goroutine waits; any may wake it.
type Waiter struct {
	file        *os.File
	raw         syscall.RawConn
	try         func(fd uintptr, last bool) bool
	spinFunc    func(fd uintptr)
	sleepFunc   func(fd uintptr) bool
	maxSpinners int32
	dozer       *dozer // nil unless it may doze
	dozeFunc    func(fd uintptr)
	unwatchFunc func(fd uintptr)

	woken, sleeping atomic.Bool

	// The rest belongs to the waiting goroutine.
	deadline  time.Time
	busy      bool // spinning is likely to pay
	ready     bool // try succeeded
	idleSince time.Time
	lastSleep time.Time

	skips, backoff int // spins to skip now, and after the next one in vain
}

// NewWaiter waits on file, which must be non-blocking, and owns its read
// deadline. try looks for work without blocking and reports whether it found
// any; last is set when the waiter will sleep until file is readable if not.
// Closing the file waits for a running try.
func NewWaiter(file *os.File, try func(fd uintptr, last bool) bool) (*Waiter, error) {
	raw, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{})
	}
	if err != nil {
		return nil, fmt.Errorf("cannot poll %s: %w", file.Name(), err)
	}
	w := &Waiter{file: file, raw: raw, try: try, maxSpinners: int32(max(1, runtime.GOMAXPROCS(0)/2))}
	w.spinFunc, w.sleepFunc = w.spin, w.trySleeping
	return w, nil
}

// Wait returns when try succeeds, at deadline (never if it is zero), on Wake,
// or now and then for no reason. Even if deadline has passed or Wake has been
// called, it tries once. Its only error is net.ErrClosed.
func (w *Waiter) Wait(deadline time.Time) error {
	// The caller looks for what a waker left only after this returns.
	defer w.woken.Store(false)
	if w.deadline = deadline; w.dozer != nil {
		w.dozer.yield()
	}
	if !w.busy && !w.woken.Load() {
		// Going to sleep looks first anyway.
		if w.ready, w.idleSince = false, time.Now(); !w.expired(w.idleSince) {
			return w.sleep()
		}
	}
	if w.raw.Control(w.spinFunc) != nil {
		return net.ErrClosed
	}
	if w.ready || w.expired(w.idleSince) {
		return nil
	}
	return w.sleep()
}

// Wake ends the current Wait, or else the next.
func (w *Waiter) Wake() {
	switch {
	case w.woken.Swap(true):
	case w.sleeping.Load():
		_ = w.file.SetReadDeadline(time.Unix(1, 0)) // fails only once closed, which wakes it too
	case w.dozer != nil:
		w.dozer.wake()
	}
}

func (w *Waiter) expired(now time.Time) bool {
	return !w.deadline.IsZero() && !now.Before(w.deadline)
}

func (w *Waiter) spin(fd uintptr) {
	if w.ready = w.try(fd, false); w.ready {
		return
	}
	w.idleSince = time.Now()
	if !w.busy || w.idleSince.Sub(w.lastSleep) > awakeTime || w.expired(w.idleSince) {
		return
	}
	if w.skips > 0 {
		w.skips--
		return
	}
	if spinners.Add(1) <= w.maxSpinners {
		for !w.ready && !w.woken.Load() && time.Since(w.idleSince) < spinTime {
			w.ready = w.try(fd, false)
		}
		if w.ready {
			w.backoff = 0
		} else if !w.woken.Load() {
			w.skips, w.backoff = w.backoff, min(2*w.backoff+1, maxBackoff)
		}
	}
	spinners.Add(-1)
}

func (w *Waiter) sleep() (err error) {
	if w.dozer != nil && w.dozer.mayDoze(w.idleSince) {
		err = w.raw.Control(w.dozeFunc)
		dozers.Add(-1)
		goyield() // the work that follows gets a whole turn
	} else if err = w.file.SetReadDeadline(w.deadline); err == nil {
		if w.sleeping.Store(true); !w.woken.Load() {
			err = w.raw.Read(w.sleepFunc)
		}
		if w.sleeping.Store(false); w.dozer != nil {
			_ = w.raw.Control(w.unwatchFunc) // fails only once closed
		}
	}
	// A wait that Wake ended was for another goroutine, which spinning only delays.
	w.lastSleep = time.Now()
	w.busy = w.ready && w.lastSleep.Sub(w.idleSince) < 2*spinTime
	if w.dozer != nil && w.ready && w.lastSleep.Sub(w.idleSince) < dozeTime {
		w.dozer.lastInput = w.lastSleep
	}
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		return net.ErrClosed
	}
	return nil
}

func (w *Waiter) trySleeping(fd uintptr) bool {
	w.ready = w.try(fd, true)
	// If the kernel has no memory for the watch, the caller polls.
	return w.ready || w.dozer != nil && w.dozer.watch(fd) != nil
}
