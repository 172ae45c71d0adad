package srptarget_test

import (
	"bytes"
	"testing"

	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

var older, newer = noise(1, 4096), noise(2, 4096)

func holdWrite(p *peer) (uint64, *storetest.Hold) {
	hold := p.rig.Slow.HoldWrite(p.rig)
	tag := p.startWrite(slowLUN, 0, immediate(older))
	p.settle()
	hold.Await(p.rig)
	return tag, hold
}

func checkNewerStays(t *testing.T, p *peer) {
	t.Helper()
	p.rig.Eventually("the LUN to take a write", func() bool { return p.write(slowLUN, 0, immediate(newer)) == wire.Good })
	if !bytes.Equal(p.rig.Slow.Bytes(0, len(newer)), newer) {
		t.Error("the old write landed after the new one")
	}
}

func awaitBusy(p *peer) {
	p.rig.Helper()
	p.rig.Eventually("BUSY", func() bool {
		return wire.Status(p.await(p.start(slowLUN, blockCDB(wire.Read16, 0, 512), p.direct(make([]byte, 512)))).Status) == wire.Busy
	})
}

func TestANewLoginReplacesEveryChannel(t *testing.T) {
	r := newRig(t)
	first, second := r.login(), r.login(addChannel)
	if sessions := r.Host.Sessions(); first.Login.Others != srp.NoOtherChannels || second.Login.Others != srp.OtherChannelsKept ||
		len(sessions) != 1 || len(sessions[0].Channels) != 2 {
		t.Errorf("two channels gave %+v, %+v and %+v", first.Login, second.Login, sessions)
	}
	_, hold := holdWrite(second)

	fresh := r.login()
	if status := fresh.write(slowLUN, 0, immediate(newer)); status != wire.Busy || fresh.Login.Others != srp.OtherChannelsClosed {
		t.Errorf("the retry gave %v after the login gave %+v", status, fresh.Login)
	}
	first.awaitDrop("logged in again")
	second.awaitDrop("logged in again")
	hold.Release()
	checkNewerStays(t, fresh)
}

func TestTaskManagementCoversTheNexusAndLosesNoCredit(t *testing.T) {
	for _, function := range []srp.Function{srp.AbortTask, srp.AbortTaskSet, srp.ClearTaskSet, srp.ResetLUN} {
		for _, where := range []string{"its own channel", "another channel", "a channel that ends"} {
			t.Run(function.String()+" of a write on "+where, func(t *testing.T) {
				r := newRig(t)
				manager := r.login()
				writer := manager
				if where != "its own channel" {
					writer = r.login(addChannel)
				}
				held, hold := holdWrite(writer)
				request := manager.manage(function, slowLUN, held)
				awaitBusy(manager)
				if where == "a channel that ends" {
					must(t, writer.Close())
					r.Eventually("the channel to end", func() bool { return len(r.Host.Sessions()[0].Channels) == 1 })
					writer = manager
				}
				if manager.settle(); manager.isAnswered(request) {
					t.Fatal("answered while the write was in the store")
				}
				hold.Release()
				if response := manager.await(request); !response.HasResult || response.Result != srp.ResultComplete {
					t.Errorf("got %+v", response)
				}
				checkNewerStays(t, manager)
				must(t, writer.until(func() bool { return writer.Credits == credits }))
				if writer != manager && writer.isAnswered(held) || manager.Credits != credits {
					t.Errorf("the aborted write was answered, or the manager has %d credits", manager.Credits)
				}
			})
		}
	}
}

func TestAbortWhileTheTableIsFetched(t *testing.T) {
	r := newRig(t)
	p := r.login()
	for range 40 { // more than may be fetched at once
		p.startWrite(ramLUN, 0, p.indirect(older, 512, 1))
	}
	p.await(p.manage(srp.AbortTaskSet, ramLUN, 0))
	if p.settle(); p.Credits != credits || len(p.answered) != 2 || !bytes.Equal(r.Stored(ramLUN, 0, 512), make([]byte, 512)) {
		t.Errorf("%d credits and %d answers, or an aborted write was stored", p.Credits, len(p.answered))
	}
}

func TestTaskManagementWithNothingToDo(t *testing.T) {
	p := newRig(t).login()
	for tag, want := range map[uint64]srp.Result{
		p.manage(srp.AbortTask, ramLUN, 99): srp.ResultComplete,
		p.manage(srp.ResetLUN, 9, 0):        srp.ResultFailed,
		p.manage(srp.ClearACA, ramLUN, 0):   srp.ResultUnsupported,
	} {
		if got := p.await(tag).Result; got != want {
			t.Errorf("request %d gave %d, want %d", tag, got, want)
		}
	}
}

func TestADeadChannelsHungWriteHoldsUpNoOtherLUN(t *testing.T) {
	r := newRig(t)
	manager, writer := r.login(), r.login(addChannel)
	holdWrite(writer)
	must(t, writer.Close())
	awaitBusy(manager)
	if response := manager.await(manager.manage(srp.ResetLUN, ramLUN, 0)); response.Result != srp.ResultComplete {
		t.Errorf("got %+v", response)
	}
}
