package reservation

import (
	"errors"
	"slices"
)

// An Action is a service action of PERSISTENT RESERVE OUT.
type Action uint8

// The service actions, with their codes.
const (
	Register Action = iota
	Reserve
	Release
	Clear
	Preempt
	PreemptAndAbort
	RegisterAndIgnore
)

// Registers reports whether a is one of the two that set a key.
func (a Action) Registers() bool { return a == Register || a == RegisterAndIgnore }

// A Command is one PERSISTENT RESERVE OUT.
type Command struct {
	Action         Action
	Type           Type
	From           Nexus
	Key, ActionKey uint64
	// Persist is APTPL. Only a registration heeds it.
	Persist bool
	// AlsoFrom is ALL_TG_PT: the initiator at the other target ports. Only a registration heeds it.
	AlsoFrom []Nexus
}

// The reasons why a command is refused.
var (
	ErrConflict       = errors.New("reservation conflict")
	ErrInvalidRelease = errors.New("the release names another type of reservation")
	ErrTooMany        = errors.New("too many registrations")
	ErrZeroKey        = errors.New("a preemption names no key")
)

// An Event is a unit attention that a command causes.
type Event uint8

// The events, by their additional sense codes' names. Gateways exchange their numbers.
const (
	RegistrationsPreempted Event = iota
	ReservationsPreempted
	ReservationsReleased
)

// A Notice is an event for one registrant. The caller skips those for the command's sender.
type Notice struct {
	To    Registration `json:"to"`
	Event Event        `json:"event"`
}

// An Outcome is the next state, and what the caller must do once that holds.
type Outcome struct {
	State
	Notices []Notice
	// Aborted are the registrants whose tasks must be aborted.
	Aborted []Registration
}

// A transition is one command's work on a copy of the state.
type transition struct {
	Outcome
	command Command
	self    int // the index of the sender's registration, or -1
}

// Apply returns what c makes of s, which it leaves as it is.
func (s *State) Apply(c Command) (*Outcome, error) {
	t := transition{Outcome: Outcome{State: *s}, command: c, self: s.find(&c.From)}
	t.Registrations = slices.Clone(s.Registrations)
	if err := t.run(); err != nil {
		return nil, err
	}
	if c.Action.Registers() {
		// As if it had come through each port, but as one change (SPC-4 6.16.3).
		for _, there := range c.AlsoFrom {
			t.command.From, t.self = there, t.find(&there)
			if err := t.run(); err != nil {
				return nil, err
			}
		}
		if t.Generation != s.Generation {
			t.Generation = s.Generation + 1
		}
	}
	return &t.Outcome, nil
}

func (t *transition) run() error {
	c, known := &t.command, uint64(0)
	if t.self >= 0 {
		known = t.Registrations[t.self].Key
	}
	switch {
	case c.Action != RegisterAndIgnore && c.Key != known, !c.Action.Registers() && t.self < 0:
		return ErrConflict
	case c.Action.Registers():
		return t.register()
	case c.Action == Reserve && t.Type == None:
		t.take()
	case c.Action == Reserve && (!t.Holds(t.self) || t.Type != c.Type):
		return ErrConflict
	case c.Action == Release && t.Holds(t.self) && t.Type != c.Type:
		return ErrInvalidRelease
	case c.Action == Release && t.Holds(t.self):
		t.release()
	case c.Action == Clear:
		t.clear()
	case c.Action == Preempt || c.Action == PreemptAndAbort:
		return t.preempt()
	}
	return nil
}

// Cleared is what a CLEAR makes of s, but needs no registration. It is the operator's.
func (s *State) Cleared() *Outcome {
	t := transition{Outcome: Outcome{State: *s}, self: -1}
	t.clear()
	return &t.Outcome
}

func (t *transition) clear() {
	t.notifyAll(ReservationsPreempted)
	t.Registrations, t.Type = nil, None
	t.Generation++
}

func (t *transition) register() error {
	switch key := t.command.ActionKey; {
	case t.self < 0 && key == 0:
		return nil
	case t.self < 0 && len(t.Registrations) == maxRegistrations:
		return ErrTooMany
	case t.self < 0:
		t.Registrations = append(t.Registrations, Registration{Key: key, Nexus: t.command.From})
	case key != 0:
		t.Registrations[t.self].Key = key
	default:
		if t.Holds(t.self) && (!t.Type.heldByAll() || len(t.Registrations) == 1) {
			t.release()
		}
		t.Registrations = slices.Delete(t.Registrations, t.self, t.self+1)
	}
	t.Persist = t.command.Persist
	t.Generation++
	return nil
}

// take gives the sender the reservation.
func (t *transition) take() {
	t.Type = t.command.Type
	for i := range t.Registrations {
		t.Registrations[i].Holder = t.Registrations[i].Covers(&t.command.From)
	}
}

func (t *transition) release() {
	if t.Type.admitsRegistrants() {
		t.notifyAll(ReservationsReleased)
	}
	t.Type = None
	for i := range t.Registrations {
		t.Registrations[i].Holder = false
	}
}

func (t *transition) notifyAll(event Event) {
	for _, registrant := range t.Registrations {
		t.Notices = append(t.Notices, Notice{registrant, event})
	}
}

// preempt follows SPC-4 5.13.11.4 and 5.13.11.5.
func (t *transition) preempt() error {
	c := &t.command
	takes := t.Type != None && c.ActionKey == t.HolderKey()
	if c.ActionKey == 0 && !takes {
		return ErrZeroKey
	}
	before := len(t.Registrations)
	t.Registrations = slices.DeleteFunc(t.Registrations, func(victim Registration) bool {
		if c.ActionKey != 0 && victim.Key != c.ActionKey || takes && victim.Covers(&c.From) {
			return false
		}
		if t.Notices = append(t.Notices, Notice{victim, RegistrationsPreempted}); c.Action == PreemptAndAbort {
			t.Aborted = append(t.Aborted, victim)
		}
		return true
	})
	switch {
	case takes:
		if t.Type != c.Type {
			t.notifyAll(ReservationsReleased)
		}
		t.take()
	case len(t.Registrations) == before:
		return ErrConflict
	case len(t.Registrations) == 0:
		t.Type = None
	}
	t.Generation++
	return nil
}
