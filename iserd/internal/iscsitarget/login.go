package iscsitarget

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/iscsi/tcp"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/pdu/iscsi"
)

const (
	// loginSegment is the most data in a login PDU, either way (RFC 7143 6.1).
	loginSegment   = 8192
	maxText        = 64 << 10 // of one request, over all its PDUs
	maxLoginRounds = 32

	maxWindow = 512
	// maxUnsolicited bounds the data that a whole window may send unasked.
	maxUnsolicited = 32 << 20
	// maxImmediate is how many PDUs may come beside the window.
	maxImmediate = 16
)

// A negotiator is a datamover's part in a login.
type negotiator interface {
	scsi.Transport
	// limit narrows what the target is about to negotiate, given the initiator's
	// first operational keys.
	limit(wishes *negotiate.Params, offers []iscsi.Pair)
	// enter readies the datamover for the full feature phase, with a window of at
	// most depth. It returns the most data that a NOP-In or Text Response may carry.
	enter(depth int) (queue scsi.QueueConfig, maxReply int, err error)
	// entered follows the last Login Response.
	entered()
}

// A login is the login phase (RFC 7143 6.3). It fills in its connection's terms.
type login struct {
	*conn
	link negotiator
	// userErr is the result of config.AdmitUser, which the first Login Response reports.
	userErr error
	// checked says that an RDMA link has checksums of its own, in place of digests.
	checked                    bool
	tpg                        *config.TPG // nil in discovery
	authenticated, mayFailCHAP bool

	first   iscsi.LoginRequest
	stage   iscsi.Stage
	rounds  int
	request []byte // of a request that continues
	named   bool   // the first request has said who wants what
	auth    config.Auth
	chap    *chap.Target           // once it is agreed on
	keys    *negotiate.Negotiation // nil before the first operational key
	reply   []byte
}

// A refusal is a failed login's status and cause.
type refusal struct {
	status iscsi.LoginStatus
	cause  error
}

func refuse(status iscsi.LoginStatus, format string, args ...any) *refusal {
	return &refusal{status, fmt.Errorf(format, args...)}
}

func (l *login) say(key, value string) { l.reply = iscsi.AppendPair(l.reply, key, value) }

func (r *refusal) Error() string { return r.cause.Error() }

func (l *login) handle(request iscsi.LoginRequest, data []byte) {
	if l.rounds == 0 {
		l.first, l.stage, l.cid = request, request.CurrentStage, request.CID
		l.statSN, l.expCmdSN, l.maxCmdSN, l.window = request.ExpStatSN, request.CmdSN, request.CmdSN, 1
	}
	l.reply = nil
	response := iscsi.LoginResponse{CurrentStage: request.CurrentStage, ISID: request.ISID, TSIH: request.TSIH, TaskTag: request.TaskTag}
	if refused := l.step(&request, data); refused != nil {
		response.Status, l.reply = refused.status, nil
		l.dismiss("login", refused.cause)
	} else if request.Transit {
		response.Transit, response.NextStage, l.stage = true, request.NextStage, request.NextStage
		if l.stage == iscsi.StageFullFeature {
			response.TSIH, l.login = l.tsih, nil
		}
	}
	response.DataLength, response.Sequence = len(l.reply), l.status()
	response.Encode(&l.out)
	l.mover.send(&l.out, l.reply)
	if l.login == nil {
		l.link.entered()
	}
}

func (l *login) step(request *iscsi.LoginRequest, data []byte) *refusal {
	if refused := l.check(request, len(data)); refused != nil {
		return refused
	}
	if l.request = append(l.request, data...); request.Continue {
		return nil
	}
	pairs, err := iscsi.ParsePairs(l.request)
	if err != nil {
		return &refusal{iscsi.LoginInitiatorError, err}
	}
	l.request = nil
	if !l.named {
		if refused := l.admit(pairs); refused != nil {
			return refused
		}
		l.named = true
	}
	if refused := l.authenticate(request, pairs); refused != nil {
		return refused
	}
	if refused := l.answerKeys(pairs); refused != nil {
		return refused
	}
	last := request.Transit && request.NextStage == iscsi.StageFullFeature
	if last {
		if refused := l.settleKeys(); refused != nil {
			return refused
		}
	}
	if len(l.reply) > loginSegment {
		return refuse(iscsi.LoginInitiatorError, "the answers to its keys would pass %d bytes", loginSegment)
	}
	if last {
		return l.enterFullFeature()
	}
	return nil
}

func (l *login) check(r *iscsi.LoginRequest, dataLength int) *refusal {
	l.rounds++
	switch {
	case r.VersionMin > 0:
		return refuse(iscsi.LoginUnsupportedVersion, "it needs iSCSI version %d; only 0 exists", r.VersionMin)
	case r.ISID != l.first.ISID || r.TSIH != l.first.TSIH || r.CID != l.first.CID:
		return refuse(iscsi.LoginInitiatorError, "its ISID, TSIH or CID changed during the login")
	case r.CurrentStage != l.stage || r.CurrentStage > iscsi.StageOperational:
		return refuse(iscsi.LoginInitiatorError, "a Login Request for stage %d is out of turn", r.CurrentStage)
	case r.Transit && r.Continue:
		return refuse(iscsi.LoginInitiatorError, "a Login Request has both the T and the C bit")
	case r.Transit && (r.NextStage <= r.CurrentStage || r.NextStage != iscsi.StageOperational && r.NextStage != iscsi.StageFullFeature):
		return refuse(iscsi.LoginInitiatorError, "a login cannot go from stage %d to %d", r.CurrentStage, r.NextStage)
	case l.rounds > maxLoginRounds:
		return refuse(iscsi.LoginInitiatorError, "the login took more than %d requests", maxLoginRounds)
	case len(l.request)+dataLength > maxText:
		return refuse(iscsi.LoginInitiatorError, "the login's text is longer than %d bytes", maxText)
	}
	return nil
}

