package iscsi

const reasonMask = 0x7f

// LogoutReason says what a logout closes.
type LogoutReason uint8

// The reasons of section 11.14.1.
const (
	LogoutCloseSession    LogoutReason = 0x00
	LogoutCloseConnection LogoutReason = 0x01
	LogoutForRecovery     LogoutReason = 0x02
)

var logoutReasonNames = map[LogoutReason]string{
	LogoutCloseSession:    "close the session",
	LogoutCloseConnection: "close the connection",
	LogoutForRecovery:     "remove the connection for recovery",
}

func (v LogoutReason) String() string { return nameOf(logoutReasonNames, v, "logout reason") }

// LogoutResult is the outcome of a logout.
type LogoutResult uint8

// The responses of section 11.15.1.
const (
	LogoutClosed              LogoutResult = 0x00
	LogoutCIDNotFound         LogoutResult = 0x01
	LogoutRecoveryUnsupported LogoutResult = 0x02
	LogoutCleanupFailed       LogoutResult = 0x03
)

var logoutResultNames = map[LogoutResult]string{
	LogoutClosed:              "closed",
	LogoutCIDNotFound:         "connection not found",
	LogoutRecoveryUnsupported: "connection recovery not supported",
	LogoutCleanupFailed:       "cleanup failed",
}

func (v LogoutResult) String() string { return nameOf(logoutResultNames, v, "logout response") }

// LogoutRequest closes a connection or a session (section 11.14).
type LogoutRequest struct {
	Immediate bool
	Reason    LogoutReason
	TaskTag   uint32
	CID       uint16
	CmdSN     uint32
	ExpStatSN uint32
}

// ParseLogoutRequest decodes h.
func ParseLogoutRequest(h *Header) LogoutRequest {
	return LogoutRequest{
		Immediate: h.Immediate(),
		Reason:    LogoutReason(h[1] & reasonMask),
		TaskTag:   h.TaskTag(),
		CID:       h.u16(20),
		CmdSN:     h.u32(24),
		ExpStatSN: h.u32(28),
	}
}

// Encode overwrites h with the PDU.
func (p *LogoutRequest) Encode(h *Header) {
	flags := flagFinal | byte(p.Reason)&reasonMask
	h.start(OpLogoutRequest, p.Immediate, flags, 0, p.TaskTag)
	h.put16(20, p.CID)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
}

// LogoutResponse answers a LogoutRequest (section 11.15).
type LogoutResponse struct {
	Result  LogoutResult
	TaskTag uint32
	Sequence
	Time2Wait   uint16
	Time2Retain uint16
}

// ParseLogoutResponse decodes h.
func ParseLogoutResponse(h *Header) LogoutResponse {
	return LogoutResponse{
		Result:      LogoutResult(h[2]),
		TaskTag:     h.TaskTag(),
		Sequence:    h.Sequence(),
		Time2Wait:   h.u16(40),
		Time2Retain: h.u16(42),
	}
}

// Encode overwrites h with the PDU.
func (p *LogoutResponse) Encode(h *Header) {
	h.start(OpLogoutResponse, false, flagFinal, 0, p.TaskTag)
	h[2] = byte(p.Result)
	h.SetSequence(p.Sequence)
	h.put16(40, p.Time2Wait)
	h.put16(42, p.Time2Retain)
}
