package iscsitarget_test

import (
	"net"
	"testing"

	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/session"
	"rdmastor/internal/sys/buffer"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

func within(limits gate.Limits) func(*session.Host) {
	return func(host *session.Host) { host.Gate = gate.New(limits) }
}

// connectFrom comes over TCP from another of loopback's addresses.
func (r *rig) connectFrom(last byte) *peer {
	tcp, err := net.DialTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, last)}, net.TCPAddrFromAddrPort(r.Addr))
	must(r, err)
	p := &peer{cable: &cable{rig: r, tcp: tcp}, isid: last, open: map[uint32]*exchange{}}
	r.Cleanup(p.close)
	return p
}

func TestSilentConnectionsKeepNoOtherHostOut(t *testing.T) {
	r := newRigOn(t, within(gate.Limits{Anonymous: 2, LoggedIn: 10}))
	oldest, _ := r.connectFrom(2), r.connectFrom(2)
	r.connectFrom(2).awaitDrop("2 connections have not logged in")
	r.connectFrom(3).login()
	oldest.awaitDrop("no host has more of them")
}

func TestALoginPastTheLimitIsRefusedUnlessItReplacesOne(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRigOn(t, within(gate.Limits{Anonymous: 10, LoggedIn: 2}))
		r.connect(via).login()
		second := r.connect(via)
		second.isid = 1
		if status := second.loginWith(second.names()...); status != iscsi.LoginOutOfResources {
			t.Errorf("a second session of the host: %v", status)
		}
		r.AwaitReport("half of --max-connections")
		r.connectFrom(2).login()
		r.connect(via).login()
	})
}

func TestAHostThatHoardsBuffersIsAnsweredBusy(t *testing.T) {
	r := newRigOn(t, within(gate.Limits{Anonymous: 10, LoggedIn: 100, Buffers: buffer.MinBudget}))
	var last *peer
	var write *exchange
	for isid := range byte(4) {
		last = r.connect(overTCP)
		last.isid = 100 + isid
		write = last.login("ImmediateData=No", "InitialR2T=Yes").startWrite(slowLUN, 0, make([]byte, buffer.MaxSize))
		if isid < 3 {
			last.receive(iscsi.OpR2T) // and never answer it
		}
	}
	if status := last.await(write).status; status != wire.Busy {
		t.Errorf("the write past the limit ended in %v", status)
	}
	r.AwaitReport("no room under --buffer-limit")
	if status := r.connectFrom(2).login().write(slowLUN, 0, noise(1, 4<<20)).status; status != wire.Good {
		t.Errorf("another host's write ended in %v", status)
	}
}

func TestDataThatIsNotTakenCountsAgainstTheLimit(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRigOn(t, within(gate.Limits{Anonymous: 10, LoggedIn: 100, Buffers: buffer.MinBudget}))
		var hoarders []*peer
		for isid := range byte(20) {
			p := r.connect(via)
			p.isid, hoarders = isid, append(hoarders, p)
			held := r.Host.Gate.Buffers()
			p.login().startRead(ramLUN, 0, buffer.MaxSize)
			r.Eventually("the read to be charged or refused", func() bool { return r.Host.Gate.Buffers() != held || len(r.Host.Reports()) > 0 })
		}
		r.AwaitReport("--buffer-limit")
		if held := r.Host.Gate.Buffers(); held > buffer.MinBudget {
			t.Errorf("%d bytes are held", held)
		}
		for _, p := range hoarders {
			p.close()
		}
		r.AwaitNothingHeld()
	})
}

func TestAHungStoreKeepsOnlyItsOwnBuffersOfALostSession(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login("ImmediateData=Yes")
	p.write(slowLUN, 0, noise(1, 4<<20))
	hold := r.Slow.HoldWrite(t)
	p.startWrite(slowLUN, 0, noise(2, 512))
	hold.Await(t)
	p.close()
	r.Eventually("the unused buffers to go", func() bool { return r.Host.Gate.Buffers() < 1<<20 })
	hold.Release()
	r.AwaitNothingHeld()
}
