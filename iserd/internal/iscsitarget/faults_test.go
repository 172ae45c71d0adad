package iscsitarget_test

import (
	"bytes"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

// These wait for the target's clock, so they run side by side.
func sideBySide(t *testing.T, test func(t *testing.T, via transport)) {
	t.Parallel()
	onBoth(t, func(t *testing.T, via transport) {
		t.Parallel()
		test(t, via)
	})
}

func TestASilentInitiatorIsPingedThenDropped(t *testing.T) {
	sideBySide(t, func(t *testing.T, via transport) {
		r := newRigOn(t, daemontest.Impatient)
		p := r.connect(via).login()
		p.read(slowLUN, 0, 1<<20)
		if h, _ := p.expect(iscsi.OpNOPIn); iscsi.ParseNOPIn(h).TransferTag == iscsi.NoTag {
			t.Error("the ping asks for no answer")
		}
		p.awaitDrop("nothing has come from the initiator for 3s")
		r.AwaitNothingHeld()
	})
}

// The cork sends the commands with the FIN, so that the target's write meets EPIPE.
func TestAnInitiatorThatLeavesDuringReadsIsReportedInWords(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login()
	socket, err := p.tcp.(syscall.Conn).SyscallConn()
	must(t, err)
	must(t, socket.Control(func(fd uintptr) { must(t, syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_CORK, 1)) }))
	for range 64 {
		p.startRead(ramLUN, 0, 4096)
	}
	p.close()
	r.Eventually("a report", func() bool { return len(r.Host.Reports()) > 0 })
	if cause := r.Host.Reports()[0].Cause; !strings.HasSuffix(cause, "the initiator disconnected without logging out") {
		t.Errorf("the cause is %q", cause)
	}
}

func TestAWriteWhoseDataNeverComesIsDropped(t *testing.T) {
	sideBySide(t, func(t *testing.T, via transport) {
		r := newRigOn(t, func(host *session.Host) { host.Timeouts.DataOut = time.Second })
		r.connect(via).login("ImmediateData=No", "InitialR2T=Yes").startWrite(ramLUN, 0, noise(1, 4096))
		r.AwaitReport("no data has come for its writes")
		r.AwaitNothingHeld()
	})
}

func TestAHungStoreCannotCloseTheWindow(t *testing.T) {
	sideBySide(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login("ImmediateData=Yes", "TaggedBufferForSolicitedDataOnly=No")
		hold := r.Slow.HoldWrite(t)
		var stuck []*exchange
		for !iscsi.Before(p.maxCmdSN, p.cmdSN) {
			stuck = append(stuck, p.startWrite(slowLUN, 0, noise(1, 512)))
		}
		for iscsi.Before(p.maxCmdSN, p.cmdSN+1) {
			p.expect(iscsi.OpNOPIn)
		}
		if other, same := p.read(ramLUN, 0, 512), p.read(slowLUN, 0, 512); other.status != wire.Good || same.status != wire.TaskSetFull {
			t.Errorf("another LUN answers %v, and the hung one %v", other.status, same.status)
		}
		hold.Release()
		for _, x := range append(stuck, nil) {
			if x == nil {
				x = p.startRead(slowLUN, 0, 512)
			}
			if p.await(x).status != wire.Good {
				t.Fatalf("once the store has returned, a command ends in %v", x.status)
			}
		}
	})
}

func TestAnIdleSessionGivesItsBuffersBack(t *testing.T) {
	sideBySide(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login("ImmediateData=Yes", "TaggedBufferForSolicitedDataOnly=No")
		for round := range 2 {
			for i := range 200 { // once round the inboxes
				data := noise(byte(i+round), 4096)
				if p.write(slowLUN, 0, data); !bytes.Equal(r.Stored(slowLUN, 0, 4096), data) {
					t.Fatalf("write %d of round %d is damaged", i, round)
				}
			}
			if round == 0 {
				r.Eventually("the buffers to go", func() bool { return r.Host.Gate.Buffers() == 0 })
			}
		}
		if r.Host.Gate.Buffers() == 0 {
			t.Error("buffers in use are not counted")
		}
	})
}
