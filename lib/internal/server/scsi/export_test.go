package scsi

// HoldReservations stands for a save that is taking its time.
func (u *Unit) HoldReservations() (release func()) {
	u.reservations.mu.Lock()
	return u.reservations.mu.Unlock
}
