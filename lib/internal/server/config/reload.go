package config

import (
	"cmp"
	"iter"
	"math"
	"slices"
)

// InheritFrom prepares a newly loaded configuration to replace one whose served stores
// are given. It copies the generated serials, which hosts have learnt and no file
// states. It reports the changes that cannot be made to a disk in use.
func (c *Config) InheritFrom(served []*Store) Problems {
	byObject, byWWID, byPath := map[string]*Store{}, map[string]*Store{}, map[string]*Store{}
	for _, s := range served {
		if byWWID[s.Identity.WWID()] = s; s.Path != "" {
			byPath[s.Path] = s
		} else {
			byObject[s.Object] = s // Its data has nothing else to be known by.
		}
	}
	var problems Problems
	for _, s := range c.Stores {
		was := cmp.Or(byPath[s.Path], byObject[s.Object])
		if was != nil && (was.FreshIdentity && s.FreshIdentity || s.Unidentified) {
			s.Identity.Serial, s.Unidentified = was.Identity.Serial, false
		}
		if change := s.differenceFrom(cmp.Or(byWWID[s.Identity.WWID()], was)); change != "" {
			problems.Errorf(s.Origin, "its %s cannot change while it is served; stop the daemon, or reload once without its LUNs", change)
		}
	}
	return problems
}

func (s *Store) differenceFrom(was *Store) string {
	switch {
	case was == nil:
	case s.RBD != was.RBD:
		return "plugin or config"
	case s.Features.Gateway && s.Features != was.Features:
		return "emulate attributes, which every gateway must have alike,"
	case s.Identity != was.Identity:
		return "wwn or model"
	case s.Kind != was.Kind || s.Path != was.Path || s.Image != was.Image:
		return "plugin or dev"
	case s.BlockSize != was.BlockSize:
		return "block_size"
	case s.ReadOnly != was.ReadOnly:
		return "readonly"
	case s.WriteBack != was.WriteBack:
		return "write cache"
	case s.Direct != was.Direct:
		return "aio"
	case s.Size != 0 && s.Size < was.Size:
		return "size, except to grow,"
	}
	return ""
}

// PortIDs are relative target port IDs, by [TPG.PortName].
type PortIDs map[string]uint16

// The IDs of at most maxAbsentPorts deleted ports are retained, or of maxOmittedPorts while the configuration
// has a problem that may omit ports. The latter leaves enough IDs for the largest configuration.
const maxAbsentPorts, maxOmittedPorts = 1024, 16384

// getPortIDRange returns the IDs that c may assign. The ranges of different gateways are disjoint.
func (c *Config) getPortIDRange() (first, last int) {
	if c.Gateway == 0 {
		return 1, math.MaxUint16
	}
	return c.Gateway*PortsPerGateway + 1, (c.Gateway+1)*PortsPerGateway - 1
}

// NumberPorts gives each TPG its ID in known, or else the lowest free ID of the gateway's range. It returns the IDs to
// retain, which include those of absent ports, since a port may be omitted by mistake. When the range or the
// retention limit is exhausted, the absent port with the highest ID loses it. A TPG gets ID 0 if live ports
// occupy the whole range; package saveconfig refuses such a configuration.
func (c *Config) NumberPorts(known PortIDs) PortIDs {
	first, last := c.getPortIDRange()
	ids, isTaken, mayOmit := PortIDs{}, map[uint16]bool{}, c.Problems.MayOmit()
	for _, tpg := range c.TPGs() {
		if tpg.PortID = known[tpg.PortName]; tpg.PortID != 0 {
			ids[tpg.PortName] = tpg.PortID
		}
	}
	var absentInRange, absentOutOfRange []string
	for name, id := range known {
		switch isTaken[id] = true; {
		case ids[name] != 0:
		case first <= int(id) && int(id) <= last:
			absentInRange = append(absentInRange, name)
		case mayOmit:
			absentOutOfRange = append(absentOutOfRange, name)
		}
	}
	slices.SortFunc(absentInRange, func(a, b string) int { return cmp.Compare(known[a], known[b]) })
	next := first
	for _, tpg := range c.TPGs() {
		if tpg.PortID != 0 {
			continue
		}
		for next <= last && isTaken[uint16(next)] {
			next++
		}
		if highest := len(absentInRange) - 1; next <= last {
			tpg.PortID = uint16(next)
			next++
		} else if highest >= 0 {
			tpg.PortID, absentInRange = known[absentInRange[highest]], absentInRange[:highest]
		}
		ids[tpg.PortName] = tpg.PortID
	}
	absent, limit := slices.Concat(absentInRange, absentOutOfRange), maxAbsentPorts
	if mayOmit {
		limit = maxOmittedPorts
	}
	for _, name := range absent[:min(len(absent), limit)] {
		ids[name] = known[name]
	}
	return ids
}

// CheckPortIDs warns of each port whose ID, assigned by an earlier release, is outside the gateway's range.
func (c *Config) CheckPortIDs() (problems Problems) {
	first, last := c.getPortIDRange()
	for _, tpg := range c.TPGs() {
		if id := int(tpg.PortID); id < first || id > last {
			problems.Warnf(tpg.Origin, "the port %s keeps the relative port ID %d, which is outside the range %d to %d of gateway %d, "+
				"so another gateway may have it too; to renumber the port, delete its TPG and create it again", tpg.PortName, id, first, last, c.Gateway)
		}
	}
	return problems
}

// TPGs yields every TPG, in order, with its target.
func (c *Config) TPGs() iter.Seq2[*Target, *TPG] {
	return func(yield func(*Target, *TPG) bool) {
		for _, target := range c.Targets {
			for _, tpg := range target.TPGs {
				if !yield(target, tpg) {
					return
				}
			}
		}
	}
}
