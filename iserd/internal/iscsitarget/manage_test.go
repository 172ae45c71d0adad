package iscsitarget_test

import (
	"bytes"
	"slices"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

var older, newer = noise(1, 4096), noise(2, 4096)

// holdWrite leaves a write of older in the store.
func holdWrite(r *rig, p *peer) (*exchange, *storetest.Hold) {
	hold := r.Slow.HoldWrite(r)
	x := p.startWrite(slowLUN, 0, older)
	p.deliver()
	hold.Await(r)
	return x, hold
}

func checkOnlyThatLUNIsBusy(t *testing.T, p *peer) {
	t.Helper()
	if x := p.write(slowLUN, 0, newer); x.status != wire.Busy {
		t.Fatalf("a write while an abandoned one is in the store: %v, want BUSY", x.status)
	}
	if x := p.write(ramLUN, 0, newer); x.status != wire.Good {
		t.Errorf("a write to another LUN: %v", x.status)
	}
}

func checkNewerStays(t *testing.T, r *rig, p *peer) {
	t.Helper()
	p.writeOnceReady(slowLUN, 0, newer)
	if !bytes.Equal(r.Slow.Bytes(0, len(newer)), newer) {
		t.Error("the old write landed after the new one")
	}
}

func TestAWriteHeldAcrossALoginNeverLandsAfterItsRetry(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		first := r.connect(via).login()
		_, hold := holdWrite(r, first)

		second := r.connect(via).login() // the first connection is still open
		checkOnlyThatLUNIsBusy(t, second)
		first.awaitDrop("logged in again")
		if n := len(r.Host.Sessions()); n != 1 {
			t.Errorf("%d sessions, want 1", n)
		}
		hold.Release()
		checkNewerStays(t, r, second)
	})
}

// Multipath retries on another session, before the target knows of any fault.
func TestARetryOnAnotherSessionWaitsForTheHeldWrite(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		_, hold := holdWrite(r, r.connect(via).login())
		other := r.connect(via)
		other.isid = 1
		retry := other.login().startWrite(slowLUN, 0, newer)
		other.deliver()
		if x := other.write(slowLUN, 4096, newer); x.status != wire.Good || retry.done {
			t.Fatalf("a write beside the held one: %v; the overlapping one is done: %v", x.status, retry.done)
		}
		hold.Release()
		if other.await(retry).status != wire.Good || !bytes.Equal(r.Slow.Bytes(0, len(newer)), newer) {
			t.Errorf("the retry gave %v, or was overwritten", retry.status)
		}
	})
}

func TestTaskManagementWaitsForAHeldWrite(t *testing.T) {
	for _, function := range []iscsi.TaskFunction{iscsi.TaskAbort, iscsi.TaskAbortSet, iscsi.TaskClearSet, iscsi.TaskLUNReset} {
		t.Run(function.String(), func(t *testing.T) {
			onBoth(t, func(t *testing.T, via transport) {
				r := newRig(t)
				p := r.connect(via).login()
				held, hold := holdWrite(r, p)
				p.manage(function, slowLUN, held.tag)
				if function == iscsi.TaskLUNReset {
					if x := p.read(slowLUN, 0, 512); x.sense.Code != wire.DeviceResetOccurred {
						t.Errorf("after a reset: %v, %v", x.status, x.sense)
					}
				}
				checkOnlyThatLUNIsBusy(t, p) // and fails on an early answer
				hold.Release()
				p.awaitManaged(iscsi.TaskComplete)
				checkNewerStays(t, r, p)
				if held.done {
					t.Error("the aborted command was answered")
				}
				if p.maxCmdSN != p.cmdSN+127 {
					t.Errorf("the window is %d wide afterwards, want 128", p.maxCmdSN-p.cmdSN+1)
				}
			})
		})
	}
}

func TestAResetCoversOtherInitiators(t *testing.T) {
	r := newRig(t)
	victim, resetter := r.connect(overTCP).login("ImmediateData=No"), r.connect(overISER)
	resetter.isid = 1
	resetter.login()
	_, hold := holdWrite(r, victim)
	undelivered := victim.startWrite(slowLUN, 8192, older)
	h, _ := victim.receive(iscsi.OpR2T)

	resetter.manage(iscsi.TaskLUNReset, slowLUN, iscsi.NoTag)
	resetter.deliver() // fails on an early answer
	hold.Release()
	resetter.awaitManaged(iscsi.TaskComplete)

	victim.sendBurst(undelivered, iscsi.ParseR2T(h).TransferTag, 0, len(older))
	if victim.await(undelivered).status != wire.TaskAborted || !bytes.Equal(r.Slow.Bytes(8192, 512), make([]byte, 512)) {
		t.Errorf("a write from before the reset gave %v, or landed", undelivered.status)
	}
	if x := victim.read(slowLUN, 0, 512); x.sense != (wire.Sense{Key: wire.UnitAttention, Code: wire.DeviceResetOccurred}) {
		t.Errorf("the other initiator was not told: %v, %v", x.status, x.sense)
	}
}

func TestLateDataForAnAbortedTaskGoesNowhere(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login("ImmediateData=No")
	aborted := p.startWrite(ramLUN, 0, older)
	h, _ := p.receive(iscsi.OpR2T)
	p.manage(iscsi.TaskAbort, ramLUN, aborted.tag)
	p.awaitManaged(iscsi.TaskComplete)

	p.lastTag = aborted.tag - 1 // the next task has the same tag, and slot
	next := p.startWrite(ramLUN, 0, newer)
	p.sendBurst(aborted, iscsi.ParseR2T(h).TransferTag, 0, len(older))
	if p.await(next).status != wire.Good || !bytes.Equal(r.Stored(ramLUN, 0, len(newer)), newer) {
		t.Errorf("the next write gave %v, or stored the aborted one's data", next.status)
	}
}

