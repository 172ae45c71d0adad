package iscsi

const stageMask = 0x03

// Stage is a step of a login.
type Stage uint8

// The stages of section 11.12.3.
const (
	StageSecurity    Stage = 0x00
	StageOperational Stage = 0x01
	StageFullFeature Stage = 0x03
)

var stageNames = map[Stage]string{
	StageSecurity:    "security negotiation",
	StageOperational: "operational negotiation",
	StageFullFeature: "full feature phase",
}

func (v Stage) String() string { return nameOf(stageNames, v, "stage") }

// LoginStatus is a status class in the high byte and a detail in the low one.
type LoginStatus uint16

// The statuses of section 11.13.5.
const (
	LoginSuccess                LoginStatus = 0x0000
	LoginMovedTemporarily       LoginStatus = 0x0101
	LoginMovedPermanently       LoginStatus = 0x0102
	LoginInitiatorError         LoginStatus = 0x0200
	LoginAuthenticationFailed   LoginStatus = 0x0201
	LoginNotAuthorized          LoginStatus = 0x0202
	LoginTargetNotFound         LoginStatus = 0x0203
	LoginTargetRemoved          LoginStatus = 0x0204
	LoginUnsupportedVersion     LoginStatus = 0x0205
	LoginTooManyConnections     LoginStatus = 0x0206
	LoginMissingParameter       LoginStatus = 0x0207
	LoginCannotInclude          LoginStatus = 0x0208
	LoginUnsupportedSessionType LoginStatus = 0x0209
	LoginNoSuchSession          LoginStatus = 0x020a
	LoginInvalidRequest         LoginStatus = 0x020b
	LoginTargetError            LoginStatus = 0x0300
	LoginServiceUnavailable     LoginStatus = 0x0301
	LoginOutOfResources         LoginStatus = 0x0302
)

var loginStatusNames = map[LoginStatus]string{
	LoginSuccess:                "success",
	LoginMovedTemporarily:       "target moved temporarily",
	LoginMovedPermanently:       "target moved permanently",
	LoginInitiatorError:         "initiator error",
	LoginAuthenticationFailed:   "authentication failed",
	LoginNotAuthorized:          "initiator not authorized",
	LoginTargetNotFound:         "target not found",
	LoginTargetRemoved:          "target removed",
	LoginUnsupportedVersion:     "unsupported version",
	LoginTooManyConnections:     "too many connections",
	LoginMissingParameter:       "missing parameter",
	LoginCannotInclude:          "cannot include the connection in the session",
	LoginUnsupportedSessionType: "session type not supported",
	LoginNoSuchSession:          "session does not exist",
	LoginInvalidRequest:         "request invalid during login",
	LoginTargetError:            "target error",
	LoginServiceUnavailable:     "service unavailable",
	LoginOutOfResources:         "target out of resources",
}

func (v LoginStatus) String() string { return nameOf(loginStatusNames, v, "login status") }

// Redirect reports whether the initiator should try the TargetAddress given.
func (v LoginStatus) Redirect() bool { return v>>8 == 1 }

// Temporary reports whether the same login may succeed later.
func (v LoginStatus) Temporary() bool { return v>>8 == 3 }

// LoginRequest is always immediate; its data is text (section 11.12).
type LoginRequest struct {
	// Transit asks for, or in a response grants, the move to NextStage.
	Transit bool
	// Continue says that the text goes on in the next PDU.
	Continue     bool
	CurrentStage Stage
	NextStage    Stage
	VersionMax   uint8
	VersionMin   uint8
	DataLength   int
	ISID         [6]byte
	TSIH         uint16
	TaskTag      uint32
	CID          uint16
	CmdSN        uint32
	ExpStatSN    uint32
}

// ParseLoginRequest decodes h.
func ParseLoginRequest(h *Header) LoginRequest {
	return LoginRequest{
		Transit:      h.flag(flagFinal),
		Continue:     h.flag(flagContinue),
		CurrentStage: Stage(h[1] >> 2 & stageMask),
		NextStage:    Stage(h[1] & stageMask),
		VersionMax:   h[2],
		VersionMin:   h[3],
		DataLength:   h.DataLength(),
		ISID:         [6]byte(h[8:]),
		TSIH:         h.u16(14),
		TaskTag:      h.TaskTag(),
		CID:          h.u16(20),
		CmdSN:        h.u32(24),
		ExpStatSN:    h.u32(28),
	}
}

// Encode overwrites h with the PDU.
func (p *LoginRequest) Encode(h *Header) {
	flags := bit(p.Transit, flagFinal) | bit(p.Continue, flagContinue) | byte(p.CurrentStage)&stageMask<<2 | byte(p.NextStage)&stageMask
	h.start(OpLoginRequest, true, flags, p.DataLength, p.TaskTag)
	h[2] = p.VersionMax
	h[3] = p.VersionMin
	copy(h[8:], p.ISID[:])
	h.put16(14, p.TSIH)
	h.put16(20, p.CID)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
}

// LoginResponse answers a LoginRequest; its data is text (section 11.13).
type LoginResponse struct {
	// Transit asks for, or in a response grants, the move to NextStage.
	Transit bool
	// Continue says that the text goes on in the next PDU.
	Continue      bool
	CurrentStage  Stage
	NextStage     Stage
	VersionMax    uint8
	VersionActive uint8
	DataLength    int
	ISID          [6]byte
	TSIH          uint16
	TaskTag       uint32
	Sequence
	Status LoginStatus
}

// ParseLoginResponse decodes h.
func ParseLoginResponse(h *Header) LoginResponse {
	return LoginResponse{
		Transit:       h.flag(flagFinal),
		Continue:      h.flag(flagContinue),
		CurrentStage:  Stage(h[1] >> 2 & stageMask),
		NextStage:     Stage(h[1] & stageMask),
		VersionMax:    h[2],
		VersionActive: h[3],
		DataLength:    h.DataLength(),
		ISID:          [6]byte(h[8:]),
		TSIH:          h.u16(14),
		TaskTag:       h.TaskTag(),
		Sequence:      h.Sequence(),
		Status:        LoginStatus(h.u16(36)),
	}
}

// Encode overwrites h with the PDU.
func (p *LoginResponse) Encode(h *Header) {
	flags := bit(p.Transit, flagFinal) | bit(p.Continue, flagContinue) | byte(p.CurrentStage)&stageMask<<2 | byte(p.NextStage)&stageMask
	h.start(OpLoginResponse, false, flags, p.DataLength, p.TaskTag)
	h[2] = p.VersionMax
	h[3] = p.VersionActive
	copy(h[8:], p.ISID[:])
	h.put16(14, p.TSIH)
	h.SetSequence(p.Sequence)
	h.put16(36, uint16(p.Status))
}
