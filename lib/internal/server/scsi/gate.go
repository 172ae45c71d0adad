package scsi

import (
	"errors"
	"slices"
	"time"

	"rdmastor/internal/store/gateway"
	wire "rdmastor/pdu/scsi"
)

// A held write is answered BUSY after these timeouts. Boot firmware answers no ping,
// but confirms its connection when it acknowledges that status.
const confirmationTimeout, acquisitionTimeout = 250 * time.Millisecond, 10 * time.Second

// gate is a queue's part in [gateway.Image.Admit].
type gate struct {
	connection *gateway.Connection
	// heldWrites wait, oldest first, for their unit's acquisition to end, or else for a confirmation.
	heldWrites []heldWrite
	acquiring  map[*Unit]bool
	holdTimer  *time.Timer // nil unless it is running
}

type heldWrite struct {
	task     *Task
	holdTime time.Time
}

// getHostKey is the same for all SRP initiators, since a host's ports have unrelated IDs.
func (p *path) getHostKey() string {
	if p.nexus.port.Protocol == SRP || p.unit.settings.Load().SingleOwner {
		return gateway.AllHosts
	}
	return p.nexus.hostKey
}

// admitSharedWrite starts, holds or fails a write to a [store.Shared].
func (q *Queue) admitSharedWrite(t *Task) {
	u, key := t.target.unit, t.target.getHostKey()
	if slices.ContainsFunc(q.heldWrites, func(held heldWrite) bool { return held.task.target.unit == u }) {
		q.holdWrite(t)
		return
	}
	u.admission.Lock()
	err := u.Unreachable()
	if err == nil {
		err = u.shared.Admit(&t.ticket, q.connection, key, t.claim.start, t.claim.end)
	}
	mayStart := err == nil && q.enterStore(t)
	u.admission.Unlock()
	switch {
	case mayStart:
		t.start()
	case err == nil:
	case errors.Is(err, gateway.ErrNotOwner):
		q.startAcquisition(u, key)
		q.holdWrite(t)
	case errors.Is(err, gateway.ErrUnconfirmed):
		q.holdWrite(t)
	default:
		t.fail(wire.NotReady, wire.CommunicationFailure)
		q.finish(t)
	}
}

func (q *Queue) holdWrite(t *Task) {
	t.state, q.heldWrites = admitted, append(q.heldWrites, heldWrite{t, time.Now()})
	q.startHoldTimer()
}

func (q *Queue) startHoldTimer() {
	if q.holdTimer == nil {
		q.holdTimer = time.AfterFunc(confirmationTimeout, func() { q.Do(q.UnlessStopped(q.expireHeldWrites)) })
	}
}

func (q *Queue) expireHeldWrites() {
	for _, t := range q.removeHeldWrites(func(held heldWrite) bool {
		age := time.Since(held.holdTime)
		return age >= acquisitionTimeout || age >= confirmationTimeout && !q.acquiring[held.task.target.unit]
	}) {
		t.end(wire.Busy)
		q.finish(t)
	}
	if q.holdTimer = nil; len(q.heldWrites) > 0 {
		q.startHoldTimer()
	}
}

func (q *Queue) removeHeldWrites(match func(heldWrite) bool) (removed []*Task) {
	q.heldWrites = slices.DeleteFunc(q.heldWrites, func(held heldWrite) bool {
		isMatch := match(held)
		if isMatch {
			removed = append(removed, held.task)
		}
		return isMatch
	})
	return removed
}

func (q *Queue) startAcquisition(u *Unit, key string) {
	if q.acquiring[u] {
		return
	}
	q.acquiring[u] = true
	go func() {
		err := u.shared.Acquire(q.connection, key)
		q.Do(q.UnlessStopped(func() {
			delete(q.acquiring, u)
			for _, t := range q.removeHeldWrites(func(held heldWrite) bool { return held.task.target.unit == u }) {
				if err != nil {
					u.storeFailed(t, "acquiring the host's writes", wire.WriteError, err)
				}
				q.dispatch(t)
			}
		}))
	}()
}

func (q *Queue) awaitsConfirmation(held heldWrite) bool { return !q.acquiring[held.task.target.unit] }

// NeedsConfirmation reports whether a write waits for [Queue.Confirm].
func (q *Queue) NeedsConfirmation() bool {
	return slices.ContainsFunc(q.heldWrites, q.awaitsConfirmation)
}

// Confirm is [gateway.Connection.Confirm].
func (q *Queue) Confirm(sent gateway.Stamp) {
	q.connection.Confirm(sent)
	for _, t := range q.removeHeldWrites(q.awaitsConfirmation) {
		q.dispatch(t)
	}
}
