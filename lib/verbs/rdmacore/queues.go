//go:build rdmacore

package rdmacore

import "rdmastor/verbs"

// receiveID marks the device's work requests that are receives, since a failed
// completion does not say. The others carry their sequence number.
const receiveID = 1 << 63

// A sendQueue holds unfinished work in order. The device has the first started
// entries, and the rest wait for room.
type sendQueue struct {
	depth, maxReads int
	// signalAll is for siw, which lends the pages of unsignalled work to TCP
	// uncopied, and completes later work while TCP still has them.
	signalAll bool

	entries ring[sendEntry]
	// first is the sequence number of the oldest entry.
	first   uint64
	started int
	// passed counts the entries up to the latest one that the device completed.
	passed int
	// reads counts started Reads that have not completed.
	reads int
	// unsignalled counts what has been started since the last signalled entry.
	unsignalled int
}

type sendEntry struct {
	verbs.Work
	completed bool
}

func (q *sendQueue) push(w verbs.Work) { q.entries.push(sendEntry{Work: w}) }

// start returns the next work that the device has room for, or nil.
//
// Only a completion frees room, so quiet work is signalled every half queue.
// Reads always are: siw completes later work ahead of them.
func (q *sendQueue) start() (w *verbs.Work, sequence uint64, signalled bool) {
	if q.started == q.entries.len || q.started == q.depth {
		return nil, 0, false
	}
	w = &q.entries.at(q.started).Work
	if w.Op == verbs.OpRead {
		if q.reads == q.maxReads {
			return nil, 0, false
		}
		q.reads++
	}
	sequence = q.first + uint64(q.started)
	q.started++
	q.unsignalled++
	if signalled = !w.Quiet || q.signalAll || w.Op == verbs.OpRead || 2*q.unsignalled >= q.depth; signalled {
		q.unsignalled = 0
	}
	return w, sequence, signalled
}

// find returns the started entry with a sequence number, or nil.
func (q *sendQueue) find(sequence uint64) *sendEntry {
	if i := sequence - q.first; i < uint64(q.started) {
		return q.entries.at(int(i))
	}
	return nil
}

// complete records the success of an entry that find knows, and appends the
// completions now due to ready.
func (q *sendQueue) complete(sequence uint64, ready *ring[verbs.Completion]) {
	e := q.find(sequence)
	e.completed = true
	if e.Op == verbs.OpRead {
		q.reads--
	}
	q.passed = max(q.passed, int(sequence-q.first)+1)
	for q.passed > 0 {
		if oldest := q.entries.at(0); oldest.Op == verbs.OpRead && !oldest.completed {
			return
		}
		if w := q.entries.pop(); !w.Quiet {
			ready.push(verbs.Completion{ID: w.ID, Op: w.Op})
		}
		q.first++
		q.started--
		q.passed--
	}
}

// A receiveQueue holds unfilled receives in order. The device has the first
// started entries; more wait only where its depth is below the caller's limit.
type receiveQueue struct {
	depth, limit int
	entries      ring[verbs.Receive]
	started      int
}

// start returns the next receive that the device has room for, or nil.
func (q *receiveQueue) start() *verbs.Receive {
	if q.started == q.entries.len || q.started == q.depth {
		return nil
	}
	q.started++
	return q.entries.at(q.started - 1)
}

// complete removes the oldest receive, which must have been started.
func (q *receiveQueue) complete() verbs.Receive {
	q.started--
	return q.entries.pop()
}
