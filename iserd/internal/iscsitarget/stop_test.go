package iscsitarget_test

import (
	"bytes"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

// secondSession logs in beside the session that login makes.
func secondSession(r *rig, via transport) *peer {
	p := r.connect(via)
	p.isid = 1
	return p.login()
}

// stalledWriter returns a rig with one write in the store and another behind
// it, whose connection cannot notice that it has been told to end.
func stalledWriter(t *testing.T, via transport) (*rig, *storetest.Hold, *daemontest.Stall) {
	stall := daemontest.NewStall("task management")
	r := newRigOn(t, stall.Install)
	p := r.connect(via).login()
	_, hold := holdWrite(r, p)
	p.startWrite(slowLUN, 0, newer)
	p.deliver()
	p.manage(iscsi.TaskClearACA, ramLUN, iscsi.NoTag)
	stall.Await(t)
	return r, hold, stall
}

func TestALoginWaitsUntilTheSessionThatItReplacesHasStopped(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r, _, stall := stalledWriter(t, via)
		fresh := r.connect(via)
		if !stall.HoldsUp(func() { fresh.login() }) {
			t.Fatal("the login succeeded while the old connection could still write")
		}
		checkOnlyThatLUNIsBusy(t, fresh)
	})
}

func TestCloseWaitsForConnectionsButNotForStores(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r, hold, stall := stalledWriter(t, via)
		giveUp := time.AfterFunc(storetest.Patience, hold.Release)
		if !stall.HoldsUp(r.Server.Close) {
			t.Error("Close returned while a connection could still write")
		}
		if !giveUp.Stop() {
			t.Error("Close waited for the store")
		}
		hold.Release()
		if r.AwaitNothingHeld(); !bytes.Equal(r.Slow.Bytes(0, len(older)), older) {
			t.Error("a write reached the store after Close")
		}
	})
}

func TestASessionIsFencedBeforeItIsReportedAsEnded(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		stall := daemontest.NewStall("session ended")
		r := newRigOn(t, stall.Install)
		lost, other := r.connect(via).login(), secondSession(r, via)
		holdWrite(r, lost)
		lost.close()
		stall.Await(t)
		if x := other.read(slowLUN, 0, 512); x.status != wire.Busy {
			t.Errorf("a read gave %v, want BUSY", x.status)
		}
	})
}

func TestReserve6EndsWithItsSession(t *testing.T) {
	const reserve6 = 0x16
	r := newRig(t)
	holder, other := r.connect(overTCP).login(), secondSession(r, overTCP)
	holder.await(holder.start(holder.newCommand(ramLUN, [16]byte{reserve6}, 0, false), nil))
	if x := other.write(ramLUN, 0, newer); x.status != wire.ReservationConflict {
		t.Fatalf("a write under the reservation gave %v", x.status)
	}
	holder.close()
	r.Eventually("the session to end", func() bool { return len(r.Host.Sessions()) == 1 })
	if x := other.write(ramLUN, 0, newer); x.status != wire.Good {
		t.Errorf("a write after its holder had left gave %v", x.status)
	}
}

func TestATargetResetWaitsForAnotherSessionsWrite(t *testing.T) {
	for _, function := range []iscsi.TaskFunction{iscsi.TaskWarmReset, iscsi.TaskColdReset} {
		t.Run(function.String(), func(t *testing.T) {
			r := newRig(t)
			writer, resetter := r.connect(overTCP).login(), secondSession(r, overTCP)
			_, hold := holdWrite(r, writer)
			resetter.manage(function, 0, iscsi.NoTag)
			resetter.deliver() // fails on an early answer
			hold.Release()
			resetter.awaitManaged(iscsi.TaskComplete)
			if function == iscsi.TaskColdReset {
				writer.awaitDrop("cold reset")
			} else if x := writer.read(ramLUN, 0, 512); x.sense.Code != wire.DeviceResetOccurred {
				t.Errorf("the other LUN was not reset: %v, %v", x.status, x.sense)
			}
		})
	}
}
