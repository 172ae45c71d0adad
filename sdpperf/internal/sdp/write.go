package sdp

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

// postStep is how many Data messages are posted at once, so that the peer can
// start on them while more are copied.
const postStep = 4

// An advert is this end's SrcAvail. It is open until the peer has fetched all of
// it or sent SendSm, and the peer does one of those even after a cancel.
type advert struct {
	open      bool
	unfetched int
	cancelDue bool
}

// Write sends p. At a deadline the peer gets exactly the bytes counted, and the
// stream can go on from there.
func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.write(p)
	if err != nil {
		return n, c.opError("write", err)
	}
	return n, nil
}

func (c *Conn) write(p []byte) (n int, err error) {
	if err := c.takeTurn(&c.writing, c.writeInterrupted); err != nil {
		return 0, err
	}
	defer c.endTurn(&c.writing)
	c.scheduleProbe()
	threshold := cmp.Or(c.cfg.ZcopyThreshold, DefaultZcopyThreshold)
	zeroCopy := threshold > 0 && len(p) >= threshold
	for err = c.writeInterrupted(); err == nil && n < len(p); {
		end := min(len(p), n+c.transferLimit())
		if zeroCopy {
			n += c.advertise(p[n:end])
		}
		var copied int
		copied, err = c.copyOut(p[n:end])
		n += copied
	}
	return n, err
}

func (c *Conn) writeInterrupted() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.writeClosed:
		return syscall.EPIPE
	case c.err != nil:
		return c.err
	case c.writeDeadline.passed:
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (c *Conn) awaitPayloadCredit() error {
	for {
		if err := c.writeInterrupted(); err != nil || c.canSend(ownPayloadCredits) {
			return err
		}
		c.await()
	}
}

// copyOut sends p as Data messages.
func (c *Conn) copyOut(p []byte) (n int, err error) {
	for n < len(p) {
		if err := c.awaitPayloadCredit(); err != nil {
			return n, err
		}
		end := n
		for end < len(p) && len(c.batch) < postStep && c.canSend(ownPayloadCredits) {
			message := c.queue(wire.IDData, wire.HeaderLength+min(len(p)-end, c.peerPayload))
			end += copy(message[wire.HeaderLength:], p[end:])
		}
		if c.flush(); !c.refused {
			c.dataInFlight, c.dataSeq = true, c.sentSeq
			c.stats.BcopySent += int64(end - n)
			n = end
		}
	}
	return n, nil
}

// advertise offers p to the peer, and returns how much of it was fetched. The
// rest is for copyOut, to send or to say why not.
func (c *Conn) advertise(p []byte) int {
	if c.awaitPayloadCredit() != nil {
		return 0
	}
	region, err := c.register(p, verbs.RemoteRead)
	if err != nil {
		return 0 // as at the limit on locked memory, which a copy does not need
	}
	defer c.deregister(p, region)
	c.advert = advert{open: true, unfetched: len(p)}
	srcAvail := wire.SrcAvail{Length: uint32(len(p)), Key: region.RemoteKey, Addr: region.Addr}
	srcAvail.Encode(c.queue(wire.IDSrcAvail, wire.SrcAvailLength))
	c.flush()
	c.timeOffer()

	for c.advert.open && c.writeInterrupted() == nil {
		c.await()
	}
	switch {
	case c.err != nil:
	case c.advert.open:
		c.stats.Cancels++
		c.advert.cancelDue = true
		c.sendControl()
		c.awaitPeer("answer a SrcAvailCancel", func() bool { return !c.advert.open })
	case c.advert.unfetched > 0:
		c.stats.Declined++
	}
	fetched := len(p) - c.advert.unfetched
	c.stats.ZcopySent += int64(fetched)
	return fetched
}

func (c *Conn) receiveRdmaRdCompl(message []byte) error {
	done, err := wire.ParseRdmaRdCompl(message)
	switch {
	case err != nil:
		return err
	case !c.advert.open:
		return errors.New("the peer sent RdmaRdCompl with no SrcAvail open")
	case int64(done.Length) > int64(c.advert.unfetched):
		return fmt.Errorf("the peer claims to have fetched %d bytes of the %d on offer", done.Length, c.advert.unfetched)
	}
	if c.advert.unfetched -= int(done.Length); c.advert.unfetched == 0 {
		c.advert = advert{}
	}
	return nil
}

func (c *Conn) receiveSendSm() error {
	if !c.advert.open {
		return errors.New("the peer sent SendSm with no SrcAvail open")
	}
	c.advert = advert{unfetched: c.advert.unfetched}
	return nil
}
