package initiator

import (
	"errors"
	"fmt"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/pdu/iscsi"
)

const (
	keyAuthMethod = "AuthMethod"
	methodCHAP    = "CHAP"
	methodNone    = "None"
)

var errTargetUnproven = authenticationError{errors.New("the target did not prove who it is, which mutual CHAP demands")}

// security is the initiator's side of the security stage (RFC 7143 section 12).
type security struct {
	config chap.Config
	// method is empty until the target has chosen.
	method   string
	exchange *chap.Initiator
	// answered is set once we have responded to the target's challenge.
	answered bool
}

// offer lets a target do without one-way CHAP, which protects only the target.
func (s *security) offer() string {
	if s.config.Mutual() {
		return methodCHAP
	}
	return methodCHAP + "," + methodNone
}

// readyToLeave reports whether the next request may ask to end the stage (RFC 7143
// appendix B). An offer of None must, since LIO refuses the empty request that
// would follow. So must the answer to a challenge, and end checks what comes of it.
func (s *security) readyToLeave() bool {
	return s.answered || s.method != methodCHAP && !s.config.Mutual()
}

// receive takes the security keys of one response and returns those to send.
func (s *security) receive(pairs []iscsi.Pair) ([]iscsi.Pair, error) {
	if len(pairs) == 0 {
		return nil, nil
	}
	if s.method == "" && len(pairs) == 1 && pairs[0].Key == keyAuthMethod {
		return s.start(pairs[0].Value)
	}
	for _, pair := range pairs {
		if s.method != methodCHAP || pair.Key == keyAuthMethod {
			return nil, protocolError("it sent %s out of turn", pair.Key)
		}
	}
	reply, err := s.exchange.Receive(pairs)
	if err != nil {
		return nil, authenticationError{err}
	}
	s.answered = true
	return reply, nil
}

func (s *security) start(method string) (reply []iscsi.Pair, err error) {
	switch {
	case method == methodCHAP:
		if s.exchange, err = chap.NewInitiator(s.config); err != nil {
			return nil, authenticationError{err}
		}
		reply = []iscsi.Pair{s.exchange.Offer()}
	case method != methodNone || s.config.Mutual():
		return nil, authenticationError{fmt.Errorf("the target answered %.32q to AuthMethod=%s", method, s.offer())}
	}
	s.method = method
	return reply, nil
}

// end reports why the target may not leave the stage now. Some targets that
// need no authentication leave without choosing a method. With unsent, we
// still have keys of this stage to send.
func (s *security) end(unsent bool) error {
	switch {
	case s.method == methodCHAP && s.exchange.Done() && !unsent, s.method != methodCHAP && !s.config.Mutual():
		return nil
	case s.config.Mutual():
		return errTargetUnproven
	}
	return protocolError("it left the security stage in the middle of CHAP")
}

// An authenticationError is the initiator's own reason to give up.
type authenticationError struct{ error }

func (e authenticationError) Unwrap() []error { return []error{ErrAuthentication, e.error} }
