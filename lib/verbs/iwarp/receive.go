package iwarp

import "rdmastor/verbs"

type postedReceive struct {
	buf        []byte
	completion verbs.Completion // Len grows as segments arrive
}

// A receiver takes FPDUs in whatever pieces TCP delivers them.
type receiver struct {
	receives     ring[postedReceive]
	receiveDepth int
	received     int // how many of receives are complete
	receivedMSN  [queueCount]uint32
	lends        bool
	heard        bool // a whole FPDU has come

	// The segment under way: its header has passed every check, and unplaced is
	// the memory that its payload has yet to fill.
	inSegment bool
	segment   header
	unplaced  []byte
}

// consume acts on as much of in as it can, and returns how much that was.
func (c *conn) consume(in []byte) (used int, err error) {
	for c.err == nil {
		if !c.inSegment {
			n, err := c.beginSegment(in[used:])
			if n == 0 {
				return used, err
			}
			used += n
		}
		n := copy(c.unplaced, in[used:])
		used += n
		c.unplaced = c.unplaced[n:]
		if len(c.unplaced) > 0 || len(in)-used < c.segment.trailerLen() {
			break
		}
		used += c.segment.trailerLen()
		c.inSegment, c.unplaced = false, nil
		c.heard, c.maySend = true, true
		if f := c.endSegment(); f != nil {
			return used, c.blame(f, nil)
		}
	}
	return used, nil
}

// beginSegment vets the FPDU at the start of in and finds the place for its
// payload. It takes no byte if it needs more, or fails.
func (c *conn) beginSegment(in []byte) (used int, err error) {
	if len(in) < lengthLen {
		return 0, nil
	}
	size := announcedLen(in)
	switch {
	case size < minFPDU:
		return 0, faultf(ddpCatastrophic, "the peer sent a frame of %d bytes, shorter than any header", size)
	case len(in) < minFPDU, c.terms.crc && len(in) < size:
		return 0, nil
	case c.terms.crc && !checksumMatches(in[:size]):
		return 0, faultf(mpaBadCRC, "a frame from the peer failed its CRC check")
	}
	h := &c.segment
	if f := h.parse(in); f != nil {
		return 0, f
	}
	used = h.op.headerLen()
	var f *fault
	var request []byte
	switch h.op {
	case opWrite:
		if h.size > 0 { // RFC 5041 section 5.2: an empty segment's STag is not checked
			c.unplaced, f = c.regions.remote(opWrite, h.stag, h.offset, uint64(h.size))
		}
	case opReadResponse:
		c.unplaced, f = c.placeResponse(h)
	case opReadRequest, opTerminate:
		if len(in) < size {
			return 0, nil
		}
		payload := in[used : used+h.size]
		if h.op == opTerminate {
			return 0, explainTerminate(payload)
		}
		used += h.size
		request, f = payload, c.queueResponse(h, payload)
	default:
		c.unplaced, f = c.placeSend(h)
		if whole := h.offset == 0 && h.last && len(in) >= size; f == nil && whole && c.lends {
			c.receives.at(c.received).completion.Lent, c.unplaced = in[used:][:h.size:h.size], nil
			used += h.size
		}
	}
	if f != nil {
		return 0, c.blame(f, request)
	}
	c.inSegment = true
	return used, nil
}

// blame names the current segment, and a Read Request's payload, in f's Terminate.
func (c *conn) blame(f *fault, request []byte) error {
	f.culprit = make([]byte, c.segment.op.headerLen())
	c.segment.put(f.culprit)
	if len(request) == readRequestLen {
		f.culprit = append(f.culprit, request...)
	}
	return f
}

func (c *conn) checkSequence(h *header) *fault {
	if want := c.receivedMSN[h.op.queue()] + 1; h.msn != want {
		return faultf(untaggedBadMSN, "the peer's %v has sequence number %d, not %d", h.op, h.msn, want)
	}
	return nil
}

func (c *conn) placeSend(h *header) ([]byte, *fault) {
	if f := c.checkSequence(h); f != nil {
		return nil, f
	}
	if c.received == c.receives.len {
		return nil, faultf(untaggedNoBuffer, "the peer's %v found no receive buffer posted", h.op)
	}
	r := c.receives.at(c.received)
	start := r.completion.Len
	switch {
	case h.offset != uint64(start):
		return nil, faultf(untaggedBadOffset, "a segment of the peer's %v is at offset %d, not %d", h.op, h.offset, start)
	case h.size > len(r.buf)-start:
		return nil, faultf(untaggedTooLong, "the peer's %v is too long for the receive buffer of %d bytes", h.op, len(r.buf))
	}
	r.completion.Len += h.size
	return r.buf[start:r.completion.Len], nil
}

// placeResponse admits only the very next bytes of the oldest Read, so that a
// Read that completes has no hole with stale data in it.
func (c *conn) placeResponse(h *header) ([]byte, *fault) {
	if c.reads.len == 0 {
		return nil, faultf(rdmapBadOpcode, "the peer sent a Read Response with no Read outstanding")
	}
	sink := c.reads.at(0)
	switch {
	case h.size > len(sink.buf):
		return nil, faultf(taggedBounds, "the peer's Read Response is %d bytes too long", h.size-len(sink.buf))
	case h.last && h.size < len(sink.buf):
		return nil, faultf(taggedBounds, "the peer's Read Response is %d bytes short", len(sink.buf)-h.size)
	case h.size == 0:
		return nil, nil
	case h.stag != sink.stag:
		return nil, faultf(taggedBadSTag, "the peer's Read Response names key %#x, not %#x", h.stag, sink.stag)
	case h.offset != sink.addr:
		return nil, faultf(taggedBounds, "the peer's Read Response is at address %#x, not %#x", h.offset, sink.addr)
	}
	place := sink.buf[:h.size]
	sink.buf, sink.addr = sink.buf[h.size:], sink.addr+uint64(h.size)
	return place, nil
}

func (c *conn) queueResponse(h *header, payload []byte) *fault {
	if f := c.checkSequence(h); f != nil {
		return f
	}
	switch {
	case h.offset != 0 || !h.last || h.size != readRequestLen:
		return faultf(rdmapStreamBroken, "the peer's Read Request is not one segment of %d bytes", readRequestLen)
	case c.responses.len == c.terms.ird:
		return faultf(rdmapStreamBroken, "the peer has more than the agreed %d RDMA Reads in flight", c.terms.ird)
	}
	request := parseReadRequest(payload)
	if _, f := c.readSource(&request); f != nil {
		return f
	}
	*c.responses.push() = request
	c.receivedMSN[readQueueNumber]++
	return nil
}

// endSegment completes the message if the segment was its last.
func (c *conn) endSegment() *fault {
	h := &c.segment
	switch {
	case !h.last, h.op == opWrite, h.op == opReadRequest:
		return nil
	case h.op == opReadResponse:
		c.reads.pop()
		c.readsAnswered++
		return nil
	case h.op.invalidates():
		if c.responses.len > 0 {
			c.transmitLocked() // an earlier Read may be from the same region
		}
		if f := c.regions.invalidate(h.stag); f != nil {
			return f
		}
		completion := &c.receives.at(c.received).completion
		completion.Invalidated, completion.InvalidatedKey = true, h.stag
	}
	c.received++
	c.receivedMSN[sendQueueNumber]++
	return nil
}
