package batchio_test

import (
	"errors"
	"math/rand/v2"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/batchio"
)

// A lost wake-up hangs the test, since the waits have no deadline.
func TestADozingWaiterMissesNoInputAndNoWake(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	var pipe [2]int
	must(t, unix.Pipe2(pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	var news atomic.Bool
	w, err := batchio.NewDozingWaiter(pipe[0], "a pipe", func(uintptr, bool) bool {
		n, _ := unix.Read(pipe[0], make([]byte, 1))
		return n > 0 && !news.Swap(true)
	})
	must(t, err)

	seen, ended := make(chan struct{}), make(chan error)
	go func() {
		for {
			if err := w.Wait(time.Time{}); err != nil {
				ended <- err
				return
			}
			if news.Swap(false) {
				seen <- struct{}{}
			}
		}
	}()
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		// The pauses find it spinning, dozing and asleep.
		time.Sleep([]time.Duration{0, 0, time.Millisecond, time.Millisecond, 60 * time.Millisecond}[random.IntN(5)] * time.Duration(random.IntN(2)))
		if random.IntN(3) == 0 {
			news.Store(true)
			w.Wake()
		} else if _, err := unix.Write(pipe[1], []byte{1}); err != nil {
			t.Fatal(err)
		}
		<-seen
	}
	must(t, w.Close())
	if err := <-ended; !errors.Is(err, net.ErrClosed) {
		t.Errorf("after Close, Wait returns %v", err)
	}
}

// The input comes from the kernel, since a goroutine that sent it would wake Go's other threads.
func TestTimersFireBesideABusyWaiter(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	source, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	must(t, err)
	defer unix.Close(source)
	var count [8]byte
	w, err := batchio.NewDozingWaiter(source, "a timer", func(uintptr, bool) bool {
		n, _ := unix.Read(source, count[:])
		return n > 0
	})
	must(t, err)
	defer w.Close()

	// The first input finds the waiter asleep, and the rest keep it awake.
	input := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(50 * time.Millisecond)), Interval: unix.NsecToTimespec(int64(time.Millisecond))}
	for range 5 {
		var armed, fired atomic.Bool
		go func() {
			time.AfterFunc(100*time.Millisecond, func() { fired.Store(true) })
			armed.Store(true)
		}()
		for !armed.Load() { // This leaves the timer to another processor.
			continue
		}
		must(t, unix.TimerfdSettime(source, 0, &input, nil))
		for began := time.Now(); !fired.Load(); {
			if must(t, w.Wait(time.Time{})); time.Since(began) > 10*time.Second {
				t.Fatal("a timer does not fire while the waiter has input")
			}
		}
	}
}
