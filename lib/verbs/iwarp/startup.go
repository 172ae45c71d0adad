package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

// MPA's start-up frames (RFC 5044 section 7.1, RFC 6581 sections 6 and 9).
const (
	requestKey = "MPA ID Req Frame"
	replyKey   = "MPA ID Rep Frame"

	startupHeaderLen = 20
	enhancedLen      = 4
	maxPrivateData   = 512

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	irdPeerToPeer = 0x8000
	ordWriteRTR   = 0x8000
	ordReadRTR    = 0x4000
	readsMask     = 0x3fff
	// readsUnstated in place of an IRD or ORD declines to negotiate it.
	readsUnstated = readsMask
)

var errNotMPA = errors.New("not an MPA frame")

// A startupFrame is an MPA Request or Reply.
type startupFrame struct {
	revision             uint8
	markers, crc, reject bool
	privateData          []byte

	// The rest is on the wire only if enhanced is set.
	enhanced bool
	ird, ord int
	// In peer-to-peer mode the dialler opens with an empty "ready to receive"
	// (RTR) message of an agreed kind, so that the acceptor may speak first.
	peerToPeer, writeRTR, readRTR bool
}

func bitIf[T uint8 | uint16](set bool, bit T) T {
	if set {
		return bit
	}
	return 0
}

func (f startupFrame) marshal(key string) []byte {
	be := binary.BigEndian
	b := make([]byte, startupHeaderLen, startupHeaderLen+enhancedLen+len(f.privateData))
	copy(b, key)
	b[16] = bitIf[uint8](f.markers, flagMarkers) | bitIf[uint8](f.crc, flagCRC) |
		bitIf[uint8](f.reject, flagReject) | bitIf[uint8](f.enhanced, flagEnhanced)
	b[17] = f.revision
	if f.enhanced {
		b = be.AppendUint16(b, uint16(f.ird)|bitIf[uint16](f.peerToPeer, irdPeerToPeer))
		b = be.AppendUint16(b, uint16(f.ord)|bitIf[uint16](f.writeRTR, ordWriteRTR)|bitIf[uint16](f.readRTR, ordReadRTR))
	}
	b = append(b, f.privateData...)
	be.PutUint16(b[18:], uint16(len(b)-startupHeaderLen))
	return b
}

// readStartupFrame takes no byte beyond the frame, since FPDUs may follow at
// once. It gives up on another protocol at the first byte that differs.
func readStartupFrame(r io.Reader, key string) (startupFrame, error) {
	be := binary.BigEndian
	b := make([]byte, startupHeaderLen)
	for have := 0; have < len(b); {
		n, err := io.ReadAtLeast(r, b[have:], 1)
		if err != nil {
			return startupFrame{}, err
		}
		have += n
		if !strings.HasPrefix(key, string(b[:min(have, len(key))])) {
			return startupFrame{}, fmt.Errorf("%w: got %q, want %q", errNotMPA, b[:have], key)
		}
	}
	f := startupFrame{
		revision: b[17],
		markers:  b[16]&flagMarkers != 0,
		crc:      b[16]&flagCRC != 0,
		reject:   b[16]&flagReject != 0,
		enhanced: b[16]&flagEnhanced != 0 && b[17] >= 2, // a reserved bit in revision 1
	}
	size := int(be.Uint16(b[18:]))
	switch {
	case f.revision != 1 && f.revision != 2:
		return f, fmt.Errorf("MPA revision %d is not supported, only 1 and 2", f.revision)
	case size > maxPrivateData:
		return f, fmt.Errorf("MPA frame has %d bytes of private data, over the limit of %d", size, maxPrivateData)
	case f.enhanced && size < enhancedLen:
		return f, fmt.Errorf("enhanced MPA frame has %d bytes of private data, too few for IRD and ORD", size)
	}
	f.privateData = make([]byte, size)
	if _, err := io.ReadFull(r, f.privateData); err != nil {
		return f, err
	}
	if f.enhanced {
		ird, ord := be.Uint16(f.privateData), be.Uint16(f.privateData[2:])
		f.ird, f.ord = int(ird&readsMask), int(ord&readsMask)
		f.peerToPeer, f.writeRTR, f.readRTR = ird&irdPeerToPeer != 0, ord&ordWriteRTR != 0, ord&ordReadRTR != 0
		f.privateData = f.privateData[enhancedLen:]
	}
	return f, nil
}
