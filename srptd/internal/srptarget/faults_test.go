package srptarget_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/trace"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/srpclient"
	"rdmastor/internal/testkit/tracetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

func TestASilentChannelIsDroppedButAnUnusedOneStays(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, daemontest.Impatient)
	silent := r.login()

	// ib_srp on siw follows its MPA request with nothing, which our own dialler cannot do.
	unused, err := net.Dial("tcp", r.Addr.String())
	must(t, err)
	defer unused.Close()
	login := r.linuxLogin()
	addChannel(&login)
	_, err = unused.Write(login.Append([]byte("MPA ID Req Frame\x10\x02\x00\x3c\x00\x04\x00\x00"), srp.LayoutRDMACM))
	must(t, err)
	_, err = unused.Read(make([]byte, 1))
	must(t, err)

	silent.settle()
	r.AwaitReport("nothing has come from the initiator for 3s")
	must(t, unused.SetReadDeadline(time.Now().Add(time.Second)))
	if _, err := io.ReadAll(unused); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the unused channel ended (error %v); the reports are %+v", err, r.Host.Reports())
	}
}

func TestAWriteWhoseDataNeverComesIsDropped(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, func(host *session.Host) { host.Timeouts.DataOut = time.Second })
	p := r.login()
	p.startWrite(ramLUN, 0, p.direct(noise(1, 4096)))
	must(t, p.Flush())
	r.AwaitReport("no data has come for its writes")
	r.AwaitNothingHeld()
}

func TestAHungStoreCannotTakeEveryCredit(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := r.login()
	hold := r.Slow.HoldWrite(t)
	var last uint64
	for p.Credits > 0 {
		last = p.startWrite(slowLUN, 0, immediate(noise(1, 512)))
	}
	must(t, p.until(func() bool { return p.Credits >= 2 }))
	if other, same := p.write(ramLUN, 0, immediate(noise(2, 512))), p.write(slowLUN, 0, immediate(noise(2, 512))); other != wire.Good || same != wire.TaskSetFull {
		t.Errorf("another LUN answers %v, and the hung one %v", other, same)
	}
	hold.Release()
	for tag := range last {
		p.await(tag + 1)
	}
	if p.settle(); p.Credits != credits {
		t.Errorf("the initiator ends with %d credits", p.Credits)
	}
}

func TestAChannelPastTheLimitIsRefusedUnlessItReplacesOne(t *testing.T) {
	r := newRigOn(t, func(host *session.Host) { host.Gate = gate.New(gate.Limits{Anonymous: 10, LoggedIn: 2}) })
	r.login()
	_, err := r.dial(addChannel)
	if rejected, ok := errors.AsType[*srpclient.RejectedError](err); !ok || rejected.Reason != srp.RejectNoResources {
		t.Errorf("a second channel: %v", err)
	}
	r.AwaitReport("half of --max-connections")
	r.login().settle()
}

func TestATraceDecodesUnitsAndHasNoData(t *testing.T) {
	dir := t.TempDir()
	r := newRigOn(t, func(host *session.Host) {
		host.Tracer = trace.Start("srptd", dir, host.Log)
		t.Cleanup(host.Tracer.Close)
	})
	must(t, r.Host.Tracer.Switch(t.Context(), true))
	p, data := r.login(), bytes.Repeat([]byte("PRIVATE."), 128)
	p.write(ramLUN, 0, immediate(data))
	p.write(ramLUN, 0, p.indirect(data, 256, 1))
	p.write(ramLUN, diskSize, p.direct(data))
	p.await(p.manage(srp.ResetLUN, ramLUN, 0))
	p.Raw([]byte{0x77})
	p.awaitDrop("unknown type")
	var files []string
	r.Eventually("the last units to be kept", func() bool {
		files, _ = filepath.Glob(dir + "/drop-*")
		return len(files) == 1
	})
	must(t, r.Host.Tracer.Switch(t.Context(), false))
	for _, file := range append(files, filepath.Join(dir, trace.FileName)) {
		content, comments := tracetest.Read(t, file)
		if bytes.Contains(content, []byte("PRIV")) {
			t.Errorf("%s has data", file)
		}
		for _, want := range []string{
			"SRP_LOGIN_REQ initiator=" + initiatorID.String(), "SRP_LOGIN_RSP credits=128", "SRP_CMD tag=0x1 lun=1 cdb=8a", "out=1024 immediate",
			"out=1024 descriptors=4", "out=1024 key=0x", "out of range", "SRP_TSK_MGMT tag=0x4", "type 0x77 is unknown", "ended: ib.",
		} {
			if !strings.Contains(comments, want) {
				t.Errorf("%s lacks %q in\n%s", file, want, comments)
			}
		}
	}
}
