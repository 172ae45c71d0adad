package gateway

import (
	"cmp"
	"sync/atomic"
	"time"
)

// A Stamp orders events within one process.
type Stamp uint64

var lastStamp atomic.Uint64

// NewStamp returns a stamp greater than every earlier one.
func NewStamp() Stamp { return Stamp(lastStamp.Add(1)) }

// A Connection is a source of writes that a host abandons as a whole. It is for one goroutine.
type Connection struct {
	confirmed Stamp
	// lostToOverlap says that its last write was refused because of another connection's.
	lostToOverlap bool
}

// Confirm records that the host has replied, on this connection, to a message that was stamped before it was sent.
// The arrival of a command confirms nothing: it may have been in a socket for any time.
func (c *Connection) Confirm(sent Stamp) { c.confirmed = max(c.confirmed, sent) }

// A Ticket is a write that has been admitted. The zero value is ready for one.
type Ticket struct {
	image        *Image
	claim        *claim
	admitted     Stamp
	older, newer *Ticket
}

// Admit must precede a write to the bytes from start to end, and [Ticket.Finish] must follow once Ceph no longer
// has it. The caller must execute overlapping writes in the order of their admission.
// key is from [DeriveHostKey], or AllHosts.
func (i *Image) Admit(t *Ticket, connection *Connection, key string, start, end int64) error {
	m := i.member
	m.mu.Lock()
	defer m.mu.Unlock()
	now := m.cluster.Now()
	if err := i.faultLocked(now); err != nil {
		return err
	}
	c := cmp.Or(i.exclusiveClaim, i.openClaims[key])
	switch {
	case c == nil || c.granted == 0:
		return ErrNotOwner
	case connection.confirmed < c.granted || !i.history.permitsWrite(connection, start, end, now):
		return ErrUnconfirmed
	}
	*t = Ticket{image: i, claim: c, admitted: NewStamp(), older: i.newest}
	i.history.add(admittedWrite{connection, t.admitted, start, end})
	c.writeCount++
	delete(c.waiters, connection)
	if i.newest = t; t.older == nil {
		i.oldest = t
	} else {
		t.older.newer = t
	}
	return nil
}

// Finish does nothing for a ticket that is not in use.
func (t *Ticket) Finish() {
	i := t.image
	if i == nil {
		return
	}
	i.member.mu.Lock()
	defer i.member.mu.Unlock()
	if t.claim.writeCount--; t.older == nil {
		i.oldest = t.newer
	} else {
		t.older.newer = t.newer
	}
	if t.newer == nil {
		i.newest = t.older
	} else {
		t.newer.older = t.older
	}
	*t = Ticket{}
}

// Fault says why hosts should use another gateway for the image, or is nil.
func (i *Image) Fault() error {
	i.member.mu.Lock()
	defer i.member.mu.Unlock()
	return i.faultLocked(i.member.cluster.Now())
}

func (i *Image) faultLocked(now time.Duration) error {
	if m := i.member; m.lost != nil || len(i.others) == 0 || now-m.lastRound <= cutOffAfter {
		return m.lost
	}
	return ErrCutOff
}
