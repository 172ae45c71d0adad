package main

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/srpclient"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

var must = daemontest.Must

func TestLimits(t *testing.T) {
	limits := []daemontest.Limit{
		{
			Name: "connections of a host", Args: []string{"--max-connections=256"}, Cause: "half of --max-connections",
			Approach: openChannels(128, srp.RejectNoResources),
		},
		{Name: "channels of a session", Args: []string{"--max-connections=1024"}, Cause: "256 channels already", Approach: openChannels(256, srp.RejectChannelLimit)},
		{Name: "request size", Cause: "it wants requests of 66561 bytes", Approach: askForLargestRequests},
		{Name: "transfer size", Cause: wire.InvalidFieldInCDB.String(), Approach: readTheMost},
		{Name: "descriptor tables", Cause: "8193 descriptors; the limit is 8192", Approach: useLongestTable},
		{Name: "buffers of a channel", Args: []string{"--buffer-limit=768M"}, Cause: "128 MiB of buffers", Approach: withholdData},
		{Name: "buffers in all", Cause: "--buffer-limit", Approach: withholdDataOnMany},
	}
	for i := range limits {
		limits[i].Args = append(limits[i].Args, "--guid", "0000000000000001")
	}
	daemontest.CheckLimits(t, limits...)
}

// addChannel takes a maxIU of 0 for Linux's.
func addChannel(t *testing.T, p *daemontest.Process, maxIU uint32) (*srpclient.Channel, error) {
	login := srpclient.LinuxLogin(srp.PortID{15: 2}, srp.PortID{7: 1, 15: 1})
	login.AddChannel, login.MaxIU = true, max(login.MaxIU, maxIU)
	channel, err := srpclient.Dial(t.Context(), iwarp.Provider{}, verbs.Addr{IP: p.Addr}, login)
	if err == nil {
		t.Cleanup(func() { _ = channel.Close() })
	}
	return channel, err
}

func wantRejection(t *testing.T, p *daemontest.Process, maxIU uint32, want srp.RejectReason) string {
	_, err := addChannel(t, p, maxIU)
	if rejected, ok := errors.AsType[*srpclient.RejectedError](err); !ok || rejected.Reason != want {
		t.Fatalf("want the reason %#x, got %v", uint32(want), err)
	}
	return err.Error()
}

func openChannels(count int, reason srp.RejectReason) func(*testing.T, *daemontest.Process) func() string {
	return func(t *testing.T, p *daemontest.Process) func() string {
		for range count {
			_, err := addChannel(t, p, 0)
			must(t, err)
		}
		return func() string { return wantRejection(t, p, 0, reason) }
	}
}

func askForLargestRequests(t *testing.T, p *daemontest.Process) func() string {
	_, err := addChannel(t, p, 65<<10)
	must(t, err)
	return func() string { return wantRejection(t, p, 65<<10+1, srp.RejectIUTooLarge) }
}

// A peer is a channel and the memory that its commands name.
type peer struct {
	*srpclient.Channel
	memory srp.Descriptor
}

func newPeer(t *testing.T, p *daemontest.Process, memory []byte) peer {
	channel, err := addChannel(t, p, 0)
	must(t, err)
	exposed, err := channel.Expose(memory)
	must(t, err)
	return peer{channel, exposed}
}

func (r peer) direct(length int) srp.Buffer {
	d := r.memory
	d.Len = uint32(length)
	return srp.Buffer{Format: srp.FormatDirect, Length: d.Len, Inline: d.Append(nil)}
}

// await returns the outcome of the only command in flight.
func (r peer) await() error {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		responses, err := r.Exchange(deadline)
		switch {
		case err != nil:
			return err
		case len(responses) == 0:
		case wire.Status(responses[0].Status) == wire.Good:
			return nil
		default:
			sense, _ := wire.ParseSense(responses[0].Sense) // BUSY has none
			return fmt.Errorf("%v, %v", wire.Status(responses[0].Status), sense)
		}
	}
	return errors.New("the target did not answer")
}

func (r peer) read(into srp.Buffer) error {
	r.Command(&srp.Command{CDB: daemontest.BlockCDB(wire.Read16, 0, int(into.Length)), In: into})
	return r.await()
}

// startWrite sends a write whose data the target cannot fetch until await.
func (r peer) startWrite(t *testing.T, tag uint64) {
	r.Command(&srp.Command{
		Tag: tag, LUN: wire.EncodeLUN(uint16(tag % 8)), CDB: daemontest.BlockCDB(wire.Write16, 0, scsi.MaxTransfer), Out: r.direct(scsi.MaxTransfer),
	})
	must(t, r.Flush())
}

func readTheMost(t *testing.T, p *daemontest.Process) func() string {
	r := newPeer(t, p, make([]byte, scsi.MaxTransfer+512))
	must(t, r.read(r.direct(scsi.MaxTransfer)))
	return func() string { return fmt.Sprint(r.read(r.direct(scsi.MaxTransfer + 512))) }
}

func useLongestTable(t *testing.T, p *daemontest.Process) func() string {
	r := newPeer(t, p, make([]byte, 512))
	read := func(descriptors int) error {
		var table []byte
		for range descriptors {
			table = r.memory.Append(table)
		}
		exposed, err := r.Expose(table)
		must(t, err)
		return r.read(srp.Buffer{Format: srp.FormatIndirect, Length: uint32(descriptors * 512), Table: exposed})
	}
	must(t, read(8192))
	return func() string {
		if read(8193) == nil {
			t.Error("a longer table was used")
		}
		return ""
	}
}

// withholdData starts 2 GiB of writes. Those past the limit wait.
func withholdData(t *testing.T, p *daemontest.Process) func() string {
	r := newPeer(t, p, make([]byte, scsi.MaxTransfer))
	return func() string {
		for tag := range uint64(128) {
			r.startWrite(t, tag)
		}
		p.Eventually("every command to be taken", func() bool {
			var channel struct{ number, credits, commands int }
			var address string
			_, _ = fmt.Sscan(p.State("sessions/1/channels"), &channel.number, &address, &channel.credits, &channel.commands)
			return channel.commands == 128 && p.Metric("buffer_bytes") >= scsi.BufferLimit
		})
		return fmt.Sprintf("%d MiB of buffers", p.Metric("buffer_bytes")>>20)
	}
}

// withholdDataOnMany starts 1.5 GiB of writes, each on a channel of its own.
func withholdDataOnMany(t *testing.T, p *daemontest.Process) func() string {
	memory := make([]byte, scsi.MaxTransfer)
	for tag := range uint64(96) {
		newPeer(t, p, memory).startWrite(t, tag)
	}
	r := newPeer(t, p, memory)
	return func() string {
		r.startWrite(t, 96)
		if err := r.await(); !strings.HasPrefix(fmt.Sprint(err), wire.Busy.String()) {
			t.Errorf("one more write ended in %v", err)
		}
		return ""
	}
}
