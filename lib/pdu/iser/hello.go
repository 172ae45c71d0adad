package iser

import "encoding/binary"

// Version is the protocol version of RFC 7145. Solaris and illumos send 1.
const Version = 10

const (
	flagReject  = 0x01
	versionMask = 0x0f
)

// Hello is an initiator's optional first message after login (section 9.3).
type Hello struct {
	MaxVersion, MinVersion uint8
	// IRD is how many RDMA Reads the initiator can answer at once.
	IRD uint16
}

// ParseHello decodes message.
func ParseHello(message []byte) (Hello, error) {
	if err := expect(message, OpHello); err != nil {
		return Hello{}, err
	}
	return Hello{
		MaxVersion: message[1] >> 4,
		MinVersion: message[1] & versionMask,
		IRD:        binary.BigEndian.Uint16(message[2:]),
	}, nil
}

// Encode overwrites the start of message.
func (h *Hello) Encode(message []byte) {
	start(message, OpHello, 0)
	message[1] = h.MaxVersion<<4 | h.MinVersion&versionMask
	binary.BigEndian.PutUint16(message[2:], h.IRD)
}

// HelloReply answers a Hello (section 9.4).
type HelloReply struct {
	Reject                     bool
	MaxVersion, CurrentVersion uint8
	// ORD is how many RDMA Reads the target will have in flight at most.
	ORD uint16
}

// ParseHelloReply decodes message.
func ParseHelloReply(message []byte) (HelloReply, error) {
	if err := expect(message, OpHelloReply); err != nil {
		return HelloReply{}, err
	}
	return HelloReply{
		Reject:         message[0]&flagReject != 0,
		MaxVersion:     message[1] >> 4,
		CurrentVersion: message[1] & versionMask,
		ORD:            binary.BigEndian.Uint16(message[2:]),
	}, nil
}

// Encode overwrites the start of message.
func (h *HelloReply) Encode(message []byte) {
	start(message, OpHelloReply, bit(h.Reject, flagReject))
	message[1] = h.MaxVersion<<4 | h.CurrentVersion&versionMask
	binary.BigEndian.PutUint16(message[2:], h.ORD)
}
