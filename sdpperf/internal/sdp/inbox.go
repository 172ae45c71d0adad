package sdp

// mergeLimit is the longest payload that is copied to free its buffer.
const mergeLimit = maxPayload / 4

// An inbox is the receive buffers that hold unread bytes, oldest first.
type inbox struct {
	entries    [receiveCount]inboxEntry
	first, len int
}

type inboxEntry struct {
	buffer int
	unread []byte // its capacity ends with the buffer
}

func (q *inbox) at(i int) *inboxEntry { return &q.entries[(q.first+i)%receiveCount] }

// add reports whether it keeps the buffer. Short payloads share one, or else a
// few dozen unread bytes would block the writer.
func (q *inbox) add(buffer int, payload []byte) (kept bool) {
	if q.len > 0 && len(payload) <= mergeLimit {
		if last := q.at(q.len - 1); len(payload) <= cap(last.unread)-len(last.unread) {
			last.unread = append(last.unread, payload...)
			return false
		}
	}
	*q.at(q.len) = inboxEntry{buffer, payload}
	q.len++
	return true
}

// pop removes the oldest entry and returns its buffer.
func (q *inbox) pop() int {
	buffer := q.at(0).buffer
	q.first = (q.first + 1) % receiveCount
	q.len--
	return buffer
}
