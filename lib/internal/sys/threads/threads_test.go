package threads

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// hang has each share ask for twice its limit, and keep what it gets until release.
func hang(shares []*Share) (inside *atomic.Int32, release func()) {
	inside, hung := new(atomic.Int32), make(chan struct{})
	var all sync.WaitGroup
	for _, s := range shares {
		for range 2 * PerShare {
			all.Go(func() {
				s.Take()
				inside.Add(1)
				<-hung
				s.Give()
			})
		}
		synctest.Wait()
	}
	return inside, func() { close(hung); all.Wait() }
}

func TestOneShareGetsItsLimitAndNoMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inside, release := hang([]*Share{NewPool(mostThreads).NewShare(1)})
		if inside.Load() != PerShare {
			t.Errorf("%d threads are taken", inside.Load())
		}
		release()
	})
}

func TestHungStoresLeaveRoomForAHealthyOne(t *testing.T) {
	for _, c := range []struct {
		name                   string
		limit, stores, volumes int
		healthyOn              uint64
	}{
		{"a frozen filesystem under a low limit", 128, 170, 1, 999},
		{"a dead array's devices", mostThreads, 170, 170, 999},
		{"hung files beside it", mostThreads, 170, 1, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			pool := NewPool(c.limit)
			var shares []*Share
			for i := range c.stores {
				shares = append(shares, pool.NewShare(uint64(1+i%c.volumes)))
			}
			inside, release := hang(shares)
			healthy := pool.NewShare(c.healthyOn)
			if int(inside.Load()) >= c.limit || !healthy.TryTake() {
				t.Fatalf("%s: %d of %d threads are taken", c.name, inside.Load(), c.limit)
			}
			healthy.Give()
			if release(); int(inside.Load()) != 2*PerShare*c.stores || pool.used.Load() != 0 {
				t.Errorf("%s: %d calls were served, and %d threads are left taken", c.name, inside.Load(), pool.used.Load())
			}
		})
	}
}
