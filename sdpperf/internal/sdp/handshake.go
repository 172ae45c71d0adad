package sdp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

// What a peer may say of receive buffers.
const (
	minPeerBuffers    = 8
	minPeerBufferSize = 64
	maxPeerBufferSize = 1 << 20
)

// refusalPrefix starts the private data of a rejection, and the cause follows.
const refusalPrefix = "SDP1 "

// A Dialer makes the RDMA connection under a stream. A verbs.Provider's Dial
// method is one.
type Dialer func(ctx context.Context, addr verbs.Addr, config verbs.Config) (verbs.Conn, error)

// Dial connects to a [Listener]. The context bounds the handshake only.
func Dial(ctx context.Context, dial Dialer, addr netip.AddrPort, cfg Config) (*Conn, error) {
	c := newConn(cfg)
	if err := c.connect(ctx, dial, addr); err != nil {
		c.Abort()
		return nil, fmt.Errorf("connecting to %v by SDP: %w", addr, explainRejection(err))
	}
	return c, nil
}

// connect runs before c is shared.
func (c *Conn) connect(ctx context.Context, dial Dialer, addr netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.PeerTimeout)
	defer cancel()
	hello := wire.Hello{
		Bufs: receiveCount, Version: wire.Version, IPVersion: 6, MaxAdverts: 1,
		WantedSize: bufferSize, ReceiveSize: bufferSize,
	}
	if addr.Addr().Unmap().Is4() {
		hello.IPVersion = 4
	}
	config := c.linkConfig(wire.HelloLength)
	hello.Encode(config.PrivateData)
	link, err := dial(ctx, verbs.Addr{IP: addr}, config)
	if err != nil {
		return err
	}
	c.link = link
	ack, err := wire.ParseHelloAck(link.Info().PrivateData)
	if err != nil {
		return fmt.Errorf("the peer does not speak SDP: %w", err)
	}
	if err := checkTerms(ack); err != nil {
		return err
	}
	c.start(ack)
	// On iWARP the acceptor may send only once the dialler has.
	c.queue(wire.IDData, wire.HeaderLength)
	c.flush()
	c.background.Go(c.pollInBackground)
	return nil
}

func explainRejection(err error) error {
	if rejected, ok := errors.AsType[*verbs.RejectedError](err); ok {
		if cause, ok := bytes.CutPrefix(rejected.PrivateData, []byte(refusalPrefix)); ok {
			return fmt.Errorf("%w: %q", err, bytes.TrimRight(cause, "\x00"))
		}
	}
	return err
}

// accept answers a request, one way or the other.
func accept(ctx context.Context, request verbs.Request, cfg Config) (*Conn, error) {
	terms, err := checkHello(request.Peer().PrivateData)
	if err != nil {
		refusal := refusalPrefix + err.Error()
		_ = request.Reject([]byte(refusal[:min(len(refusal), verbs.MaxRejectData)])) // err is the one to report
		return nil, err
	}
	c := newConn(cfg)
	ctx, cancel := context.WithTimeout(ctx, c.cfg.PeerTimeout)
	defer cancel()
	config := c.linkConfig(wire.HelloAckLength)
	ack := wire.HelloAck{Bufs: receiveCount, Version: wire.Version, MaxAdverts: 1, ReceiveSize: bufferSize}
	ack.Encode(config.PrivateData)
	link, err := request.Accept(ctx, config)
	if err != nil {
		c.Abort()
		return nil, err
	}
	c.link = link
	c.start(terms)
	c.background.Go(c.pollInBackground)
	return c, nil
}

// checkHello returns the dialler's terms, in the form of an acceptor's.
func checkHello(privateData []byte) (wire.HelloAck, error) {
	hello, err := wire.ParseHello(privateData)
	if err != nil {
		return wire.HelloAck{}, fmt.Errorf("the peer does not speak SDP: %w", err)
	}
	if hello.WantedSize > maxPeerBufferSize {
		return wire.HelloAck{}, fmt.Errorf("the peer asks for buffers of %d bytes, over the limit of %d", hello.WantedSize, maxPeerBufferSize)
	}
	terms := wire.HelloAck{Bufs: hello.Bufs, Version: hello.Version, MaxAdverts: hello.MaxAdverts, ReceiveSize: hello.ReceiveSize}
	return terms, checkTerms(terms)
}

func checkTerms(terms wire.HelloAck) error {
	switch {
	case terms.Version>>4 != wire.Version>>4:
		return fmt.Errorf("the peer speaks SDP version %d, not %d", terms.Version>>4, wire.Version>>4)
	case terms.MaxAdverts == 0:
		return errors.New("the peer's MaxAdverts is 0")
	case terms.Bufs < minPeerBuffers:
		return fmt.Errorf("the peer has %d receive buffers, and needs at least %d", terms.Bufs, minPeerBuffers)
	case terms.ReceiveSize < minPeerBufferSize || terms.ReceiveSize > maxPeerBufferSize:
		return fmt.Errorf("the peer has buffers of %d bytes, outside %d to %d", terms.ReceiveSize, minPeerBufferSize, maxPeerBufferSize)
	}
	return nil
}

// linkConfig runs before c is shared.
func (c *Conn) linkConfig(privateLength int) verbs.Config {
	return verbs.Config{
		PrivateData: make([]byte, privateLength),
		SendDepth:   sendCount + 1, ReceiveDepth: receiveCount,
		OutboundReads: 1, InboundReads: 1,
		Prepare: c.prepare,
	}
}

// start runs before c is shared.
func (c *Conn) start(peer wire.HelloAck) {
	c.info = c.link.Info()
	c.countRegistered(len(c.buffers))
	c.credits = credits{sendLimit: uint32(peer.Bufs), receiveLimit: receiveCount, posted: receiveCount}
	c.peerPayload = min(int(peer.ReceiveSize), bufferSize) - wire.HeaderLength
}
