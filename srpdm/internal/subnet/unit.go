package subnet

import (
	"context"
	"errors"
	"fmt"

	"rdmastor/pdu/mad"
)

// A Unit is what a port's Device Management agent says.
type Unit struct {
	mad.IOUnitInfo
	// Controllers has an entry for each slot that is filled.
	Controllers []Controller
}

// A Controller is one of a unit's.
type Controller struct {
	Slot int
	// Profile is nil if it could not be read.
	Profile  *mad.IOControllerProfile
	Services []Service
}

// A Service is an entry of a controller's table.
type Service struct {
	Index int
	mad.ServiceEntry
}

// maxStalls is how many of a unit's controllers may time out before the others
// are given up. A port that dies could otherwise take 255 times as long.
const maxStalls = 3

// Unit asks a port for its controllers. If only some queries fail, it returns
// both the rest and an error.
func (v *View) Unit(ctx context.Context, r Remote, path Path) (*Unit, error) {
	tries := v.client.patience.Tries
	if !r.Advertises {
		tries = 1 // most such ports will never answer
	}
	var problems []error
	const topspin = 0x0005ad
	if r.GUID>>40 == topspin { // these gateways answer according to who introduced itself
		request := mad.Request(mad.ClassDM, mad.MethodSet, mad.AttrClassPortInfo, 0)
		request.Data = mad.ClassPortInfo{TrapLID: v.Local.LID, TrapGID: v.Local.GID}.Append(nil)
		if _, err := v.client.query(ctx, request, path.to, tries); err != nil {
			problems = append(problems, fmt.Errorf("setting ClassPortInfo: %w", err))
		}
	}
	response, err := v.client.query(ctx, mad.Request(mad.ClassDM, mad.MethodGet, mad.AttrIOUnitInfo, 0), path.to, tries)
	if err != nil {
		return nil, fmt.Errorf("asking for its I/O unit: %w", err)
	}
	unit := &Unit{}
	if unit.IOUnitInfo, err = mad.ParseIOUnitInfo(response.Data); err != nil {
		return nil, err
	}
	stalls := 0
	for i, state := range unit.Slots {
		if state != mad.SlotPresent {
			continue
		}
		if stalls == maxStalls {
			problems = append(problems, fmt.Errorf("the controllers from %d on were not asked, after %d that did not answer", i+1, stalls))
			break
		}
		controller, err := v.controller(ctx, path, i+1)
		unit.Controllers = append(unit.Controllers, controller)
		if err != nil {
			problems = append(problems, fmt.Errorf("controller %d: %w", i+1, err))
		}
		if stalled(err) {
			stalls++
		}
	}
	return unit, errors.Join(problems...)
}

func (v *View) controller(ctx context.Context, path Path, slot int) (Controller, error) {
	get := func(attribute mad.Attribute, modifier uint32) (mad.Packet, error) {
		return v.client.query(ctx, mad.Request(mad.ClassDM, mad.MethodGet, attribute, modifier), path.to, v.client.patience.Tries)
	}
	c := Controller{Slot: slot}
	response, err := get(mad.AttrIOControllerProfile, uint32(slot))
	if err != nil {
		return c, fmt.Errorf("asking for its profile: %w", err)
	}
	profile, err := mad.ParseIOControllerProfile(response.Data)
	if err != nil {
		return c, err
	}
	c.Profile = &profile
	var problem error
	for first, total := 0, int(profile.ServiceEntries); first < total && !stalled(problem); first += mad.MaxServiceEntries {
		count := min(mad.MaxServiceEntries, total-first)
		var entries []mad.ServiceEntry
		response, err := get(mad.AttrServiceEntries, mad.ServiceRange{Slot: uint16(slot), First: uint8(first), Last: uint8(first + count - 1)}.Modifier())
		if err == nil {
			entries, err = mad.ParseServiceEntries(response.Data, count)
		}
		if err != nil {
			problem = fmt.Errorf("asking for its services from %d: %w", first, err)
		}
		for i, entry := range entries {
			c.Services = append(c.Services, Service{first + i, entry})
		}
	}
	return c, problem
}
