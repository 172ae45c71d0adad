package scsi_test

import (
	"bytes"
	"fmt"
	"testing"
	"testing/synctest"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// holdWrite leaves a write of block in the store.
func holdWrite(h *host, s *storetest.Store) (*outcome, *storetest.Hold) {
	h.Helper()
	hold := s.HoldWrite(h)
	o := h.start(0, writeBlock, block)
	hold.Await(h)
	return o, hold
}

// The store may be closed in the middle of neither a write nor a copy's read.
func TestClosingAUnitWaitsForItsStore(t *testing.T) {
	for name, begin := range map[string]func(*host, *storetest.Store) *storetest.Hold{
		"a write": func(h *host, s *storetest.Store) *storetest.Hold {
			_, hold := holdWrite(h, s)
			return hold
		},
		"a copy to another unit": func(h *host, s *storetest.Store) *storetest.Hold {
			hold := s.HoldRead(h)
			cdb, list := copyCommand(h, naaOne, naaTwo, 0, 0, 1)
			h.start(1, cdb, list)
			hold.Await(h)
			return hold
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := storetest.New(4096)
				unit := scsi.NewUnit(s, scsi.UnitConfig{NAA: naaOne})
				h := newHost(t, scsi.LUN{Unit: unit}, scsi.LUN{Number: 1, Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{NAA: naaTwo})})
				hold := begin(h, s)
				h.disconnect()
				var err error
				closed := inBackground(func() { err = unit.Close() })
				if settle(); s.Closed() {
					t.Error("the store was closed during a call")
				}
				hold.Release()
				if <-closed; err != nil || !s.Closed() {
					t.Errorf("Close gave %v, or left the store open", err)
				}
			})
		})
	}
}

// On its own channel the answer follows the data. On another it could overtake
// it, and the initiator would free memory that the data is still to reach.
func TestAnAbortWaitsForAnotherChannelsReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		manager := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})})
		reader := manager.addChannel(false)
		own, other := manager.start(0, readBlock, nil), reader.start(0, readBlock, nil)
		if settle(manager, reader); !own.done || !other.done {
			t.Fatal("the reads have no replies")
		}
		abort := manager.abortAll()
		if settle(manager, reader); abort.done {
			t.Error("answered while the other channel was still sending")
		}
		reader.sendReplies()
		if settle(manager, reader); !abort.done {
			t.Error("not answered once the other channel's reply had left")
		}
	})
}

func TestAnAbortWaitsForTheWriteInTheStoreAndStopsTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		manager := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
		writer := manager.addChannel(false)
		held, hold := holdWrite(writer, s)
		next := writer.start(0, writeBlock, otherBlock)
		abort := manager.abortAll()
		if settle(manager, writer); abort.done {
			t.Error("answered while the write was in the store")
		}
		expect(manager, wire.Busy, readBlock, nil)
		hold.Release()
		if settle(manager, writer); !abort.done || held.done || next.done {
			t.Errorf("answered: the abort %v, the writes %v and %v", abort.done, held.done, next.done)
		}
		if !bytes.Equal(expect(manager, wire.Good, readBlock, nil), block) {
			t.Error("the aborted write that was waiting landed")
		}
	})
}

func TestALostConnectionsWriteKeepsTheUnitBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		lun := scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})}
		lost, other := newHostAt(t, "iqn.a", 1, lun), newHostAt(t, "iqn.b", 1, lun)
		_, hold := holdWrite(lost, s)
		deliverEarlier := other.startLate("2a 00 00000001 00 0001", block)
		lost.disconnect()
		drained := inBackground(lost.drain)
		if settle(); isClosed(drained) {
			t.Error("the buffers were freed while the store had one")
		}
		expect(other, wire.Busy, readBlock, nil)
		if status := deliverEarlier().status; status != wire.Busy {
			t.Errorf("a write whose data came meanwhile gave %v", status)
		}
		deliverLater := other.startLate("2a 00 00000001 00 0001", block)
		hold.Release()
		<-drained
		if status := deliverLater().status; status != wire.Busy {
			t.Errorf("a write that began meanwhile gave %v, and so took a buffer", status)
		}
		expect(other, wire.Good, writeBlock, otherBlock)
	})
}

