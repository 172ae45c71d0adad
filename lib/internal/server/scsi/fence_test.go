package scsi_test

import (
	"testing"
	"time"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const registerAnyway = 6

func TestAReadOnlyHostCannotFenceOthers(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	reader := newHost(t, scsi.LUN{Unit: unit, ReadOnly: true})
	expectOut(reader, wire.WriteProtected, registerAnyway, 0, 0, 1)
	expect(reader, wire.Good, readKeys, nil)
}

func TestARegistrationCoversOneSession(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	a, _, _ := cluster(t, unit)
	expectOut(a, wire.Good, reserve, 5, 1, 0)
	expect(newSession(t, scsi.Initiator{Name: "iqn.a", ISID: [6]byte{5: 2}}, 1, scsi.LUN{Unit: unit}), wire.ReservationConflict, writeBlock, block)
}

func TestAVictimsWaitingCommandDoesNotRegisterItAgain(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	a, b, _ := cluster(t, unit)
	expectOut(a, wire.Good, reserve, 5, 1, 0)
	letGo := unit.HoldReservations()
	cdb, list := reserveOut(preemptAndAbort, 5, 2, 1)
	fence := b.start(0, cdb, list)
	// The pauses only make the dangerous order likely; every order must pass.
	time.Sleep(10 * time.Millisecond)
	cdb, list = reserveOut(registerAnyway, 0, 0, 1)
	again := a.start(0, cdb, list)
	time.Sleep(10 * time.Millisecond)
	letGo()
	if a.await(again); b.await(fence).status != wire.Good {
		t.Fatalf("the fence gave %v", fence.status)
	}
	expect(a, wire.RegistrationsPreempted, ready, nil)
	expect(a, wire.ReservationConflict, writeBlock, block)
}

func TestACommandWhoseDataComesAfterTheFenceIsRefused(t *testing.T) {
	for cdb, out := range map[string][]byte{
		writeBlock:                block,
		"2f 02 00000000 00 0001":  make([]byte, 512),
		modeSelect:                controlPage(t, "08"),
		"a4 0a 00000000 00000008": unhex(t, "00000000 02 00 0000"),
	} {
		groups := []scsi.PortGroup{{Explicit: true, Ports: []uint16{1}}}
		a, b, _ := cluster(t, newUnit(t, storetest.New(4096), scsi.UnitConfig{Groups: groups}))
		deliver := a.startLate(cdb, out)
		expectOut(b, wire.Good, reserve, 3, 2, 0)
		if status := deliver().status; status != wire.ReservationConflict {
			t.Errorf("%s gave %v", cdb, status)
		}
		expect(b, wire.Good, writeBlock, block)
	}
}

func TestTheTwoKindsOfReservationNeverCoexist(t *testing.T) {
	lun := scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})}
	a, b := newHostAt(t, "iqn.a", 1, lun), newHostAt(t, "iqn.b", 1, lun)
	deliver := b.startLate(reserveOut(register, 0, 0, 2))
	expect(a, wire.Good, "16", nil)
	if status := deliver().status; status != wire.ReservationConflict {
		t.Errorf("registering gave %v", status)
	}
	expect(a, wire.Good, "17", nil)
	expect(b, wire.Good, writeBlock, block)
}

func TestReserve6LastsWhileAnyLUNLeadsToTheDisk(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	a, b := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit}), newHostAt(t, "iqn.b", 1, scsi.LUN{Unit: unit})
	expect(a, wire.Good, "16", nil)
	a.nexus.Remap([]scsi.LUN{{Number: 1, Unit: unit}})
	expect(b, wire.ReservationConflict, writeBlock, block)
	a.nexus.Remap(nil)
	expect(b, wire.Good, writeBlock, block)
}

func TestOnlyTheHoldersReleaseNeedsAType(t *testing.T) {
	a, b, _ := cluster(t, newUnit(t, storetest.New(4096), scsi.UnitConfig{}))
	expectOut(a, wire.Good, reserve, 1, 1, 0)
	expectOut(b, wire.Good, release, 0, 2, 0)
	expectOut(a, wire.InvalidRelease, release, 0, 1, 0)
	expect(b, wire.ReservationConflict, writeBlock, block)
}

func TestSwitchingReservationsOffLocksNobodyOutForEver(t *testing.T) {
	unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
	a, b, _ := cluster(t, unit)
	expectOut(a, wire.Good, reserve, 1, 1, 0)
	unit.Reconfigure(scsi.UnitConfig{NoReservations: true})
	expect(b, wire.Good, writeBlock, block)
	unit.Reconfigure(scsi.UnitConfig{})
	expect(b, wire.ReservationConflict, writeBlock, block)
}
