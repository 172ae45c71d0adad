package scsi_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"strings"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// huge claims more blocks than 32 bits can count.
type huge struct{ *storetest.Store }

func (huge) Size() int64 { return 4096 << 33 }

func twoDisks(t *testing.T) *host {
	small := newUnit(t, storetest.New(1<<20), scsi.UnitConfig{
		Vendor: "LIO-ORG", Product: "disk", Revision: "4.0", Serial: "ab-c", NAA: [16]byte{0x60, 0x01, 0x40, 0x5a, 0xbc},
		WriteBack: true, NonRotational: true,
	})
	large := newUnit(t, huge{storetest.New(0)}, scsi.UnitConfig{BlockSize: 4096})
	return newHost(t, scsi.LUN{Number: 300, Unit: large, ReadOnly: true}, scsi.LUN{Unit: small})
}

func ascii(text string) string { return hex.EncodeToString([]byte(text)) }

func TestWhatCommandsReturn(t *testing.T) {
	h := twoDisks(t)
	for _, test := range []struct {
		name      string
		lun       uint16
		cdb, want string
	}{
		{"TEST UNIT READY", 0, "00", ""},
		{"INQUIRY", 0, "12 00 00 0024", "00 00 06 12 5b 08 10 02" + ascii("LIO-ORG disk            4.0 ")},
		{"INQUIRY of no unit", 9, "12 00 00 0001", "7f"},
		{"supported pages", 0, "12 01 00 00ff", "00 00 0007 00 80 83 86 b0 b1 b2"},
		{"extended INQUIRY", 0, "12 01 86 0008", "00 86 003c 00 07 01 00"},
		{"REZERO UNIT", 0, "01", ""},
		{"SEEK(6)", 0, "0b", ""},
		{"SEEK(10)", 0, "2b", ""},
		{"serial", 0, "12 01 80 00ff", "00 80 0005" + ascii("ab-c\x00")},
		{"identification", 0, "12 01 83 00ff", "00 83 0052" +
			"01 03 00 10 6001405abc0000000000000000000000" + "02 01 00 12" + ascii("LIO-ORG disk:ab-c\x00") + "51 94 00 04 00000001" +
			"53 98 00 10" + ascii("iqn.a,t,0x0001\x00\x00") + "53 a8 00 08" + ascii("iqn.a\x00\x00\x00")},
		{"block limits", 300, "12 01 b0 000c", "00 b0 003c 00ff0000 00001000"},
		{"characteristics", 0, "12 01 b1 0006", "00 b1 003c 0001"},
		{"READ CAPACITY(10)", 0, "25", "000007ff 00000200"},
		{"READ CAPACITY(10), too large", 300, "25", "ffffffff 00001000"},
		{"READ CAPACITY(16)", 300, "9e 10 0000000000000000 0000000c", "00000001ffffffff 00001000"},
		{"caching page", 0, "1a 00 08 00 ff", "1f 00 10 08 00000800 00000200 08 12 04" + strings.Repeat("00", 17)},
		{"changeable values", 0, "1a 08 4a 00 ff", "0f 00 10 00 0a 0a 00 00 08" + strings.Repeat("00", 7)},
		{"all pages, read-only", 300, "5a 10 3f 00 000000 001b", "004e 00 90 01 00 0010 0000000200000000 00000000 00001000 01 0a 00"},
		{"REPORT LUNS", 9, "a0 00 00 000000 00000100", "00000010 00000000 0000000000000000 012c000000000000"},
		{"REQUEST SENSE", 0, "03 01 0000 ff", "72 00 0000 00000000"},
		{"one opcode", 0, "a3 0c 01 2a 0000 00000100", "00 03 000a 2a 18 ffffffff 00 ffff 00"},
		{"one action", 0, "a3 0c 02 9e 0013 00000100", "00 01 0000"},
		{"all opcodes", 0, "a3 0c 00 00 0000 0000000c", "000001d0 00 00 0000 00 00 0006"},
	} {
		if o := h.run(test.lun, test.cdb, nil); o.status != wire.Good || !bytes.Equal(o.data, unhex(t, test.want)) {
			t.Errorf("%s: %v, %v\n got %x\nwant %x", test.name, o.status, o.sense, o.data, unhex(t, test.want))
		}
	}
}

func TestWhyCommandsFail(t *testing.T) {
	h := twoDisks(t)
	for _, test := range []struct {
		name string
		lun  uint16
		cdb  string
		want wire.SenseCode
	}{
		{"unknown opcode", 0, "ff", wire.InvalidOpcode},
		{"unknown action", 0, "9e 1f", wire.InvalidFieldInCDB},
		{"no such LUN", 9, "00", wire.LUNNotSupported},
		{"NACA", 0, "00 00000000 04", wire.InvalidFieldInCDB},
		{"unknown VPD page", 0, "12 01 77 00ff", wire.InvalidFieldInCDB},
		{"unknown mode page", 0, "1a 00 02 00 ff", wire.InvalidFieldInCDB},
		{"saved values", 0, "1a 00 c8 00 ff", wire.SavingNotSupported},
		{"past the end", 0, "28 00 000007ff 00 0002", wire.LBAOutOfRange},
		{"wrapping address", 0, "88 00 ffffffffffffffff 00000002", wire.LBAOutOfRange},
		{"flush past the end", 0, "35 00 00000801 00 0000", wire.LBAOutOfRange},
		{"protection information", 0, "28 20 00000000 00 0001", wire.InvalidFieldInCDB},
		{"longer than the block limits", 300, "88 00 0000000000000000 00001001", wire.InvalidFieldInCDB},
		{"read-only", 300, "2a 00 00000000 00 0001", wire.WriteProtected},
		{"a write with a buffer for reading", 0, "2a 00 00000000 00 0001", wire.InvalidFieldInCommand},
		{"eject", 0, "1b 00 0000 02", wire.InvalidFieldInCDB},
	} {
		if o := h.run(test.lun, test.cdb, nil); o.sense.Code != test.want || len(o.data) > 0 {
			t.Errorf("%s: %v, %v and %d bytes, want %v", test.name, o.status, o.sense, len(o.data), test.want)
		}
	}
}

func TestEverySizeOfCDBReachesTheSameBlocks(t *testing.T) {
	s := storetest.New(1 << 20)
	h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
	for i, rest := range map[byte]string{
		0x00: "000123 00", 0x20: "00 00000123 00 0100", 0xa0: "00 00000123 00000100", 0x80: "00 0000000000000123 00000100",
	} {
		data := bytes.Repeat([]byte{i + 1}, 256*512)
		h.run(0, fmt.Sprintf("%02x", i|0x0a)+rest, data)
		if o := h.run(0, fmt.Sprintf("%02x", i|0x08)+rest, nil); !bytes.Equal(s.Bytes(0x123*512, len(data)), data) || !bytes.Equal(o.data, data) {
			t.Errorf("opcodes %#x and %#x moved other bytes", i|0x0a, i|0x08)
		}
	}
}
