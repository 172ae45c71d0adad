package srptarget_test

import (
	"bytes"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

func anotherHost(login *srp.LoginRequest) { login.Initiator[15]++ }

// stalledWriter returns a rig with one write in the store and another behind
// it, whose channel cannot notice that it has been told to end.
func stalledWriter(t *testing.T) (*rig, *storetest.Hold, *daemontest.Stall) {
	stall := daemontest.NewStall("task management")
	r := newRigOn(t, stall.Install)
	p := r.login()
	_, hold := holdWrite(p)
	p.startWrite(slowLUN, 0, immediate(newer))
	p.manage(srp.ClearACA, ramLUN, 0)
	_, err := p.Exchange(time.Now()) // only sends
	must(t, err)
	stall.Await(t)
	return r, hold, stall
}

func readStatus(p *peer) wire.Status {
	p.rig.Helper()
	return wire.Status(p.await(p.start(slowLUN, blockCDB(wire.Read16, 0, 512), p.direct(make([]byte, 512)))).Status)
}

func TestALoginWaitsUntilTheChannelsThatItReplacesHaveStopped(t *testing.T) {
	r, _, stall := stalledWriter(t)
	var fresh *peer
	if !stall.HoldsUp(func() { fresh = r.login() }) {
		t.Fatal("the login succeeded while the old channel could still write")
	}
	if status := readStatus(fresh); status != wire.Busy {
		t.Errorf("a read gave %v, want BUSY", status)
	}
}

func TestCloseWaitsForChannelsButNotForStores(t *testing.T) {
	r, hold, stall := stalledWriter(t)
	giveUp := time.AfterFunc(storetest.Patience, hold.Release)
	if !stall.HoldsUp(r.Server.Close) {
		t.Error("Close returned while a channel could still write")
	}
	if !giveUp.Stop() {
		t.Error("Close waited for the store")
	}
	hold.Release()
	if r.AwaitNothingHeld(); !bytes.Equal(r.Slow.Bytes(0, len(older)), older) {
		t.Error("a write reached the store after Close")
	}
}

func TestASessionIsFencedBeforeItIsReportedAsEnded(t *testing.T) {
	stall := daemontest.NewStall("session ended")
	r := newRigOn(t, stall.Install)
	lost, other := r.login(), r.login(anotherHost)
	other.settle()
	holdWrite(lost)
	must(t, lost.Close())
	stall.Await(t)
	if status := readStatus(other); status != wire.Busy {
		t.Errorf("a read gave %v, want BUSY", status)
	}
}

func TestReserve6EndsWithTheLastChannelOfItsSession(t *testing.T) {
	const reserve6 = 0x16
	r := newRig(t)
	first, second, other := r.login(), r.login(addChannel), r.login(anotherHost)
	first.await(first.start(slowLUN, [16]byte{reserve6}, srp.Buffer{}))
	other.settle()
	must(t, first.Close())
	r.Eventually("the channel to end", func() bool {
		sessions := r.Host.Sessions()
		return len(sessions[0].Channels)+len(sessions[1].Channels) == 2
	})
	if status := readStatus(other); status != wire.ReservationConflict {
		t.Fatalf("a read while the holder has a channel gave %v", status)
	}
	must(t, second.Close())
	r.Eventually("the session to end", func() bool { return len(r.Host.Sessions()) == 1 })
	if status := readStatus(other); status != wire.Good {
		t.Errorf("a read after the holder had left gave %v", status)
	}
}