func TestAnAbortIsNotAnsweredOnALostConnection(t *testing.T) {
	s := storetest.New(4096)
	h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
	_, hold := holdWrite(h, s)
	abort := h.abortAll()
	h.disconnect()
	hold.Release()
	if h.drain(); abort.done {
		t.Error("the answer went to a closed connection")
	}
}

func TestAResetWaitsForAnotherHostsWriteAndStopsItsNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		victim, resetter, _ := cluster(t, newUnit(t, s, scsi.UnitConfig{}))
		held, hold := holdWrite(victim, s)
		next := victim.start(0, writeBlock, otherBlock)
		reset := resetter.reset(0)
		if settle(victim, resetter); reset.done {
			t.Error("answered while the write was in the store")
		}
		expect(resetter, wire.DeviceResetOccurred, ready, nil)
		expect(resetter, wire.Busy, readBlock, nil)
		hold.Release()
		resetter.await(reset)
		if victim.await(held).status != wire.Good || victim.await(next).status != wire.TaskAborted {
			t.Errorf("the writes gave %v and %v", held.status, next.status)
		}
		if !bytes.Equal(expect(resetter, wire.Good, readBlock, nil), block) {
			t.Error("the write that was waiting landed")
		}
	})
}

func TestAResetDropsItsSendersOwnTasks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
		hold := s.HoldRead(t)
		read := h.start(0, readBlock, nil)
		hold.Await(t)
		reset := h.reset(0)
		if settle(h); reset.done {
			t.Error("answered while the read was in the store")
		}
		hold.Release()
		if settle(h); !reset.done || read.done {
			t.Errorf("answered: the reset %v, the read %v", reset.done, read.done)
		}
	})
}

// overtakers are the ways in which host b, or the operator, stops what host a
// has begun on a unit. Both hosts come from cluster.
var overtakers = map[string]struct {
	overtake func(a, b *host)
	want     wire.Status
}{
	"a reset":           {func(_, b *host) { b.await(b.reset(0)) }, wire.TaskAborted},
	"PREEMPT AND ABORT": {func(_, b *host) { expectOut(b, wire.Good, preemptAndAbort, 1, 2, 1) }, wire.TaskAborted},
	"a reservation":     {func(_, b *host) { expectOut(b, wire.Good, reserve, 3, 2, 0) }, wire.ReservationConflict},
	"write protection":  {func(_, b *host) { expect(b, wire.Good, modeSelect, controlPage(b, "08")) }, wire.CheckCondition},
	"removing the LUN":  {func(a, _ *host) { a.remap() }, wire.CheckCondition},
}

func TestAWriteThatIsOvertakenBeforeItsDataComesNeverLands(t *testing.T) {
	for name, by := range overtakers {
		t.Run(name, func(t *testing.T) {
			onBothKinds(t, func(t *testing.T, s store.Store) {
				a, b, _ := cluster(t, newUnit(t, s, scsi.UnitConfig{}))
				deliver := a.startLate(writeBlock, block)
				by.overtake(a, b)
				if status := deliver().status; status != by.want || !bytes.Equal(contents(t, s)[:512], zeros) {
					t.Errorf("the write gave %v, want %v, or it landed", status, by.want)
				}
			})
		})
	}
}

