package scsi

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"rdmastor/internal/server/reservation"
	wire "rdmastor/pdu/scsi"
)

func planReserveOut(t *Task) {
	const listLength = 24
	action := reservation.Action(t.CDB[1] & 0x1f)
	typed := action == reservation.Reserve || action == reservation.Preempt || action == reservation.PreemptAndAbort
	switch {
	case t.path.readOnly.Load(): // it must not be able to shut others out
		t.fail(wire.DataProtect, wire.WriteProtected)
	case be.Uint32(t.CDB[5:]) != listLength:
		t.illegal(wire.ParameterListLength)
	case typed && !reservation.Type(t.CDB[2]).Valid(): // the scope, above the type, must be 0
		t.invalidField()
	default:
		t.plan = plan{access: accessReserve, slow: true, moves: Out, wanted: listLength, run: runReserveOut}
	}
}

// runReserveOut aborts the victims' tasks before it lets go of the lock, or one
// that was waiting for it could register again.
func runReserveOut(t *Task) {
	u := t.path.unit
	if u.shared != nil {
		t.changeShared(func(c *sharedChange) bool {
			outcome := t.applyReserveOut(&c.State, c.SPC2 != nil)
			if outcome != nil {
				c.take(outcome)
			}
			return outcome != nil
		})
		return
	}
	var fenced sync.WaitGroup
	defer fenced.Wait()
	u.reservations.mu.Lock()
	defer u.reservations.mu.Unlock()
	if !t.mayGoOn() {
		return
	}
	switch outcome := t.changeReservations(); {
	case outcome == nil:
	case len(outcome.Aborted) == 0:
		u.notify(outcome, t.path.nexus)
	default:
		fenced.Add(1)
		u.fence(func() { u.notify(outcome, t.path.nexus) }, fenced.Done)
	}
}

// changeReservations applies, saves and publishes t's change, or fails t and returns nil.
func (t *Task) changeReservations() *reservation.Outcome {
	v := &t.path.unit.reservations
	outcome := t.applyReserveOut(v.persistent.Load(), v.spc2Holder.Load() != nil)
	if outcome == nil {
		return nil
	}
	if v.store != nil {
		if err := v.store.Save(&outcome.State); err != nil {
			t.path.unit.report(fmt.Errorf("saving reservations: %w", err))
			t.fail(wire.HardwareError, wire.InternalTargetFailure)
			return nil
		}
	}
	v.persistent.Store(&outcome.State)
	return outcome
}

// applyReserveOut returns what t makes of a state, or fails t and returns nil.
func (t *Task) applyReserveOut(state *reservation.State, spc2Held bool) *reservation.Outcome {
	const namedInitiators, allPorts, persist = 0x08, 0x04, 0x01
	canPersist, flags := t.path.unit.canPersist(), t.data[20]
	command := reservation.Command{
		Action: reservation.Action(t.CDB[1] & 0x1f), Type: reservation.Type(t.CDB[2]), From: t.path.nexus.id,
		Key: be.Uint64(t.data), ActionKey: be.Uint64(t.data[8:]), Persist: flags&persist != 0 || t.disk.AlwaysPersist && canPersist,
	}
	if flags&allPorts != 0 {
		for _, port := range t.disk.Ports {
			there := command.From
			if there.Port, there.RelativePort = port.Name, port.RelativeID; port.Name != command.From.Port {
				command.AlsoFrom = append(command.AlsoFrom, there)
			}
		}
	}
	outcome, err := state.Apply(command)
	switch {
	case spc2Held:
		t.end(wire.ReservationConflict)
	case flags&namedInitiators != 0, command.Action.Registers() && command.Persist && !canPersist,
		command.Action.Registers() && flags&allPorts != 0 && t.disk.Gateway,
		errors.Is(err, reservation.ErrZeroKey):
		t.illegal(wire.InvalidFieldInParameters)
	case errors.Is(err, reservation.ErrInvalidRelease):
		t.illegal(wire.InvalidRelease)
	case errors.Is(err, reservation.ErrTooMany):
		t.illegal(wire.TooManyRegistrations)
	case err != nil:
		t.end(wire.ReservationConflict)
	default:
		return outcome
	}
	return nil
}

var eventAttentions = [...]attention{
	reservation.RegistrationsPreempted: registrationPreempted,
	reservation.ReservationsPreempted:  reservationPreempted,
	reservation.ReservationsReleased:   reservationReleased,
}

// notify raises the outcome's unit attentions, and ends the epoch of its victims' tasks.
func (u *Unit) notify(outcome *reservation.Outcome, sender *Nexus) {
	u.eachPath(func(p *path) {
		if p.nexus == sender {
			return
		}
		for _, notice := range outcome.Notices {
			if notice.To.Covers(&p.nexus.id) {
				p.raise(eventAttentions[notice.Event])
			}
		}
		if slices.ContainsFunc(outcome.Aborted, func(victim reservation.Registration) bool { return victim.Covers(&p.nexus.id) }) {
			p.preempts.Add(1)
		}
	})
}
