package conformance

import (
	"os"
	"runtime"
	"runtime/debug"
	"testing"
	"time"

	"rdmastor/verbs"
)

func (r *rig) descriptors() int {
	entries, err := os.ReadDir("/proc/self/fd")
	r.must("counting descriptors", err)
	return len(entries)
}

func noLeaks(r *rig) {
	// Finalizers would close what a provider forgot.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	cycle := func(r *rig) {
		r = newRig(r.T, r.provider, r.listen)
		for range 10 {
			dialler, acceptor := r.pair(defaultConfig())
			dialler.signal(acceptor)
			rejected := r.startDial(r.context(), defaultConfig())
			r.must("Reject", r.nextRequest().Reject(nil))
			if _, err := await(r, "Dial", rejected); err == nil {
				r.Fatal("a rejected Dial succeeded")
			}
		}
	}
	// A library may keep a device open from its first use.
	r.sub("WarmUp", cycle)
	goroutines, descriptors := runtime.NumGoroutine(), r.descriptors()
	for range 4 {
		r.sub("Cycle", cycle)
	}
	for start := time.Now(); runtime.NumGoroutine() > goroutines || r.descriptors() > descriptors; time.Sleep(settle) {
		if time.Since(start) > patience {
			r.Fatalf("goroutines went from %d to %d, and descriptors from %d to %d",
				goroutines, runtime.NumGoroutine(), descriptors, r.descriptors())
		}
	}
}

// noAllocations counts both ends of a round of every operation.
func noAllocations(r *rig) {
	const size = 4096
	d, a := r.connect(r.context(), defaultConfig(), defaultConfig())
	near, err := register(d, make([]byte, 3*size), 0)
	r.must("Register", err)
	far, err := register(a, make([]byte, 3*size), readWrite)
	r.must("Register", err)

	inbox, reply := []verbs.Receive{far.slot(0, size).receive(0)}, []verbs.Work{quiet(far.slot(1, size).send(0))}
	r.must("PostReceive", a.PostReceive(inbox))
	background(func() (int, error) {
		into := make([]verbs.Completion, 8)
		for {
			n, err := a.Poll(into, time.Time{})
			if err != nil {
				return 0, err
			}
			if n > 0 && (a.PostReceive(inbox) != nil || a.Post(reply) != nil) {
				return 0, nil // The other end reports it.
			}
		}
	})

	receives := []verbs.Receive{near.slot(0, size).receive(0)}
	work := []verbs.Work{
		quiet(near.slot(1, size).work(verbs.OpWrite, 0, far.slot(2, size))),
		near.slot(2, size).work(verbs.OpRead, 0, far.slot(1, size)),
		near.slot(1, size).send(0),
	}
	into := make([]verbs.Completion, 8)
	round := func() {
		deadline := time.Now().Add(patience)
		if err = d.PostReceive(receives); err == nil {
			err = d.Post(work)
		}
		for missing := 3; missing > 0 && err == nil; {
			var n int
			n, err = d.Poll(into, deadline)
			missing -= n
			if time.Now().After(deadline) {
				err = os.ErrDeadlineExceeded
			}
		}
		if err != nil {
			r.Fatalf("a round failed: %v", err)
		}
	}
	for range 20 {
		round()
	}
	if allocations := testing.AllocsPerRun(200, round); allocations != 0 {
		r.Errorf("%v allocations per round, want 0", allocations)
	}
}
