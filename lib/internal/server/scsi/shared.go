package scsi

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/reservation"
	"rdmastor/internal/store/gateway"
	wire "rdmastor/pdu/scsi"
)

// sharedState is what the gateways of a [store.Shared] keep together. The record's version
// covers it and sharedEvent: keys may be added, but none may change.
type sharedState struct {
	reservation.State
	// These two are State's, which leaves them out of its JSON.
	Changes uint32 `json:"generation,omitempty"`
	APTPL   bool   `json:"aptpl,omitempty"`
	// SPC2 holds a RESERVE(6), for as long as its gateway has the store.
	SPC2      *sharedNexus `json:"reserve6,omitempty"`
	Protected bool         `json:"protected,omitempty"`
}

// A sharedNexus is one session at one gateway.
type sharedNexus struct {
	reservation.Nexus
	Member uint64 `json:"member"`
	Serial uint64 `json:"serial"`
}

// A sharedEvent is what every gateway does once, when it learns of a change.
type sharedEvent struct {
	From    sharedNexus                `json:"from"`
	Notices []reservation.Notice       `json:"notices,omitempty"`
	Aborted []reservation.Registration `json:"aborted,omitempty"`
	// Reset has been carried out at the sender's gateway already.
	Reset bool `json:"reset,omitempty"`
	// Dropped has lost its RESERVE(6) to the operator.
	Dropped *sharedNexus `json:"dropped,omitempty"`
}

// A sharedChange is the state as it is now, and the event that is to go with its next version.
type sharedChange struct {
	sharedState
	sharedEvent
}

var nexusSerials atomic.Uint64

func (s *sharedNexus) is(other *sharedNexus) bool {
	return s != nil && s.Member == other.Member && s.Serial == other.Serial
}

func (c *sharedChange) take(outcome *reservation.Outcome) {
	c.State, c.Notices, c.Aborted = outcome.State, outcome.Notices, outcome.Aborted
}

func readShared(update gateway.Update) (s sharedState, err error) {
	if len(update.State) > 0 {
		err = json.Unmarshal(update.State, &s)
	}
	if err = errors.Join(err, s.Vet()); err != nil {
		return s, fmt.Errorf("the reservations that Ceph keeps cannot be read (%w); drop them with clear-reservations", err)
	}
	s.Generation, s.Persist = s.Changes, s.APTPL
	if s.SPC2 != nil && !slices.Contains(update.Users, s.SPC2.Member) {
		s.SPC2 = nil
	}
	return s, nil
}

// changeShared returns once what edit has seen, or has made if it reports true, holds at every
// gateway. edit may be called several times. Without a sender, it gets an empty state in place of a damaged one.
func (u *Unit) changeShared(sender *Nexus, edit func(*sharedChange) bool) error {
	var damage error
	err := u.shared.Change(func(update gateway.Update) (state, event []byte) {
		c := sharedChange{sharedEvent: sharedEvent{From: sharedNexus{Member: update.Self}}}
		if c.sharedState, damage = readShared(update); sender != nil {
			c.From.Nexus, c.From.Serial = sender.id, sender.serial
		} else if damage != nil {
			c.sharedState, damage = sharedState{}, nil
		}
		if damage != nil || !edit(&c) {
			return nil, nil
		}
		c.Changes, c.APTPL = c.Generation, c.Persist
		state, _ = json.Marshal(c.sharedState) // They have only strings and numbers.
		event, _ = json.Marshal(c.sharedEvent)
		return state, event
	})
	return errors.Join(err, damage)
}

// changeShared gives t the status that edit's last call left, unless the change fails.
func (t *Task) changeShared(edit func(*sharedChange) bool) {
	u, length, wanted := t.path.unit, t.length, t.wanted
	err := u.changeShared(t.path.nexus, func(c *sharedChange) bool {
		t.status, t.length, t.wanted = wire.Good, length, wanted
		return t.mayGoOn() && edit(c) && t.status == wire.Good
	})
	if err != nil {
		u.storeFailed(t, "asking the other gateways", wire.WriteError, err)
	}
}

