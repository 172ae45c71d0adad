package scsi_test

import (
	"bytes"
	"math"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/server/load"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const readEight, writeEight = "28 00 00000000 00 0008 00", "2a 00 00000000 00 0008 00"

// pass lets simulated time go by, in which the hosts answer their wakes.
func pass(d time.Duration, hosts ...*host) {
	for end := time.Now().Add(d); ; time.Sleep(time.Millisecond) {
		for _, h := range hosts {
			h.sendReplies()
			h.queue.MaySleep()
		}
		if settle(hosts...); !time.Now().Before(end) {
			return
		}
	}
}

// flood starts reads of 4 KiB, and returns a count of those that have succeeded.
func (h *host) flood(lun uint16, commands int) (succeeded func() int) {
	var outcomes []*outcome
	for range commands {
		outcomes = append(outcomes, h.start(lun, readEight, nil))
	}
	h.queue.Poll()
	return func() (n int) {
		for _, o := range outcomes {
			if o.done && o.status != wire.Good {
				h.Fatalf("a throttled command got %v", o.status)
			} else if o.done {
				n++
			}
		}
		return n
	}
}

func limitedUnit(t *testing.T, limits load.Limits) *scsi.Unit {
	return newUnit(t, storetest.New(1<<20), scsi.UnitConfig{Limits: limits})
}

func TestHostsShareAUnitsLimit(t *testing.T) {
	for _, limits := range []load.Limits{{IOPS: 100}, {BytesPerSec: 409600}, {IOPS: 100, BytesPerSec: 1 << 30}, {IOPS: 1e6, BytesPerSec: 409600}} {
		synctest.Test(t, func(t *testing.T) {
			lun := scsi.LUN{Unit: limitedUnit(t, limits)}
			a, b := newHost(t, lun), newHostAt(t, "iqn.b", 1, lun)
			deep, shallow := a.flood(0, 1000), b.flood(0, 300)
			pass(4*time.Second, a, b)
			if total := deep() + shallow(); total < 400 || total > 412 || shallow() < 195 {
				t.Errorf("%v: %d and %d commands in 4 seconds, want about 200 each", limits, deep(), shallow())
			}
		})
	}
}

func TestAHostsLimitCoversAllItsLUNs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var limiter load.Limiter
		limiter.Set(load.Limits{IOPS: 100})
		free, slow := limitedUnit(t, load.Limits{}), limitedUnit(t, load.Limits{IOPS: 10})
		h := newHost(t, scsi.LUN{Unit: free, Limiter: &limiter}, scsi.LUN{Number: 1, Unit: slow, Limiter: &limiter})
		other := newHostAt(t, "iqn.b", 1, scsi.LUN{Unit: free})
		first, second, unlimited := h.flood(0, 500), h.flood(1, 100), other.flood(0, 500)
		pass(3*time.Second, h, other)
		if total := first() + second(); total < 298 || total > 312 || second() < 28 || second() > 32 || unlimited() != 500 {
			t.Errorf("%d, %d and %d commands in 3 seconds, want about 280, 30 and 500", first(), second(), unlimited())
		}
	})
}

func TestALimitChangesWhileCommandsWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unit := limitedUnit(t, load.Limits{BytesPerSec: 1})
		h := newHost(t, scsi.LUN{Unit: unit})
		done := h.flood(0, 200)
		if pass(time.Second, h); done() != 1 {
			t.Fatalf("%d commands went, want the first", done())
		}
		unit.Reconfigure(scsi.UnitConfig{Limits: load.Limits{IOPS: 50}})
		if pass(time.Second, h); done() < 45 || done() > 57 {
			t.Fatalf("%d commands went at 50 a second", done())
		}
		unit.Reconfigure(scsi.UnitConfig{})
		if pass(100*time.Millisecond, h); done() != 200 {
			t.Fatalf("%d commands went once the limit was lifted", done())
		}
	})
}

func TestThrottledCommandsHoldUpNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := limitedUnit(t, load.Limits{BytesPerSec: 1})
		h := newHost(t, scsi.LUN{Unit: slow}, scsi.LUN{Number: 1, Unit: limitedUnit(t, load.Limits{})})
		done := h.flood(0, 301)
		for range 10 {
			pass(time.Second, h)
			if h.queue.Tick(); slow.Stalled() {
				t.Fatal("the store looks stalled")
			}
		}
		if done() != 1 || h.queue.Occupied() != 0 || !h.queue.WindowOpened() || h.queue.WindowOpened() {
			t.Errorf("%d commands went, and %d fill the window", done(), h.queue.Occupied())
		}
		if got, want := slow.Meter().Read().Flight, (load.Flight{Commands: 300, Throttled: 300, Oldest: 10 * time.Second}); got != want {
			t.Errorf("%+v, want %+v", got, want)
		}
		began := time.Now()
		expect(h, wire.Good, "00 00 00 00 00 00", nil)
		if o := h.run(1, readEight, nil); o.status != wire.Good || time.Since(began) > 0 || !h.queue.Drain() {
			t.Errorf("another LUN answered %v after %v, or a drain would wait", o.status, time.Since(began))
		}
		// The loans have a bound, after which the window holds the initiator back.
		if h.flood(0, 800); h.queue.Occupied() != 1100-1024 {
			t.Errorf("%d of 1100 commands fill the window", h.queue.Occupied())
		}
	})
}

func TestAThrottledWriteLandsUnlessItIsEnded(t *testing.T) {
	for name, end := range map[string]func(h, other *host) *outcome{
		"not ended":  nil,
		"abort":      func(h, _ *host) *outcome { return h.abortAll() },
		"reset":      func(_, other *host) *outcome { return other.reset(0) },
		"disconnect": func(h, _ *host) *outcome { h.disconnect(); return &outcome{done: true} },
	} {
		synctest.Test(t, func(t *testing.T) {
			disk, data := storetest.New(1<<20), bytes.Repeat([]byte{7}, 4096)
			unit := newUnit(t, disk, scsi.UnitConfig{Limits: load.Limits{BytesPerSec: 2048}})
			luns := []scsi.LUN{{Unit: unit}, {Number: 1, Unit: limitedUnit(t, load.Limits{})}}
			h, other := newHost(t, luns...), newHostAt(t, "iqn.b", 1, luns...)
			expect(h, wire.Good, readEight, nil)
			sent := bytes.Clone(data)
			h.start(0, writeEight, sent)
			clear(sent)
			if h.queue.Poll(); end != nil {
				answer := end(h, other)
				if pass(100*time.Millisecond, h, other); !answer.done || h.queue.Pending() != 0 {
					t.Errorf("%s waits for the limit", name)
				}
			}
			pass(3*time.Second, h, other)
			if landed := bytes.Equal(disk.Bytes(0, 4096), data); landed != (end == nil) || h.queue.Occupied() != 0 {
				t.Errorf("%s: landed is %v, and %d commands fill the window", name, landed, h.queue.Occupied())
			}
		})
	}
}

func TestLatencyTellsTheStoreFromTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := storetest.New(1 << 20)
		unit := newUnit(t, disk, scsi.UnitConfig{Limits: load.Limits{IOPS: 1}})
		h := newHost(t, scsi.LUN{Unit: unit})
		expect(h, wire.Good, readEight, nil)
		hold := disk.HoldRead(t)
		h.flood(0, 1)
		pass(920*time.Millisecond, h)
		h.queue.Tick()
		if got, want := unit.Meter().Read().Flight, (load.Flight{Commands: 1, Oldest: 920 * time.Millisecond}); got != want {
			t.Errorf("%+v, want %+v", got, want)
		}
		hold.Release()
		pass(0, h)
		h.queue.Tick()
		r := unit.Meter().Read()
		if r.Latency.Count() != 2 || r.Latency.Microseconds != 920_000 || r.Flight != (load.Flight{}) ||
			math.Abs(float64(r.StoreLatency.Microseconds)-20_000) > 1000 || r.StoreLatency.Quantile(1) != 25*time.Millisecond {
			t.Errorf("%+v, want 920 ms, of which 20 in the store", r)
		}
	})
}

func TestOnlyAStoresFailureIsAnIOError(t *testing.T) {
	disk := storetest.New(1 << 20)
	unit := newUnit(t, disk, scsi.UnitConfig{})
	h := newHost(t, scsi.LUN{Unit: unit})
	expect(h, wire.InvalidOpcode, "ff 00 00 00 00 00", nil)
	disk.Fail(syscall.EIO)
	expect(h, wire.CommunicationFailure, readEight, nil)
	disk.Fail(nil)
	expect(h, wire.Good, readEight, nil)
	if got, want := unit.Counts(), (scsi.Counts{Commands: 3, Reads: 1, ReadBytes: 4096, Errors: 2, IOErrors: 1}); got != want {
		t.Errorf("%+v, want %+v", got, want)
	}
}
