package sdp

import (
	"fmt"
	"time"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

const (
	// minFetch is the shortest Read that takes a part of an offer. Each part
	// costs a round trip, so shorter ones are better served by buffer copy.
	minFetch = 32 << 10
	// crossingFactor shortens an offer's life while this end's own is open. Both
	// programs may be in Write, each waiting for the other to read.
	crossingFactor = 20
)

// An offer is the peer's SrcAvail, whose bytes follow those in the inbox. It is
// open until its last answer has been sent.
type offer struct {
	open, declined bool
	key            uint32
	addr           uint64
	// Bytes go from unfetched to unreported when an RDMA Read completes.
	unfetched, unreported uint32
	fetching              uint32 // the length of the RDMA Read in flight
}

func (o *offer) fetchable() bool { return o.open && !o.declined && o.unfetched > 0 }

// receiveSrcAvail returns the bytes that came with the message.
func (c *Conn) receiveSrcAvail(message []byte) ([]byte, error) {
	s, err := wire.ParseSrcAvail(message)
	if err != nil {
		return nil, err
	}
	inline := message[wire.SrcAvailLength:]
	sent := uint32(len(inline))
	if s.Length <= sent {
		return nil, fmt.Errorf("the peer's SrcAvail of %d bytes, %d of them inline, leaves nothing to fetch", s.Length, sent)
	}
	c.offer = offer{
		open: true, declined: c.closed || c.info.OutboundReads == 0,
		key: s.Key, addr: s.Addr + uint64(sent), unfetched: s.Length - sent,
	}
	c.timeOffer()
	return inline, nil
}

// fetch fills the start of p from the offer. It returns 0 if it has declined the
// offer instead, or the link has ended.
func (c *Conn) fetch(p []byte) int {
	c.stopOfferTimer()
	p = p[:min(int64(len(p)), int64(c.offer.unfetched), int64(c.transferLimit()))]
	if uint32(len(p)) >= min(minFetch, c.offer.unfetched) {
		if region, err := c.register(p, verbs.ReadSink); err == nil {
			defer c.deregister(p, region)
			return c.fetchRegistered(p, region)
		}
	}
	c.declineOffer()
	c.sendControl()
	return 0
}

func (c *Conn) fetchRegistered(p []byte, region verbs.Region) int {
	c.offer.fetching = uint32(len(p))
	c.batch = append(c.batch, verbs.Work{
		Op: verbs.OpRead, Data: p, LocalKey: region.LocalKey, RemoteKey: c.offer.key, RemoteAddr: c.offer.addr,
	})
	c.flush()
	done := func() bool { return c.offer.fetching == 0 }
	for !done() && c.err == nil && c.readInterrupted() == nil {
		c.await()
	}
	if !done() {
		// Only the link's end can stop an RDMA Read.
		c.awaitPeer("finish an RDMA Read", done)
	}
	if !done() {
		return 0
	}
	c.stats.ZcopyReceived += int64(len(p))
	return len(p)
}

func (c *Conn) fetchCompleted() {
	o := &c.offer
	o.addr += uint64(o.fetching)
	o.unfetched -= o.fetching
	o.unreported += o.fetching
	o.fetching = 0
}

// declineOffer has the peer send the rest as Data. Follow it with sendControl.
func (c *Conn) declineOffer() { c.offer.declined = true }

// answerOffer queues the answers to an offer that will be fetched no further.
func (c *Conn) answerOffer() {
	o := &c.offer
	if !o.open || o.fetchable() || o.fetching > 0 {
		return
	}
	if o.unreported > 0 && c.canSend(controlCredits) {
		done := wire.RdmaRdCompl{Length: o.unreported}
		done.Encode(c.queue(wire.IDRdmaRdCompl, wire.RdmaRdComplLength))
		o.unreported = 0
	}
	if o.unfetched > 0 && o.unreported == 0 && c.canSend(controlCredits) {
		c.queue(wire.IDSendSm, wire.HeaderLength)
		o.unfetched = 0
	}
	o.open = o.unfetched > 0 || o.unreported > 0
}

// timeOffer declines an offer unless a Read comes soon. The peer's Write then
// gets as far as the buffers allow, as it would on TCP.
func (c *Conn) timeOffer() {
	if !c.offerUnattended() {
		return
	}
	life := c.cfg.offerLife
	if c.advert.open {
		life /= crossingFactor
	}
	if c.offerTimer != nil {
		c.offerTimer.Reset(life)
		return
	}
	c.offerTimer = time.AfterFunc(life, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.offerUnattended() {
			c.declineOffer()
			c.sendControl()
		}
	})
}

func (c *Conn) offerUnattended() bool {
	return c.offer.fetchable() && c.reading.callers == 0 && c.err == nil
}

func (c *Conn) stopOfferTimer() {
	if c.offerTimer != nil {
		c.offerTimer.Stop()
	}
}
