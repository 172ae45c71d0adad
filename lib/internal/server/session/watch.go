package session

import (
	"fmt"
	"time"

	"rdmastor/internal/server/config"
)

const (
	// tickInterval is how often a connection that is in use is looked at.
	tickInterval = time.Second
	// longestSleep stands in for "never".
	longestSleep = time.Hour
	// Each ping's answer touches a page of the receive buffers.
	ticksBetweenTrims = 16
)

// A Watch notices a peer that has gone silent or withholds a write's data. It
// costs a store to Heard for each message, and wakes an idle connection only
// to ping.
type Watch struct {
	// Heard is set by the owner when anything comes.
	Heard bool
	// HeardPing is set instead for a ping or its answer, which leave nothing to look after.
	HeardPing bool

	timeouts    config.Timeouts
	next        time.Time
	heardAt     time.Time
	pingedAt    time.Time // zero unless an answer is due
	starved     time.Time // since when writes have waited in vain, or zero
	progress    uint64
	ticksToTrim int // how many more times trimDue says no
}

// activity is what a connection is doing at a tick.
type activity struct {
	// Busy asks for another tick soon.
	Busy bool
	// AwaitsData says that some write lacks data that the peer owes.
	AwaitsData bool
	// Progress changes whenever such data comes, or what holds it up moves.
	Progress uint64
}

// newWatch starts watching at now.
func newWatch(timeouts config.Timeouts, now time.Time) Watch {
	return Watch{timeouts: timeouts, heardAt: now, next: now.Add(tickInterval)}
}

// nextTick returns when to call due, if nothing comes before.
func (w *Watch) nextTick() time.Time { return w.next }

// due must follow every wait. It reports whether tick must too.
func (w *Watch) due(now time.Time) bool {
	if w.Heard || w.HeardPing {
		latest := w.next
		if w.Heard {
			latest, w.ticksToTrim = now.Add(tickInterval), 0
		} else if !w.pingedAt.IsZero() {
			latest = w.pingTime(now)
		}
		if latest.Before(w.next) {
			w.next = latest
		}
		w.Heard, w.HeardPing, w.heardAt, w.pingedAt = false, false, now, time.Time{}
	}
	return !now.Before(w.next)
}

// pingTime rounds a long wait up to a whole second, so that idle connections
// share the cost of waking the process.
func (w *Watch) pingTime(heardAt time.Time) time.Time {
	due := heardAt.Add(w.timeouts.Ping)
	if past := time.Duration(due.Nanosecond()); past > 0 && w.timeouts.Ping >= 10*time.Second {
		return due.Add(time.Second - past)
	}
	return due
}

// trimDue reports whether an idle connection should give memory back now: once
// after work, and seldom while there are only pings.
func (w *Watch) trimDue() bool {
	if w.ticksToTrim--; w.ticksToTrim >= 0 {
		return false
	}
	w.ticksToTrim = ticksBetweenTrims
	return true
}

// tick reports when the peer should be asked for a sign of life, and fails when
// it is time to give up.
func (w *Watch) tick(now time.Time, doing activity) (ping bool, err error) {
	due := now.Add(longestSleep)
	switch {
	case w.timeouts.Ping == config.NoPing:
	case !w.pingedAt.IsZero():
		if due = w.pingedAt.Add(w.timeouts.Answer); !now.Before(due) {
			err = fmt.Errorf("nothing has come from the initiator for %v: it or the link is down", w.timeouts.Ping+w.timeouts.Answer)
			due = now.Add(w.timeouts.Answer) // for an owner that waits on
		}
	case now.Sub(w.heardAt) >= w.timeouts.Ping:
		ping, w.pingedAt, due = true, now, now.Add(w.timeouts.Answer)
	default:
		due = w.pingTime(w.heardAt)
	}
	if w.next = due; doing.Busy && due.Sub(now) > tickInterval {
		w.next = now.Add(tickInterval)
	} else if quiet := w.heardAt.Add(tickInterval); now.Before(quiet) && quiet.Before(due) {
		w.next = quiet // a connection gives its buffers back after a whole tick of silence
	}

	switch {
	case !doing.AwaitsData:
		w.starved = time.Time{}
	case w.starved.IsZero() || doing.Progress != w.progress:
		w.starved, w.progress = now, doing.Progress
	case now.Sub(w.starved) >= w.timeouts.DataOut && err == nil:
		err = fmt.Errorf("no data has come for its writes for %v: the initiator is stuck or the link is down", w.timeouts.DataOut)
	}
	return ping, err
}
