package scsi_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

func TestGeometryIsReported(t *testing.T) {
	h := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(1<<20), scsi.UnitConfig{Unmap: true, UnmapLeavesData: true, Geometry: store.Geometry{
		PhysicalBlock: 4096, AlignmentOffset: 3584, MinimumIO: 8192, OptimalIO: 1 << 20, DiscardGranularity: 65536, DiscardAlignment: 1024,
	}})})
	for cdb, want := range map[string]string{
		"9e 10 0000000000000000 00000010": "00000000000007ff 00000200 00 03 8007",
		"12 01 b0 0024":                   "00 b0 003c 00 ff 0010 00008000 00000800 00008000 00100000 00000100 00000080 80000002",
	} {
		if got := expect(h, wire.Good, cdb, nil); !bytes.Equal(got, unhex(t, want)) {
			t.Errorf("%s:\n got %x\nwant %s", cdb, got, want)
		}
	}
}

func TestACopyOfHolesLeavesHoles(t *testing.T) {
	const size, dataAt = 1 << 20, 64 << 10
	source, target := openRAM(t, size), openRAM(t, size)
	h := newHost(t,
		scsi.LUN{Unit: newUnit(t, source, scsi.UnitConfig{NAA: naaOne})},
		scsi.LUN{Number: 1, Unit: newUnit(t, target, scsi.UnitConfig{NAA: naaTwo, Unmap: true})})
	expect(h, wire.Good, fmt.Sprintf("2a 00 %08x 00 0001", dataAt/512), block)
	h.run(1, "41 00 00000000 00 0800", otherBlock)
	cdb, list := copyCommand(t, naaOne, naaTwo, 0, 0, size/512)
	expect(h, wire.Good, cdb, list)
	if got := h.run(1, "28 00 00000000 00 0800", nil).data; !bytes.Equal(got, slices.Concat(make([]byte, dataAt), block, make([]byte, size-dataAt-512))) {
		t.Error("the copy differs")
	}
	for offset, want := range map[int64]int64{0: dataAt, 2 * dataAt: size - 2*dataAt} {
		if length, allocated, _ := target.Extent(offset); allocated || length != want {
			t.Errorf("at %d: %d bytes, allocated %v", offset, length, allocated)
		}
	}
}

func TestReserve10AndWhoMayReserve(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	holder, other := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit}), newHostAt(t, "iqn.b", 1, scsi.LUN{Unit: unit})
	reader := newHostAt(t, "iqn.c", 1, scsi.LUN{Unit: unit, ReadOnly: true})
	expect(reader, wire.WriteProtected, "16", nil)
	expect(reader, wire.WriteProtected, "56", nil)
	expect(holder, wire.InvalidFieldInCDB, "56 10", nil) // for a third party
	expect(holder, wire.Good, "56", nil)
	expect(other, wire.Good, "57", nil)
	expect(other, wire.ReservationConflict, writeBlock, block)
	expect(holder, wire.Good, "57", nil)
	expect(other, wire.Good, writeBlock, block)
}

func TestARegistrationForAllPorts(t *testing.T) {
	const allPorts, writeRegistrantsOnly = 0x04, 5
	ports := []scsi.Port{{Protocol: scsi.ISCSI, RelativeID: 1, Name: "one"}, {Protocol: scsi.ISCSI, RelativeID: 2, Name: "two"}}
	lun := scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{Ports: ports})}
	me := scsi.Initiator{Name: "iqn.a"}
	first, second, stranger := newHostThrough(t, me, ports[0], lun), newHostThrough(t, me, ports[1], lun), newHostThrough(t, scsi.Initiator{Name: "iqn.b"}, ports[1], lun)
	everywhere := func(key, newKey byte) (string, []byte) {
		cdb, list := reserveOut(register, 0, key, newKey)
		list[20] = allPorts
		return cdb, list
	}
	wantKeys := func(generation, count int) {
		t.Helper()
		want := fmt.Sprintf("%08x %08x", generation, 8*count) + strings.Repeat("0000000000000007", count)
		if got := expect(stranger, wire.Good, readKeys, nil); !bytes.Equal(got, unhex(t, want)) {
			t.Fatalf("the keys are %x, want %s", got, want)
		}
	}
	cdb, list := everywhere(0, 7)
	expect(first, wire.Good, cdb, list)
	wantKeys(1, 2)
	expectOut(first, wire.Good, reserve, writeRegistrantsOnly, 7, 0)
	expect(second, wire.Good, writeBlock, block)
	expect(stranger, wire.ReservationConflict, writeBlock, block)

	expectOut(second, wire.Good, register, 0, 7, 0)
	cdb, list = everywhere(7, 9) // It is the wrong key at the second port now, so nothing changes.
	expect(first, wire.ReservationConflict, cdb, list)
	wantKeys(2, 1)
}

func TestAStallIsSeenWhileOtherCallsComeAndGo(t *testing.T) {
	s := storetest.New(4096)
	unit := newUnit(t, s, scsi.UnitConfig{})
	h := newHost(t, scsi.LUN{Unit: unit})
	hold := s.HoldWrite(t)
	write := h.start(0, writeBlock, block)
	hold.Await(t)
	for second := 1; second <= 7; second++ {
		if expect(h, wire.Good, readBlock, nil); unit.Stalled() != (second >= 5) {
			t.Fatalf("wrong after %d seconds", second)
		}
	}
	hold.Release()
	if h.await(write); unit.Stalled() {
		t.Error("it is still stalled")
	}
}
