package sdp

import (
	"fmt"
	"syscall"
	"time"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

type receiver struct {
	reading turn
	inbox   inbox
	// reposts count as posted; flush makes that true before the peer hears of it.
	reposts []verbs.Receive

	offer      offer
	offerTimer *time.Timer

	disconnReceived bool
	// ackDue asks for a message that acknowledges all so far, as a close at either
	// end needs. It is set only with credits to grant.
	ackDue bool
}

var errAborted = fmt.Errorf("the peer aborted the connection: %w", syscall.ECONNRESET)

// receive acts on the message in a receive buffer. An error ends the connection.
func (c *Conn) receive(buffer, length int) error {
	message := c.receiveBuffer(buffer)[:length]
	h, err := wire.ParseHeader(message)
	if err != nil {
		return err
	}
	if err := c.admit(h); err != nil {
		return err
	}
	c.dataInFlight = c.dataInFlight && !c.acknowledged(c.dataSeq)

	if h.ID == wire.IDData && length > wire.HeaderLength || h.ID == wire.IDSrcAvail || h.ID == wire.IDDisConn {
		switch {
		case c.disconnReceived:
			return fmt.Errorf("the peer sent %v after its DisConn", h.ID)
		case c.offer.open:
			return fmt.Errorf("the peer sent %v while its SrcAvail was open", h.ID)
		}
	}
	var payload []byte
	switch h.ID {
	case wire.IDData:
		payload = message[wire.HeaderLength:]
	case wire.IDSrcAvail:
		payload, err = c.receiveSrcAvail(message)
	case wire.IDSrcAvailCancel:
		c.declineOffer() // there is none if the cancel crossed its answer
	case wire.IDRdmaRdCompl:
		err = c.receiveRdmaRdCompl(message)
	case wire.IDSendSm:
		err = c.receiveSendSm()
	case wire.IDDisConn:
		c.disconnReceived, c.ackDue = true, true
	case wire.IDAbortConn:
		err = errAborted
	default:
		err = fmt.Errorf("the peer sent %v, which is not supported", h.ID)
	}
	if len(payload) == 0 || c.closed || !c.inbox.add(buffer, payload) {
		c.repost(buffer)
	}
	return err
}

func (c *Conn) repost(buffer int) {
	c.posted++
	c.reposts = append(c.reposts, verbs.Receive{ID: uint64(buffer), Data: c.receiveBuffer(buffer), LocalKey: c.key})
}

func (c *Conn) discardInput() {
	for c.inbox.len > 0 {
		c.repost(c.inbox.pop())
	}
	c.declineOffer()
}
