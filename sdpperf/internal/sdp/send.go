package sdp

import (
	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

// signalStep is how many Sends share one completion.
const signalStep = sendCount / 2

type sender struct {
	writing     turn
	peerPayload int // the most that the peer's buffers take
	advert      advert

	// Sends are counted from 1, and a completion's ID is its Send's number.
	sends, sendsCompleted, lastSignalled uint64
	batch                                []verbs.Work
	// refused is set once Post has failed. The link's end is left to Poll, which
	// first delivers what was received.
	refused bool

	// dataInFlight is set until the peer acknowledges the Data numbered dataSeq.
	dataInFlight bool
	dataSeq      uint32

	writeClosed, disconnSent bool
	disconnSeq               uint32
}

func (c *Conn) canSend(credits int) bool {
	return c.err == nil && !c.refused && c.ownCredits() >= credits && c.sends-c.sendsCompleted < sendCount
}

// queue adds a message to the batch, for the caller to fill in after the header.
func (c *Conn) queue(id wire.ID, length int) []byte {
	c.sends++
	message := c.sendBuffer(c.sends)[:length]
	header := c.stamp(id, length)
	header.Encode(message)
	// Close must know when the last acknowledgement has left.
	signalled := c.sends-c.lastSignalled >= signalStep || c.ackDue
	if signalled {
		c.lastSignalled = c.sends
	}
	c.ackDue = false
	c.batch = append(c.batch, verbs.Work{ID: c.sends, Op: verbs.OpSend, Quiet: !signalled, Data: message, LocalKey: c.key})
	return message
}

// flush posts the batch, after the receive buffers that it may promise.
func (c *Conn) flush() {
	if len(c.reposts) > 0 {
		// This fails only on a link that has ended, which Poll reports.
		_ = c.link.PostReceive(c.reposts)
		c.reposts = c.reposts[:0]
	}
	if len(c.batch) > 0 {
		c.refused = c.link.Post(c.batch) != nil || c.refused
		clear(c.batch) // it may name a caller's buffer
		c.batch = c.batch[:0]
	}
}

// sendControl sends the messages without payload that are due, as far as credits
// allow. It must follow every change that can make one due or possible.
func (c *Conn) sendControl() {
	if c.err != nil {
		return
	}
	c.answerOffer()
	if c.advert.cancelDue && c.canSend(controlCredits) {
		c.advert.cancelDue = false
		c.queue(wire.IDSrcAvailCancel, wire.HeaderLength)
	}
	if c.writeClosed && !c.disconnSent && !c.advert.open && c.canSend(controlCredits) {
		c.queue(wire.IDDisConn, wire.HeaderLength)
		c.disconnSent, c.disconnSeq = true, c.sentSeq
	}
	if (c.updateDue() || c.ackDue) && c.canSend(updateCredits) {
		c.queue(wire.IDData, wire.HeaderLength)
	}
	c.flush()
}

// sendAbort tells a peer that would take the disconnect for an orderly one.
func (c *Conn) sendAbort() {
	if c.disconnSent && c.canSend(controlCredits) {
		c.queue(wire.IDAbortConn, wire.HeaderLength)
		c.flush()
	}
}
