package scsi

import (
	"maps"
	"math/bits"
	"slices"

	"rdmastor/internal/server/reservation"
	wire "rdmastor/pdu/scsi"
)

// An attention is a kind of unit attention. The lowest pending one is reported first.
type attention uint32

const (
	poweredOn attention = 1 << iota
	wasReset
	registrationPreempted
	reservationPreempted
	reservationReleased
	lunsChanged
	capacityChanged
	modeChanged
	accessChanged
	inquiryChanged
)

var attentionCodes = [...]wire.SenseCode{
	wire.PowerOnOrReset, wire.DeviceResetOccurred, wire.RegistrationsPreempted, wire.ReservationsPreempted, wire.ReservationsReleased,
	wire.LUNsChanged, wire.CapacityChanged, wire.ModeParametersChanged, wire.AccessStateChanged, wire.InquiryDataChanged,
}

func (p *path) raise(kind attention) { p.attentions.Or(uint32(kind)) }

// takeAttention returns a pending unit attention, if any, and clears it.
func (p *path) takeAttention() (wire.Sense, bool) {
	for pending := p.attentions.Load(); pending != 0; pending = p.attentions.Load() {
		first := bits.TrailingZeros32(pending)
		if p.attentions.CompareAndSwap(pending, pending&^(1<<first)) {
			if 1<<first == poweredOn {
				p.unit.noteTold(p.nexus)
			}
			return wire.Sense{Key: wire.UnitAttention, Code: attentionCodes[first]}, true
		}
	}
	return wire.Sense{}, false
}

// maxTold bounds a unit's memory. Past it, a host may be told twice.
const maxTold = 4096

// AnnounceLoss has each I_T nexus told once, whenever it comes, that the unit has lost
// state as in a power cut (SAM-5 6.3.1). An earlier process may have told some already.
func (u *Unit) AnnounceLoss(told ...reservation.Nexus) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.told = map[reservation.Nexus]bool{}
	for _, n := range told {
		u.told[n] = true
	}
	u.eachPathLocked(func(p *path) { p.raise(poweredOn) })
}

// ToldOfLoss returns those that have been, and whether there has been a loss.
func (u *Unit) ToldOfLoss() (told []reservation.Nexus, lost bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.told)), u.told != nil
}

// An Attention is a unit attention that a nexus has not taken yet.
type Attention struct {
	reservation.Nexus
	Code wire.SenseCode `json:"code"`
}

// Attentions lists those of the hosts that are logged in.
func (u *Unit) Attentions() (pending []Attention) {
	u.eachPath(func(p *path) {
		for i, code := range attentionCodes {
			if p.attentions.Load()&(1<<i) != 0 {
				pending = append(pending, Attention{p.nexus.id, code})
			}
		}
	})
	return pending
}

// Owe raises each attention when its nexus next logs in.
func (u *Unit) Owe(pending []Attention) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.owed = map[reservation.Nexus]attention{}
	for _, a := range pending {
		if i := slices.Index(attentionCodes[:], a.Code); i >= 0 && 1<<i != poweredOn {
			u.owed[a.Nexus] |= 1 << i
		}
	}
}

func (u *Unit) noteTold(n *Nexus) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.told) < maxTold {
		u.told[n.id] = true
	}
}

// HasVolatileSettings reports whether initiators have set something that ends with the
// process: a RESERVE(6), write protection or ALUA states.
func (u *Unit) HasVolatileSettings() bool {
	s := u.settings.Load()
	regrouped := !slices.EqualFunc(s.groups, s.Groups, func(a, b PortGroup) bool { return a.State == b.State })
	return u.reservations.spc2Holder.Load() != nil || s.protected && u.shared == nil || regrouped
}
