package iscsi

// TextRequest carries keys in the full feature phase (section 11.10).
type TextRequest struct {
	Immediate bool
	Final     bool
	// Continue says that the text goes on in the next PDU.
	Continue   bool
	DataLength int
	LUN        uint64
	TaskTag    uint32
	// TransferTag is NoTag in a new request, else that of the last response.
	TransferTag uint32
	CmdSN       uint32
	ExpStatSN   uint32
}

// ParseTextRequest decodes h.
func ParseTextRequest(h *Header) TextRequest {
	return TextRequest{
		Immediate:   h.Immediate(),
		Final:       h.flag(flagFinal),
		Continue:    h.flag(flagContinue),
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		CmdSN:       h.u32(24),
		ExpStatSN:   h.u32(28),
	}
}

// Encode overwrites h with the PDU.
func (p *TextRequest) Encode(h *Header) {
	flags := bit(p.Final, flagFinal) | bit(p.Continue, flagContinue)
	h.start(OpTextRequest, p.Immediate, flags, p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
}

// TextResponse answers a TextRequest (section 11.11).
type TextResponse struct {
	Final bool
	// Continue says that the text goes on in the next PDU.
	Continue   bool
	DataLength int
	LUN        uint64
	TaskTag    uint32
	// TransferTag is NoTag if, and only if, Final is set.
	TransferTag uint32
	Sequence
}

// ParseTextResponse decodes h.
func ParseTextResponse(h *Header) TextResponse {
	return TextResponse{
		Final:       h.flag(flagFinal),
		Continue:    h.flag(flagContinue),
		DataLength:  h.DataLength(),
		LUN:         h.u64(8),
		TaskTag:     h.TaskTag(),
		TransferTag: h.u32(20),
		Sequence:    h.Sequence(),
	}
}

// Encode overwrites h with the PDU.
func (p *TextResponse) Encode(h *Header) {
	flags := bit(p.Final, flagFinal) | bit(p.Continue, flagContinue)
	h.start(OpTextResponse, false, flags, p.DataLength, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.TransferTag)
	h.SetSequence(p.Sequence)
}