// copyAcross starts a copy from one unit to another, sent to a third, and holds
// it while it reads. Hosts a and b have the keys 1 and 2 on fenced, their LUN 0.
func copyAcross(t *testing.T, source *storetest.Store, destination store.Store, fenced [16]byte) (a, b *host, finish func() wire.Status) {
	one, two := newUnit(t, source, scsi.UnitConfig{NAA: naaOne}), newUnit(t, destination, scsi.UnitConfig{NAA: naaTwo})
	if fenced == naaTwo {
		one, two = two, one
	}
	a, b, _ = cluster(t, one)
	a.remap(scsi.LUN{Unit: one}, scsi.LUN{Number: 1, Unit: two}, scsi.LUN{Number: 2, Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})})
	expect(a, wire.Good, "a0 00 00 000000 00001000", nil) // REPORT LUNS clears the unit attentions
	hold := source.HoldRead(t)
	cdb, list := copyCommand(t, naaOne, naaTwo, 0, 0, 1)
	o := a.start(2, cdb, list)
	hold.Await(t)
	return a, b, func() wire.Status {
		hold.Release()
		return a.await(o).status
	}
}

func TestACopyStopsWhenItsSourceIsFenced(t *testing.T) {
	for name, by := range overtakers {
		if name == "write protection" { // which does not stop reading
			continue
		}
		t.Run(name, func(t *testing.T) {
			onBothKinds(t, func(t *testing.T, s store.Store) {
				a, b, finish := copyAcross(t, filledStore(t), s, naaOne)
				by.overtake(a, b)
				if status := finish(); status != by.want || !bytes.Equal(contents(t, s)[:512], zeros) {
					t.Errorf("the copy gave %v, want %v, or it landed", status, by.want)
				}
			})
		})
	}
}

// A copy to RAM holds no lock while it reads, so no fence waits for it.
func TestACopyToRAMStopsWhenItsDestinationIsFenced(t *testing.T) {
	for name, by := range overtakers {
		t.Run(name, func(t *testing.T) {
			s := openRAM(t, 4096)
			a, b, finish := copyAcross(t, filledStore(t), s, naaTwo)
			by.overtake(a, b)
			if status := finish(); status != by.want || !bytes.Equal(contents(t, s)[:512], zeros) {
				t.Errorf("the copy gave %v, want %v, or it landed", status, by.want)
			}
		})
	}
}

func TestPreemptAndAbortIsAnsweredOnlyOnceTheStoreIsClear(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		a, b, _ := cluster(t, newUnit(t, s, scsi.UnitConfig{}))
		_, hold := holdWrite(a, s)
		cdb, list := reserveOut(preemptAndAbort, 1, 2, 1)
		fence := b.start(0, cdb, list)
		if settle(a, b); fence.done {
			t.Error("answered while the victim's write was in the store")
		}
		hold.Release()
		if status := b.await(fence).status; status != wire.Good {
			t.Errorf("the fence gave %v", status)
		}
	})
}

func TestAPreemptionGetsPastWritesThatFillTheStore(t *testing.T) {
	const writes = 100 // more than a store is given at once
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(writes * 512)
		a, b, _ := cluster(t, newUnit(t, s, scsi.UnitConfig{}))
		for lba := range writes {
			s.HoldWrite(t)
			a.start(0, fmt.Sprintf("2a 00 %08x 00 0001", lba), block)
		}
		settle(a)
		expectOut(b, wire.Good, preempt, 1, 2, 1)
	})
}

func TestARemovedLUNIsReleasedOnlyOnceItsWriteHasLeftTheStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(4096)
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
		write, hold := holdWrite(h, s)
		released := h.remap()
		if settle(h); released() {
			t.Error("released while the write was in the store")
		}
		hold.Release()
		h.await(write)
		if h.sendReplies(); !released() {
			t.Error("not released after the write")
		}
	})
}

func TestARemovedRAMDiskIsReleasedOnlyOnceItsMemoryHasBeenSent(t *testing.T) {
	s := openRAM(t, 4096)
	synctest.Test(t, func(t *testing.T) {
		first := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
		reader := first.addChannel(true)
		reader.start(0, readBlock, nil)
		released := first.remap()
		if settle(first, reader); released() {
			t.Error("released while a reply pointed into it")
		}
		if reader.sendReplies(); !released() {
			t.Error("not released after the reply had left")
		}
	})
}
