package iscsitarget

import (
	"errors"
	"slices"
	"strings"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/pdu/iscsi"
)

// authenticate takes a request's security keys (RFC 7143 12). While CHAP is under
// way it clears the request's T bit, so that the login stays in that stage.
func (l *login) authenticate(request *iscsi.LoginRequest, pairs []iscsi.Pair) *refusal {
	if offer := lookUp(pairs, "AuthMethod"); offer != "" {
		if refused := l.chooseMethod(offer); refused != nil {
			return refused
		}
		// LIO lets such an initiator go on at once, whatever its secret. libiscsi is one.
		l.mayFailCHAP = !l.auth.Required && request.Transit && slices.Contains(strings.Split(offer, ","), "None")
	}
	if slices.ContainsFunc(pairs, func(p iscsi.Pair) bool { return chap.IsKey(p.Key) }) {
		if l.chap == nil || l.authenticated {
			return refuse(iscsi.LoginInitiatorError, "it sent CHAP keys out of turn")
		}
		answers, err := l.chap.Receive(pairs)
		if errors.Is(err, chap.ErrMalformed) {
			return &refusal{iscsi.LoginInitiatorError, err}
		} else if err != nil && l.mayFailCHAP {
			l.chap = nil
			return nil
		} else if err != nil {
			return &refusal{iscsi.LoginAuthenticationFailed, err}
		}
		for _, answer := range answers {
			l.say(answer.Key, answer.Value)
		}
		l.authenticated = l.chap.Done()
	}
	switch {
	case l.authenticated:
	case l.chap != nil:
		request.Transit = false
	case l.auth.Required && (request.Transit || l.stage != iscsi.StageSecurity):
		return refuse(iscsi.LoginAuthenticationFailed, "CHAP is required, and it did not offer it")
	}
	return nil
}

func (l *login) chooseMethod(offer string) *refusal {
	methods := strings.Split(offer, ",")
	switch {
	case l.chap != nil:
		return refuse(iscsi.LoginInitiatorError, "it sent AuthMethod twice")
	case l.auth.CHAP.Enabled() && slices.Contains(methods, "CHAP") && l.stage == iscsi.StageSecurity:
		var err error
		if l.chap, err = chap.NewTarget(l.auth.CHAP); err != nil {
			return &refusal{iscsi.LoginTargetError, err}
		}
		l.say("AuthMethod", "CHAP")
	case l.auth.Required:
		return refuse(iscsi.LoginAuthenticationFailed, "CHAP is required, and it offers AuthMethod %.64q", offer)
	case !slices.Contains(methods, "None"):
		return refuse(iscsi.LoginAuthenticationFailed, "it insists on AuthMethod %.64q, and there is no secret for it", offer)
	default:
		l.say("AuthMethod", "None")
	}
	return nil
}
