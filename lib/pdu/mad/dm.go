package mad

import "fmt"

// Slot is the state of a place for an I/O controller.
type Slot uint8

// The states.
const (
	SlotEmpty   Slot = 0
	SlotPresent Slot = 1
	SlotAbsent  Slot = 15
)

// IOUnitInfo lists a port's I/O controllers (16.3.3.3).
type IOUnitInfo struct {
	ChangeID uint16
	// Slots starts with slot 1, and has at most 255.
	Slots []Slot
}

const ioUnitInfoLength = 132

// ParseIOUnitInfo decodes the start of b.
func ParseIOUnitInfo(b []byte) (IOUnitInfo, error) {
	if err := need(b, ioUnitInfoLength, "IOUnitInfo"); err != nil {
		return IOUnitInfo{}, err
	}
	u := IOUnitInfo{ChangeID: be.Uint16(b), Slots: make([]Slot, b[2])}
	for i := range u.Slots {
		u.Slots[i] = Slot(b[4+i/2] >> slotShift(i) & 0x0f)
	}
	return u, nil
}

// Append appends the attribute.
func (u IOUnitInfo) Append(b []byte) []byte {
	b, out := grow(b, ioUnitInfoLength)
	be.PutUint16(out, u.ChangeID)
	out[2] = byte(min(len(u.Slots), 255))
	for i, slot := range u.Slots[:out[2]] {
		out[4+i/2] |= byte(slot) & 0x0f << slotShift(i)
	}
	return b
}

func slotShift(i int) int { return 4 - i%2*4 }

// An IOControllerProfile describes the controller whose slot is the modifier
// (16.3.3.4).
type IOControllerProfile struct {
	GUID uint64
	// VendorID and SubsystemVendorID have 24 bits.
	VendorID, DeviceID             uint32
	DeviceVersion                  uint16
	SubsystemVendorID, SubsystemID uint32
	IOClass, IOSubclass            uint16
	Protocol, ProtocolVersion      uint16
	SendDepth                      uint16
	RDMAReadDepth                  uint8
	SendSize, RDMASize             uint32
	Operations                     uint8
	ServiceEntries                 uint8
	// ID has at most 64 bytes.
	ID string
}

const profileLength = 128

// ParseIOControllerProfile decodes the start of b.
func ParseIOControllerProfile(b []byte) (IOControllerProfile, error) {
	if err := need(b, profileLength, "an IOControllerProfile"); err != nil {
		return IOControllerProfile{}, err
	}
	return IOControllerProfile{
		GUID: be.Uint64(b), VendorID: be.Uint32(b[8:]) >> 8, DeviceID: be.Uint32(b[12:]), DeviceVersion: be.Uint16(b[16:]),
		SubsystemVendorID: be.Uint32(b[20:]) >> 8, SubsystemID: be.Uint32(b[24:]),
		IOClass: be.Uint16(b[28:]), IOSubclass: be.Uint16(b[30:]), Protocol: be.Uint16(b[32:]), ProtocolVersion: be.Uint16(b[34:]),
		SendDepth: be.Uint16(b[40:]), RDMAReadDepth: b[43], SendSize: be.Uint32(b[44:]), RDMASize: be.Uint32(b[48:]),
		Operations: b[52], ServiceEntries: b[54], ID: text(b[64:profileLength]),
	}, nil
}

// Append appends the attribute.
func (p IOControllerProfile) Append(b []byte) []byte {
	b, out := grow(b, profileLength)
	be.PutUint64(out, p.GUID)
	be.PutUint32(out[8:], p.VendorID<<8)
	be.PutUint32(out[12:], p.DeviceID)
	be.PutUint16(out[16:], p.DeviceVersion)
	be.PutUint32(out[20:], p.SubsystemVendorID<<8)
	be.PutUint32(out[24:], p.SubsystemID)
	be.PutUint16(out[28:], p.IOClass)
	be.PutUint16(out[30:], p.IOSubclass)
	be.PutUint16(out[32:], p.Protocol)
	be.PutUint16(out[34:], p.ProtocolVersion)
	be.PutUint16(out[40:], p.SendDepth)
	be.PutUint32(out[44:], p.SendSize)
	be.PutUint32(out[48:], p.RDMASize)
	out[43], out[52], out[54] = p.RDMAReadDepth, p.Operations, p.ServiceEntries
	copy(out[64:], p.ID)
	return b
}

// MaxServiceEntries is how many entries one packet holds.
const MaxServiceEntries = 4

// A ServiceRange is the modifier of a ServiceEntries query. Entries count from
// 0, and Last is included.
type ServiceRange struct {
	Slot        uint16
	First, Last uint8
}

// ParseServiceRange decodes a modifier.
func ParseServiceRange(modifier uint32) ServiceRange {
	return ServiceRange{Slot: uint16(modifier >> 16), Last: uint8(modifier >> 8), First: uint8(modifier)}
}

// Modifier encodes the range.
func (r ServiceRange) Modifier() uint32 {
	return uint32(r.Slot)<<16 | uint32(r.Last)<<8 | uint32(r.First)
}

// A ServiceEntry is something to connect to on a controller (16.3.3.5).
type ServiceEntry struct {
	// Name has at most 40 bytes.
	Name string
	ID   uint64
}

const serviceEntryLength = 48

// ParseServiceEntries decodes the first count entries of b.
func ParseServiceEntries(b []byte, count int) ([]ServiceEntry, error) {
	if count < 0 || count > MaxServiceEntries {
		return nil, fmt.Errorf("mad: a packet cannot hold %d service entries", count)
	}
	if err := need(b, count*serviceEntryLength, "ServiceEntries"); err != nil {
		return nil, err
	}
	entries := make([]ServiceEntry, count)
	for i := range entries {
		entry := b[i*serviceEntryLength:]
		entries[i] = ServiceEntry{Name: text(entry[:40]), ID: be.Uint64(entry[40:])}
	}
	return entries, nil
}

// Append appends the entry.
func (e ServiceEntry) Append(b []byte) []byte {
	b, out := grow(b, serviceEntryLength)
	copy(out[:40], e.Name)
	be.PutUint64(out[40:], e.ID)
	return b
}
