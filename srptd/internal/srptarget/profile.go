package srptarget

import (
	"fmt"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/rdmalink"
	"rdmastor/pdu/mad"
)

// The values that mark an I/O controller as an SRP target (SRP, annex B).
const (
	srpIOClass, srpIOSubclass       = 0x0100, 0x609e
	srpProtocol, srpProtocolVersion = 0x0108, 1
	// srpOperations is Sends both ways, and RDMA Reads and Writes by the target.
	srpOperations = 0x2b
)

// A controller is what Device Management shows of a port: one I/O controller,
// in slot 1, with one service.
type controller struct {
	profile mad.IOControllerProfile
	service mad.ServiceEntry
}

func (s *Server) controllerOf(target *config.Target) controller {
	c := controller{
		profile: mad.IOControllerProfile{
			GUID: s.config.Load().GUID, ID: "rdmastor SRP target", ServiceEntries: 1,
			IOClass: srpIOClass, IOSubclass: srpIOSubclass, Protocol: srpProtocol, ProtocolVersion: srpProtocolVersion,
			SendDepth: credits, RDMAReadDepth: rdmalink.OutboundReads, SendSize: maxIU, Operations: srpOperations,
		},
		service: mad.ServiceEntry{Name: fmt.Sprintf("SRP.T10:%016x", s.config.Load().GUID), ID: s.serviceID},
	}
	if len(target.TPGs) > 0 {
		c.profile.RDMASize = uint32(target.TPGs[0].SRP.MaxRDMA)
	}
	return c
}

// answer returns the response to a datagram, or nil if it deserves none.
func (c controller) answer(packet []byte) []byte {
	request, err := mad.ParseHeader(packet)
	if err != nil || request.Class != mad.ClassDM || request.Method != mad.MethodGet && request.Method != mad.MethodSet {
		return nil
	}
	return request.Response(c.attribute(request)).Append(nil)
}

func (c controller) attribute(request mad.Header) (mad.Status, []byte) {
	const classVersion, slot = 1, 1
	switch {
	case request.ClassVersion != classVersion:
		return mad.StatusBadVersion, nil
	case request.Method != mad.MethodGet:
		return mad.StatusBadAttribute, nil
	}
	switch request.Attribute {
	case mad.AttrClassPortInfo:
		const aboutASecond = 18
		return 0, mad.ClassPortInfo{ClassVersion: classVersion, ResponseTime: aboutASecond}.Append(nil)
	case mad.AttrIOUnitInfo:
		return 0, mad.IOUnitInfo{ChangeID: 1, Slots: []mad.Slot{mad.SlotPresent}}.Append(nil)
	case mad.AttrIOControllerProfile:
		if request.Modifier != slot {
			return mad.StatusBadField, nil
		}
		return 0, c.profile.Append(nil)
	case mad.AttrServiceEntries:
		// Like ib_srpt, allow a range that runs past the last entry.
		if r := mad.ParseServiceRange(request.Modifier); r.Slot != slot || r.First != 0 || r.Last >= mad.MaxServiceEntries {
			return mad.StatusBadField, nil
		}
		return 0, c.service.Append(nil)
	default:
		return mad.StatusBadAttribute, nil
	}
}
