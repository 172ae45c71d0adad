// Package sdp encodes and decodes the messages of the Sockets Direct Protocol
// that buffer copy and Read zero-copy need, as OFED laid them out. It does no
// I/O, and allocates only errors.
//
// Every message starts with a [Header]. Encode overwrites a type's own bytes of
// the message, and panics if the slice is too short for them.
package sdp

import (
	"encoding/binary"
	"fmt"
)

// The sizes of messages without their payload. Each includes the header.
const (
	HeaderLength      = 16
	SrcAvailLength    = 32
	RdmaRdComplLength = 20
)

// ID is the kind of a message.
type ID uint8

// The kinds of message. DisConn, AbortConn, SendSm and SrcAvailCancel are a bare
// header, and Data is a header and its payload.
const (
	IDHello          ID = 0x00
	IDHelloAck       ID = 0x01
	IDDisConn        ID = 0x02
	IDAbortConn      ID = 0x03
	IDSendSm         ID = 0x04
	IDRdmaRdCompl    ID = 0x06
	IDSrcAvailCancel ID = 0x08
	IDSrcAvail       ID = 0xfe
	IDData           ID = 0xff
)

var names = [256]string{
	IDHello: "Hello", IDHelloAck: "HelloAck", IDDisConn: "DisConn", IDAbortConn: "AbortConn",
	IDSendSm: "SendSm", IDRdmaRdCompl: "RdmaRdCompl", IDSrcAvailCancel: "SrcAvailCancel",
	IDSrcAvail: "SrcAvail", IDData: "Data",
	// These have no codec here.
	0x05: "RdmaWrCompl", 0x07: "ModeChange", 0x09: "SinkAvailCancel", 0x0a: "SinkCancelAck",
	0x0b: "ChRcvBuf", 0x0c: "ChRcvBufAck", 0x0d: "SuspComm", 0x0e: "SuspCommAck", 0xfd: "SinkAvail",
}

func (id ID) String() string {
	if name := names[id]; name != "" {
		return name
	}
	return fmt.Sprintf("message %#02x", uint8(id))
}

// Header is the Base Sockets Direct Header (BSDH).
type Header struct {
	ID    ID
	Flags uint8
	// Bufs is how many receive buffers the sender had posted once it had
	// received message MSeqAck.
	Bufs uint16
	// Length is that of the whole message.
	Length uint32
	// MSeq numbers the sender's messages from 1, modulo 2^32.
	MSeq, MSeqAck uint32
}

// ParseHeader decodes the start of message, which must be as long as it says.
func ParseHeader(message []byte) (Header, error) {
	if len(message) < HeaderLength {
		return Header{}, fmt.Errorf("sdp: message has %d bytes, need %d", len(message), HeaderLength)
	}
	be := binary.BigEndian
	h := Header{
		ID:      ID(message[0]),
		Flags:   message[1],
		Bufs:    be.Uint16(message[2:]),
		Length:  be.Uint32(message[4:]),
		MSeq:    be.Uint32(message[8:]),
		MSeqAck: be.Uint32(message[12:]),
	}
	if uint64(h.Length) != uint64(len(message)) {
		return Header{}, fmt.Errorf("sdp: %v has %d bytes but claims %d", h.ID, len(message), h.Length)
	}
	return h, nil
}

// Encode overwrites the start of message.
func (h *Header) Encode(message []byte) {
	be := binary.BigEndian
	message[0], message[1] = byte(h.ID), h.Flags
	be.PutUint16(message[2:], h.Bufs)
	be.PutUint32(message[4:], h.Length)
	be.PutUint32(message[8:], h.MSeq)
	be.PutUint32(message[12:], h.MSeqAck)
}

func expect(message []byte, want ID, length int) error {
	switch {
	case len(message) < length:
		return fmt.Errorf("sdp: %v has %d bytes, need %d", want, len(message), length)
	case ID(message[0]) != want:
		return fmt.Errorf("sdp: got %v, want %v", ID(message[0]), want)
	}
	return nil
}

// SrcAvail offers a buffer for the peer to fetch by RDMA Read. The message may
// go on with the buffer's first bytes, which Length and Addr include.
type SrcAvail struct {
	Length, Key uint32
	Addr        uint64
}

// ParseSrcAvail decodes what follows the header of message.
func ParseSrcAvail(message []byte) (SrcAvail, error) {
	if err := expect(message, IDSrcAvail, SrcAvailLength); err != nil {
		return SrcAvail{}, err
	}
	be := binary.BigEndian
	return SrcAvail{Length: be.Uint32(message[16:]), Key: be.Uint32(message[20:]), Addr: be.Uint64(message[24:])}, nil
}

// Encode overwrites what follows the header of message.
func (s *SrcAvail) Encode(message []byte) {
	be := binary.BigEndian
	be.PutUint32(message[16:], s.Length)
	be.PutUint32(message[20:], s.Key)
	be.PutUint64(message[24:], s.Addr)
}

// RdmaRdCompl reports that Length more bytes of a SrcAvail have been fetched.
type RdmaRdCompl struct {
	Length uint32
}

// ParseRdmaRdCompl decodes what follows the header of message.
func ParseRdmaRdCompl(message []byte) (RdmaRdCompl, error) {
	if err := expect(message, IDRdmaRdCompl, RdmaRdComplLength); err != nil {
		return RdmaRdCompl{}, err
	}
	return RdmaRdCompl{Length: binary.BigEndian.Uint32(message[16:])}, nil
}

// Encode overwrites what follows the header of message.
func (r *RdmaRdCompl) Encode(message []byte) {
	binary.BigEndian.PutUint32(message[16:], r.Length)
}
