package scsi_test

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// An image is the state that gateways share, with changes that reach them all at once.
type image struct {
	mu       sync.Mutex
	state    []byte
	gateways []*sharedStore
}

type sharedStore struct {
	*storetest.Store
	image        *image
	id           uint64
	follow       func(gateway.Update, bool)
	refusal      error
	acquisitions chan error
}

func (i *image) unit(t *testing.T) (*scsi.Unit, *sharedStore) {
	s := &sharedStore{Store: storetest.New(4096), image: i, id: uint64(len(i.gateways) + 1), acquisitions: make(chan error, 1)}
	i.gateways = append(i.gateways, s)
	return newUnit(t, s, scsi.UnitConfig{Gateway: true}), s
}

func (s *sharedStore) update(event []byte) gateway.Update {
	return gateway.Update{Self: s.id, Users: []uint64{1, 2}, Number: int(s.id), Gateways: []int{1, 2}, State: s.image.state, Event: event}
}

func (s *sharedStore) Admit(*gateway.Ticket, *gateway.Connection, string, int64, int64) error {
	return s.refusal
}
func (s *sharedStore) Acquire(*gateway.Connection, string) error { return <-s.acquisitions }
func (*sharedStore) Fault() error                                { return nil }
func (*sharedStore) CompareAndWrite([]byte, int64) (int, error)  { return -1, errors.ErrUnsupported }

func (s *sharedStore) Follow(f func(gateway.Update, bool)) {
	s.follow = f
	f(s.update(nil), false)
}

func (s *sharedStore) Change(edit func(gateway.Update) (state, event []byte)) error {
	s.image.mu.Lock()
	defer s.image.mu.Unlock()
	edit(s.update(nil)) // as when a compare-and-set is lost
	if state, event := edit(s.update(nil)); state != nil {
		s.image.state = state
		for _, g := range s.image.gateways {
			g.follow(g.update(event), false)
		}
	}
	return nil
}

// firstSharedState is of version 1, and every later release must read it.
const firstSharedState = `{"registrations":[{"key":"1","initiator":"iqn.a","isid":"000000000001","port":"iqn.a,t,0x0001",` +
	`"relative_port":257,"protocol":5,"holder":true}],"type":5,"generation":7,"aptpl":true,` +
	`"reserve6":{"initiator":"iqn.c","port":"p","relative_port":769,"protocol":4,"member":3,"serial":9}}`

func TestAFenceInCephHoldsAtANewGateway(t *testing.T) {
	unit, _ := (&image{state: []byte(firstSharedState)}).unit(t)
	a, b := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit}), newHostAt(t, "iqn.b", 1, scsi.LUN{Unit: unit})
	expect(a, wire.Good, writeBlock, block) // The RESERVE(6) has ended with its gateway.
	expect(b, wire.ReservationConflict, writeBlock, block)
	if keys := expect(b, wire.Good, readKeys, nil); string(keys) != string(unhex(t, "00000007 00000008 0000000000000001")) {
		t.Errorf("the keys are %x", keys)
	}
}

func TestDamagedReservationsInCephAdmitNobodyUntilCleared(t *testing.T) {
	unit, _ := (&image{state: []byte(`{"type":5}`)}).unit(t)
	h := newHost(t, scsi.LUN{Unit: unit})
	expect(h, wire.CommunicationFailure, writeBlock, block)
	if err := unit.ClearReservations(); err != nil {
		t.Fatal(err)
	}
	expect(h, wire.Good, writeBlock, block)
}

func TestResetsAndAbortsReachTheOtherGateway(t *testing.T) {
	shared := &image{}
	first, _ := shared.unit(t)
	second, _ := shared.unit(t)
	a, b := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: first}), newHostAt(t, "iqn.b", 2, scsi.LUN{Unit: second})
	expect(b, wire.Good, "16", nil)
	expect(a, wire.ReservationConflict, writeBlock, block)
	a.await(a.reset(0))
	expect(a, wire.DeviceResetOccurred, ready, nil)
	expect(b, wire.DeviceResetOccurred, ready, nil)
	expect(a, wire.Good, writeBlock, block)

	expectOut(a, wire.Good, registerAnyway, 0, 0, 1)
	expectOut(b, wire.Good, registerAnyway, 0, 0, 2)
	deliver := b.startLate(writeBlock, block)
	expectOut(a, wire.Good, preemptAndAbort, 5, 1, 2)
	if late := deliver(); late.status != wire.TaskAborted {
		t.Errorf("the victim's write has ended in %v", late.status)
	}
	expect(b, wire.RegistrationsPreempted, ready, nil)
}

