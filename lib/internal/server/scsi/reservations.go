package scsi

import (
	"encoding/hex"
	"sync"
	"sync/atomic"

	"rdmastor/internal/server/reservation"
	wire "rdmastor/pdu/scsi"
)

// reservations are a unit's, of both kinds.
type reservations struct {
	spc2Holder atomic.Pointer[Nexus] // of a RESERVE(6)
	persistent atomic.Pointer[reservation.State]

	mu    sync.Mutex        // held to grant either kind, and to save
	store reservation.Store // nil if they cannot be kept
}

// KeepReservations lets reservations outlast the process, and restores those
// that s holds. Call it before the unit is used. After an error the unit must not
// be served: a host that was fenced off could write again.
func (u *Unit) KeepReservations(s reservation.Store) error {
	state, err := s.Load()
	if err == nil && u.shared == nil { // A shared store keeps its own.
		u.reservations.store = s
		u.reservations.persistent.Store(state)
	}
	return err
}

func (u *Unit) canPersist() bool {
	return u.shared != nil || u.reservations.store != nil && u.reservations.store.CanPersist()
}

// Reservations returns the persistent ones, and the holder of a RESERVE(6), if any.
func (u *Unit) Reservations() (persistent *reservation.State, spc2Holder *reservation.Nexus) {
	if holder := u.reservations.spc2Holder.Load(); holder != nil {
		spc2Holder = &holder.id
	}
	return u.reservations.persistent.Load(), spc2Holder
}

// ClearReservations drops those of both kinds, and tells the registrants.
func (u *Unit) ClearReservations() error {
	if u.shared != nil {
		return u.changeShared(nil, func(c *sharedChange) bool {
			c.take(c.Cleared())
			c.Dropped, c.SPC2 = c.SPC2, nil
			return true
		})
	}
	v := &u.reservations
	v.mu.Lock()
	defer v.mu.Unlock()
	outcome := v.persistent.Load().Cleared()
	if v.store != nil {
		if err := v.store.Save(&outcome.State); err != nil {
			return err
		}
	}
	v.persistent.Store(&outcome.State)
	u.notify(outcome, nil)
	holder := v.spc2Holder.Swap(nil)
	u.eachPath(func(p *path) {
		if p.nexus == holder {
			p.raise(wasReset) // which is what ends such a reservation
		}
	})
	return nil
}

// mayAccess fails t if a reservation stands in the way of a class of command.
func (t *Task) mayAccess(p *path, class class) bool {
	holder, r := p.unit.reservations.spc2Holder.Load(), p.unit.reservations.persistent.Load()
	switch {
	case class < harmless:
		return true
	case holder != nil && holder != p.nexus:
	case r.Type == reservation.None || class == harmless || class == reading && r.Type.AdmitsReaders() || r.GivesAccess(&p.nexus.id):
		return true
	}
	if p.unit.settings.Load().NoReservations { // nobody could clear what is left from before
		return true
	}
	t.end(wire.ReservationConflict)
	return false
}

// planSPC2 gives way to persistent reservations as SPC-4 5.13.3 says. It takes
// their lock: were both kinds granted at once, neither could be released.
func (t *Task) planSPC2(reserve bool, change func(*reservations)) {
	const extentOrThirdParty = 0x1f
	if t.CDB[1]&extentOrThirdParty != 0 {
		t.invalidField()
		return
	}
	t.plan = plan{access: accessReserve, slow: true, run: func(t *Task) {
		if t.path.unit.shared != nil {
			t.runSharedSPC2(reserve)
			return
		}
		v := &t.path.unit.reservations
		v.mu.Lock()
		defer v.mu.Unlock()
		switch r := v.persistent.Load(); {
		case !t.mayGoOn():
		case len(r.Registrations) == 0:
			change(v)
		case !r.GivesAccess(&t.path.nexus.id):
			t.end(wire.ReservationConflict)
		}
	}}
}

