package iwarp

import (
	"encoding/binary"
	"fmt"
	"strings"
)

// A cause is a Terminate's layer, error type and error code, in 4, 4 and 8
// bits (RFC 5040 section 4.8, RFC 5041 section 7.2, RFC 6581 section 8).
type cause uint16

const (
	rdmapCatastrophic cause = 0x0000

	rdmapBadSTag          cause = 0x0100
	rdmapBounds           cause = 0x0101
	rdmapAccess           cause = 0x0102
	rdmapForeignSTag      cause = 0x0103
	rdmapWrap             cause = 0x0104
	rdmapProtectedSTag    cause = 0x0109
	rdmapProtectionOther  cause = 0x01ff
	rdmapBadVersion       cause = 0x0205
	rdmapBadOpcode        cause = 0x0206
	rdmapStreamBroken     cause = 0x0207
	rdmapDeviceBroken     cause = 0x0208
	rdmapCannotInvalidate cause = 0x0209
	rdmapOperationOther   cause = 0x02ff

	ddpCatastrophic    cause = 0x1000
	taggedBadSTag      cause = 0x1100
	taggedBounds       cause = 0x1101
	taggedForeignSTag  cause = 0x1102
	taggedWrap         cause = 0x1103
	taggedBadVersion   cause = 0x1104
	untaggedBadQueue   cause = 0x1201
	untaggedNoBuffer   cause = 0x1202
	untaggedBadMSN     cause = 0x1203
	untaggedBadOffset  cause = 0x1204
	untaggedTooLong    cause = 0x1205
	untaggedBadVersion cause = 0x1206

	mpaStreamLost      cause = 0x2001
	mpaBadCRC          cause = 0x2002
	mpaBadMarker       cause = 0x2003
	mpaBadStartup      cause = 0x2004
	mpaCatastrophic    cause = 0x2005
	mpaInsufficientIRD cause = 0x2006
	mpaNoMatchingRTR   cause = 0x2007
)

// meaning describes a cause from the side that receives it, or is empty.
func (c cause) meaning() string {
	switch c {
	case rdmapCatastrophic, ddpCatastrophic, mpaCatastrophic, rdmapDeviceBroken:
		return "it had a failure of its own"
	case rdmapBadSTag, taggedBadSTag:
		return "the remote key is not valid there"
	case rdmapBounds, taggedBounds:
		return "the access is outside the bounds of the remote region"
	case rdmapAccess:
		return "the remote region's access rights forbid the operation"
	case rdmapForeignSTag, taggedForeignSTag:
		return "the remote key belongs to another connection"
	case rdmapWrap, taggedWrap:
		return "the remote address wraps around"
	case rdmapProtectedSTag, rdmapCannotInvalidate:
		return "the remote key cannot be invalidated"
	case rdmapProtectionOther:
		return "a protection check failed"
	case rdmapBadVersion, taggedBadVersion, untaggedBadVersion:
		return "it does not know the protocol version"
	case rdmapBadOpcode:
		return "it did not expect the opcode"
	case rdmapStreamBroken:
		return "the stream cannot go on, as after too many RDMA Reads at once"
	case rdmapOperationOther:
		return "an operation failed"
	case untaggedBadQueue:
		return "the queue number is invalid"
	case untaggedNoBuffer:
		return "no receive buffer was posted for the message, or too small a one"
	case untaggedBadMSN:
		return "the message is out of sequence"
	case untaggedBadOffset:
		return "the message offset is invalid"
	case untaggedTooLong:
		return "the message is too long for the receive buffer"
	case mpaStreamLost:
		return "the TCP stream was lost"
	case mpaBadCRC:
		return "a frame failed its CRC check"
	case mpaBadMarker:
		return "a marker and a frame's length disagree"
	case mpaBadStartup:
		return "the MPA request or reply is unacceptable"
	case mpaInsufficientIRD:
		return "it cannot answer that many RDMA Reads at once"
	case mpaNoMatchingRTR:
		return "no ready-to-receive message suits both ends"
	}
	return ""
}

// A fault ends a connection, with a Terminate that tells the peer its cause.
type fault struct {
	cause cause
	text  string
	// culprit is the offending FPDU's header, if it has a sound one, followed by
	// the payload in the case of a Read Request.
	culprit []byte
}

func faultf(cause cause, format string, args ...any) *fault {
	return &fault{cause: cause, text: fmt.Sprintf(format, args...)}
}

func (f *fault) Error() string { return "iwarp: " + f.text }

const (
	terminateControlLen = 4
	terminateHasLength  = 0x80
	terminateHasDDP     = 0x40
	terminateHasRDMAP   = 0x20
	maxTerminateLen     = terminateControlLen + untaggedHeaderLen + readRequestLen
)

// terminate returns the Terminate message for f.
func (f *fault) terminate() (header, []byte) {
	payload := binary.BigEndian.AppendUint16(nil, uint16(f.cause))
	payload = append(payload,
		bitIf[uint8](len(f.culprit) > 0, terminateHasLength|terminateHasDDP)|
			bitIf[uint8](len(f.culprit) > untaggedHeaderLen, terminateHasRDMAP), 0)
	payload = append(payload, f.culprit...)
	return header{op: opTerminate, last: true, msn: 1, size: len(payload)}, payload
}

// explainTerminate puts a peer's Terminate into words. On little-endian hosts
// Linux's siw swaps the layer and the type, which cannot always be told from
// the bytes, so every reading that makes sense is given.
func explainTerminate(payload []byte) error {
	var readings []string
	if len(payload) >= terminateControlLen {
		standard := cause(binary.BigEndian.Uint16(payload))
		swapped := standard&0xf000>>4 | standard&0x0f00<<4 | standard&0xff
		if standard.meaning() != "" {
			readings = append(readings, standard.meaning())
		}
		if m := swapped.meaning(); m != "" && m != standard.meaning() {
			readings = append(readings, "if it is Linux siw, "+m)
		}
	}
	if readings == nil {
		readings = []string{"it gave no known cause"}
	}
	return fmt.Errorf("iwarp: the peer terminated the connection: %s (Terminate % x)",
		strings.Join(readings, "; or, "), payload[:min(len(payload), maxTerminateLen)])
}
