// Package verbs is a small API for reliable RDMA connections. Package rdmacore
// implements it on adapters and package iwarp on a TCP socket. The interfaces
// are for those providers alone, and may gain methods.
//
// # Progress
//
// One goroutine must keep calling [Conn.Poll]: a software provider moves
// incoming data, and answers the peer's Reads, only inside that call. Every
// other method may be called from any goroutine.
//
// # Buffers
//
// A posted buffer belongs to the provider until its completion (or, for quiet
// work, any later completion of the send queue) is polled, or Close returns.
// There is no receiver-not-ready retry on iWARP: a Send that finds no posted
// receive, or too small a one, may end the connection.
package verbs

import (
	"context"
	"time"
)

// A Provider makes connections of one kind.
type Provider interface {
	// Name is "rdmacore" or "iwarp".
	Name() string
	// Dial connects to addr. A refusal by the peer is a [*RejectedError].
	// The context bounds the set-up only.
	Dial(ctx context.Context, addr Addr, config Config) (Conn, error)
	// Listen accepts connection requests on addr. Port 0 picks a free one.
	// On adapters an IPv6 wildcard does not cover IPv4.
	Listen(addr Addr) (Listener, error)
}

// A Listener delivers connection requests.
type Listener interface {
	// Next waits for a request. After Close it returns net.ErrClosed. After any
	// other error, such as the address moving to another adapter, listen again.
	Next() (Request, error)
	Addr() Addr
	// Close refuses undelivered requests and leaves connections open.
	Close() error
}

// A Request is a peer's wish to connect. Call Accept or Reject, exactly once.
type Request interface {
	// Peer describes the caller.
	Peer() Peer
	// Accept completes the connection. The context bounds the set-up only.
	// The acceptor may post Sends at once; where the wire protocol lets only
	// the dialler speak first, they wait until it has.
	Accept(ctx context.Context, config Config) (Conn, error)
	Reject(privateData []byte) error
}

// The most private data that every fabric carries.
const (
	MaxDialData   = 56
	MaxAcceptData = 196
	MaxRejectData = 148
)

// Config shapes one end of a connection.
type Config struct {
	// PrivateData travels with the request or the acceptance.
	PrivateData []byte
	// SendDepth sizes the send queue. Work beyond it waits in the provider.
	SendDepth int
	// ReceiveDepth is the most receives that may be posted at once.
	ReceiveDepth int
	// OutboundReads and InboundReads are how many RDMA Reads this end would
	// like to have in flight, and to answer at once (ORD and IRD). The device
	// and the peer may lower them; further Reads wait in the provider.
	OutboundReads, InboundReads int
	// AcceptorFirst is set by a dialler whose peer may send before it does.
	AcceptorFirst bool
	// TypeOfService, unless it is 0, is the byte of that name in a dialler's IP
	// packets: four times the DSCP, and the ECN bits. On RoCE the acceptor follows it.
	TypeOfService uint8
	// Borrow lets the provider spare a copy by setting [Completion.Lent].
	Borrow bool
	// Prepare, if set, runs before the peer can send. It may call Register and
	// PostReceive; an error from it abandons the connection.
	Prepare func(Conn) error
}

// Peer describes the two ends of a request or a connection.
type Peer struct {
	Local, Remote Addr
	// PrivateData is what the other end sent. Some fabrics pad it with zeros.
	PrivateData []byte
	// Device and Port name the local adapter; they are zero in software.
	Device string
	Port   int
	// GID is that port's first GID; it is zero in software.
	GID [16]byte
}

// Info describes an established connection.
type Info struct {
	Peer
	Provider string
	// OutboundReads is the agreed number of this end's Reads in flight.
	// At 0 no Read may be posted.
	OutboundReads int
	// MaxInline is the most bytes that one inline work request may carry.
	MaxInline int
	// MaxMessage is the most bytes that any one work request may carry.
	MaxMessage int
	// SendInvalidate reports that [OpSendInvalidate] is known to work here. Some
	// adapters' drivers refuse it.
	SendInvalidate bool
	// CRC reports that software computes MPA's checksum on this connection.
	CRC bool
}

// A Conn is one end of a reliable connection, with a protection domain of its
// own: its keys mean nothing on any other connection.
type Conn interface {
	Info() Info
	// Register lets work requests, and with access the peer, use buf.
	// It may be any memory, the Go heap included. On iWARP adapters, a region
	// that a Read has filled stays writable by the peer, so keep in it nothing
	// that the peer must not change.
	Register(buf []byte, access Access) (Region, error)
	// Deregister returns once the peer can no longer reach the region. No
	// posted work may still refer to it.
	Deregister(region Region) error
	// PostReceive queues buffers for the peer's Sends, which fill them in order.
	PostReceive(receives []Receive) error
	// Post starts work in order. It never waits for the peer, and does not
	// keep the slice. An error ends the connection.
	Post(work []Work) error
	// Poll fills into with completions, waiting for the first until deadline
	// (for ever if it is zero) or Wake, when it returns 0 and no error. It may
	// also do so early. Posted work completes in order, and so do receives.
	//
	// Once the connection has ended, and what completed before has been
	// delivered, Poll returns the first cause: io.EOF if the peer disconnected,
	// net.ErrClosed after Close, [ErrDeviceRemoved], or an error that explains
	// the failure in words. Unfinished work gets no completion.
	Poll(into []Completion, deadline time.Time) (int, error)
	// Wake makes the current Poll return, or else the next one.
	Wake()
	// Close disconnects without waiting for the peer, drops unfinished work and
	// deregisters every region. When it returns, nothing touches a posted
	// buffer. It may be repeated, and unblocks Poll.
	Close() error
}