func TestWriteWaitsForOwnershipAndThenConfirmation(t *testing.T) {
	unit, s := (&image{}).unit(t)
	h := newHost(t, scsi.LUN{Unit: unit})
	s.refusal = gateway.ErrNotOwner
	held := h.start(0, writeBlock, block)
	expect(h, wire.Good, "28 00 00000000 00 0001", nil)
	if held.done || h.queue.NeedsConfirmation() {
		t.Fatal("expected the write to wait, with no ping before the acquisition has ended")
	}
	s.refusal = gateway.ErrUnconfirmed
	for s.acquisitions <- nil; !h.queue.NeedsConfirmation() && !held.done; {
		h.queue.Poll()
	}
	s.refusal = nil
	if h.queue.Confirm(gateway.NewStamp()); h.await(held).status != wire.Good || string(s.Bytes(0, len(block))) != string(block) {
		t.Errorf("after the confirmation the write ended in %v, expected GOOD and the data stored", held.status)
	}
}

func TestRefusedWritesNeverLand(t *testing.T) {
	unit, s := (&image{}).unit(t)
	h := newHost(t, scsi.LUN{Unit: unit})
	s.refusal = gateway.ErrUnconfirmed
	expect(h, wire.Busy, writeBlock, block)
	expect(h, wire.Busy, "41 00 00000000 00 0001", block)
	aborted := h.start(0, writeBlock, block)
	h.await(h.abortAll())
	s.refusal = nil
	if h.queue.Confirm(gateway.NewStamp()); aborted.done {
		t.Errorf("the aborted write has ended in %v", aborted.status)
	}
	s.refusal = gateway.ErrNotOwner
	s.acquisitions <- syscall.ENOSPC
	expect(h, wire.SpaceAllocationFailed, writeBlock, block)
	s.refusal = gateway.ErrCutOff
	expect(h, wire.CommunicationFailure, writeBlock, block)
	if string(s.Bytes(0, len(block))) == string(block) {
		t.Error("a write that was refused has landed")
	}
}

func TestALUASteersEachHostToOneGateway(t *testing.T) {
	const reportGroups, preferredAndOptimized, nonOptimized = "a3 0a 00000000 00000100 0000", 0x80, 0x01
	shared := &image{}
	first, firstStore := shared.unit(t)
	second, _ := shared.unit(t)
	// getStates returns those of gateway 1 and 2, as gateway number reports them.
	getStates := func(h *host, number int) [2]byte {
		data := expect(h, wire.Good, reportGroups, nil)
		return [2]byte{data[4], data[4+8+4*(2-number)]}
	}
	hostCounts := map[[2]byte]int{}
	for i := range 32 {
		name := fmt.Sprint("iqn.host", i)
		states := getStates(newHostAt(t, name, 1, scsi.LUN{Unit: first}), 1)
		if other := getStates(newHostAt(t, name, 2, scsi.LUN{Unit: second}), 2); other != states {
			t.Errorf("gateway 1 reports %x to %s, and gateway 2 %x", states, name, other)
		}
		hostCounts[states]++
	}
	if len(hostCounts) != 2 || min(hostCounts[[2]byte{preferredAndOptimized, nonOptimized}], hostCounts[[2]byte{nonOptimized, preferredAndOptimized}]) < 8 {
		t.Errorf("the host counts by states are %v, expected at least 8 at each gateway", hostCounts)
	}

	h := newHostAt(t, "iqn.moved", 1, scsi.LUN{Unit: first})
	for owner := 1; owner <= 2; owner++ {
		update := firstStore.update(nil)
		update.Owners = map[string]int{gateway.DeriveHostKey("iqn.moved"): owner}
		firstStore.follow(update, false)
		if states := getStates(h, 1); states[owner-1]&0x0f != 0 || states[2-owner]&0x0f != nonOptimized {
			t.Errorf("with the owner %d the states are %x", owner, states)
		}
	}
}
