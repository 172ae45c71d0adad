// Package srp encodes and decodes the information units of the SCSI RDMA
// Protocol, as Linux speaks it. It does no I/O.
//
// A Parse function checks the length but not the type, which the caller has
// read from the first byte. Tags are opaque. A LUN is its eight wire bytes,
// read big-endian.
package srp

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
)

var be = binary.BigEndian

// Type is the first byte of an information unit.
type Type uint8

// The types.
const (
	TypeLoginRequest    Type = 0x00
	TypeTaskManagement  Type = 0x01
	TypeCommand         Type = 0x02
	TypeInitiatorLogout Type = 0x03
	TypeCreditResponse  Type = 0x41
	TypeCreditRequest   Type = 0x81
	TypeLoginResponse   Type = 0xc0
	TypeResponse        Type = 0xc1
	TypeLoginReject     Type = 0xc2
)

func need(b []byte, n int, what string) error {
	if len(b) < n {
		return fmt.Errorf("srp: %s has %d bytes, need %d", what, len(b), n)
	}
	return nil
}

// A PortID names an initiator port (an extension, then a port GUID) or a target
// port (id_ext, then ioc_guid).
type PortID [16]byte

// String returns 32 hex digits.
func (id PortID) String() string { return hex.EncodeToString(id[:]) }

// Formats is a set of the buffer formats that are negotiated.
type Formats uint16

// The members of Formats.
const (
	DirectBuffers   Formats = 0x02
	IndirectBuffers Formats = 0x04
)

// A LoginRequest travels in the private data of a connection request.
type LoginRequest struct {
	Tag uint64
	// MaxIU is the longest information unit that the initiator wants to send.
	MaxIU   uint32
	Formats Formats
	// AddChannel keeps the channels that the two ports have; otherwise they end.
	AddChannel bool
	// Immediate asks for data inside commands, at ImmediateOffset.
	Immediate         bool
	ImmediateOffset   uint16
	Initiator, Target PortID
}

// A Layout is one of the two forms of a LoginRequest.
type Layout uint8

const (
	// LayoutIB is the standard's 64 bytes, used with InfiniBand's own CM.
	LayoutIB Layout = iota
	// LayoutRDMACM is Linux's 56 bytes, which is all that RDMA/CM can carry.
	LayoutRDMACM
)

type offsets struct{ size, kind, tag, maxIU, formats, flags, immediate, initiator, target int }

func (l Layout) offsets() offsets {
	if l == LayoutRDMACM {
		return offsets{size: 56, tag: 0, formats: 8, flags: 10, kind: 11, maxIU: 12, initiator: 16, target: 32, immediate: 48}
	}
	return offsets{size: 64, kind: 0, tag: 8, maxIU: 16, formats: 24, flags: 26, immediate: 28, initiator: 32, target: 48}
}

const (
	flagAddChannel = 0x01
	flagImmediate  = 0x80
)

// ParseLoginRequest decodes private data, and does check the type.
func ParseLoginRequest(b []byte, layout Layout) (LoginRequest, error) {
	at := layout.offsets()
	if err := need(b, at.size, "a login request"); err != nil {
		return LoginRequest{}, err
	}
	if Type(b[at.kind]) != TypeLoginRequest {
		return LoginRequest{}, fmt.Errorf("srp: a login request has type 0x%02x", b[at.kind])
	}
	return LoginRequest{
		Tag: be.Uint64(b[at.tag:]), MaxIU: be.Uint32(b[at.maxIU:]), Formats: Formats(be.Uint16(b[at.formats:])),
		AddChannel: b[at.flags]&flagAddChannel != 0, Immediate: b[at.flags]&flagImmediate != 0,
		ImmediateOffset: be.Uint16(b[at.immediate:]), Initiator: PortID(b[at.initiator:]), Target: PortID(b[at.target:]),
	}, nil
}

