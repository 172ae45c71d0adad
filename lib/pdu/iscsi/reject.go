package iscsi

// RejectReason says why a target refused a PDU.
type RejectReason uint8

// The reasons of section 11.17.1.
const (
	RejectDataDigest       RejectReason = 0x02
	RejectSNACK            RejectReason = 0x03
	RejectProtocolError    RejectReason = 0x04
	RejectUnsupported      RejectReason = 0x05
	RejectTooManyImmediate RejectReason = 0x06
	RejectTaskInProgress   RejectReason = 0x07
	RejectInvalidDataACK   RejectReason = 0x08
	RejectInvalidField     RejectReason = 0x09
	RejectOutOfResources   RejectReason = 0x0a
	RejectWaitingForLogout RejectReason = 0x0c
)

var rejectReasonNames = map[RejectReason]string{
	RejectDataDigest:       "data digest error",
	RejectSNACK:            "SNACK rejected",
	RejectProtocolError:    "protocol error",
	RejectUnsupported:      "command not supported",
	RejectTooManyImmediate: "too many immediate commands",
	RejectTaskInProgress:   "task in progress",
	RejectInvalidDataACK:   "invalid data acknowledgement",
	RejectInvalidField:     "invalid PDU field",
	RejectOutOfResources:   "out of resources",
	RejectWaitingForLogout: "waiting for logout",
}

func (v RejectReason) String() string { return nameOf(rejectReasonNames, v, "reject reason") }

// Reject refuses the PDU whose header is its data (section 11.17).
type Reject struct {
	Reason     RejectReason
	DataLength int
	Sequence
	DataSN uint32
}

// ParseReject decodes h.
func ParseReject(h *Header) Reject {
	return Reject{
		Reason:     RejectReason(h[2]),
		DataLength: h.DataLength(),
		Sequence:   h.Sequence(),
		DataSN:     h.u32(36),
	}
}

// Encode overwrites h with the PDU.
func (p *Reject) Encode(h *Header) {
	h.start(OpReject, false, flagFinal, p.DataLength, NoTag)
	h[2] = byte(p.Reason)
	h.SetSequence(p.Sequence)
	h.put32(36, p.DataSN)
}
