// Package trace writes a target's PDUs as zstd-compressed pcapng, since no
// packet capture sees an adapter's traffic. Disk data and authentication values
// are left out before anything is kept.
package trace

import (
	"net/netip"
	"time"
)

const (
	// keptPDUs is how many a connection remembers for the case that it ends badly.
	keptPDUs = 64
	// maxHead holds an iSER and an iSCSI header with sense data.
	maxHead = 104
)

// Direction is as the target sees it.
type Direction bool

// The directions.
const (
	Received Direction = false
	Sent     Direction = true
)

// A record is what may be shown of one PDU.
type record struct {
	at        int64 // Unix nanoseconds
	direction Direction
	headLen   uint8
	length    int32 // on the wire: of iSCSI's data segment, or of an SRP unit
	head      [maxHead]byte
	text      []byte // of a login or a text exchange
}

// A Protocol is what a connection speaks.
type Protocol uint8

// The protocols.
const (
	ISCSI Protocol = iota
	ISER
	SRP
)

// A flow is a connection as a trace shows it. It does not change.
type flow struct {
	protocol      Protocol
	local, remote netip.AddrPort
}

// A Recorder takes one connection's PDUs, on that connection's goroutine. It
// never blocks, and allocates only for text.
type Recorder struct {
	tracer *Tracer
	flow   *flow
	now    int64 // zero until the batch's first PDU
	count  int
	ring   [keptPDUs]record
	// continued says, of received and of sent text, that it stopped within a pair.
	continued [2]bool
}

// NewRecorder starts on a connection. On native InfiniBand the addresses are GIDs.
func (t *Tracer) NewRecorder(protocol Protocol, local, remote netip.AddrPort) *Recorder {
	return &Recorder{tracer: t, flow: &flow{protocol, local, remote}}
}

// NewBatch has the clock read again. PDUs of one batch share their time.
func (r *Recorder) NewBatch() { r.now = 0 }

func (r *Recorder) begin(direction Direction, length int) *record {
	if r.now == 0 {
		r.now = time.Now().UnixNano()
	}
	next := &r.ring[r.count%keptPDUs]
	r.count++
	next.at, next.direction, next.length, next.text = r.now, direction, int32(length), nil
	return next
}

func (r *Recorder) commit(done *record) {
	if r.tracer.on.Load() {
		r.tracer.offer(event{flow: r.flow, record: *done})
	}
}

// An Ending is how a connection ended.
type Ending struct {
	// Cause is nil for an orderly end. Otherwise the last PDUs are kept.
	Cause error
	// LoggedIn keeps a flood of refused logins from pushing this one's file out.
	LoggedIn bool
}

// End must be the last call.
func (r *Recorder) End(ending Ending) {
	last := event{flow: r.flow, record: record{at: time.Now().UnixNano()}, ends: true}
	if ending.Cause != nil {
		last.cause = ending.Cause.Error()
	}
	if r.tracer.on.Load() {
		r.tracer.offer(last)
	}
	if ending.Cause == nil || r.count == 0 {
		return
	}
	events := make([]event, 0, keptPDUs+1)
	for i := max(0, r.count-keptPDUs); i < r.count; i++ {
		events = append(events, event{flow: r.flow, record: r.ring[i%keptPDUs]})
	}
	r.tracer.keep(append(events, last), ending.LoggedIn)
}
