package sdp

import (
	"errors"
	"fmt"

	wire "rdmastor/pdu/sdp"
)

// The credits that a sender must hold for each kind of message. So a reader who
// has stopped holds up no control message, and those hold up no update.
const (
	updateCredits  = 1
	controlCredits = 2
	payloadCredits = 3
	// ownPayloadCredits leaves one more than the protocol asks. Two ends with
	// only two free buffers each would answer each other's updates for ever.
	ownPayloadCredits = payloadCredits + 1

	// updateStep is how many freed buffers are worth a message of their own.
	updateStep = receiveCount / 4
)

// credits is the flow control of both directions. A limit is the highest MSeq
// for which a receive buffer has been promised. All compare modulo 2^32.
type credits struct {
	sentSeq, ackedSeq, sendLimit uint32
	receivedSeq, receiveLimit    uint32
	posted                       int // receive buffers
}

func distance(from, to uint32) int { return int(int32(to - from)) }

func (c *credits) ownCredits() int  { return distance(c.sentSeq, c.sendLimit) }
func (c *credits) peerCredits() int { return distance(c.receivedSeq, c.receiveLimit) }

// acknowledged reports whether the peer has received a recent message.
func (c *credits) acknowledged(seq uint32) bool { return distance(seq, c.ackedSeq) >= 0 }

// ungranted counts the posted buffers that the peer has not been told of.
func (c *credits) ungranted() int { return c.posted - c.peerCredits() }

// updateDue may leave the peer unable to send payload, but only while most
// buffers hold unread bytes.
func (c *credits) updateDue() bool {
	return c.ungranted() >= updateStep || c.ungranted() > 0 && c.peerCredits() < controlCredits
}

// stamp spends a credit on a message, and grants all that can be granted.
func (c *credits) stamp(id wire.ID, length int) wire.Header {
	c.sentSeq++
	c.receiveLimit = c.receivedSeq + uint32(c.posted)
	return wire.Header{ID: id, Bufs: uint16(c.posted), Length: uint32(length), MSeq: c.sentSeq, MSeqAck: c.receivedSeq}
}

// admit accounts for a received message, if it keeps to the rules.
func (c *credits) admit(h wire.Header) error {
	need := controlCredits
	switch {
	case h.ID == wire.IDData && h.Length == wire.HeaderLength:
		need = updateCredits
	case h.ID == wire.IDData, h.ID == wire.IDSrcAvail:
		need = payloadCredits
	}
	limit := h.MSeqAck + uint32(h.Bufs)
	switch {
	case h.MSeq != c.receivedSeq+1:
		return fmt.Errorf("the peer's %v has sequence number %d, not %d", h.ID, h.MSeq, c.receivedSeq+1)
	case h.MSeqAck-c.ackedSeq > c.sentSeq-c.ackedSeq:
		return fmt.Errorf("the peer acknowledged message %d, outside %d to %d", h.MSeqAck, c.ackedSeq, c.sentSeq)
	case c.peerCredits() < need:
		return fmt.Errorf("the peer broke the credit rules: its %v needs %d credits and it had %d", h.ID, need, c.peerCredits())
	case distance(c.sendLimit, limit) < 0:
		return fmt.Errorf("the peer broke the credit rules: it took back %d credits", distance(limit, c.sendLimit))
	case c.peerCredits() == updateCredits && limit == c.sendLimit:
		return errors.New("the peer broke the credit rules: it spent its last credit and granted none")
	}
	c.receivedSeq, c.ackedSeq, c.sendLimit = h.MSeq, h.MSeqAck, limit
	c.posted--
	return nil
}
