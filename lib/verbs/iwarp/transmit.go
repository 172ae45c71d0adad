package iwarp

import (
	"bytes"
	"fmt"
	"time"

	"rdmastor/verbs"
)

const (
	// burst is how much of a long message is offered to the socket at a time,
	// and so about the most of it that is ever copied to the backlog.
	burst = 256 << 10

	// optionRoom is what TCP options, such as SACK, can take from a segment.
	optionRoom = 40
	minRecord  = 128
	// segmentSizeLife is how many bytes go out before the MSS is asked anew.
	segmentSizeLife = 1 << 20

	// emptySTag goes in empty messages, where it is never checked. Some adapters
	// treat 0 specially all the same.
	emptySTag = 1

	firstNudge = 100 * time.Millisecond
	lastNudge  = 8 * time.Second
)

// A sender frames posted work and Read Responses, one whole message after
// another.
type sender struct {
	// maySend is false while an acceptor awaits the first FPDU (RFC 5044 7.1.2).
	maySend bool
	nudger  *time.Timer

	queue  ring[queuedWork]
	framed int          // how many of queue have gone to the socket layer
	copies bytes.Buffer // the data of held work, in order

	reads         ring[readSink] // ours that are in flight
	readsAnswered int            // ours that are answered and not yet retired
	responses     ring[readRequest]

	// responding gives the peer's Reads the turn; they alternate with work.
	responding bool
	position   int // in the message under way
	sentMSN    [queueCount]uint32
	scratch    [readRequestLen]byte

	// With CRC, siw drops a connection whose TCP segments split an FPDU's
	// trailer. So FPDUs go in records that fit one segment.
	recordLen, recordLimit int
	recordLimitExpiry      uint64
}

// A readSink is what the Read Response has yet to fill.
type readSink struct {
	stag uint32
	addr uint64
	buf  []byte
}

// transmitLocked frames and sends all that it can. If it stops for a full
// socket, the shrinking backlog wakes Poll to call it again.
func (c *conn) transmitLocked() {
	for c.maySend && c.err == nil && !c.peerGone {
		more, f := c.frameBatch()
		if f != nil {
			c.failLocked(f)
			return
		}
		c.flushLocked()
		if !more || c.sock.Backlog() > 0 {
			return
		}
	}
}

func (c *conn) flushLocked() {
	if c.recordLen > 0 {
		c.endRecord()
	}
	switch err := c.sock.Flush(); {
	case err == nil:
	case disconnected(err):
		c.peerGone = true
	default:
		c.failLocked(fmt.Errorf("iwarp: connection lost: %w", err))
	}
}

// frameBatch reports whether it stopped for lack of room.
func (c *conn) frameBatch() (more bool, f *fault) {
	for {
		workReady := c.framed < c.queue.len && (c.queue.at(c.framed).Op != verbs.OpRead || c.reads.len < c.terms.ord)
		var done bool
		switch {
		case c.responses.len > 0 && (c.responding || !workReady):
			done, f = c.frameResponse(c.responses.at(0))
			c.responding = !done
		case workReady:
			done = c.frameWork(c.queue.at(c.framed))
			c.responding = done
		default:
			return false, nil
		}
		if !done {
			return true, f
		}
	}
}

func (c *conn) frameWork(w *queuedWork) (done bool) {
	h := header{op: opSend, msn: c.sentMSN[sendQueueNumber] + 1}
	data := w.Data
	if w.held {
		data = c.copies.Next(w.size)
		if c.copies.Len() == 0 && c.copies.Cap() > burst {
			c.copies = bytes.Buffer{} // one slow moment must not cost memory for good
		}
	}
	switch w.Op {
	case verbs.OpWrite:
		h = header{op: opWrite, stag: w.RemoteKey, offset: w.RemoteAddr}
	case verbs.OpSendInvalidate:
		h.op, h.stag = opSendInvalidate, w.RemoteKey
	case verbs.OpRead:
		h = header{op: opReadRequest, msn: c.sentMSN[readQueueNumber] + 1}
		*c.reads.push() = readSink{stag: w.LocalKey, addr: w.sinkAddr, buf: w.Data}
		request := readRequest{
			sinkSTag: w.LocalKey, sinkOffset: w.sinkAddr, size: uint32(w.size),
			sourceSTag: w.RemoteKey, sourceOffset: w.RemoteAddr,
		}
		data = c.scratch[:]
		request.put(data)
	default:
	}
	// Making short work wait would only force a copy of inline work behind it.
	if !c.frameMessage(h, w.Header, data, !w.Inline && len(data) > burst) {
		return false
	}
	if !h.op.tagged() {
		c.sentMSN[h.op.queue()]++
	}
	w.Header, w.Data, w.end = nil, nil, c.sock.Queued()
	c.framed++
	return true
}

