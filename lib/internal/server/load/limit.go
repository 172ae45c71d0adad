// Package load has the arithmetic of seeing and limiting load: a limiter, and
// histograms of latency. Its callers read the clock.
package load

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// burst is how much unused time a limiter keeps. It makes up for timers that fire late.
const burst = 100 * time.Millisecond

// Limits are max_iops and max_bytes_per_sec. Zero means no limit.
type Limits struct{ IOPS, BytesPerSec int64 }

// String is empty if there is no limit.
func (l Limits) String() string {
	var set []string
	if l.IOPS > 0 {
		set = append(set, fmt.Sprint("max_iops ", l.IOPS))
	}
	if l.BytesPerSec > 0 {
		set = append(set, fmt.Sprint("max_bytes_per_sec ", l.BytesPerSec))
	}
	return strings.Join(set, ", ")
}

// A Limiter gives commands their turns. A command's cost delays the next one, and not
// itself, so one of any size can go; x/time/rate refuses what exceeds its burst.
// The zero Limiter limits nothing. It is safe for concurrent use.
type Limiter struct {
	limits atomic.Pointer[Limits] // nil for none

	mu              sync.Mutex
	commands, bytes time.Time // when each has been paid for
}

// Set changes the limits. If they differ, what was owed under the old ones is forgiven.
func (l *Limiter) Set(limits Limits) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if old := l.limits.Load(); limits == (Limits{}) {
		l.limits.Store(nil)
	} else if old == nil || *old != limits {
		l.commands, l.bytes = time.Time{}, time.Time{}
		l.limits.Store(new(limits))
	}
}

// Active reports whether there is a limit. l may be nil.
func (l *Limiter) Active() bool { return l != nil && l.limits.Load() != nil }

// A Turn is when a command may go.
type Turn struct {
	At    time.Time
	under *Limits
}

// Honours reports whether l gave the turn, under the limits that it still has.
func (l *Limiter) Honours(turn Turn) bool { return turn.under != nil && turn.under == l.limits.Load() }

// Take returns the next turn, for a command that moves so many bytes.
func (l *Limiter) Take(now time.Time, bytes int) Turn {
	l.mu.Lock()
	defer l.mu.Unlock()
	turn := Turn{At: now, under: l.limits.Load()}
	if turn.under == nil {
		return turn
	}
	turn.At = later(now, later(l.commands, l.bytes))
	pay := func(paid *time.Time, amount, perSecond int64) {
		if perSecond > 0 {
			*paid = later(*paid, turn.At.Add(-burst)).Add(time.Duration(amount * int64(time.Second) / perSecond))
		}
	}
	pay(&l.commands, 1, turn.under.IOPS)
	pay(&l.bytes, int64(bytes), turn.under.BytesPerSec)
	return turn
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
