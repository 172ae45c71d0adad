package verbs

import "strconv"

// Access says what the peer may do with a region. Local work needs no right.
type Access uint8

// The peer's rights.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	// RemoteInvalidate lets the peer revoke the region with [OpSendInvalidate];
	// it must still be deregistered. Where a provider cannot offer that,
	// Register fails with errors.ErrUnsupported.
	RemoteInvalidate
	// ReadSink says that this end's Reads will fill the region. It is no right,
	// but it spares an iWARP adapter a second registration, and there lets the peer write.
	ReadSink
	// RelaxedOrder lets an adapter place bytes in any order, which is faster on
	// some machines. A completion still follows all the bytes before it.
	RelaxedOrder
)

// A Region is registered memory. The peer names its byte i as Addr+i under
// RemoteKey.
type Region struct {
	Addr                uint64
	LocalKey, RemoteKey uint32
}

// Op is a kind of work.
type Op uint8

// The kinds of work.
const (
	OpSend Op = iota + 1
	// OpSendInvalidate is a Send that also revokes the peer's RemoteKey.
	OpSendInvalidate
	OpWrite
	// OpRead completes only when every byte has arrived.
	OpRead
	// OpReceive appears in completions only.
	OpReceive
)

func (op Op) String() string {
	switch op {
	case OpSend:
		return "Send"
	case OpSendInvalidate:
		return "Send with Invalidate"
	case OpWrite:
		return "RDMA Write"
	case OpRead:
		return "RDMA Read"
	case OpReceive:
		return "Receive"
	}
	return "operation " + strconv.Itoa(int(op))
}

// Work is a request for the send queue.
type Work struct {
	// ID comes back in the completion.
	ID uint64
	Op Op
	// Quiet work yields no completion.
	Quiet bool
	// Inline data needs no region and is the caller's again when Post returns.
	// It is for Sends and Writes of up to [Info.MaxInline] bytes.
	Inline bool
	// Header goes before Data in inline work, and counts towards that limit.
	// Other work has none.
	Header []byte
	// Data is the source, or a Read's destination, inside LocalKey's region.
	Data     []byte
	LocalKey uint32
	// RemoteKey and RemoteAddr name the peer's memory.
	RemoteKey  uint32
	RemoteAddr uint64
}

// Receive is a buffer, inside LocalKey's region, for one Send from the peer.
type Receive struct {
	ID       uint64
	Data     []byte
	LocalKey uint32
}

// A Completion reports work that succeeded. That of a Send or Write frees the
// buffer; it does not prove that the peer has the bytes.
type Completion struct {
	ID uint64
	Op Op
	// Invalidated reports that the received Send revoked InvalidatedKey.
	Invalidated    bool
	InvalidatedKey uint32
	// Len is the size of a received Send.
	Len int
	// Lent, unless it is nil, holds a received Send in place of its buffer, until
	// the next Poll. See [Config.Borrow].
	Lent []byte
}
