// Package iscsi encodes and decodes the PDUs of iSCSI (RFC 7143). It does no
// I/O, and its header codecs do not allocate.
//
// Each PDU is a struct. ParseX reads one from a [Header] whose opcode the caller
// has checked; it cannot fail, and ignores reserved bits. Encode overwrites all
// 48 bytes and declares no additional header segment. A DataLength must be at
// most [MaxDataLength]. A LUN is its eight wire bytes, read big-endian.
package iscsi

import (
	"encoding/binary"
	"fmt"
)

const (
	// Port is iSCSI's well-known port.
	Port = 3260
	// HeaderLength is the size of a Basic Header Segment.
	HeaderLength = 48
	// MaxDataLength is the longest data segment that a header can declare.
	MaxDataLength = 1<<24 - 1
	// NoTag is the reserved value of a task tag or a transfer tag.
	NoTag = 0xffffffff
)

// Opcode is the kind of a PDU.
type Opcode uint8

// The opcodes of section 11.2.1.2: first the initiator's, then the target's.
const (
	OpNOPOut        Opcode = 0x00
	OpSCSICommand   Opcode = 0x01
	OpTaskRequest   Opcode = 0x02
	OpLoginRequest  Opcode = 0x03
	OpTextRequest   Opcode = 0x04
	OpDataOut       Opcode = 0x05
	OpLogoutRequest Opcode = 0x06
	OpSNACK         Opcode = 0x10

	OpNOPIn          Opcode = 0x20
	OpSCSIResponse   Opcode = 0x21
	OpTaskResponse   Opcode = 0x22
	OpLoginResponse  Opcode = 0x23
	OpTextResponse   Opcode = 0x24
	OpDataIn         Opcode = 0x25
	OpLogoutResponse Opcode = 0x26
	OpR2T            Opcode = 0x31
	OpAsyncMessage   Opcode = 0x32
	OpReject         Opcode = 0x3f
)

var opcodeNames = map[Opcode]string{
	OpNOPOut:         "NOP-Out",
	OpSCSICommand:    "SCSI Command",
	OpTaskRequest:    "Task Management Request",
	OpLoginRequest:   "Login Request",
	OpTextRequest:    "Text Request",
	OpDataOut:        "Data-Out",
	OpLogoutRequest:  "Logout Request",
	OpSNACK:          "SNACK Request",
	OpNOPIn:          "NOP-In",
	OpSCSIResponse:   "SCSI Response",
	OpTaskResponse:   "Task Management Response",
	OpLoginResponse:  "Login Response",
	OpTextResponse:   "Text Response",
	OpDataIn:         "Data-In",
	OpLogoutResponse: "Logout Response",
	OpR2T:            "R2T",
	OpAsyncMessage:   "Asynchronous Message",
	OpReject:         "Reject",
}

func (op Opcode) String() string { return nameOf(opcodeNames, op, "opcode") }

func nameOf[T ~uint8 | ~uint16](names map[T]string, value T, kind string) string {
	if name, ok := names[value]; ok {
		return name
	}
	return fmt.Sprintf("%s 0x%02x", kind, uint16(value))
}

// Header is a Basic Header Segment as it is on the wire (section 11.2.1).
type Header [HeaderLength]byte

const (
	opcodeMask    = 0x3f
	flagImmediate = 0x40 // in byte 0
	flagFinal     = 0x80
	flagContinue  = 0x40
	flagOverflow  = 0x04
	flagUnderflow = 0x02
)

// Opcode returns the kind of the PDU.
func (h *Header) Opcode() Opcode { return Opcode(h[0] & opcodeMask) }

// Immediate reports whether a request is for immediate delivery.
func (h *Header) Immediate() bool { return h[0]&flagImmediate != 0 }

// Final returns the F bit, which in a login PDU is the T bit.
func (h *Header) Final() bool { return h[1]&flagFinal != 0 }

// AHSLength returns the size in bytes of the additional header segments.
func (h *Header) AHSLength() int { return int(h[4]) * 4 }

// DataLength returns the size of the data segment, without padding.
func (h *Header) DataLength() int { return int(h.u32(4) & MaxDataLength) }

// TaskTag returns the Initiator Task Tag.
func (h *Header) TaskTag() uint32 { return h.u32(16) }

// CmdSN returns the command number of any request but Data-Out and SNACK.
func (h *Header) CmdSN() uint32 { return h.u32(24) }

// Sequence returns the numbers that every PDU from a target carries.
func (h *Header) Sequence() Sequence {
	return Sequence{StatSN: h.u32(24), ExpCmdSN: h.u32(28), MaxCmdSN: h.u32(32)}
}

// SetSequence sets them, for a target that numbers a PDU only as it sends it.
func (h *Header) SetSequence(s Sequence) {
	h.put32(24, s.StatSN)
	h.put32(28, s.ExpCmdSN)
	h.put32(32, s.MaxCmdSN)
}

// Sequence is a target's status number and its command window (section 4.2.2).
type Sequence struct {
	StatSN, ExpCmdSN, MaxCmdSN uint32
}

// Before reports whether sequence number a precedes b (RFC 1982).
func Before(a, b uint32) bool { return int32(b-a) > 0 }

// Padding returns how many zero bytes follow a data segment on TCP.
func Padding(dataLength int) int { return -dataLength & 3 }

// start clears the header and fills the fields that all PDUs share.
func (h *Header) start(op Opcode, immediate bool, flags byte, dataLength int, taskTag uint32) {
	*h = Header{0: byte(op) | bit(immediate, flagImmediate), 1: flags}
	h.put32(4, uint32(dataLength)&MaxDataLength)
	h.put32(16, taskTag)
}

func (h *Header) flag(mask byte) bool { return h[1]&mask != 0 }

func (h *Header) u16(at int) uint16 { return binary.BigEndian.Uint16(h[at:]) }
func (h *Header) u32(at int) uint32 { return binary.BigEndian.Uint32(h[at:]) }
func (h *Header) u64(at int) uint64 { return binary.BigEndian.Uint64(h[at:]) }

func (h *Header) put16(at int, v uint16) { binary.BigEndian.PutUint16(h[at:], v) }
func (h *Header) put32(at int, v uint32) { binary.BigEndian.PutUint32(h[at:], v) }
func (h *Header) put64(at int, v uint64) { binary.BigEndian.PutUint64(h[at:], v) }

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}