func (l *login) answerKeys(pairs []iscsi.Pair) *refusal {
	for _, pair := range pairs {
		switch {
		case slices.Contains([]string{"InitiatorName", "InitiatorAlias", "TargetName", "SessionType"}, pair.Key): // only the first request's count
		case pair.Key == "AuthMethod" || chap.IsKey(pair.Key):
		default:
			answer, err := l.negotiation(pairs).Receive(pair.Key, pair.Value)
			if answer == "" && err != nil {
				return &refusal{iscsi.LoginInitiatorError, err}
			}
			if err != nil {
				l.server.host.Log.Debug("declined a login key", "peer", l.Peer, "cause", err)
			}
			if answer != "" {
				l.say(pair.Key, answer)
			}
		}
	}
	if l.stage == iscsi.StageOperational {
		for _, pair := range l.negotiation(pairs).Declarations() {
			l.say(pair.Key, pair.Value)
		}
	}
	return nil
}

// negotiation starts at the first request that needs it, whose keys are offers.
func (l *login) negotiation(offers []iscsi.Pair) *negotiate.Negotiation {
	if l.keys != nil {
		return l.keys
	}
	wishes := negotiate.Defaults()
	wishes.MaxXmitDataSegmentLength = tcp.MaxWhole
	wishes.HeaderDigest, wishes.DataDigest = negotiate.DigestCRC32COrNone, negotiate.DigestCRC32COrNone
	if l.tpg != nil {
		wishes = l.tpg.Params
	}
	wishes.MaxConnections, wishes.ErrorRecoveryLevel, wishes.DefaultTime2Retain = 1, 0, 0
	wishes.MaxOutstandingR2T, wishes.DataPDUInOrder, wishes.DataSequenceInOrder = 1, true, true
	wishes.FirstBurstLength = min(wishes.FirstBurstLength, uint32(maxUnsolicited/l.depth()))
	l.link.limit(&wishes, offers)
	l.keys = negotiate.New(wishes)
	return l.keys
}

func (l *login) depth() int {
	if l.tpg == nil {
		return 1
	}
	return min(l.tpg.CommandDepth, maxWindow)
}

// settleKeys fixes the session's parameters.
func (l *login) settleKeys() *refusal {
	keys := l.negotiation(nil)
	l.params = keys.Result()
	if l.tpg == nil {
		return nil
	}
	if wishes := &l.tpg.Params; !l.checked && (!wishes.HeaderDigest.Allows(l.params.HeaderDigest) || !wishes.DataDigest.Allows(l.params.DataDigest)) {
		return refuse(iscsi.LoginInitiatorError, "the TPG insists on a digest: offer CRC32C over TCP, or use --crc over software iWARP")
	}
	if !l.overRDMA() {
		return nil
	}
	if !l.params.RDMAExtensions && keys.Received("RDMAExtensions") { // illumos never mentions it
		return refuse(iscsi.LoginInitiatorError, "it came over RDMA but its RDMAExtensions is not Yes")
	}
	if l.params.ImmediateData && !keys.Wishes().ImmediateData {
		// It left the default standing. A No needs no answer (RFC 7143 6.2.2).
		if _, err := keys.Receive("ImmediateData", "No"); err != nil {
			return refuse(iscsi.LoginInitiatorError, "its ImmediateData is neither Yes nor No")
		}
		l.say("ImmediateData", "No")
		l.params = keys.Result()
	}
	if l.params.MaxOutstandingUnexpectedPDUs > 0 { // open-iscsi fails on a key that it does not know
		l.say("MaxOutstandingUnexpectedPDUs", strconv.Itoa(maxImmediate))
	}
	return nil
}

func (l *login) enterFullFeature() *refusal {
	queue, maxReply, err := l.link.enter(l.depth())
	if err != nil {
		return &refusal{iscsi.LoginOutOfResources, err}
	}
	if l.tsih = l.first.TSIH; l.tsih == 0 {
		l.tsih = l.server.nextTSIH()
	}
	var timeouts config.Timeouts
	if l.tpg == nil {
		l.phase = discovering
	} else if _, err := l.Join(session.Login{ID: l.sessionID(), Route: l.route}); errors.Is(err, session.ErrClusterUnavailable) {
		return &refusal{iscsi.LoginServiceUnavailable, err}
	} else if err != nil {
		refused, _ := errors.AsType[*refusal](err)
		return cmp.Or(refused, &refusal{iscsi.LoginOutOfResources, err})
	} else {
		about := statetree.Session{Initiator: l.Initiator, Transport: "tcp", Provider: l.provider}
		if l.overRDMA() {
			about.Transport = "iser"
		}
		l.Start(l.link, queue, about)
		l.phase, timeouts = serving, l.tpg.Timeouts(l.Initiator)
	}
	l.window, l.maxReply = queue.Window, maxReply
	l.BeginWatch(timeouts)
	return nil
}
