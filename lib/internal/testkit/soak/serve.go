package soak

import (
	"encoding/json"
	"os"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/daemon"
	"rdmastor/internal/store"
)

// Command is the name under which a test binary must run [Serve].
const Command = "soaked-daemon"

// An order goes from a rig to its daemon's standard input, and a usage comes back.
type order struct {
	// Mood, if set, replaces that of the store.
	Mood *mood
	// StallOthers, if set, says until when writes to the other stores hang.
	StallOthers *time.Time
	// Collect asks for garbage to be collected first.
	Collect bool
}

type usage struct {
	Goroutines int
	Heap       int64
}

// Serve is a daemon's main, with a store that obeys the rig.
func Serve(run func(args []string, open daemon.Opener) int) {
	faulty := &faultyStore{unflushed: map[int64][]byte{}}
	var stalledUntil atomic.Pointer[time.Time]
	go obey(faulty, &stalledUntil)
	os.Exit(run(os.Args[1:], func(spec *store.Spec) (store.Store, store.Info, error) {
		opened, info, err := store.Open(spec)
		if file, ok := opened.(store.Cached); ok {
			faulty.wrap(file)
			opened = faulty
		} else if err == nil && spec.Kind == store.Null {
			opened = stallingStore{opened, &stalledUntil}
		}
		return opened, info, err
	}))
}

func obey(faulty *faultyStore, stalledUntil *atomic.Pointer[time.Time]) {
	orders, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var next order
		if orders.Decode(&next) != nil {
			return
		}
		if next.Mood != nil {
			faulty.setMood(*next.Mood)
		}
		if next.StallOthers != nil {
			stalledUntil.Store(next.StallOthers)
		}
		if next.Collect {
			runtime.GC() // a sync.Pool lasts for two
			debug.FreeOSMemory()
		}
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		if answers.Encode(usage{runtime.NumGoroutine(), int64(memory.HeapAlloc)}) != nil {
			return
		}
	}
}