// frameResponse looks the source up on every call, since it may have been
// deregistered in between.
func (c *conn) frameResponse(r *readRequest) (done bool, f *fault) {
	source, f := c.readSource(r)
	if f != nil || !c.frameMessage(header{op: opReadResponse, stag: r.sinkSTag, offset: r.sinkOffset}, nil, source, true) {
		return false, f
	}
	c.responses.pop()
	return true, nil
}

func (c *conn) readSource(r *readRequest) ([]byte, *fault) {
	if r.size == 0 {
		return nil, nil
	}
	return c.regions.remote(opReadRequest, r.sourceSTag, r.sourceOffset, uint64(r.size))
}

// frameMessage cuts head and data, from c.position on, into segments; h is that of
// the first. A paced message stops when the socket is full or has a burst to take.
func (c *conn) frameMessage(h header, head, data []byte, paced bool) (done bool) {
	start, room := h.offset, c.fpduLimit()-h.op.headerLen()-crcLen
	for !h.last {
		if paced && (c.sock.Backlog() > 0 || c.sock.Queued()-c.sock.Sent() >= burst) {
			return false
		}
		ofHead, ofData := head[min(c.position, len(head)):], data[max(c.position-len(head), 0):]
		rest := len(ofHead) + len(ofData)
		h.offset, h.size, h.last = start+uint64(c.position), min(rest, room), rest <= room
		ofHead = ofHead[:min(len(ofHead), h.size)]
		c.emit(&h, ofHead, ofData[:h.size-len(ofHead)])
		c.position += h.size
	}
	c.position = 0
	return true
}

// fpduLimit is a multiple of four.
func (c *conn) fpduLimit() int {
	if !c.terms.crc {
		return maxSentFPDU
	}
	if c.sock.Queued() >= c.recordLimitExpiry {
		mss, _ := c.sock.SegmentSize() // fails only on a dead socket, which Flush reports
		c.recordLimit = min(max(mss-optionRoom, minRecord), maxSentFPDU) &^ 3
		c.recordLimitExpiry = c.sock.Queued() + segmentSizeLife
	}
	return c.recordLimit
}

// emit adds one FPDU to the batch. The payload, which is head and then data, is in
// use until the next flush.
func (c *conn) emit(h *header, head, data []byte) {
	if !c.terms.crc {
		h.put(c.sock.Reserve(h.op.headerLen()))
		c.sock.Borrow(head)
		c.sock.Borrow(data)
		clear(c.sock.Reserve(h.trailerLen()))
		return
	}
	size := h.fpduLen()
	if c.recordLen+size > c.recordLimit {
		c.endRecord()
	}
	c.recordLen += size
	putFPDU(c.sock.Reserve(size), h, head, data)
}

func (c *conn) endRecord() {
	c.sock.EndRecord()
	c.recordLen = 0
}

// speakFirstLocked starts a dialler's sending, with an empty message of kind
// opener unless that is zero.
func (c *conn) speakFirstLocked(opener verbs.Op) {
	c.maySend = true
	c.scheduleNudgeLocked(firstNudge, c.sock.Queued())
	if opener != 0 {
		c.queue.push().Work = verbs.Work{Op: opener, Quiet: true, LocalKey: emptySTag, RemoteKey: emptySTag}
	}
	c.transmitLocked()
}

// scheduleNudgeLocked works around siw, which sends its MPA reply before it
// watches the socket: a quick first FPDU lies unread until more bytes come.
// While what was sent since start has drawn no answer, a few empty Writes,
// which every peer ignores, supply them.
func (c *conn) scheduleNudgeLocked(delay time.Duration, start uint64) {
	c.nudger = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.err != nil || c.heard {
			return
		}
		if 2*delay <= lastNudge {
			c.scheduleNudgeLocked(2*delay, start)
		}
		if c.sock.Queued() > start && c.position == 0 {
			c.emit(&header{op: opWrite, last: true, stag: emptySTag}, nil, nil)
			c.flushLocked()
		}
	})
}
