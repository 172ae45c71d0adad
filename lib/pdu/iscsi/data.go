package iscsi

const (
	flagAcknowledge = 0x40
	flagStatus      = 0x01
)

// DataOut carries write data (section 11.7).
type DataOut struct {
	Final      bool
	DataLength int
	LUN        uint64
	TaskTag    uint32
	// TransferTag is that of the R2T, or NoTag for unsolicited data.
	TransferTag uint32
	ExpStatSN   uint32
	DataSN      uint32
	Offset      uint32
}

// ParseDataOut decodes h.
func ParseDataOut(h *Header) DataOut {
	return DataOut{
		Final:       h.flag(flagFinal),
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		ExpStatSN:   h.u32(28),
		DataSN:      h.u32(36),
		Offset:      h.u32(40),
	}
}

// Encode overwrites h with the PDU.
func (p *DataOut) Encode(h *Header) {
	h.start(OpDataOut, false, bit(p.Final, flagFinal), p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.put32(28, p.ExpStatSN)
	h.put32(36, p.DataSN)
	h.put32(40, p.Offset)
}

// DataIn carries read data, and perhaps a good status too (section 11.7).
type DataIn struct {
	Final       bool
	Acknowledge bool
	Overflow    bool
	Underflow   bool
	// HasStatus ends the task, and makes Status, StatSN and the residual valid.
	HasStatus  bool
	Status     uint8
	DataLength int
	LUN        uint64
	TaskTag    uint32
	// TransferTag must be NoTag unless Acknowledge is set.
	TransferTag uint32
	Sequence
	DataSN   uint32
	Offset   uint32
	Residual uint32
}

// ParseDataIn decodes h.
func ParseDataIn(h *Header) DataIn {
	return DataIn{
		Final:       h.flag(flagFinal),
		Acknowledge: h.flag(flagAcknowledge),
		Overflow:    h.flag(flagOverflow),
		Underflow:   h.flag(flagUnderflow),
		HasStatus:   h.flag(flagStatus),
		Status:      h[3],
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		Sequence:    h.Sequence(),
		DataSN:      h.u32(36),
		Offset:      h.u32(40),
		Residual:    h.u32(44),
	}
}

// Encode overwrites h with the PDU.
func (p *DataIn) Encode(h *Header) {
	flags := bit(p.Final, flagFinal) | bit(p.Acknowledge, flagAcknowledge) | bit(p.Overflow, flagOverflow) | bit(p.Underflow, flagUnderflow) | bit(p.HasStatus, flagStatus)
	h.start(OpDataIn, false, flags, p.DataLength, p.TaskTag)
	h[3] = p.Status
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.SetSequence(p.Sequence)
	h.put32(36, p.DataSN)
	h.put32(40, p.Offset)
	h.put32(44, p.Residual)
}

// R2T asks for a range of write data (section 11.8).
type R2T struct {
	LUN         uint64
	TaskTag     uint32
	TransferTag uint32
	Sequence
	R2TSN  uint32
	Offset uint32
	Length uint32
}

// ParseR2T decodes h.
func ParseR2T(h *Header) R2T {
	return R2T{
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		Sequence:    h.Sequence(),
		R2TSN:       h.u32(36),
		Offset:      h.u32(40),
		Length:      h.u32(44),
	}
}

// Encode overwrites h with the PDU.
func (p *R2T) Encode(h *Header) {
	h.start(OpR2T, false, flagFinal, 0, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.SetSequence(p.Sequence)
	h.put32(36, p.R2TSN)
	h.put32(40, p.Offset)
	h.put32(44, p.Length)
}