// planReserveSPC2 is RESERVE(6) and RESERVE(10).
func planReserveSPC2(t *Task) {
	if t.path.readOnly.Load() { // it must not be able to shut others out
		t.fail(wire.DataProtect, wire.WriteProtected)
		return
	}
	t.planSPC2(true, func(v *reservations) {
		n := t.path.nexus
		if !v.spc2Holder.CompareAndSwap(nil, n) && v.spc2Holder.Load() != n {
			t.end(wire.ReservationConflict)
		} else if t.outdated() || t.unmapped() { // what ends a reservation has just gone by
			v.spc2Holder.CompareAndSwap(n, nil)
			t.end(wire.TaskAborted)
		}
	})
}

func planReleaseSPC2(t *Task) {
	t.planSPC2(false, func(v *reservations) { v.spc2Holder.CompareAndSwap(t.path.nexus, nil) })
}

// planReserveIn shows a shared unit's fence only once it holds at every gateway, since the one that made it may have died.
func planReserveIn(t *Task) {
	v, allocation := &t.path.unit.reservations, uint32(be.Uint16(t.CDB[7:]))
	if t.path.unit.shared == nil || allocation == 0 {
		t.reportReservations(v.persistent.Load(), v.spc2Holder.Load() != nil)
		return
	}
	t.plan = plan{access: accessReserve, slow: true, moves: In, wanted: allocation, run: func(t *Task) {
		t.changeShared(func(c *sharedChange) bool {
			t.reportReservations(&c.State, c.SPC2 != nil)
			return false
		})
		if t.status == wire.Good {
			t.length = copy(t.data, t.scratch)
			t.data = t.data[:t.length]
		}
	}}
}

func (t *Task) reportReservations(r *reservation.State, spc2Held bool) {
	const readKeys, readReservation, reportCapabilities = 0, 1, 2
	if spc2Held {
		t.end(wire.ReservationConflict)
		return
	}
	allocation := uint32(be.Uint16(t.CDB[7:]))
	data := t.blank(8)
	switch t.CDB[1] & 0x1f {
	case readKeys:
		for _, registration := range r.Registrations {
			data = be.AppendUint64(data, registration.Key)
		}
	case readReservation:
		if r.Type != reservation.None {
			data = append(be.AppendUint64(data, r.HolderKey()), 0, 0, 0, 0, 0, uint8(r.Type), 0, 0)
		}
	case reportCapabilities:
		const compatibleHandling, allPorts, canPersist = 0x10, 0x04, 0x01
		const typesValid, readersGetSettings, persists = 0x80, 0x30, 0x01
		data[1], data[2], data[3] = 8, compatibleHandling|bit(!t.disk.Gateway, allPorts)|bit(t.path.unit.canPersist(), canPersist),
			typesValid|readersGetSettings|bit(r.Persist, persists)
		data[4], data[5] = 0xea, 0x01 // all six types
		t.respond(data, allocation)
		return
	default:
		data = appendFullStatus(data, r)
	}
	be.PutUint32(data, r.Generation)
	be.PutUint32(data[4:], uint32(len(data)-8))
	t.respond(data, allocation)
}

func appendFullStatus(b []byte, r *reservation.State) []byte {
	for i, registration := range r.Registrations {
		id := transportID(&registration.Nexus)
		var descriptor [24]byte
		be.PutUint64(descriptor[0:], registration.Key)
		if r.Holds(i) {
			descriptor[12], descriptor[13] = 1, uint8(r.Type)
		}
		be.PutUint16(descriptor[18:], registration.RelativePort)
		be.PutUint32(descriptor[20:], uint32(len(id)))
		b = append(append(b, descriptor[:]...), id...)
	}
	return b
}

// transportID is as in SPC-4 7.6.4.
func transportID(r *reservation.Nexus) []byte {
	if r.Protocol == SRP {
		id := [24]byte{byte(SRP)}
		port, _ := hex.DecodeString(r.Initiator) // we made it from bytes
		copy(id[8:], port)
		return id[:]
	}
	const withISID = 0x40
	name := nameString(r.Initiator + ",i,0x" + r.ISID)
	return append(be.AppendUint16([]byte{withISID | byte(ISCSI), 0}, uint16(len(name))), name...)
}
