// Package reservation is persistent reservations (SPC-4 5.13) as a pure state
// machine. [State.Apply] takes a command and returns the next state, with the
// unit attentions and aborts that it causes. It does no I/O and takes no lock.
//
// The caller keeps the present state, lets one command at a time change it, and
// saves it in a [Store] before the command is answered.
package reservation

import (
	"errors"
	"fmt"
	"slices"
)

const (
	// maxRegistrations keeps READ KEYS within its 16-bit allocation length.
	maxRegistrations = 1024
	maxName          = 255
)

// Protocol identifies a transport in SCSI data (SPC-4 7.6.1).
type Protocol uint8

// The transports. ISCSI covers iSER too.
const (
	SRP   Protocol = 4
	ISCSI Protocol = 5
)

// A Nexus is an initiator port and a target port.
type Nexus struct {
	// Initiator and ISID name the initiator port. ISID is in hex, and empty for SRP.
	Initiator    string   `json:"initiator"`
	ISID         string   `json:"isid,omitempty"`
	Port         string   `json:"port"`
	RelativePort uint16   `json:"relative_port"`
	Protocol     Protocol `json:"protocol"`
}

// A Registration is a nexus's key.
type Registration struct {
	Key uint64 `json:"key,string"`
	Nexus
	// Holder marks the one that made the reservation.
	Holder bool `json:"holder,omitempty"`
}

// Covers reports whether r is n's registration. Relative port IDs are left out,
// since they may change between runs.
func (r *Registration) Covers(n *Nexus) bool {
	return r.Initiator == n.Initiator && r.Port == n.Port && r.ISID == n.ISID
}

// Type is the TYPE field of a reservation.
type Type uint8

// None is the type of a state without a reservation.
const (
	None                Type = 0
	writeExclusive      Type = 1
	exclusiveAccess     Type = 3
	writeRegistrants    Type = 5
	accessRegistrants   Type = 6
	writeAllRegistered  Type = 7
	accessAllRegistered Type = 8
)

// Valid reports whether a command may ask for t.
func (t Type) Valid() bool {
	return t == writeExclusive || t == exclusiveAccess || t >= writeRegistrants && t <= accessAllRegistered
}

// String is the type's name in SPC, without spaces.
func (t Type) String() string {
	return map[Type]string{
		writeExclusive: "write-exclusive", exclusiveAccess: "exclusive-access",
		writeRegistrants: "write-exclusive-registrants-only", accessRegistrants: "exclusive-access-registrants-only",
		writeAllRegistered: "write-exclusive-all-registrants", accessAllRegistered: "exclusive-access-all-registrants",
	}[t]
}

// AdmitsReaders reports whether a reservation of this type lets anyone read.
func (t Type) AdmitsReaders() bool {
	return t == writeExclusive || t == writeRegistrants || t == writeAllRegistered
}

func (t Type) admitsRegistrants() bool { return t >= writeRegistrants }
func (t Type) heldByAll() bool         { return t >= writeAllRegistered }

// State is a logical unit's registrations and reservation. It is replaced, never
// changed, so any goroutine may read it.
type State struct {
	Registrations []Registration `json:"registrations"`
	Type          Type           `json:"type"`
	Generation    uint32         `json:"-"`
	// Persist is APTPL: the state must outlast the process.
	Persist bool `json:"-"`
}

// find returns the index of n's registration, or -1.
func (s *State) find(n *Nexus) int {
	for i := range s.Registrations {
		if s.Registrations[i].Covers(n) {
			return i
		}
	}
	return -1
}

// Holds reports whether registration i is a holder of the reservation.
func (s *State) Holds(i int) bool {
	return i >= 0 && s.Type != None && (s.Type.heldByAll() || s.Registrations[i].Holder)
}

// GivesAccess reports whether there is a reservation, and n has a holder's access.
func (s *State) GivesAccess(n *Nexus) bool {
	i := s.find(n)
	return s.Holds(i) || i >= 0 && s.Type.admitsRegistrants()
}

// HolderKey is 0 unless there is exactly one holder.
func (s *State) HolderKey() uint64 {
	if i := slices.IndexFunc(s.Registrations, func(r Registration) bool { return r.Holder }); i >= 0 && !s.Type.heldByAll() {
		return s.Registrations[i].Key
	}
	return 0
}

// Vet refuses a state that commands could not have made.
func (s *State) Vet() error {
	if len(s.Registrations) > maxRegistrations {
		return fmt.Errorf("it has more than %d registrations", maxRegistrations)
	}
	holders, seen := 0, map[[3]string]bool{}
	for _, one := range s.Registrations {
		ports := [3]string{one.Initiator, one.ISID, one.Port}
		switch {
		case one.Key == 0 || one.Initiator == "" || one.Port == "":
			return errors.New("a registration lacks its key, initiator or port")
		case one.Protocol != ISCSI && one.Protocol != SRP, len(one.Initiator)+len(one.ISID) > maxName:
			return fmt.Errorf("the registration of %.64q has an unknown protocol or too long a name", one.Initiator)
		case seen[ports]:
			return fmt.Errorf("%.64q is registered twice at one port", one.Initiator)
		case one.Holder:
			holders++
		}
		seen[ports] = true
	}
	switch held := holders > 0 || s.Type.heldByAll() && len(s.Registrations) > 0; {
	case s.Type != None && (!s.Type.Valid() || !held):
		return fmt.Errorf("a reservation of type %d is unknown or has no holder", s.Type)
	case holders > 1:
		return errors.New("more than one registration is marked as the holder")
	case holders > 0 && s.Type == None:
		return errors.New("there is a holder but no type of reservation")
	}
	return nil
}
