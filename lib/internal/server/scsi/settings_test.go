package scsi_test

import (
	"bytes"
	"sync/atomic"
	"syscall"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const modeSelect = "15 10 0000 10"

func controlPage(t testing.TB, swp string) []byte {
	return unhex(t, "00000000 0a 0a 22 10"+swp+"40 0000 ffff 0000")
}

func TestProtectingAgainRepeatsAFailedFlush(t *testing.T) {
	s := storetest.New(4096)
	h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{WriteBack: true})})
	s.Fail(syscall.EIO)
	expect(h, wire.CommunicationFailure, modeSelect, controlPage(t, "08"))
	expect(h, wire.CommunicationFailure, modeSelect, controlPage(t, "08"))
}

func TestAReloadKeepsTheStatesThatItDoesNotChange(t *testing.T) {
	grouped := func(state scsi.AccessState, ports ...uint16) scsi.UnitConfig {
		return scsi.UnitConfig{Groups: []scsi.PortGroup{{State: state, Explicit: true, Ports: ports}}}
	}
	unit := newUnit(t, storetest.New(4096), grouped(scsi.ActiveOptimized, 1))
	h := newHost(t, scsi.LUN{Unit: unit})
	expect(h, wire.Good, "a4 0a 00000000 00000008", unhex(t, "00000000 02 00 0000"))
	unit.Reconfigure(grouped(scsi.ActiveOptimized, 1, 2))
	expect(h, wire.AccessStateChanged, ready, nil)
	expect(h, wire.PortInStandby, writeBlock, block)
	unit.Reconfigure(grouped(scsi.ActiveNonOptimized, 1, 2))
	expect(h, wire.AccessStateChanged, ready, nil)
	expect(h, wire.Good, writeBlock, block)
}

func TestANewPortWaitsForItsGroup(t *testing.T) {
	groups := []scsi.PortGroup{{Ports: []uint16{1}}, {ID: 1, State: scsi.ActiveNonOptimized, Ports: []uint16{2}}}
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{Groups: groups[:1]})
	h := newHostAt(t, "iqn.h", 2, scsi.LUN{Unit: unit})
	expect(h, wire.Busy, writeBlock, block)
	unit.Reconfigure(scsi.UnitConfig{Groups: groups})
	expect(h, wire.AccessStateChanged, writeBlock, block)
	expect(h, wire.Good, writeBlock, block)
}

func TestAnotherDiskUnderTheSameNumberIsAnnounced(t *testing.T) {
	h := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})})
	h.nexus.Remap([]scsi.LUN{{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})}})
	expect(h, wire.Good, "a0 00 00 000000 00001000", nil)
	expect(h, wire.InquiryDataChanged, writeBlock, block)
}

func TestSoftwareWriteProtection(t *testing.T) {
	s := storetest.New(4096)
	unit := newUnit(t, s, scsi.UnitConfig{WriteBack: true})
	a, b, reader := newHost(t, scsi.LUN{Unit: unit}), newHost(t, scsi.LUN{Unit: unit}), newHost(t, scsi.LUN{Unit: unit, ReadOnly: true})
	expect(reader, wire.WriteProtected, modeSelect, controlPage(t, "08"))
	expect(a, wire.InvalidFieldInParameters, modeSelect, controlPage(t, "18"))
	expect(a, wire.Good, writeBlock, block)
	if expect(a, wire.Good, modeSelect, controlPage(t, "08")); !bytes.Equal(s.Durable(0, 512), block) {
		t.Error("protecting the disk did not flush it")
	}
	expect(b, wire.ModeParametersChanged, ready, nil)
	expect(b, wire.SoftwareWriteProtected, writeBlock, block)
	expect(b, wire.Good, modeSelect, controlPage(t, "00"))
	expect(b, wire.Good, writeBlock, block)
}

func TestPortGroups(t *testing.T) {
	lun := scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{Groups: []scsi.PortGroup{
		{ID: 0, Implicit: true, Ports: []uint16{1}},
		{ID: 7, State: scsi.Standby, Preferred: true, Explicit: true, Ports: []uint16{2, 3}},
	}})}
	active, standby := newHostAt(t, "iqn.h", 1, lun), newHostAt(t, "iqn.h", 2, lun)
	expect(active, wire.Good, readBlock, nil)
	expect(standby, wire.PortInStandby, readBlock, nil)
	want := unhex(t, "0000001c 00 cf 0000 00000001 00000001 82 cf 0007 00000002 00000002 00000003")
	if got := expect(standby, wire.Good, "a3 0a 00000000 00001000", nil); !bytes.Equal(got, want) {
		t.Errorf("the groups are %x", got)
	}
	if got := expect(standby, wire.Good, "12 01 83 00ff", nil); !bytes.Contains(got, unhex(t, "51 95 00 04 00000007")) {
		t.Errorf("the identification page is %x", got)
	}
	expect(standby, wire.InvalidFieldInParameters, "a4 0a 00000000 00000008", unhex(t, "00000000 02 00 0000"))
	expect(standby, wire.Good, "a4 0a 00000000 00000008", unhex(t, "00000000 00 00 0007"))
	expect(standby, wire.Good, readBlock, nil)
	expect(active, wire.AccessStateChanged, readBlock, nil)
}

type growing struct {
	*storetest.Store
	size atomic.Int64
}

func (g *growing) Size() int64 { return g.size.Load() }

func TestGrowing(t *testing.T) {
	s := &growing{Store: storetest.New(4096)}
	s.size.Store(512)
	unit := newUnit(t, s, scsi.UnitConfig{})
	h := newHost(t, scsi.LUN{Unit: unit})
	unit.Reconfigure(scsi.UnitConfig{})
	expect(h, wire.LBAOutOfRange, "28 00 00000001 00 0001", nil)
	s.size.Store(4096)
	unit.Reconfigure(scsi.UnitConfig{})
	expect(h, wire.CapacityChanged, ready, nil)
	expect(h, wire.Good, "28 00 00000001 00 0001", nil)
}

func TestRemapping(t *testing.T) {
	s := storetest.New(4096)
	kept, dropped := newUnit(t, storetest.New(4096), scsi.UnitConfig{}), newUnit(t, s, scsi.UnitConfig{})
	luns := []scsi.LUN{{Unit: kept}, {Number: 1, Unit: dropped}}
	h := newHost(t, luns...)
	if changed, _ := h.nexus.Remap(luns); changed {
		t.Error("the same list counted as a change")
	}
	expect(h, wire.Good, ready, nil)

	hold := s.HoldWrite(t)
	inStore := h.start(1, writeBlock, block)
	hold.Await(t)
	queued := h.start(1, writeBlock, make([]byte, 512))
	changed, released := h.nexus.Remap([]scsi.LUN{{Unit: kept, ReadOnly: true}})
	expect(h, wire.LUNsChanged, ready, nil)
	expect(h, wire.ModeParametersChanged, ready, nil)
	expect(h, wire.WriteProtected, writeBlock, block)
	select {
	case <-released:
		t.Fatal("released while a write was in the store")
	default:
	}
	hold.Release()
	if !changed || h.await(inStore).status != wire.Good || h.await(queued).sense.Code != wire.LUNNotSupported {
		t.Errorf("changed is %v; the writes gave %v and %v", changed, inStore.status, queued.sense)
	}
	h.run(0, ready, nil)
	<-released
}
