package batchio

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// dozeTime is the longest pause in its input through which a waiter keeps its processor.
const dozeTime = 25 * time.Millisecond

// dozers counts the process's dozing waiters, so that they leave processors for work.
var dozers atomic.Int32

// A dozer waits in the kernel without telling Go's scheduler. That is one context
// switch, where a sleep in Go's poller also wakes a spare thread and the monitor thread.
type dozer struct {
	source int
	alarm  *os.File // an eventfd
	polled [2]unix.PollFd
	most   int32
	dozing atomic.Bool

	// These belong to the waiting goroutine.
	lastInput, lastTurn time.Time
	spareDue            time.Time // when to wake a spare thread
}

// NewDozingWaiter is [NewWaiter] for a descriptor that Go's poller must not watch while it is
// busy, such as a completion channel. source stays the caller's, and must outlast Close.
func NewDozingWaiter(source int, name string, try func(fd uintptr, last bool) bool) (*Waiter, error) {
	// The poller watches an epoll set, which holds source only during a sleep.
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("cannot poll %s: %w", name, err)
	}
	alarm, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot poll %s: %w", name, err), unix.Close(set))
	}
	d := &dozer{source: source, alarm: os.NewFile(uintptr(alarm), name), most: int32(runtime.GOMAXPROCS(0) / 2)}
	d.polled = [2]unix.PollFd{{Fd: int32(source), Events: unix.POLLIN}, {Fd: int32(alarm), Events: unix.POLLIN}}
	err = unix.SetNonblock(set, true)
	file := os.NewFile(uintptr(set), name)
	var w *Waiter
	if err == nil {
		w, err = NewWaiter(file, try)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot poll %s: %w", name, err), file.Close(), d.alarm.Close())
	}
	w.dozer, w.dozeFunc, w.unwatchFunc = d, w.doze, d.unwatch
	return w, nil
}

// Close ends a dozing waiter, and waits for a running try.
func (w *Waiter) Close() error {
	w.Wake()
	return errors.Join(w.file.Close(), w.dozer.alarm.Close())
}

// yield gives the scheduler a turn before it would take one by force.
func (d *dozer) yield() {
	if now := time.Now(); now.Sub(d.lastTurn) > turnTime {
		if d.lastTurn = now; lookForCrowd(now) || now.After(d.spareDue) {
			d.spareDue = now.Add(spareTime)
			runtime.Gosched()
			return
		}
	}
	goyield()
}

// mayDoze reports whether input has come lately, and the processor can be spared.
// If so, it counts the waiter among the dozers.
func (d *dozer) mayDoze(now time.Time) bool {
	if now.Sub(d.lastInput) > dozeTime || lookForCrowd(now) {
		return false
	}
	if dozers.Add(1) > d.most {
		dozers.Add(-1)
		return false
	}
	return true
}

func (w *Waiter) doze(fd uintptr) {
	d := w.dozer
	if w.ready = w.try(fd, true); w.ready {
		return
	}
	limit := turnTime
	if !w.deadline.IsZero() {
		limit = max(0, min(limit, time.Until(w.deadline)))
	}
	timeout := unix.NsecToTimespec(int64(limit))
	d.polled[0].Revents, d.polled[1].Revents = 0, 0
	if d.dozing.Store(true); !w.woken.Load() {
		// A signal ends it early, so it holds up no garbage collection.
		_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&d.polled)), uintptr(len(d.polled)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	}
	if d.dozing.Store(false); d.polled[1].Revents != 0 {
		var count [8]byte
		_, _ = unix.Read(int(d.polled[1].Fd), count[:]) // It is readable, and has no other reader.
	}
	w.ready = d.polled[0].Revents != 0 && w.try(fd, false)
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

func (d *dozer) wake() {
	if d.dozing.Load() {
		_, _ = d.alarm.Write(one) // fails only once closed
	}
}

// watch has input end a sleep, until unwatch.
func (d *dozer) watch(set uintptr) error {
	if err := unix.EpollCtl(int(set), unix.EPOLL_CTL_ADD, d.source, &unix.EpollEvent{Events: unix.EPOLLIN}); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

func (d *dozer) unwatch(set uintptr) {
	_ = unix.EpollCtl(int(set), unix.EPOLL_CTL_DEL, d.source, nil) // A sleep that found input at once never added it.
	// The thread that watched the poller may be the one that now runs the waiter.
	d.lastTurn, d.spareDue = time.Now(), time.Time{}
}
