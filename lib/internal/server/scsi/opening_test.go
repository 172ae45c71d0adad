package scsi_test

import (
	"bytes"
	"testing"
	"time"

	"rdmastor/internal/server/scsi"
	wire "rdmastor/pdu/scsi"
)

const standardInquiryCDB, reportLUNsCDB, testUnitReadyCDB = "12 000000 24 00", "a0 0000000000 00000100 0000", "00 00000000 00"

func TestOpeningLUNAnswersBusyAndIsListed(t *testing.T) {
	h := newHost(t, scsi.LUN{OpenStartTime: time.Now()}, scsi.LUN{Number: 1, Unit: newUnit(t, openRAM(t, 4096), scsi.UnitConfig{})})
	for _, cdb := range []string{standardInquiryCDB, "12 01 83 00ff 00", testUnitReadyCDB, "03 000000 12 00", "28 00 00000000 00 0001 00"} {
		expect(h, wire.Busy, cdb, nil)
	}
	expect(h, wire.Busy, "2a 00 00000000 00 0001 00", make([]byte, 512))
	expected := unhex(t, "00000010 00000000  0000000000000000 0001000000000000")
	if list := expect(h, wire.Good, reportLUNsCDB, nil); !bytes.Equal(list, expected) {
		t.Errorf("REPORT LUNS returned %x, expected %x", list, expected)
	}
	h.remap()
	expect(h, wire.LUNNotSupported, testUnitReadyCDB, nil)
}

func TestOpenedLUNIsAnnouncedOnlyIfAScanMayHaveSkippedIt(t *testing.T) {
	for name, test := range map[string]struct {
		cdb            string
		age            time.Duration
		expectedChange bool
	}{
		"no inquiry": {testUnitReadyCDB, 0, false},
		"inquiry":    {standardInquiryCDB, 0, true},
		"timeout":    {testUnitReadyCDB, scsi.OpenTimeout, true},
	} {
		t.Run(name, func(t *testing.T) {
			unit := newUnit(t, openRAM(t, 4096), scsi.UnitConfig{})
			h := newHost(t, scsi.LUN{OpenStartTime: time.Now().Add(-test.age)})
			expect(h, wire.Busy, test.cdb, nil)
			if isChanged, _ := h.nexus.Remap([]scsi.LUN{{Unit: unit}}); isChanged != test.expectedChange {
				t.Fatalf("Remap returned listChanged = %v", isChanged)
			} else if isChanged {
				expect(h, wire.LUNsChanged, testUnitReadyCDB, nil)
			}
			expect(h, wire.Good, testUnitReadyCDB, nil)
		})
	}
}

func TestScanSkipsAnOpeningLUNAfterTheTimeout(t *testing.T) {
	overdue := scsi.LUN{OpenStartTime: time.Now().Add(-scsi.OpenTimeout)}
	expect(newHost(t, overdue), wire.Busy, standardInquiryCDB, nil) // There is no other LUN to find.

	h := newHost(t, overdue, scsi.LUN{Number: 1, Unit: newUnit(t, openRAM(t, 4096), scsi.UnitConfig{})})
	if data := expect(h, wire.Good, standardInquiryCDB, nil); len(data) != 36 || data[0] != 0x3f {
		t.Errorf("INQUIRY returned %x, expected 36 bytes with peripheral qualifier 001b", data)
	}
	expect(h, wire.Busy, "28 00 00000000 00 0001 00", nil)
}
