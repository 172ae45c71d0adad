package session

import (
	"errors"
	"fmt"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/scsi"
)

// ErrClusterUnavailable refuses a login, or ends a session, all of whose LUNs are images that this gateway cannot use.
var ErrClusterUnavailable = errors.New("this gateway has lost Ceph, and has no other LUN for the initiator")

var errOpenTimeout = fmt.Errorf("its image has not opened within %v", scsi.OpenTimeout)

// checkCluster returns an [ErrClusterUnavailable] if the mappings have offered units, and all of these have lost Ceph.
func (h *Host) checkCluster(mappings []config.Mapping) (err error) {
	units := *h.units.Load()
	for _, m := range mappings {
		unit, isOffered := units[m.Store]
		var fault error
		switch {
		case !isOffered:
			continue
		case unit.Unit != nil:
			fault = unit.GetClusterFault()
		case m.Store.Features.Gateway && time.Since(unit.OpenStartTime) >= scsi.OpenTimeout:
			fault = errOpenTimeout
		}
		if fault == nil {
			return nil
		} else if err == nil {
			err = fmt.Errorf("%w: LUN %d: %w", ErrClusterUnavailable, m.LUN, fault)
		}
	}
	return err
}

// EndSessionsWithoutCluster closes the connections of each session whose LUNs have all lost Ceph.
// ESXi changes to another path only when a connection is lost.
func (h *Host) EndSessionsWithoutCluster() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.sessions {
		if err := h.checkCluster(s.mappings); err != nil {
			s.endLocked(err)
		}
	}
}
