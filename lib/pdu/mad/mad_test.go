package mad

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"
)

// unhex pads with zeros to length.
func unhex(length int, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return append(b, make([]byte, length-len(b))...)
}

func gid(guid uint64) [16]byte { return [16]byte(be.AppendUint64(unhex(8, "fe80"), guid)) }

type attribute interface{ Append([]byte) []byte }

type sample struct {
	wire  []byte
	parse func([]byte) (attribute, error)
	want  attribute
	// exact is set if the type keeps every field of wire.
	exact bool
}

func sampleOf[T attribute](parse func([]byte) (T, error), wire []byte, want T, exact bool) sample {
	return sample{wire, func(b []byte) (attribute, error) { return parse(b) }, want, exact}
}

func parseOneService(b []byte) (ServiceEntry, error) {
	entries, err := ParseServiceEntries(b, 1)
	if err != nil {
		return ServiceEntry{}, err
	}
	return entries[0], nil
}

func samples() []sample {
	return []sample{
		// As sent by OpenSM 3.3.23.
		sampleOf(ParseClassPortInfo, unhex(72, "01022602 0016bd10"), ClassPortInfo{ClassVersion: 2, Capabilities: 0x2602, ResponseTime: 16}, false),
		sampleOf(ParseNodeRecord, unhex(108, "00010000 01010101 0200000000000100 0200000000000100 0200000000000101 00400000 000000a1 01000000 696e69"),
			NodeRecord{LID: 1, Type: NodeCA, NodeGUID: 0x0200000000000100, PortGUID: 0x0200000000000101, Port: 1, Description: "ini"}, false),
		sampleOf(ParsePortInfoRecord, unhex(68, "00080100 0000000000000000 fe80000000000000 0008 0001 0050c048 00000ff9 01021f02 74520011"),
			PortInfoRecord{LID: 8, Port: 1, GIDPrefix: 0xfe80 << 48, SMLID: 1, Capabilities: 0x0050c048}, false),
		sampleOf(ParsePathRecord, unhex(64, "0000000000000000 fe800000000000000200000000000c04 fe800000000000000200000000000101 0008 0001 00000000 0080ffff 0000848392"),
			PathRecord{DGID: gid(0x0200000000000c04), SGID: gid(0x0200000000000101), DLID: 8, SLID: 1, PKey: 0xffff}, false),
		sampleOf(ParseInformInfo, unhex(36, strings.Repeat("00", 16)+"ffff0000 00000101 ffff0041 00000013 00ffffff"),
			InformInfo{Subscribe: true, Trap: TrapGIDOutOfService}, true),
		sampleOf(ParseNotice, unhex(80, "83000004 0041 0001 005e f6b890133d5d fe800000000000000200000000000c04"),
			Notice{Generic: true, Trap: TrapGIDOutOfService, GID: gid(0x0200000000000c04)}, false),
		// As sent by ib_srpt of Linux 6.12, which puts the vendor in the low 24 bits.
		sampleOf(ParseIOControllerProfile, unhex(128, "505400fffe123456 00ffffff 00000000 00000000 00ffffff 00000000 0100609e 01080001 00000000 "+
			"00800004 00002054 00010000 2b000100 0000000000000000 4c696e75782053525020746172676574"),
			IOControllerProfile{
				GUID: 0x505400fffe123456, VendorID: 0xffff, SubsystemVendorID: 0xffff, IOClass: 0x100, IOSubclass: 0x609e, Protocol: 0x108,
				ProtocolVersion: 1, SendDepth: 128, RDMAReadDepth: 4, SendSize: 8276, RDMASize: 65536, Operations: 0x2b, ServiceEntries: 1,
				ID: "Linux SRP target",
			}, false),
		// From the layouts.
		sampleOf(ParseNotice, unhex(80, "80000000 0090 0000 0000 0000 0007 0000 00080000"),
			Notice{Generic: true, Trap: TrapCapabilityChanged, LID: 7, Capabilities: PortIsDM}, true),
		sampleOf(ParseIOUnitInfo, unhex(132, "0102 03 00 10f0"), IOUnitInfo{ChangeID: 0x102, Slots: []Slot{SlotPresent, SlotEmpty, SlotAbsent}}, true),
		sampleOf(parseOneService, unhex(48, strings.Repeat("61", 40)+"00000000013f15b3"), ServiceEntry{Name: strings.Repeat("a", 40), ID: 0x13f15b3}, true),
	}
}

