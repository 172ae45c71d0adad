package daemon

import (
	"slices"

	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
)

// storeLoadsLocked shares the last list for as long as it is the same: a new one each
// second would be most of an idle daemon's garbage. No list is ever written again.
func (s *service) storeLoadsLocked() (loads []statetree.Load) {
	same := true
	for _, d := range s.disks {
		if d.opened == nil {
			continue
		}
		load, n := session.LoadOf(d.spec.Name, d.unit.Meter()), len(loads)
		if same = same && n < len(s.storeLoads) && s.storeLoads[n] == load; same {
			loads = s.storeLoads[: n+1 : n+1]
		} else {
			loads = append(slices.Grow(loads, len(s.disks)-n), load)
		}
	}
	s.storeLoads = loads
	return loads
}
