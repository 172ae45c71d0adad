package scsi_test

import (
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/scsi"
	wire "rdmastor/pdu/scsi"
)

// The commands of Linux and sg3-utils, as the kernel's scsi_dispatch_cmd tracepoints show them.
const (
	shortInquiry, fullInquiry       = "12 00 00 0024 00", "12 00 00 0060 00"
	vpdListHeader, vpdListOldKernel = "12 01 00 0004 00", "12 01 00 00ff 00"
	testUnitReady, readCapacity16   = "00 000000 0000", "9e 10 0000000000000000 00000020 0000"
	readFirstBlock                  = "28 00 00000000 00 0001 00"
)

// newStaleHost returns a host that has reconnected, and knows LUN 0 as another disk.
func newStaleHost(t *testing.T, isKernel bool) *host {
	history, nexus := lunhistory.New(), lunhistory.Nexus{IsKernel: isKernel}
	bind := func(wwid string) *lunhistory.Binding {
		session := history.BeginSession(nexus, lunhistory.Route{}, func(lunhistory.Refusal) {})
		return session.BindLUNs([]lunhistory.Mapping{{Disk: lunhistory.Disk{WWID: wwid}}})[0]
	}
	bind("old").AdmitAccess()
	return newHost(t, scsi.LUN{Unit: newUnit(t, openRAM(t, 1<<20), scsi.UnitConfig{Unmap: true}), Binding: bind("new")})
}

func TestOnlyDiscoveryUnblocksStaleHost(t *testing.T) {
	for _, c := range []struct {
		name                 string
		isKernel, isAdmitted bool
		commands             []string
	}{
		{"scan", true, true, []string{shortInquiry, fullInquiry, vpdListHeader}},
		{"scan by Linux 5.10", true, true, []string{shortInquiry, fullInquiry, vpdListOldKernel}},
		{"scan after a refusal", true, true, []string{readFirstBlock, shortInquiry, shortInquiry, fullInquiry, vpdListHeader}},
		{"reconnect", true, false, nil},
		{"rescan", true, false, []string{vpdListHeader, "12 01 83 0004 00", testUnitReady, readCapacity16}},
		{"rescan by Linux 5.10", true, false, []string{vpdListOldKernel, readCapacity16}},
		{"sg_inq and a rescan", true, false, []string{shortInquiry, fullInquiry, "12 01 00 00fc 00", vpdListHeader, readCapacity16}},
		{"udev and a rescan", true, false, []string{"12 00 00 00fe 00", "12 01 00 00fe 00", vpdListHeader, readCapacity16}},
		{"rescan-scsi-bus.sh", true, false, []string{testUnitReady, shortInquiry, vpdListHeader, readCapacity16}},
		{"QEMU opens", false, true, []string{testUnitReady, "12 00 00 0040 00", "1a 08 3f 00 ff 00", readCapacity16}},
		{"iPXE boots", false, true, []string{testUnitReady, "25 00 00000000 000000 00"}},
		{"libiscsi reconnects", false, false, []string{testUnitReady, fullInquiry, "12 01 80 0103 00"}},
		{"capacity after a refusal", false, false, []string{readFirstBlock, readCapacity16}},
		{"rescan behind QEMU's passthrough", false, false, []string{testUnitReady, vpdListHeader, readCapacity16}},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newStaleHost(t, c.isKernel)
			for _, cdb := range c.commands {
				h.run(0, cdb, nil)
			}
			if c.isAdmitted {
				expect(h, wire.Good, readFirstBlock, nil)
			} else {
				expect(h, wire.LUNNotSupported, readFirstBlock, nil)
				expect(h, wire.LUNNotSupported, testUnitReady, nil)
			}
		})
	}
}

func TestOldInquiryDoesNotCompleteScan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newStaleHost(t, true)
		expect(h, wire.Good, shortInquiry, nil)
		expect(h, wire.Good, fullInquiry, nil)
		time.Sleep(time.Minute)
		expect(h, wire.Good, vpdListHeader, nil)
		expect(h, wire.LUNNotSupported, readFirstBlock, nil)
	})
}

func TestStaleHostChangesNothing(t *testing.T) {
	h, block := newStaleHost(t, true), make([]byte, 512)
	for cdb, data := range map[string][]byte{
		"2a 00 00000000 00 0001 00":            block,              // WRITE
		"41 00 00000000 00 0001 00":            block,              // WRITE SAME
		"42 00 00000000 00 0018 00":            block[:24],         // UNMAP
		"89 00 0000000000000000 00000001 0000": make([]byte, 1024), // COMPARE AND WRITE
		"83 00 0000000000000000 00000010 0000": block[:16],         // EXTENDED COPY
		"5f 06 00 0000 00000018 00":            block[:24],         // PERSISTENT RESERVE OUT
		"15 10 0000 04 00":                     block[:4],          // MODE SELECT
		"16 00 000000 00":                      nil,                // RESERVE(6)
		"35 00 00000000 00 0000 00":            nil,                // SYNCHRONIZE CACHE
	} {
		expect(h, wire.LUNNotSupported, cdb, data)
	}
}
