package buffer_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"testing"

	"rdmastor/internal/sys/buffer"
)

// A channel keeps commands in flight on a pool of registered memory.
type channel struct {
	pool *buffer.Pool
	out  []buffer.Buffer
}

// A load is one host's channels.
type load struct {
	channels             []*channel
	ios, tries, unlocked int
}

func newLoad(t *testing.T, channels int, budget int64, lockable int) *load {
	l, account := &load{unlocked: lockable}, buffer.NewBudget(budget).NewAccount()
	for range channels {
		pool := buffer.NewPool(128<<20, func(memory []byte) (uint32, func(), error) {
			if l.tries++; len(memory) > l.unlocked {
				return 0, nil, errors.New("locked-memory limit")
			}
			l.unlocked -= len(memory)
			return 0, func() { l.unlocked += len(memory) }, nil
		}, account)
		t.Cleanup(pool.Close)
		l.channels = append(l.channels, &channel{pool: pool})
	}
	return l
}

// run has each channel in turn finish some of its commands, or all, and start as many as it can.
func (l *load) run(rounds, depth int, sizes []int) {
	random := rand.New(rand.NewPCG(1, 1))
	for range rounds {
		for _, c := range l.channels {
			done := min(len(c.out), 1+random.IntN(depth))
			for i := range done {
				c.pool.Put(&c.out[i])
			}
			if c.out = slices.Delete(c.out, 0, done); len(c.out) == 0 {
				c.pool.Yield()
			}
			for len(c.out) < depth {
				b, err := c.pool.Get(sizes[random.IntN(len(sizes))])
				if err != nil {
					break
				}
				c.out = append(c.out, b)
				l.ios++
			}
		}
	}
}

func TestASteadyLoadRegistersNothing(t *testing.T) {
	for _, c := range []struct {
		name            string
		channels, depth int
		sizes           []int
		budget          int64
		lockable        int
		perThousand     int // tries to register
	}{
		{"at the budget", 32, 64, []int{512 << 10}, 1 << 30, 1 << 30, 0},
		{"one command at a time", 32, 1, []int{1 << 20}, 64 << 20, 1 << 30, 0},
		{"mixed sizes at the budget", 16, 64, []int{4 << 10, 64 << 10, 512 << 10, 1 << 20}, 256 << 20, 1 << 30, 1},
		{"at the locked-memory limit", 1, 64, []int{512 << 10}, 1 << 30, 8 << 20, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := newLoad(t, c.channels, c.budget, c.lockable)
			l.run(1000, c.depth, c.sizes)
			l.ios, l.tries = 0, 0
			l.run(1000, c.depth, c.sizes)
			t.Logf("%d registrations for %d I/Os", l.tries, l.ios)
			if l.ios < 1000*c.channels || l.tries*1000 > l.ios*c.perThousand {
				t.Fail()
			}
		})
	}
}

func TestAnEarlyPoolMakesRoomForLaterOnes(t *testing.T) {
	l := newLoad(t, 11, 256<<20, 1<<30)
	all := l.channels
	l.channels = all[:1]
	l.run(10, 128, []int{1 << 20})
	l.channels = all
	l.run(100, 128, []int{1 << 20})
	if early, late := all[0].pool.Mapped(), all[10].pool.Mapped(); early > 2*late {
		t.Errorf("the first has %d MiB and the last %d", early>>20, late>>20)
	}
}

func TestABusyPoolAsksForHugePages(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
		t.Skip("this kernel has no transparent huge pages")
	}
	l := newLoad(t, 1, 1<<30, 1<<30)
	l.run(1, 64, []int{128 << 10})
	if want := 16 + 3; l.tries != want {
		t.Errorf("8 MiB took %d registrations, want %d", l.tries, want)
	}
	maps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	var address uint64
	_, _ = fmt.Sscanf(fmt.Sprintf("%p", l.channels[0].out[63].Data), "0x%x", &address) // checked by the search
	for _, found := range regexp.MustCompile(`(?ms)^([0-9a-f]+-[0-9a-f]+) .*?^VmFlags:([^\n]*)`).FindAllSubmatch(maps, -1) {
		var start, end uint64
		if _, err := fmt.Sscanf(string(found[1]), "%x-%x", &start, &end); err == nil && start <= address && address < end {
			if !regexp.MustCompile(`\bhg\b`).Match(found[2]) {
				t.Errorf("the mapping has the flags%s", found[2])
			}
			return
		}
	}
	t.Errorf("no mapping has %#x", address)
}
