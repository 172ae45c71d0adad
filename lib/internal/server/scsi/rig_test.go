package scsi_test

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A host is one connection of one initiator, with no transport in between.
type host struct {
	*testing.T
	nexus    *scsi.Nexus
	queue    *scsi.Queue
	woken    chan struct{}
	outcomes []*outcome // by tag
	answered []*scsi.Task
}

type outcome struct {
	done   bool
	status wire.Status
	sense  wire.Sense
	data   []byte
}

func newUnit(t *testing.T, s store.Store, config scsi.UnitConfig) *scsi.Unit {
	unit := scsi.NewUnit(s, config)
	t.Cleanup(func() {
		if err := unit.Close(); err != nil {
			t.Error(err)
		}
	})
	return unit
}

func newHost(t *testing.T, luns ...scsi.LUN) *host { return newHostAt(t, "iqn.h", 1, luns...) }

func newHostAt(t *testing.T, name string, relativePort uint16, luns ...scsi.LUN) *host {
	return newSession(t, scsi.Initiator{Name: name, ISID: [6]byte{5: 1}}, relativePort, luns...)
}

func newSession(t *testing.T, initiator scsi.Initiator, relativePort uint16, luns ...scsi.LUN) *host {
	return newHostThrough(t, initiator, scsi.Port{Protocol: scsi.ISCSI, RelativeID: relativePort, Name: "iqn.a,t,0x0001", Target: "iqn.a"}, luns...)
}

func newHostThrough(t *testing.T, initiator scsi.Initiator, port scsi.Port, luns ...scsi.LUN) *host {
	h := &host{T: t, woken: make(chan struct{}, 1)}
	h.nexus = scsi.NewNexus(initiator, port, luns)
	h.queue = h.nexus.NewQueue(h, scsi.QueueConfig{Window: 256})
	t.Cleanup(func() {
		h.queue.Stop()
		h.nexus.Close()
		h.queue.Close()
	})
	return h
}

// addChannel opens another connection of h's nexus. With borrow, reads from a
// RAM disk are answered with the disk's own memory.
func (h *host) addChannel(borrow bool) *host {
	other := &host{T: h.T, nexus: h.nexus, woken: make(chan struct{}, 1)}
	other.queue = h.nexus.NewQueue(other, scsi.QueueConfig{Window: 256, Borrow: borrow})
	h.Cleanup(func() {
		other.queue.Stop()
		other.queue.Close()
	})
	return other
}

func (h *host) Fetch(*scsi.Task)        { h.Error("data that came with the command was asked for") }
func (h *host) Abandon(*scsi.Task) bool { return true }
func (h *host) Congested() bool         { return false }

func (h *host) Wake() {
	select {
	case h.woken <- struct{}{}:
	default:
	}
}

func (h *host) Reply(t *scsi.Task) {
	o := h.outcomes[t.Tag]
	o.done, o.status, o.data = true, t.Status(), append([]byte(nil), t.Data()...)
	if t.Status() == wire.CheckCondition {
		o.sense = t.Sense()
	}
	h.answered = append(h.answered, t)
}

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// start submits a CDB, given in hex, with data-out or else with room for data-in.
func (h *host) start(lun uint16, cdb string, out []byte) *outcome {
	h.Helper()
	return h.submit(h.prepare(lun, cdb, out))
}

func (h *host) prepare(lun uint16, cdb string, out []byte) *scsi.Task {
	h.Helper()
	t, err := h.queue.NewTask()
	if err != nil {
		h.Fatal(err)
	}
	t.Request = scsi.Request{Tag: uint64(len(h.outcomes)), LUN: wire.EncodeLUN(lun), Direction: scsi.In, Expected: scsi.MaxTransfer}
	if out != nil {
		t.Direction, t.Expected, t.Immediate = scsi.Out, uint32(len(out)), out
	}
	copy(t.CDB[:], unhex(h.T, cdb))
	return t
}