// Append appends the request in a layout.
func (r *LoginRequest) Append(b []byte, layout Layout) []byte {
	at := layout.offsets()
	b, iu := grow(b, at.size)
	be.PutUint64(iu[at.tag:], r.Tag)
	be.PutUint32(iu[at.maxIU:], r.MaxIU)
	be.PutUint16(iu[at.formats:], uint16(r.Formats))
	iu[at.flags] = bit(r.AddChannel, flagAddChannel) | bit(r.Immediate, flagImmediate)
	be.PutUint16(iu[at.immediate:], r.ImmediateOffset)
	copy(iu[at.initiator:], r.Initiator[:])
	copy(iu[at.target:], r.Target[:])
	return b
}

// grow appends n zeros, and returns them too.
func grow(b []byte, n int) (all, added []byte) {
	b = append(b, make([]byte, n)...)
	return b, b[len(b)-n:]
}

// begin appends a unit of n bytes, zero but for its type and tag.
func begin(b []byte, n int, kind Type, tag uint64) (all, iu []byte) {
	b, iu = grow(b, n)
	iu[0] = byte(kind)
	be.PutUint64(iu[8:], tag)
	return b, iu
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

// OtherChannels says what a login did to the ports' earlier channels.
type OtherChannels uint8

// The outcomes.
const (
	NoOtherChannels OtherChannels = iota
	OtherChannelsClosed
	OtherChannelsKept
)

// A LoginResponse travels in the private data of an acceptance.
type LoginResponse struct {
	Tag uint64
	// Credits is how many requests the initiator may have outstanding.
	Credits uint32
	// MaxInitiatorIU and MaxTargetIU are the longest units that each end may send.
	MaxInitiatorIU, MaxTargetIU uint32
	Formats                     Formats
	Others                      OtherChannels
	Immediate                   bool
}

const loginResponseLength = 52

// ParseLoginResponse decodes b.
func ParseLoginResponse(b []byte) (LoginResponse, error) {
	if err := need(b, loginResponseLength, "a login response"); err != nil {
		return LoginResponse{}, err
	}
	return LoginResponse{
		Credits: be.Uint32(b[4:]), Tag: be.Uint64(b[8:]), MaxInitiatorIU: be.Uint32(b[16:]), MaxTargetIU: be.Uint32(b[20:]),
		Formats: Formats(be.Uint16(b[24:])), Others: OtherChannels(b[26] & 0x03), Immediate: b[26]&flagImmediate != 0,
	}, nil
}

// Append appends the response.
func (r *LoginResponse) Append(b []byte) []byte {
	b, iu := begin(b, loginResponseLength, TypeLoginResponse, r.Tag)
	be.PutUint32(iu[4:], r.Credits)
	be.PutUint32(iu[16:], r.MaxInitiatorIU)
	be.PutUint32(iu[20:], r.MaxTargetIU)
	be.PutUint16(iu[24:], uint16(r.Formats))
	iu[26] = byte(r.Others) | bit(r.Immediate, flagImmediate)
	return b
}

// RejectReason says why a login was refused.
type RejectReason uint32

// The reasons.
const (
	RejectUnspecified RejectReason = 0x00010000 + iota
	RejectNoResources
	RejectIUTooLarge
	RejectWrongTarget
	RejectFormat
	RejectNoMultiChannel
	RejectChannelLimit
)

// A LoginReject travels in the private data of a rejection.
type LoginReject struct {
	Tag    uint64
	Reason RejectReason
	// Formats are those that the target supports.
	Formats Formats
}

const loginRejectLength = 32

// ParseLoginReject decodes b.
func ParseLoginReject(b []byte) (LoginReject, error) {
	if err := need(b, loginRejectLength, "a login rejection"); err != nil {
		return LoginReject{}, err
	}
	return LoginReject{Reason: RejectReason(be.Uint32(b[4:])), Tag: be.Uint64(b[8:]), Formats: Formats(be.Uint16(b[24:]))}, nil
}

// Append appends the rejection.
func (r *LoginReject) Append(b []byte) []byte {
	b, iu := begin(b, loginRejectLength, TypeLoginReject, r.Tag)
	be.PutUint32(iu[4:], uint32(r.Reason))
	be.PutUint16(iu[24:], uint16(r.Formats))
	return b
}
