package session

import (
	"cmp"
	"slices"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/load"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
)

// maxAbsent bounds the initiators that are remembered while they have no session.
const maxAbsent = 256

// An initiator is what the sessions of one name have done.
type initiator struct {
	name     string
	meter    scsi.Meter
	sessions int
}

// An aclID names an ACL across reloads.
type aclID struct{ port, initiator string }

// loads is the Host's part in seeing and limiting load. The session lock guards it.
type loads struct {
	initiators []*initiator // by name
	absent     []*initiator // those of them that have no session, the longest gone first
	limiters   map[aclID]*load.Limiter
}

func (l *loads) search(name string) (at int, found bool) {
	return slices.BinarySearchFunc(l.initiators, name, func(i *initiator, name string) int { return cmp.Compare(i.name, name) })
}

// arrive counts a new session. Names that would be shown alike are one initiator.
func (l *loads) arrive(name string) *initiator {
	name = cli.Clip(cli.Printable(config.Fold(name)), statetree.MaxValue)
	at, found := l.search(name)
	if !found {
		l.initiators = slices.Insert(l.initiators, at, &initiator{name: name})
	}
	i := l.initiators[at]
	i.sessions++
	l.absent = slices.DeleteFunc(l.absent, func(other *initiator) bool { return other == i })
	return i
}

func (l *loads) depart(i *initiator) {
	if i.sessions--; i.sessions > 0 {
		return
	}
	if l.absent = append(l.absent, i); len(l.absent) > maxAbsent {
		at, _ := l.search(l.absent[0].name)
		l.initiators, l.absent = slices.Delete(l.initiators, at, at+1), slices.Delete(l.absent, 0, 1)
	}
}

// limiter returns the one that all sessions of an ACL share, or nil.
func (l *loads) limiter(id aclID, limits load.Limits) *load.Limiter {
	if limits == (load.Limits{}) {
		return nil
	}
	if l.limiters[id] == nil {
		l.limiters[id] = &load.Limiter{}
	}
	l.limiters[id].Set(limits)
	return l.limiters[id]
}

// dropLimitersLocked forgets those that no session uses, whose ACLs may be gone.
func (h *Host) dropLimitersLocked() {
	used := map[aclID]*load.Limiter{}
	for _, s := range h.sessions {
		if limiter := h.loads.limiters[s.acl]; limiter != nil {
			used[s.acl] = limiter
		}
	}
	h.loads.limiters = used
}

// Loads returns the load of each initiator that is remembered, by name.
func (h *Host) Loads() []statetree.Load {
	h.mu.Lock()
	initiators := slices.Clone(h.loads.initiators)
	h.mu.Unlock()
	all := make([]statetree.Load, len(initiators))
	for at, i := range initiators {
		all[at] = LoadOf(i.name, &i.meter)
	}
	return all
}

// LoadOf reads a meter for the state tree.
func LoadOf(name string, meter *scsi.Meter) statetree.Load {
	return statetree.Load{Name: name, Stat: statetree.Counts(meter.Counts()), Reading: meter.Read()}
}
