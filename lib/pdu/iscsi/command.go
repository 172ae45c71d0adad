package iscsi

const (
	flagRead      = 0x40
	flagWrite     = 0x20
	attributeMask = 0x07
)

// Attribute is a task attribute (section 11.3.1).
type Attribute uint8

// The task attributes.
const (
	AttributeUntagged Attribute = iota
	AttributeSimple
	AttributeOrdered
	AttributeHeadOfQueue
	AttributeACA
)

// SCSICommand starts a task; its data is immediate write data (section 11.3).
type SCSICommand struct {
	Immediate bool
	// Final says that no unsolicited Data-Out follows.
	Final          bool
	Read           bool
	Write          bool
	Attribute      Attribute
	DataLength     int
	LUN            uint64
	TaskTag        uint32
	ExpectedLength uint32
	CmdSN          uint32
	ExpStatSN      uint32
	CDB            [16]byte
}

// ParseSCSICommand decodes h.
func ParseSCSICommand(h *Header) SCSICommand {
	return SCSICommand{
		Immediate:      h.Immediate(),
		Final:          h.flag(flagFinal),
		Read:           h.flag(flagRead),
		Write:          h.flag(flagWrite),
		Attribute:      Attribute(h[1] & attributeMask),
		DataLength:     h.DataLength(),
		LUN:            h.u64(8),
		TaskTag:        h.TaskTag(),
		ExpectedLength: h.u32(20),
		CmdSN:          h.u32(24),
		ExpStatSN:      h.u32(28),
		CDB:            [16]byte(h[32:]),
	}
}

// Encode overwrites h with the PDU.
func (p *SCSICommand) Encode(h *Header) {
	flags := bit(p.Final, flagFinal) | bit(p.Read, flagRead) | bit(p.Write, flagWrite) | byte(p.Attribute)&attributeMask
	h.start(OpSCSICommand, p.Immediate, flags, p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.ExpectedLength)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
	copy(h[32:], p.CDB[:])
}

// SCSIResponse ends a task (section 11.4). Its data, if any, is a two-byte
// length and then sense data.
type SCSIResponse struct {
	Overflow  bool
	Underflow bool
	// Response is 0 if the command completed at the target; only then is Status valid.
	Response   uint8
	Status     uint8
	DataLength int
	TaskTag    uint32
	Sequence
	ExpDataSN uint32
	Residual  uint32
}

// ParseSCSIResponse decodes h.
func ParseSCSIResponse(h *Header) SCSIResponse {
	return SCSIResponse{
		Overflow:   h.flag(flagOverflow),
		Underflow:  h.flag(flagUnderflow),
		Response:   h[2],
		Status:     h[3],
		DataLength: h.DataLength(),
		TaskTag:    h.TaskTag(),
		Sequence:   h.Sequence(),
		ExpDataSN:  h.u32(36),
		Residual:   h.u32(44),
	}
}

// Encode overwrites h with the PDU.
func (p *SCSIResponse) Encode(h *Header) {
	flags := flagFinal | bit(p.Overflow, flagOverflow) | bit(p.Underflow, flagUnderflow)
	h.start(OpSCSIResponse, false, flags, p.DataLength, p.TaskTag)
	h[2] = p.Response
	h[3] = p.Status
	h.SetSequence(p.Sequence)
	h.put32(36, p.ExpDataSN)
	h.put32(44, p.Residual)
}
