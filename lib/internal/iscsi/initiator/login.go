package initiator

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/pdu/iscsi"
)

const (
	// loginSegment is the most data in a PDU during login (RFC 7143 section 13.12).
	loginSegment   = 8192
	maxLoginText   = 64 << 10
	maxLoginRounds = 32
	loginTag       = 0
	firstCmdSN     = 1
)

// LoginConfig says who logs in to what.
type LoginConfig struct {
	InitiatorName string
	// TargetName is empty for a discovery session.
	TargetName string
	// InitiatorAlias is sent unless it is empty.
	InitiatorAlias string
	ISID           [6]byte
	// ExpStatSN goes in the first request: 0, or what a failed connection had reached.
	ExpStatSN uint32
	// Wishes include the digests, which start after the login and are the caller's to compute.
	Wishes negotiate.Params
	// CHAP, if it is enabled, adds a security stage.
	CHAP chap.Config
}

// A LoginResult is the state in which the full feature phase starts.
type LoginResult struct {
	Params      negotiate.Params
	TSIH        uint16
	TargetAlias string
	// PortalGroupTag is the target's TPGT, or -1 if it declared none.
	PortalGroupTag int
	// The next command number, the window's end, and the next status number.
	CmdSN, MaxCmdSN, ExpStatSN uint32
}

// A Login is the initiator's side of a login (RFC 7143 section 6.3). It does no
// I/O: send what Request gives and pass the answer to Response, until that
// reports the end.
type Login struct {
	config   LoginConfig
	stage    iscsi.Stage
	security security
	keys     *negotiate.Negotiation
	outgoing []iscsi.Pair
	// incoming is text that the target has said will continue.
	incoming  []byte
	continued bool
	rounds    int
	result    LoginResult
}

// NewLogin starts the login of a new session. Like Linux when it has no
// credentials, it skips the security stage.
func NewLogin(config LoginConfig) *Login {
	l := &Login{config: config, security: security{config: config.CHAP}, keys: negotiate.New(config.Wishes)}
	l.result = LoginResult{CmdSN: firstCmdSN, ExpStatSN: config.ExpStatSN, PortalGroupTag: -1}
	l.say("InitiatorName", config.InitiatorName)
	if config.InitiatorAlias != "" {
		l.say("InitiatorAlias", config.InitiatorAlias)
	}
	if config.TargetName == "" {
		l.say("SessionType", "Discovery")
	} else {
		l.say("SessionType", "Normal")
		l.say("TargetName", config.TargetName)
	}
	if config.CHAP.Enabled() {
		l.stage = iscsi.StageSecurity
		l.say(keyAuthMethod, l.security.offer())
	} else {
		l.enterOperationalStage()
	}
	return l
}

func (l *Login) enterOperationalStage() {
	l.stage = iscsi.StageOperational
	l.outgoing = append(l.outgoing, l.keys.Offers(l.config.TargetName == "")...)
}

func (l *Login) nextStage() iscsi.Stage {
	if l.stage == iscsi.StageSecurity {
		return iscsi.StageOperational
	}
	return iscsi.StageFullFeature
}

func (l *Login) say(key, value string) {
	l.outgoing = append(l.outgoing, iscsi.Pair{Key: key, Value: value})
}

// Request writes the next request's header to h and returns its data.
func (l *Login) Request(h *iscsi.Header) []byte {
	request := iscsi.LoginRequest{
		CurrentStage: l.stage,
		ISID:         l.config.ISID,
		TaskTag:      loginTag,
		CmdSN:        l.result.CmdSN,
		ExpStatSN:    l.result.ExpStatSN,
	}
	var text []byte
	if !l.continued { // The rest of a response is fetched with an empty request.
		for len(l.outgoing) > 0 {
			longer := iscsi.AppendPair(text, l.outgoing[0].Key, l.outgoing[0].Value)
			if len(longer) > loginSegment {
				break
			}
			text, l.outgoing = longer, l.outgoing[1:]
		}
		if len(l.outgoing) == 0 && (l.stage != iscsi.StageSecurity || l.security.readyToLeave()) {
			request.Transit, request.NextStage = true, l.nextStage()
		}
	}
	request.DataLength = len(text)
	request.Encode(h)
	return text
}