// follow makes the unit's own copy of the state, against which commands are checked.
func (u *Unit) follow(update gateway.Update, missed bool) {
	u.followGateways(&update)
	var event sharedEvent
	s, err := readShared(update)
	if err == nil && len(update.Event) > 0 {
		err = json.Unmarshal(update.Event, &event)
	}
	if err != nil { // A host that was fenced must not get in.
		u.damage.Store(&err)
		return
	}
	// find returns nil for a session of another gateway, and for one that has ended.
	find := func(n *sharedNexus) (found *path) {
		u.eachPath(func(p *path) {
			if n.is(&sharedNexus{Member: update.Self, Serial: p.nexus.serial}) {
				found = p
			}
		})
		return found
	}
	u.reservations.persistent.Store(&s.State)
	u.followHolder(s.SPC2, update.Self)
	sender, senderNexus := find(&event.From), (*Nexus)(nil)
	if sender != nil {
		senderNexus = sender.nexus
	}
	if s.Protected != u.settings.Load().protected {
		u.change(sender, func(own *settings) { own.protected = s.Protected })
	}
	u.notify(&reservation.Outcome{Notices: event.Notices, Aborted: event.Aborted}, senderNexus)
	if dropped := find(event.Dropped); dropped != nil {
		dropped.raise(wasReset)
	}
	if missed || event.Reset && event.From.Member != update.Self {
		u.resets.Add(1)
		u.eachPath(func(p *path) { p.raise(wasReset) })
	}
	u.damage.Store(nil)
}

// followHolder takes the lock under which a path is removed, so that a session's end is not missed.
func (u *Unit) followHolder(holder *sharedNexus, self uint64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	var found *Nexus
	switch {
	case holder == nil:
	case holder.Member != self:
		found = &Nexus{id: holder.Nexus}
	default:
		u.eachPathLocked(func(p *path) {
			if p.nexus.serial == holder.Serial {
				found = p.nexus
			}
		})
		if found == nil {
			go u.releaseShared(&Nexus{serial: holder.Serial})
		}
	}
	u.reservations.spc2Holder.Store(found)
}

// releaseShared ends the RESERVE(6) of a session that has ended.
func (u *Unit) releaseShared(n *Nexus) {
	// If it fails, this gateway has lost its place, and the reservation with it.
	_ = u.changeShared(n, func(c *sharedChange) bool {
		held := c.SPC2.is(&c.From)
		c.SPC2 = nil
		return held
	})
}

// runSharedSPC2 has the rules of planSPC2.
func (t *Task) runSharedSPC2(reserve bool) {
	t.changeShared(func(c *sharedChange) bool {
		switch held := c.SPC2.is(&c.From); {
		case len(c.Registrations) > 0:
			if !c.GivesAccess(&c.From.Nexus) {
				t.end(wire.ReservationConflict)
			}
		case reserve && c.SPC2 == nil:
			c.SPC2 = &c.From
			return true
		case reserve && !held:
			t.end(wire.ReservationConflict)
		case !reserve && held:
			c.SPC2 = nil
			return true
		}
		return false
	})
}

// resetShared has the other gateways carry out a reset. It keeps trying while writes
// could come through p, since the answer says that no older write can land.
func (q *Queue) resetShared(p *path) {
	reset := func(c *sharedChange) bool {
		c.Reset, c.SPC2 = true, nil
		return true
	}
	for u := p.unit; u.changeShared(q.nexus, reset) != nil && !q.stopped.Load() && !p.removed.Load() && u.damage.Load() == nil; {
		time.Sleep(gateway.RoundInterval)
	}
}

// Unreachable says why the unit's commands fail, so that hosts turn to other gateways, or is nil.
func (u *Unit) Unreachable() error {
	if u.shared == nil {
		return nil
	} else if damage := u.damage.Load(); damage != nil {
		return *damage
	}
	return u.shared.Fault()
}