func TestAbortDuringAnRDMAReadWaitsForIt(t *testing.T) {
	r := newRig(t)
	p := r.connect(overISER).login()
	var writes []*exchange
	for i := range 8 { // more than the peer takes Reads at once
		writes = append(writes, p.startWrite(ramLUN, i*4096, older))
	}
	p.manage(iscsi.TaskAbortSet, ramLUN, iscsi.NoTag)
	p.awaitManaged(iscsi.TaskComplete)
	// A Read may have ended just before the abort was seen, but no queued one.
	answered := slices.IndexFunc(writes, func(x *exchange) bool { return !x.done })
	if answered < 0 || answered > 4 {
		t.Fatalf("%d writes were answered", answered)
	}
	p.deliver()
	for i := answered; i < len(writes); i++ {
		if writes[i].done || !bytes.Equal(r.Stored(ramLUN, i*4096, 4096), make([]byte, 4096)) {
			t.Errorf("aborted write %d was answered or stored", i)
		}
	}
	roundTrip(t, r, p)
}

func TestTaskManagementWithNothingToDo(t *testing.T) {
	p := newRig(t).connect(overTCP).login()
	p.manage(iscsi.TaskAbort, ramLUN, p.read(ramLUN, 0, 512).tag)
	p.awaitManaged(iscsi.TaskNotFound)
	p.manage(iscsi.TaskLUNReset, 9, iscsi.NoTag)
	p.awaitManaged(iscsi.TaskLUNNotFound)
	p.manage(iscsi.TaskClearACA, ramLUN, iscsi.NoTag)
	p.awaitManaged(iscsi.TaskUnsupported)
}

func TestLogoutWaitsForAHeldWrite(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p, other := r.connect(via).login(), r.connect(via)
		other.isid = 1
		other.login()
		_, hold := holdWrite(r, p)
		p.send(&iscsi.LogoutRequest{Immediate: true, TaskTag: 77, CmdSN: p.cmdSN}, nil)
		r.Eventually("BUSY", func() bool { return other.read(slowLUN, 0, 512).status == wire.Busy })
		hold.Release()
		if h, _ := p.expect(iscsi.OpLogoutResponse); iscsi.ParseLogoutResponse(h).Result != iscsi.LogoutClosed || !bytes.Equal(r.Slow.Bytes(0, len(older)), older) {
			t.Error("the logout failed, or was answered before the write had left the store")
		}
		r.Eventually("the session to end", func() bool { return len(r.Host.Sessions()) == 1 })
		if reports := r.Host.Reports(); len(reports) > 0 {
			t.Errorf("a logout was reported as a fault: %+v", reports)
		}
	})
}

func TestOrderedTasks(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login()
	_, hold := holdWrite(r, p)
	start := func(attribute iscsi.Attribute) *exchange {
		command := p.newCommand(slowLUN, blockCDB(wire.Read16, 0, 4096), 4096, false)
		command.Attribute = attribute
		return p.start(command, make([]byte, 4096))
	}
	ordered, simple := start(iscsi.AttributeOrdered), start(iscsi.AttributeSimple)
	if p.await(start(iscsi.AttributeHeadOfQueue)); ordered.done || simple.done {
		t.Fatal("a task passed an ORDERED one, or that passed an older write")
	}
	hold.Release()
	if !bytes.Equal(p.await(ordered).data, older) || !bytes.Equal(p.await(simple).data, older) {
		t.Error("a read after the write did not see it")
	}
}

func TestAnOrderedTaskDoesNotChangeWhatAnOlderReadReturns(t *testing.T) {
	for _, orderedRead := range []bool{true, false} {
		r := newRig(t)
		must(t, r.RAM.Write(older, 0, false))
		p := r.connect(overTCP).login()
		read := p.newCommand(ramLUN, blockCDB(wire.Read16, 0, 4096), 4096, false)
		write := p.newCommand(ramLUN, blockCDB(wire.Write16, 0, 4096), 4096, true)
		if write.DataLength = 4096; orderedRead {
			read.Attribute = iscsi.AttributeOrdered
		} else {
			write.Attribute = iscsi.AttributeOrdered
		}
		p.open[read.TaskTag], p.open[write.TaskTag] = &exchange{data: make([]byte, 4096)}, &exchange{}
		var first, second iscsi.Header
		read.Encode(&first)
		write.Encode(&second)
		p.sendRaw(slices.Concat(first[:], second[:], newer)) // so that they are one batch
		if p.await(p.open[write.TaskTag]); !bytes.Equal(p.open[read.TaskTag].data, older) {
			t.Errorf("the read (ORDERED: %v) saw the later write", orderedRead)
		}
	}
}

func TestAHungStoreLeavesBuffersForOtherLUNs(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login()
	holdWrite(r, p)
	data := make([]byte, scsi.MaxTransfer)
	for range scsi.BufferLimit / len(data) {
		p.startWrite(slowLUN, 0, data)
	}
	if x := p.write(ramLUN, 0, data); x.status != wire.Good {
		t.Errorf("a write to another LUN: %v", x.status)
	}
}
