package iwarp

import (
	"encoding/binary"
	"hash/crc32"
)

// An FPDU (RFC 5044 section 4) is a length, one DDP segment (RFC 5041 section
// 4) with RDMAP's fields (RFC 5040 section 4), padding and a CRC field. The
// header lengths here include the length field.
const (
	lengthLen         = 2
	taggedHeaderLen   = lengthLen + 14
	untaggedHeaderLen = lengthLen + 18
	crcLen            = 4
	readRequestLen    = 28

	// maxSentFPDU keeps a segment within RFC 5044's 64768 bytes. A peer's may
	// be as long as the length field allows.
	maxSentFPDU = 64768

	ddpTagged    = 0x80
	ddpLast      = 0x40
	ddpVersion   = 1
	rdmapVersion = 1
)

type opcode uint8

const (
	opWrite opcode = iota
	opReadRequest
	opReadResponse
	opSend
	opSendInvalidate
	opSendSolicited
	opSendSolicitedInvalidate
	opTerminate
)

// The untagged queues. Each numbers its messages from 1.
const (
	sendQueueNumber = iota
	readQueueNumber
	terminateQueueNumber
	queueCount
)

func (op opcode) String() string {
	return [...]string{
		"RDMA Write", "Read Request", "Read Response", "Send", "Send with Invalidate",
		"Send with Solicited Event", "Send with Solicited Event and Invalidate", "Terminate",
	}[op]
}

func (op opcode) tagged() bool { return op == opWrite || op == opReadResponse }

func (op opcode) invalidates() bool {
	return op == opSendInvalidate || op == opSendSolicitedInvalidate
}

// queue is for untagged opcodes.
func (op opcode) queue() uint32 {
	switch op {
	case opReadRequest:
		return readQueueNumber
	case opTerminate:
		return terminateQueueNumber
	default:
		return sendQueueNumber
	}
}

func (op opcode) headerLen() int {
	if op.tagged() {
		return taggedHeaderLen
	}
	return untaggedHeaderLen
}

// A header describes one segment of a message.
type header struct {
	op   opcode
	last bool
	// stag names a tagged segment's buffer, or what a Send invalidates.
	stag uint32
	// msn numbers an untagged message.
	msn uint32
	// offset is an address if tagged, else the position in the message.
	offset uint64
	// size counts the payload alone.
	size int
}

// trailerLen counts the padding and the CRC field, which is there even when
// CRC is off. Both kinds of header are a multiple of four bytes.
func (h *header) trailerLen() int { return -h.size&3 + crcLen }

func (h *header) fpduLen() int { return h.op.headerLen() + h.size + h.trailerLen() }

func (h *header) put(b []byte) {
	be := binary.BigEndian
	be.PutUint16(b, uint16(h.op.headerLen()-lengthLen+h.size))
	b[2] = bitIf[uint8](h.op.tagged(), ddpTagged) | bitIf[uint8](h.last, ddpLast) | ddpVersion
	b[3] = rdmapVersion<<6 | uint8(h.op)
	be.PutUint32(b[4:], h.stag)
	if h.op.tagged() {
		be.PutUint64(b[8:], h.offset)
		return
	}
	be.PutUint32(b[8:], h.op.queue())
	be.PutUint32(b[12:], h.msn)
	be.PutUint32(b[16:], uint32(h.offset))
}

// minFPDU is the length of the shortest FPDU, which covers either header.
const minFPDU = untaggedHeaderLen

// announcedLen is the length of the FPDU that starts with b's first two bytes.
func announcedLen(b []byte) int {
	return (lengthLen+int(binary.BigEndian.Uint16(b))+3)&^3 + crcLen
}

// parse decodes the first minFPDU bytes of an FPDU.
func (h *header) parse(b []byte) *fault {
	be := binary.BigEndian
	b = b[:minFPDU]
	tagged, op := b[2]&ddpTagged != 0, opcode(b[3]&0x0f)
	size := lengthLen + int(be.Uint16(b)) - op.headerLen()
	switch {
	case b[2]&3 != ddpVersion && tagged:
		return faultf(taggedBadVersion, "the peer sent DDP version %d", b[2]&3)
	case b[2]&3 != ddpVersion:
		return faultf(untaggedBadVersion, "the peer sent DDP version %d", b[2]&3)
	case b[3]>>6 != rdmapVersion:
		return faultf(rdmapBadVersion, "the peer sent RDMAP version %d", b[3]>>6)
	case op > opTerminate:
		return faultf(rdmapBadOpcode, "the peer sent unknown RDMAP opcode %d", uint8(op))
	case tagged != op.tagged():
		return faultf(rdmapBadOpcode, "the peer's %v has the wrong tagged flag", op)
	case size < 0:
		return faultf(ddpCatastrophic, "the peer's %v of %d bytes is shorter than its header", op, be.Uint16(b))
	}
	*h = header{op: op, last: b[2]&ddpLast != 0, stag: be.Uint32(b[4:]), size: size}
	if tagged {
		h.offset = be.Uint64(b[8:])
		return nil
	}
	if queue := be.Uint32(b[8:]); queue != op.queue() {
		return faultf(untaggedBadQueue, "the peer's %v is on queue %d", op, queue)
	}
	h.msn, h.offset = be.Uint32(b[12:]), uint64(be.Uint32(b[16:]))
	return nil
}

// checksum is the CRC32C of a whole FPDU but for its CRC field, which holds it
// in little-endian order.
func checksum(fpdu []byte) uint32 {
	// MakeTable returns the standard library's shared, accelerated table.
	return crc32.Checksum(fpdu[:len(fpdu)-crcLen], crc32.MakeTable(crc32.Castagnoli))
}

func checksumMatches(fpdu []byte) bool {
	return checksum(fpdu) == binary.LittleEndian.Uint32(fpdu[len(fpdu)-crcLen:])
}

// putFPDU fills b, of h.fpduLen() bytes. The CRC covers the copy, so a payload
// that changes meanwhile cannot break it.
func putFPDU(b []byte, h *header, head, data []byte) {
	h.put(b)
	end := h.op.headerLen()
	end += copy(b[end:], head)
	end += copy(b[end:], data)
	clear(b[end:])
	binary.LittleEndian.PutUint32(b[len(b)-crcLen:], checksum(b))
}

// A readRequest is the payload of a Read Request (RFC 5040 section 4.4).
type readRequest struct {
	sinkSTag, sourceSTag     uint32
	sinkOffset, sourceOffset uint64
	size                     uint32
}

func (r *readRequest) put(b []byte) {
	be := binary.BigEndian
	be.PutUint32(b[0:], r.sinkSTag)
	be.PutUint64(b[4:], r.sinkOffset)
	be.PutUint32(b[12:], r.size)
	be.PutUint32(b[16:], r.sourceSTag)
	be.PutUint64(b[20:], r.sourceOffset)
}

// parseReadRequest needs readRequestLen bytes.
func parseReadRequest(b []byte) readRequest {
	be := binary.BigEndian
	return readRequest{
		sinkSTag: be.Uint32(b[0:]), sinkOffset: be.Uint64(b[4:]),
		size:       be.Uint32(b[12:]),
		sourceSTag: be.Uint32(b[16:]), sourceOffset: be.Uint64(b[20:]),
	}
}
