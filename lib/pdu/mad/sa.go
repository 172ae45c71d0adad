package mad

// PortIsDM is the bit of a port's capability mask that advertises Device
// Management (14.2.5.6).
const PortIsDM uint32 = 1 << 19

// Bits of a query's ComponentMask, by record.
const (
	NodeRecordLID uint64 = 1 << 0

	PortInfoRecordLID          uint64 = 1 << 0
	PortInfoRecordPort         uint64 = 1 << 1
	PortInfoRecordCapabilities uint64 = 1 << 7

	PathRecordDLID uint64 = 1 << 4
	PathRecordSLID uint64 = 1 << 5
	PathRecordPKey uint64 = 1 << 13
)

// An SA whose ClassPortInfo has SAMatchesCapabilities takes the modifier
// MatchCapabilities on a PortInfoRecord query: a port then matches if it has
// at least the capabilities given.
const (
	SAMatchesCapabilities uint16 = 1 << 13
	MatchCapabilities     uint32 = 1 << 31
)

// ClassPortInfo describes a class's agent (13.4.8.1).
type ClassPortInfo struct {
	ClassVersion uint8
	Capabilities uint16
	// ResponseTime is n for a limit of 4.096 µs × 2ⁿ.
	ResponseTime uint8
	// TrapLID and TrapGID are where the agent sends its traps.
	TrapLID uint16
	TrapGID [16]byte
}

const classPortInfoLength = 72

// ParseClassPortInfo decodes the start of b.
func ParseClassPortInfo(b []byte) (ClassPortInfo, error) {
	if err := need(b, classPortInfoLength, "ClassPortInfo"); err != nil {
		return ClassPortInfo{}, err
	}
	return ClassPortInfo{
		ClassVersion: b[1], Capabilities: be.Uint16(b[2:]), ResponseTime: b[7] & 0x1f,
		TrapGID: [16]byte(b[40:]), TrapLID: be.Uint16(b[60:]),
	}, nil
}

// Append appends the attribute.
func (c ClassPortInfo) Append(b []byte) []byte {
	b, out := grow(b, classPortInfoLength)
	out[0], out[1], out[7] = baseVersion, c.ClassVersion, c.ResponseTime&0x1f
	be.PutUint16(out[2:], c.Capabilities)
	copy(out[40:], c.TrapGID[:])
	be.PutUint16(out[60:], c.TrapLID)
	return b
}

// NodeCA is the Type of a channel adapter.
const NodeCA = 1

// A NodeRecord describes the node behind a LID (15.2.5.2).
type NodeRecord struct {
	LID                uint16
	Type               uint8
	NodeGUID, PortGUID uint64
	Port               uint8
	Description        string
}

const nodeRecordLength = 108

// ParseNodeRecord decodes the start of b.
func ParseNodeRecord(b []byte) (NodeRecord, error) {
	if err := need(b, nodeRecordLength, "a NodeRecord"); err != nil {
		return NodeRecord{}, err
	}
	return NodeRecord{
		LID: be.Uint16(b), Type: b[6], NodeGUID: be.Uint64(b[16:]), PortGUID: be.Uint64(b[24:]),
		Port: b[40], Description: text(b[44:nodeRecordLength]),
	}, nil
}

// Append appends the record, without a table's padding.
func (r NodeRecord) Append(b []byte) []byte {
	b, out := grow(b, nodeRecordLength)
	be.PutUint16(out, r.LID)
	out[6], out[40] = r.Type, r.Port
	be.PutUint64(out[16:], r.NodeGUID)
	be.PutUint64(out[24:], r.PortGUID)
	copy(out[44:], r.Description)
	return b
}

// A PortInfoRecord describes a port (15.2.5.3).
type PortInfoRecord struct {
	LID          uint16
	Port         uint8
	GIDPrefix    uint64
	SMLID        uint16
	Capabilities uint32
}

const portInfoRecordLength = 68

// ParsePortInfoRecord decodes the start of b.
func ParsePortInfoRecord(b []byte) (PortInfoRecord, error) {
	if err := need(b, portInfoRecordLength, "a PortInfoRecord"); err != nil {
		return PortInfoRecord{}, err
	}
	return PortInfoRecord{
		LID: be.Uint16(b), Port: b[2], GIDPrefix: be.Uint64(b[12:]), SMLID: be.Uint16(b[22:]), Capabilities: be.Uint32(b[24:]),
	}, nil
}

// Append appends the record, without a table's padding.
func (r PortInfoRecord) Append(b []byte) []byte {
	b, out := grow(b, portInfoRecordLength)
	be.PutUint16(out, r.LID)
	out[2] = r.Port
	be.PutUint64(out[12:], r.GIDPrefix)
	be.PutUint16(out[22:], r.SMLID)
	be.PutUint32(out[24:], r.Capabilities)
	return b
}

// A PathRecord is a way from one port to another (15.2.5.16).
type PathRecord struct {
	DGID, SGID [16]byte
	DLID, SLID uint16
	PKey       uint16
	SL         uint8
}

const pathRecordLength = 64

// ParsePathRecord decodes the start of b.
func ParsePathRecord(b []byte) (PathRecord, error) {
	if err := need(b, pathRecordLength, "a PathRecord"); err != nil {
		return PathRecord{}, err
	}
	return PathRecord{
		DGID: [16]byte(b[8:]), SGID: [16]byte(b[24:]), DLID: be.Uint16(b[40:]), SLID: be.Uint16(b[42:]),
		PKey: be.Uint16(b[50:]), SL: b[53] & 0x0f,
	}, nil
}

// Append appends the record.
func (r PathRecord) Append(b []byte) []byte {
	b, out := grow(b, pathRecordLength)
	copy(out[8:], r.DGID[:])
	copy(out[24:], r.SGID[:])
	be.PutUint16(out[40:], r.DLID)
	be.PutUint16(out[42:], r.SLID)
	out[53] = r.SL & 0x0f
	be.PutUint16(out[50:], r.PKey)
	return b
}
