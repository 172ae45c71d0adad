package batchio

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestAWaiterKeepsNoProcessorThatOthersLack(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	d := &dozer{most: 1}
	dozesAfterInput := func() bool {
		time.Sleep(2 * turnTime)
		d.lastInput = time.Now()
		dozes := d.mayDoze(d.lastInput)
		if dozes {
			dozers.Add(-1)
		}
		return dozes
	}

	var busy sync.WaitGroup
	var done atomic.Bool
	for range 4 {
		busy.Go(func() {
			for !done.Load() {
				continue
			}
		})
	}
	if dozesAfterInput() {
		t.Error("it dozes while four goroutines share two processors")
	}
	done.Store(true)
	busy.Wait()

	for range 100 { // The runtime has work of its own now and then.
		if dozesAfterInput() {
			return
		}
	}
	t.Error("it never dozes again")
}
