package scsi

import wire "rdmastor/pdu/scsi"

// A Transport moves a queue's data. Only Wake is called from other goroutines.
type Transport interface {
	// Fetch asks for [Task.Room] to be filled. The transport calls
	// [Queue.Received] once all of it is there.
	Fetch(t *Task)
	// Abandon gives up a Fetch, and reports whether t.Data is safe from it now.
	// If not, the transport still calls Received when it is.
	Abandon(t *Task) bool
	// Reply sends t.Data and the status. The transport calls [Queue.Release],
	// but not from within Reply, once it has no more use for them.
	Reply(t *Task)
	// Congested holds back commands that return data.
	Congested() bool
	// Wake asks for a call of [Queue.Poll].
	Wake()
}

// Direction says which way data moves, seen from the initiator.
type Direction uint8

// A bidirectional command has both; none is supported.
const (
	In Direction = 1 << iota
	Out
)

// A Request is a command as a transport delivers it.
type Request struct {
	Tag uint64
	// LUN is the eight wire bytes, read big-endian.
	LUN uint64
	CDB [16]byte
	// Ordered and HeadOfQueue are the task attributes; the default is SIMPLE.
	Ordered, HeadOfQueue bool
	// Direction and Expected describe the initiator's buffer.
	Direction Direction
	Expected  uint32
	// Immediate is the start of the data-out, valid during Submit only.
	Immediate []byte
	// Unsolicited is how many bytes of data-out, Immediate included, may come
	// unasked. If that is more than Immediate, [Queue.Received] marks their end.
	Unsolicited int
	// Deferred holds the command back until Received, while the transport learns
	// where its data is. An abort meanwhile goes through [Transport.Abandon].
	Deferred bool
}

// Slot is a small number that no other task of the queue has, under which a
// transport can keep its own state.
func (t *Task) Slot() int { return t.slot }

// SlotOf returns t's element of a slice that grows with the queue.
func SlotOf[State any](states *[]State, t *Task) *State {
	for len(*states) <= t.slot {
		*states = append(*states, *new(State))
	}
	return &(*states)[t.slot]
}

// Data is the buffer to fill in [Transport.Fetch], and any data-in in [Transport.Reply].
func (t *Task) Data() []byte { return t.data }

// Key is Data's registration, unless it is borrowed.
func (t *Task) Key() uint32 { return t.key }

// Borrowed reports that Data is a RAM disk's own memory, which may change.
func (t *Task) Borrowed() bool { return t.borrowed }

// Arrived counts the bytes of data-out that have come.
func (t *Task) Arrived() int { return t.arrived }

// Filled says that the transport has put n more bytes into [Task.Room].
func (t *Task) Filled(n int) { t.arrived += n }

// Status is GOOD until the task fails.
func (t *Task) Status() wire.Status { return t.status }

// Sense applies when the status is CHECK CONDITION.
func (t *Task) Sense() wire.Sense { return t.sense }

// Residual compares what the command moved, or would have, with the initiator's
// buffer: negative by what was left unused, positive by what did not fit.
func (t *Task) Residual() int64 { return int64(t.wanted) - int64(t.Expected) }

// Moves returns the direction that Residual is about.
func (t *Task) Moves() Direction {
	if t.Expected > 0 || t.moves == 0 {
		return t.Direction
	}
	return t.moves
}

// Collecting reports whether unsolicited data is still to come.
func (t *Task) Collecting() bool { return t.collecting }

// Place stores data-out that has come, after what came before. What
// lies beyond the command's needs is dropped.
func (t *Task) Place(data []byte) {
	copy(t.Room(), data)
	t.arrived += len(data)
}

// Room returns the unfilled part of the buffer for data-out.
func (t *Task) Room() []byte {
	room := t.data
	if t.moves != Out {
		room = nil
	} else if t.state == waiting {
		room = t.stash.Data
	}
	return room[min(t.arrived, len(room)):]
}

// FailDataOut fails a task whose data-out came damaged. The rest is still received.
func (t *Task) FailDataOut() { t.fail(wire.AbortedCommand, wire.ProtocolCRCError) }