func TestAttributes(t *testing.T) {
	for _, s := range samples() {
		if got, err := s.parse(s.wire); !reflect.DeepEqual(got, s.want) {
			t.Errorf("got %+v, %v\nwant %+v", got, err, s.want)
		}
		encoded := s.want.Append([]byte{0xaa})[1:]
		if got, _ := s.parse(encoded); !reflect.DeepEqual(got, s.want) || len(encoded) != len(s.wire) || s.exact && !bytes.Equal(encoded, s.wire) {
			t.Errorf("%+v was encoded as %x", s.want, encoded)
		}
		for n := range s.wire {
			if _, err := s.parse(s.wire[:n]); err == nil {
				t.Errorf("%T: %d bytes were accepted", s.want, n)
			}
		}
	}
}

func TestPacket(t *testing.T) {
	p := Request(ClassSA, MethodGetTable, AttrPortInfoRecord, MatchCapabilities)
	p.TID, p.ComponentMask, p.Data = 0x0102, PortInfoRecordCapabilities, []byte{0xdd}
	wire := unhex(Length, "01030212 00000000 0000000000000102 00120000 80000000"+strings.Repeat("00", 24)+"0000000000000080 dd")
	if got := p.Append(nil); !bytes.Equal(got, wire) {
		t.Errorf("got %x", got)
	}
	if got, err := Parse(wire); got.Header != p.Header || got.ComponentMask != 0x80 || len(got.Data) != 200 {
		t.Errorf("got %+v, %v", got, err)
	}
	for n := range 56 {
		if _, err := Parse(wire[:n]); err == nil {
			t.Errorf("%d bytes were accepted", n)
		}
	}

	set := Request(ClassDM, MethodSet, AttrServiceEntries, ServiceRange{Slot: 1, First: 4, Last: 7}.Modifier())
	wire = unhex(Length, "01060181 001c0000 0000000000000000 00120000 00010704"+strings.Repeat("00", 40)+"dd")
	if got := set.Response(StatusBadField, []byte{0xdd}).Append(nil); !bytes.Equal(got, wire) {
		t.Errorf("got %x", got)
	}
}

func TestRecords(t *testing.T) {
	for _, c := range []struct{ stride, length, want int }{{72, 720, 10}, {0, 0, 0}, {72, 200, -1}, {0, 72, -1}} {
		table := Request(ClassSA, MethodGetTable, AttrPortInfoRecord, 0).Response(0, bytes.Repeat([]byte{1}, c.length))
		table.Stride = c.stride
		parsed, _ := Parse(table.Append(nil))
		if records, err := parsed.Records(); (err != nil) != (c.want < 0) || len(records) != max(c.want, 0) {
			t.Errorf("%+v: %d records, %v", c, len(records), err)
		}
	}
}

func TestAnEmptyTableMayBePadded(t *testing.T) {
	if records, err := (Packet{Data: make([]byte, 200)}).Records(); records != nil || err != nil {
		t.Errorf("%d records, %v", len(records), err)
	}
}

func FuzzParse(f *testing.F) {
	all := samples()
	for _, s := range all {
		f.Add(s.wire)
		table := Request(ClassSA, MethodGetTable, 0, 0).Response(0, s.wire)
		table.Stride = len(s.wire)
		f.Add(table.Append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if p, err := Parse(b); err == nil {
			if records, _ := p.Records(); records != nil && !bytes.Equal(bytes.Join(records, nil), p.Data) {
				t.Errorf("%x was split into %x", p.Data, records)
			}
			if again, _ := Parse(p.Append(nil)); again.Header != p.Header || !bytes.HasPrefix(again.Data, p.Data) {
				t.Errorf("%+v became %+v", p, again)
			}
		}
		for _, s := range all {
			if first, err := s.parse(b); err == nil {
				if again, _ := s.parse(first.Append(nil)); !reflect.DeepEqual(again, first) {
					t.Errorf("%+v became %+v", first, again)
				}
			}
		}
	})
}
