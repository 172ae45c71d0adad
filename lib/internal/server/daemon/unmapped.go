package daemon

import (
	"cmp"
	"maps"
	"slices"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

// isUnmapped reports whether spec's storage object is still in cfg, but has no LUN in this daemon's fabric.
func isUnmapped(cfg *config.Config, spec *config.Store) bool {
	return slices.ContainsFunc(cfg.Unmapped, func(other *config.Store) bool {
		return other.Kind == spec.Kind && other.FreshIdentity == spec.FreshIdentity &&
			(other.Identity.Serial == spec.Identity.Serial || spec.FreshIdentity && other.Object == spec.Object)
	})
}

// retainRAM copies the descriptors of each RAM disk that r leaves without a LUN. They wait in
// service.inherited, as those from a restart do, until the disk has a LUN again or its object is deleted.
func retainRAM(r *reload) (retained map[string]*inheritedDisk, err error) {
	retained = map[string]*inheritedDisk{}
	for _, d := range r.removed {
		heritable, ok := d.store.(store.Heritable)
		if !ok || d.spec.Kind != store.RAM || !isUnmapped(r.config, d.spec) {
			continue
		}
		held := heritable.Held()
		if !d.hasRAMData() {
			held.Claim = 0 // Nothing is lost if the other daemon serves the object.
		}
		held, copyErr := held.Duplicate()
		retained[diskKey(d.spec)], err = &inheritedDisk{Held: held, Serial: d.randomSerial()}, cmp.Or(err, copyErr)
	}
	return retained, err
}

// retainReservationsLocked follows the reload that has unmapped d. A disk with a random identity has no file for them.
func (s *service) retainReservationsLocked(d *disk) {
	if retained := s.inherited[diskKey(d.spec)]; retained != nil && d.isUnmapped && d.spec.FreshIdentity {
		state, _ := d.unit.Reservations()
		retained.State = &inheritedState{State: *state, Generation: state.Generation, APTPL: state.Persist, perishables: d.perishables()}
	}
}

// planRetainedRAM lists in r the retained RAM disks whose storage objects it deletes. It returns
// an error for each whose object stays, but would no longer have the data.
func (s *service) planRetainedRAM(r *reload) (problems config.Problems) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, old := range s.config.Unmapped {
		if old.Kind != store.RAM || s.inherited[diskKey(old)] == nil {
			continue
		}
		specs, key := slices.Concat(r.config.Stores, r.config.Unmapped), diskKey(old)
		if slices.ContainsFunc(specs, func(spec *config.Store) bool { return spec.Kind == store.RAM && diskKey(spec) == key }) {
			continue
		}
		r.deletedRAM = append(r.deletedRAM, key)
		switch i := slices.IndexFunc(specs, func(spec *config.Store) bool { return spec.Object == old.Object }); {
		case s.inherited[key].RAMBytes() == 0:
		case i >= 0:
			problems.Errorf(specs[i].Origin, "its wwn and nullio cannot change while it has data; delete the storage object first")
		default:
			r.problems.Warnf("", "the RAM disk %q is deleted, with its data", old.Name)
		}
	}
	return problems
}

// chargeRetainedRAM counts against --ram-limit the RAM disks that are kept but not open. An open
// store charges for itself, as those of opening are about to.
func (s *service) chargeRetainedRAM(opening []*config.Store) {
	s.mu.Lock()
	defer s.mu.Unlock()
	retained := maps.Clone(s.inherited)
	maps.DeleteFunc(retained, func(key string, _ *inheritedDisk) bool { return !isRAMKey(key) })
	var byteCount int64
	if len(retained) > 0 {
		for _, spec := range opening {
			delete(retained, diskKey(spec))
		}
		for _, d := range slices.Concat(s.disks, s.retired) {
			if d.opened != nil {
				delete(retained, diskKey(d.spec))
			}
		}
		for _, d := range retained {
			byteCount += d.RAMBytes()
		}
	}
	s.ram.SetRetained(byteCount)
}