// startLate submits a command whose data-out comes only with a call of deliver.
func (h *host) startLate(cdb string, out []byte) (deliver func() *outcome) {
	t := h.prepare(0, cdb, out)
	t.Immediate, t.Unsolicited = nil, len(out)
	o := h.submit(t)
	return func() *outcome {
		t.Place(out)
		h.queue.Received(t)
		return h.await(o)
	}
}

func (h *host) submit(t *scsi.Task) *outcome {
	h.outcomes = append(h.outcomes, &outcome{})
	h.queue.Submit(t)
	return h.outcomes[len(h.outcomes)-1]
}

// sendReplies says that the replies so far have left.
func (h *host) sendReplies() {
	for _, t := range h.answered {
		h.queue.Release(t)
	}
	h.answered = nil
}

// abortAll aborts the nexus's tasks. The outcome is done when that is answered.
func (h *host) abortAll() *outcome {
	o := &outcome{}
	h.queue.Abort(func(*scsi.Task) bool { return true }, func() { o.done = true })
	return o
}

// reset resets a LUN. The outcome is done when that is answered.
func (h *host) reset(lun uint16) *outcome {
	o := &outcome{}
	h.queue.Reset(wire.EncodeLUN(lun), func() { o.done = true })
	return o
}

// disconnect does what a transport does when its connection is lost.
func (h *host) disconnect() { h.queue.Stop() }

// drain waits for the store to return a disconnected host's tasks.
func (h *host) drain() { h.queue.Close() }

// remap changes the LUNs, and returns a check that the old ones are out of use.
func (h *host) remap(luns ...scsi.LUN) (released func() bool) {
	_, done := h.nexus.Remap(luns)
	return func() bool { return isClosed(done) }
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// inBackground runs f on a goroutine of its own, and closes done after it.
func inBackground(f func()) (done <-chan struct{}) {
	c := make(chan struct{})
	go func() {
		defer close(c)
		f()
	}()
	return c
}

// settle returns once nothing more can happen until the test acts, so that what
// has not happened by then never would. It sends no replies, and works only
// inside [synctest.Test].
func settle(hosts ...*host) {
	for woken := true; woken; {
		synctest.Wait()
		woken = false
		for _, h := range hosts {
			select {
			case <-h.woken:
				woken = true
				h.queue.Poll()
			default:
			}
		}
	}
}

func (h *host) await(o *outcome) *outcome {
	h.Helper()
	for {
		h.sendReplies()
		h.queue.Poll()
		if o.done {
			return o
		}
		if len(h.answered) > 0 {
			continue
		}
		select {
		case <-h.woken:
		case <-time.After(storetest.Patience):
			h.Fatal("a command never ended")
		}
	}
}

func (h *host) run(lun uint16, cdb string, out []byte) *outcome {
	h.Helper()
	return h.await(h.start(lun, cdb, out))
}

// expect runs a command that must end in a status or, if that is a sense code,
// in CHECK CONDITION with it.
func expect[Want wire.Status | wire.SenseCode](h *host, want Want, cdb string, out []byte) []byte {
	h.Helper()
	o := h.run(0, cdb, out)
	got := fmt.Sprint(o.status)
	if o.status == wire.CheckCondition {
		got = fmt.Sprint(o.sense.Code)
	}
	if got != fmt.Sprint(want) {
		h.Fatalf("%s gave %s, want %v", cdb, got, want)
	}
	return o.data
}

func openRAM(t *testing.T, size int64) store.Store {
	s, _, err := store.Open(&store.Spec{Kind: store.RAM, Size: size, WWID: rand.Text()})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// onBothKinds runs a test on a store that may block, and on one that cannot.
func onBothKinds(t *testing.T, test func(*testing.T, store.Store)) {
	t.Run("worker", func(t *testing.T) { test(t, storetest.New(4<<20)) })
	t.Run("ram", func(t *testing.T) { test(t, openRAM(t, 4<<20)) })
}
