// Package iser encodes and decodes the headers of iSER, the iSCSI Extensions
// for RDMA (RFC 7145). It does no I/O, and allocates only errors.
//
// Every iSER message is one RDMA Send that starts with [HeaderLength] bytes.
// Encode overwrites that many, and panics if the slice is shorter.
package iser

import (
	"encoding/binary"
	"fmt"
)

// HeaderLength is the size of a Control header, a Hello and a HelloReply.
const HeaderLength = 28

// Opcode is the kind of a message.
type Opcode uint8

// The opcodes of section 9.1.
const (
	OpControl    Opcode = 1
	OpHello      Opcode = 2
	OpHelloReply Opcode = 3
)

func (op Opcode) String() string {
	switch op {
	case OpControl:
		return "control-type PDU"
	case OpHello:
		return "Hello"
	case OpHelloReply:
		return "HelloReply"
	}
	return fmt.Sprintf("opcode %d", uint8(op))
}

// ParseOpcode returns the kind of a message, which must hold a whole header.
func ParseOpcode(message []byte) (Opcode, error) {
	if len(message) < HeaderLength {
		return 0, fmt.Errorf("iser: message has %d bytes, need %d", len(message), HeaderLength)
	}
	return Opcode(message[0] >> 4), nil
}

func expect(message []byte, want Opcode) error {
	op, err := ParseOpcode(message)
	if err == nil && op != want {
		return fmt.Errorf("iser: got %v, want %v", op, want)
	}
	return err
}

const (
	flagWriteValid = 0x08
	flagReadValid  = 0x04
)

// Control precedes an iSCSI PDU (section 9.2). With a SCSI Command it
// advertises the initiator's buffers, named for the command's direction: the
// target fetches from the write buffer and stores into the read buffer.
type Control struct {
	WriteValid, ReadValid bool
	WriteSTag, ReadSTag   uint32
	WriteAddr, ReadAddr   uint64
}

// ParseControl decodes the start of message.
func ParseControl(message []byte) (Control, error) {
	if err := expect(message, OpControl); err != nil {
		return Control{}, err
	}
	be := binary.BigEndian
	return Control{
		WriteValid: message[0]&flagWriteValid != 0,
		ReadValid:  message[0]&flagReadValid != 0,
		WriteSTag:  be.Uint32(message[4:]),
		WriteAddr:  be.Uint64(message[8:]),
		ReadSTag:   be.Uint32(message[16:]),
		ReadAddr:   be.Uint64(message[20:]),
	}, nil
}

// Encode overwrites the start of message.
func (c *Control) Encode(message []byte) {
	start(message, OpControl, bit(c.WriteValid, flagWriteValid)|bit(c.ReadValid, flagReadValid))
	be := binary.BigEndian
	be.PutUint32(message[4:], c.WriteSTag)
	be.PutUint64(message[8:], c.WriteAddr)
	be.PutUint32(message[16:], c.ReadSTag)
	be.PutUint64(message[20:], c.ReadAddr)
}

func start(message []byte, op Opcode, flags byte) {
	*(*[HeaderLength]byte)(message) = [HeaderLength]byte{0: byte(op)<<4 | flags}
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}
