package iscsi

// NOPOut is a ping or, with a TaskTag of NoTag, the answer to one (section 11.18).
type NOPOut struct {
	Immediate   bool
	DataLength  int
	LUN         uint64
	TaskTag     uint32
	TransferTag uint32
	CmdSN       uint32
	ExpStatSN   uint32
}

// ParseNOPOut decodes h.
func ParseNOPOut(h *Header) NOPOut {
	return NOPOut{
		Immediate:   h.Immediate(),
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		CmdSN:       h.u32(24),
		ExpStatSN:   h.u32(28),
	}
}

// Encode overwrites h with the PDU.
func (p *NOPOut) Encode(h *Header) {
	h.start(OpNOPOut, p.Immediate, flagFinal, p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
}

// NOPIn answers a ping or, with a TransferTag other than NoTag, is one
// (section 11.19).
type NOPIn struct {
	DataLength  int
	LUN         uint64
	TaskTag     uint32
	TransferTag uint32
	Sequence
}

// ParseNOPIn decodes h.
func ParseNOPIn(h *Header) NOPIn {
	return NOPIn{
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		Sequence:    h.Sequence(),
	}
}

// Encode overwrites h with the PDU.
func (p *NOPIn) Encode(h *Header) {
	h.start(OpNOPIn, false, flagFinal, p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.SetSequence(p.Sequence)
}
