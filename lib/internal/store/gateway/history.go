package gateway

import "time"

const (
	// historyLength is how many writes of other connections may be admitted before a connection needs a new confirmation.
	historyLength = 512
	// priorityTimeout is the longest that other connections wait for one that keeps losing to their writes.
	priorityTimeout = time.Second
)

type admittedWrite struct {
	connection *Connection
	admitted   Stamp
	start, end int64
}

// A writeHistory has the latest writes to an image at one member. It keeps ranges only once two connections have written.
type writeHistory struct {
	latest admittedWrite
	// latestOther is the stamp of the latest write that did not come from latest.connection.
	latestOther Stamp
	// ring has every write after evicted. Its oldest is at nextIndex.
	ring      []admittedWrite
	nextIndex int
	evicted   Stamp
	// Until priorityDeadline only priorityConnection may write, unless it is nil.
	priorityConnection *Connection
	priorityDeadline   time.Duration
}

// permitsWrite applies rule 3. A connection that it refuses twice in a row gets priority, or the others could starve it.
func (h *writeHistory) permitsWrite(connection *Connection, start, end int64, now time.Duration) bool {
	if h.priorityConnection != nil && h.priorityConnection != connection && now < h.priorityDeadline {
		return false
	}
	h.priorityConnection = nil
	isRefused := h.mayHaveOverwritten(connection, start, end)
	if isRefused && connection.lostToOverlap {
		h.priorityConnection, h.priorityDeadline = connection, now+priorityTimeout
	}
	connection.lostToOverlap = isRefused
	return !isRefused
}

func (h *writeHistory) add(write admittedWrite) {
	if write.connection != h.latest.connection {
		h.latestOther = h.latest.admitted
	}
	switch h.latest = write; {
	case h.latestOther == 0:
		h.evicted = write.admitted
	case len(h.ring) < historyLength:
		h.ring = append(h.ring, write)
	default:
		h.evicted, h.ring[h.nextIndex] = h.ring[h.nextIndex].admitted, write
		h.nextIndex = (h.nextIndex + 1) % historyLength
	}
}

// mayHaveOverwritten reports whether another connection may have written from start to end since connection was confirmed.
func (h *writeHistory) mayHaveOverwritten(connection *Connection, start, end int64) bool {
	latestOther := h.latest.admitted
	if connection == h.latest.connection {
		latestOther = h.latestOther
	}
	if latestOther < connection.confirmed {
		return false
	}
	for _, write := range h.ring {
		if write.admitted > connection.confirmed && write.connection != connection && write.start < end && start < write.end {
			return true
		}
	}
	return h.evicted > connection.confirmed
}