// Response takes the target's answer and reports whether the login is complete.
// A refusal or a redirection is a [*LoginError]. Bad credentials, at either end,
// are [ErrAuthentication].
func (l *Login) Response(h *iscsi.Header, data []byte) (done bool, err error) {
	if h.Opcode() != iscsi.OpLoginResponse {
		return false, protocolError("it sent a %v during login", h.Opcode())
	}
	response := iscsi.ParseLoginResponse(h)
	l.incoming = append(l.incoming, data...)
	if response.Status != iscsi.LoginSuccess {
		return false, refusal(response.Status, l.incoming)
	}
	if err := l.check(&response); err != nil {
		return false, err
	}
	l.result.ExpStatSN, l.result.MaxCmdSN = response.StatSN+1, response.MaxCmdSN
	if l.continued = response.Continue; l.continued {
		return false, nil
	}
	if err := l.takeKeys(); err != nil || !response.Transit {
		return false, err
	}
	if l.stage == iscsi.StageSecurity {
		if err := l.security.end(len(l.outgoing) > 0); err != nil {
			return false, err
		}
		l.enterOperationalStage()
		return false, nil
	}
	if err := l.keys.CheckDigests(); err != nil {
		return false, err
	}
	l.result.Params, l.result.TSIH = l.keys.Result(), response.TSIH
	if l.config.Wishes.RDMAExtensions && l.config.TargetName != "" && !l.result.Params.RDMAExtensions {
		return false, errors.New("the target did not agree to iSER (RDMAExtensions)")
	}
	return true, nil
}

// Result is valid once Response has reported the end.
func (l *Login) Result() LoginResult { return l.result }

func (l *Login) check(r *iscsi.LoginResponse) error {
	l.rounds++
	switch {
	case l.rounds > maxLoginRounds:
		return protocolError("the login has not ended after %d responses", maxLoginRounds)
	case len(l.incoming) > maxLoginText:
		return protocolError("a login response has over %d bytes of text", maxLoginText)
	case r.TaskTag != loginTag:
		return protocolError("a login response has task tag %#x, not the request's", r.TaskTag)
	case r.VersionActive != 0:
		return protocolError("it chose iSCSI version %d, which was not offered", r.VersionActive)
	case r.CurrentStage == iscsi.StageSecurity && !l.config.CHAP.Enabled(): // The target insists on authentication.
		return &LoginError{Status: iscsi.LoginAuthenticationFailed}
	case r.CurrentStage != l.stage && l.stage == iscsi.StageSecurity && l.config.CHAP.Mutual():
		return errTargetUnproven
	case r.CurrentStage != l.stage:
		return protocolError("it answered for %v", r.CurrentStage)
	case r.Transit && r.Continue:
		return protocolError("a login response both ends its stage and continues")
	case r.Transit && r.NextStage != l.nextStage():
		return protocolError("it moved to %v, which was not asked for", r.NextStage)
	}
	return nil
}

func (l *Login) takeKeys() error {
	pairs, err := iscsi.ParsePairs(l.incoming)
	if err != nil {
		return protocolError("%w", err)
	}
	l.incoming = l.incoming[:0]
	var securityKeys []iscsi.Pair
	for _, pair := range pairs {
		if l.stage == iscsi.StageSecurity && (pair.Key == keyAuthMethod || chap.IsKey(pair.Key)) {
			securityKeys = append(securityKeys, pair)
		} else if err := l.takeKey(pair); err != nil {
			return protocolError("%w", err)
		}
	}
	reply, err := l.security.receive(securityKeys)
	l.outgoing = append(l.outgoing, reply...)
	return err
}

func (l *Login) takeKey(pair iscsi.Pair) error {
	switch pair.Key {
	case "TargetAlias":
		l.result.TargetAlias = pair.Value
	case "TargetPortalGroupTag":
		if tag, err := strconv.ParseUint(pair.Value, 0, 16); err == nil {
			l.result.PortalGroupTag = int(tag)
		}
	case "TargetAddress", "TargetName":
	default:
		reply, err := l.keys.Receive(pair.Key, pair.Value)
		if reply == "" {
			return err
		}
		l.say(pair.Key, reply)
	}
	return nil
}

func refusal(status iscsi.LoginStatus, text []byte) error {
	if !status.Redirect() {
		return &LoginError{Status: status}
	}
	pairs, err := iscsi.ParsePairs(text)
	if err != nil {
		return protocolError("%w", err)
	}
	for _, pair := range pairs {
		if pair.Key != "TargetAddress" {
			continue
		}
		address, _, _ := strings.Cut(pair.Value, ",")
		portal, err := parsePortal(address)
		if err != nil {
			return fmt.Errorf("%w: it redirected to %.64q: %w", ErrProtocol, pair.Value, err)
		}
		return &LoginError{Status: status, MovedTo: portal}
	}
	return protocolError("it redirected the login without a TargetAddress")
}
