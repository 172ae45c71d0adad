package session

import (
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/config"
)

// follow runs a watch on a clock of its own for two minutes, with a message at
// each second for which speaks holds.
func follow(timeouts config.Timeouts, speaks func(second int) bool, doing func(second int) activity) (pings []int, ticks, end int, err error) {
	start := time.Unix(0, 0)
	w := newWatch(timeouts, start)
	for second := 1; second <= 120; second++ {
		now := start.Add(time.Duration(second) * time.Second)
		if w.Heard = speaks(second); !w.due(now) {
			continue
		}
		ticks++
		ping, err := w.tick(now, doing(second))
		if err != nil {
			return pings, ticks, second, err
		}
		if ping {
			pings = append(pings, second)
		}
	}
	return pings, ticks, 0, nil
}

func idle(int) activity { return activity{} }

func TestASilentPeerIsPingedAndDroppedOnTime(t *testing.T) {
	pings, ticks, end, err := follow(config.DefaultTimeouts(), func(second int) bool { return second <= 7 }, idle)
	if len(pings) != 1 || pings[0] != 7+15 || end != 7+45 || err == nil || ticks > 10 {
		t.Errorf("pings at %v, %d ticks, the end at %d: %v", pings, ticks, end, err)
	}
}

func TestAPeerThatAnswersLateStays(t *testing.T) {
	if pings, _, _, err := follow(config.DefaultTimeouts(), func(second int) bool { return second%44 == 0 }, idle); len(pings) != 3 || err != nil {
		t.Errorf("pings at %v: %v", pings, err)
	}
}

func TestPingsCanBeTurnedOff(t *testing.T) {
	timeouts := config.Timeouts{Ping: config.NoPing}.Or(config.DefaultTimeouts())
	if pings, _, _, err := follow(timeouts, func(int) bool { return false }, idle); pings != nil || err != nil {
		t.Errorf("pings at %v: %v", pings, err)
	}
}

func TestWriteDataMustKeepComing(t *testing.T) {
	_, _, end, err := follow(config.DefaultTimeouts(), func(int) bool { return true }, func(second int) activity {
		return activity{Busy: true, AwaitsData: true, Progress: uint64(min(second, 60) / 10)}
	})
	if end != 60+15 || !strings.Contains(err.Error(), "no data has come") {
		t.Errorf("the end at %d: %v", end, err)
	}
}

func TestATickFollowsAWholeTickOfSilence(t *testing.T) {
	start := time.Unix(0, 0)
	w, heard := newWatch(config.DefaultTimeouts(), start), start.Add(tickInterval*9/10)
	w.Heard = true
	w.due(heard)
	for _, want := range []time.Time{heard.Add(tickInterval), start.Add(config.DefaultTimeouts().Ping + time.Second)} {
		if _, err := w.tick(w.nextTick(), activity{}); err != nil || !w.nextTick().Equal(want) {
			t.Fatalf("the next tick is at %v, want %v: %v", w.nextTick(), want, err)
		}
	}
}

func TestAnsweredPingsCostOneTickEach(t *testing.T) {
	timeouts, start := config.DefaultTimeouts(), time.Unix(0, 0)
	w, pings, trims := newWatch(timeouts, start), 0, 0
	const ticks = 1 + 2*ticksBetweenTrims
	for range ticks {
		now := w.nextTick()
		if w.trimDue() {
			trims++
		}
		ping, err := w.tick(now, activity{})
		if err != nil {
			t.Fatal(err)
		}
		if w.HeardPing = ping; ping {
			pings++
			w.due(now)
		}
	}
	if pings != ticks-1 || trims != 2 || w.nextTick() != start.Add(ticks*timeouts.Ping) {
		t.Errorf("%d pings and %d trims, and the next tick at %v", pings, trims, w.nextTick().Sub(start))
	}
	w.Heard = true
	if w.due(w.heardAt); !w.trimDue() {
		t.Error("no trim after work")
	}
}
