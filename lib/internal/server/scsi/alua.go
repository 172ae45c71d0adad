package scsi

import (
	"slices"

	wire "rdmastor/pdu/scsi"
)

// AccessState is the state of a group of ports (SPC-4 5.16.2.4).
type AccessState uint8

// The states, numbered as on the wire and in saveconfig.json.
const (
	ActiveOptimized    AccessState = 0x0
	ActiveNonOptimized AccessState = 0x1
	Standby            AccessState = 0x2
	Unavailable        AccessState = 0x3
	Offline            AccessState = 0xe
	Transitioning      AccessState = 0xf
)

// A PortGroup is the target ports that reach a unit equally well.
type PortGroup struct {
	ID        uint16
	State     AccessState
	Preferred bool
	// Implicit says that the configuration may change the state, and Explicit
	// that initiators may, until the daemon stops.
	Implicit, Explicit bool
	// Ports holds relative IDs.
	Ports []uint16
}

func (p *path) group(s *settings) *PortGroup {
	for i := range s.groups {
		if s.steered || slices.Contains(s.groups[i].Ports, p.nexus.port.RelativeID) {
			return &s.groups[i]
		}
	}
	return nil
}

// regroup returns newly configured groups with the states that initiators have
// set, except where the configuration now gives another or forbids that.
func (s *settings) regroup(configured []PortGroup) []PortGroup {
	groups := slices.Clone(configured)
	for i := range groups {
		g := &groups[i]
		was := slices.IndexFunc(s.Groups, func(old PortGroup) bool { return old.ID == g.ID })
		if was >= 0 && g.Explicit && s.Groups[was].State == g.State {
			g.State = s.groups[was].State
		}
	}
	return groups
}

// mayPass fails t unless the state of p's port allows c.
func (t *Task) mayPass(p *path, c *command) bool {
	s := p.unit.settings.Load()
	if !s.restricted && !p.awaitsGroup {
		return true
	}
	group, opcode := p.group(s), c.opcode()
	aboutGroups := (opcode == wire.MaintenanceIn || opcode == wire.MaintenanceOut) && c.action() == wire.ActionTargetPortGroups
	switch {
	case group == nil && p.awaitsGroup:
		t.end(wire.Busy)
	case group == nil || group.State <= ActiveNonOptimized || aboutGroups || group.State == Standby && c.inStandby:
		return true
	case group.State == Standby:
		t.fail(wire.NotReady, wire.PortInStandby)
	case group.State == Offline:
		t.fail(wire.NotReady, wire.LUNOffline)
	case group.State == Transitioning:
		t.fail(wire.NotReady, wire.PortInTransition)
	default:
		t.fail(wire.NotReady, wire.PortUnavailable)
	}
	return false
}

func planReportGroups(t *Task) {
	const (
		extended, preferred = 0x20, 0x80
		supportedStates     = 0xcf // all that have a name above
	)
	data := t.blank(4)
	switch t.CDB[1] & 0xe0 {
	case 0:
	case extended:
		data = append(data, 0x10, 0, 0, 0)
	default:
		t.invalidField()
		return
	}
	groups := t.disk.groups
	if t.disk.steered {
		groups = t.path.listGatewayGroups(groups[0])
	}
	for _, group := range groups {
		ports := group.Ports[:min(len(group.Ports), 0xff)]
		data = append(data, bit(group.Preferred, preferred)|uint8(group.State), supportedStates)
		data = append(be.AppendUint16(data, group.ID), 0, 0, 0, uint8(len(ports)))
		for _, port := range ports {
			data = be.AppendUint32(data, uint32(port))
		}
	}
	be.PutUint32(data, uint32(len(data)-4))
	t.respond(data, be.Uint32(t.CDB[6:]))
}

func planSetGroups(t *Task) {
	length := be.Uint32(t.CDB[6:])
	switch {
	case length%4 != 0 || length > uint32(4+4*len(t.disk.groups)):
		t.illegal(wire.ParameterListLength)
	case t.path.readOnly.Load(): // it must not be able to shut others out
		t.fail(wire.DataProtect, wire.WriteProtected)
	default:
		t.expect(length, applySetGroups)
	}
}

func applySetGroups(t *Task) {
	t.path.unit.change(t.path, func(s *settings) {
		groups := slices.Clone(s.groups)
		for descriptor := range slices.Chunk(t.data[4:], 4) {
			state := AccessState(descriptor[0] & 0x0f)
			i := slices.IndexFunc(groups, func(g PortGroup) bool { return g.ID == be.Uint16(descriptor[2:]) })
			if i < 0 || !groups[i].Explicit || state > Unavailable {
				t.illegal(wire.InvalidFieldInParameters)
				return
			}
			groups[i].State = state
		}
		s.groups = groups
	})
}
