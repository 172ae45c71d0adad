package chap

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"rdmastor/pdu/iscsi"
)

type step uint8

const (
	opening step = iota
	awaitingResponse
	done
	failed
)

// An exchange is the state that both roles keep.
type exchange struct {
	config Config
	step   step
	sent   challenge
}

// Done reports whether this end has nothing more to check or to answer.
func (e *exchange) Done() bool { return e.step == done }

type stepFunc func(message) ([]iscsi.Pair, error)

// advance runs the function for the present step. Any error is final.
func (e *exchange) advance(pairs []iscsi.Pair, open, respond stepFunc) (reply []iscsi.Pair, err error) {
	m, err := parseMessage(pairs)
	switch {
	case err != nil:
	case e.step == failed:
		err = ErrFailed
	case len(m) == 0:
	case e.step == opening:
		reply, err = open(m)
	case e.step == awaitingResponse:
		reply, err = respond(m)
	default:
		err = m.expect()
	}
	if err != nil {
		e.step = failed
		return nil, err
	}
	return reply, nil
}

func (c Config) checkEnabled() error {
	if !c.Enabled() {
		return fmt.Errorf("%w: there are no credentials", ErrFailed)
	}
	return c.CheckTarget()
}

// An Initiator is the initiator's side of one exchange.
type Initiator struct{ exchange }

// NewInitiator fails if config is not enabled or does not pass [Config.Check].
func NewInitiator(config Config) (*Initiator, error) {
	if err := cmp.Or(config.checkEnabled(), config.Check()); err != nil {
		return nil, err
	}
	return &Initiator{exchange{config: config}}, nil
}

// Offer returns the key to send once the target has chosen AuthMethod=CHAP.
func (i *Initiator) Offer() iscsi.Pair {
	var numbers []string
	for _, a := range i.config.algorithms() {
		numbers = append(numbers, strconv.Itoa(int(a)))
	}
	return iscsi.Pair{Key: keyAlgorithm, Value: strings.Join(numbers, ",")}
}

// Receive takes the keys of one whole response, of which it ignores those that
// are not CHAP's, and returns the keys to send. An error ends the login.
func (i *Initiator) Receive(pairs []iscsi.Pair) ([]iscsi.Pair, error) {
	return i.advance(pairs, i.answer, i.verify)
}

func (i *Initiator) answer(m message) ([]iscsi.Pair, error) {
	number, ok := parseByte(m[keyAlgorithm])
	algorithm := Algorithm(number)
	if m.has(keyAlgorithm) && (!ok || !slices.Contains(i.config.algorithms(), algorithm)) {
		return nil, fmt.Errorf("%w: the target answered %.16q to the algorithms %v", ErrFailed, m[keyAlgorithm], i.config.algorithms())
	}
	if err := m.expect(keyAlgorithm, keyIdentifier, keyChallenge); err != nil {
		return nil, err
	}
	theirs, err := m.challenge(algorithm)
	if err != nil {
		return nil, err
	}
	reply := theirs.answer(i.config.Initiator)
	if !i.config.Mutual() {
		i.step = done
		return reply, nil
	}
	// A target that returns our own response fails, since the challenge is fresh and the secrets differ.
	i.sent, i.step = newChallenge(algorithm), awaitingResponse
	return append(reply, i.sent.pairs()...), nil
}

func (i *Initiator) verify(m message) ([]iscsi.Pair, error) {
	if err := m.expect(keyName, keyResponse); err != nil {
		return nil, err
	}
	i.step = done
	return nil, i.sent.verify(m, i.config.Target)
}

// A Target is the target's side of one exchange. The security stage may end
// only when it is Done.
type Target struct{ exchange }

// NewTarget fails if config is not enabled or does not pass [Config.CheckTarget].
func NewTarget(config Config) (*Target, error) {
	if err := config.checkEnabled(); err != nil {
		return nil, err
	}
	return &Target{exchange{config: config}}, nil
}

// Receive takes the keys of one whole request, of which it ignores those that
// are not CHAP's, and returns the keys to send. An error ends the login.
func (t *Target) Receive(pairs []iscsi.Pair) ([]iscsi.Pair, error) {
	return t.advance(pairs, t.challenge, t.verify)
}

// challenge takes the first offered algorithm that is allowed (RFC 7143 section 6.2.1).
func (t *Target) challenge(m message) ([]iscsi.Pair, error) {
	if err := m.expect(keyAlgorithm); err != nil {
		return nil, err
	}
	for offer := range strings.SplitSeq(m[keyAlgorithm], ",") {
		if number, ok := parseByte(offer); ok && slices.Contains(t.config.algorithms(), Algorithm(number)) {
			t.sent, t.step = newChallenge(Algorithm(number)), awaitingResponse
			return append([]iscsi.Pair{{Key: keyAlgorithm, Value: strconv.Itoa(int(number))}}, t.sent.pairs()...), nil
		}
	}
	return nil, fmt.Errorf("%w: the initiator offered %.32q, and none of %v", ErrFailed, m[keyAlgorithm], t.config.algorithms())
}

// verify answers a challenge only for an initiator that has proved itself.
func (t *Target) verify(m message) ([]iscsi.Pair, error) {
	keys := []string{keyName, keyResponse}
	mutual := m.has(keyIdentifier) || m.has(keyChallenge)
	if mutual {
		keys = append(keys, keyIdentifier, keyChallenge)
	}
	if err := m.expect(keys...); err != nil {
		return nil, err
	}
	proves := func(other Credential) bool { return t.sent.verify(m, other) == nil }
	if err := t.sent.verify(m, t.config.Initiator); err != nil && !slices.ContainsFunc(t.config.Alternatives, proves) {
		return nil, err
	}
	t.step = done
	if !mutual {
		return nil, nil
	}
	theirs, err := m.challenge(t.sent.algorithm)
	switch {
	case err != nil:
		return nil, err
	case bytes.Equal(theirs.value, t.sent.value):
		return nil, fmt.Errorf("%w: the initiator sent the target's own challenge back", ErrFailed)
	case !t.config.Mutual() || t.config.Target.Name == "":
		return nil, fmt.Errorf("%w: the initiator wants mutual CHAP, for which the target has no user name and password", ErrFailed)
	}
	return theirs.answer(t.config.Target), nil
}
