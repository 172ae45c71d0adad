// Package mad encodes and decodes the InfiniBand management datagrams that SRP
// discovery uses: Subnet Administration (SA) and Device Management (DM).
// Sections are those of the InfiniBand Architecture Specification, volume 1.
//
// A [Packet] is the headers and the bytes of an attribute. Each attribute has
// a Parse function and an Append method for those bytes, and holds only the
// fields that discovery needs.
package mad

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

var be = binary.BigEndian

// Length is the size of a datagram. Only a reassembled SA table has another.
const Length = 256

// Class is a management class.
type Class uint8

// The classes.
const (
	ClassSA Class = 0x03
	ClassDM Class = 0x06
)

// Method is what a datagram asks or answers (13.4.5).
type Method uint8

// The methods.
const (
	MethodGet          Method = 0x01
	MethodSet          Method = 0x02
	MethodReport       Method = 0x06
	MethodGetTable     Method = 0x12
	MethodGetResp      Method = 0x81
	MethodReportResp   Method = 0x86
	methodGetTableResp Method = 0x92
)

// IsResponse reports whether the method answers another.
func (m Method) IsResponse() bool { return m&0x80 != 0 }

// Attribute names a packet's data. Its meaning depends on the class.
type Attribute uint16

// The attributes of every class, of SA, and of DM.
const (
	AttrClassPortInfo Attribute = 0x01
	AttrNotice        Attribute = 0x02
	AttrInformInfo    Attribute = 0x03

	AttrNodeRecord     Attribute = 0x11
	AttrPortInfoRecord Attribute = 0x12
	AttrPathRecord     Attribute = 0x35

	AttrIOUnitInfo          Attribute = 0x10
	AttrIOControllerProfile Attribute = 0x11
	AttrServiceEntries      Attribute = 0x12
)

// Status is a response's outcome, and zero for success (13.4.7).
type Status uint16

// The statuses. The meaning of the high byte depends on the class.
const (
	StatusBusy         Status = 0x0001
	StatusBadVersion   Status = 0x0004
	StatusBadMethod    Status = 0x0008
	StatusBadAttribute Status = 0x000c
	StatusBadField     Status = 0x001c
	StatusNoRecords    Status = 0x0300 // SA
)

// A Header starts every datagram (13.4.3).
type Header struct {
	Class        Class
	ClassVersion uint8
	Method       Method
	Status       Status
	// TID pairs a response with its request. The high half belongs to whatever
	// carries the request, so a requester compares only the low half.
	TID       uint64
	Attribute Attribute
	Modifier  uint32
}

// A Packet is a datagram, or an SA table whose segments have been joined.
type Packet struct {
	Header
	// ComponentMask says which fields of Data an SA query must match.
	ComponentMask uint64
	// Stride is the distance in bytes between the records of an SA table.
	Stride int
	Data   []byte
}

const (
	baseVersion  = 1
	headerLength = 24
)

// layout returns the class's current version, and where its data starts.
func (c Class) layout() (version uint8, dataOffset int) {
	switch c {
	case ClassSA:
		return 2, 56
	case ClassDM:
		return 1, 64
	}
	return 1, headerLength
}

// Request returns a request in the current version of the class.
func Request(class Class, method Method, attribute Attribute, modifier uint32) Packet {
	version, _ := class.layout()
	return Packet{Header: Header{Class: class, ClassVersion: version, Method: method, Attribute: attribute, Modifier: modifier}}
}

// Response returns the answer to the request that h heads.
func (h Header) Response(status Status, data []byte) Packet {
	p := Packet{Header: h, Data: data}
	p.Method, p.Status = h.Method|0x80, status
	if h.Method == MethodSet {
		p.Method = MethodGetResp
	}
	return p
}

// ParseHeader decodes the start of b.
func ParseHeader(b []byte) (Header, error) {
	if err := need(b, headerLength, "a header"); err != nil {
		return Header{}, err
	}
	if b[0] != baseVersion {
		return Header{}, fmt.Errorf("mad: unknown base version %d", b[0])
	}
	return Header{
		Class: Class(b[1]), ClassVersion: b[2], Method: Method(b[3]), Status: Status(be.Uint16(b[4:])),
		TID: be.Uint64(b[8:]), Attribute: Attribute(be.Uint16(b[16:])), Modifier: be.Uint32(b[20:]),
	}, nil
}

// Parse decodes b. The packet's Data points into b.
func Parse(b []byte) (Packet, error) {
	header, err := ParseHeader(b)
	if err != nil {
		return Packet{}, err
	}
	_, offset := header.Class.layout()
	if err := need(b, offset, "the class's header"); err != nil {
		return Packet{}, err
	}
	p := Packet{Header: header, Data: b[offset:]}
	if p.Class == ClassSA {
		p.Stride, p.ComponentMask = 8*int(be.Uint16(b[44:])), be.Uint64(b[48:])
	}
	return p, nil
}

// Append appends the packet, padded to [Length] unless it is an SA table.
func (p Packet) Append(b []byte) []byte {
	_, offset := p.Class.layout()
	length := offset + len(p.Data)
	if p.Method != methodGetTableResp {
		length = max(length, Length)
	}
	b, out := grow(b, length)
	out[0], out[1], out[2], out[3] = baseVersion, byte(p.Class), p.ClassVersion, byte(p.Method)
	be.PutUint16(out[4:], uint16(p.Status))
	be.PutUint64(out[8:], p.TID)
	be.PutUint16(out[16:], uint16(p.Attribute))
	be.PutUint32(out[20:], p.Modifier)
	if p.Class == ClassSA {
		be.PutUint16(out[44:], uint16(p.Stride/8))
		be.PutUint64(out[48:], p.ComponentMask)
	}
	copy(out[offset:], p.Data)
	return b
}

// Records splits an SA table. One that ends within a record is an error, since
// it would silently hide ports.
func (p Packet) Records() ([][]byte, error) {
	// An empty table has no stride, and may be padded to a whole datagram.
	if len(p.Data) == 0 || p.Stride == 0 && bytes.Count(p.Data, []byte{0}) == len(p.Data) {
		return nil, nil
	}
	if p.Stride <= 0 || len(p.Data)%p.Stride != 0 {
		return nil, fmt.Errorf("mad: a table of %d bytes is not made of records of %d", len(p.Data), p.Stride)
	}
	records := make([][]byte, len(p.Data)/p.Stride)
	for i := range records {
		records[i] = p.Data[i*p.Stride:][:p.Stride:p.Stride]
	}
	return records, nil
}

func need(b []byte, length int, what string) error {
	if len(b) < length {
		return fmt.Errorf("mad: %s has %d bytes, need %d", what, len(b), length)
	}
	return nil
}

// grow appends n zeros to b, and returns those as well.
func grow(b []byte, n int) (all, added []byte) {
	b = append(b, make([]byte, n)...)
	return b, b[len(b)-n:]
}

// text returns a field up to its first NUL. It is the peer's: any bytes at all.
func text(field []byte) string {
	s, _, _ := bytes.Cut(field, []byte{0})
	return string(s)
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}
