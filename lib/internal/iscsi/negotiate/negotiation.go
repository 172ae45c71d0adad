package negotiate

import (
	"errors"
	"fmt"

	"rdmastor/pdu/iscsi"
)

var (
	// ErrRepeatedKey means that the peer sent a key twice, which must end the
	// login (RFC 7143 section 6.2).
	ErrRepeatedKey = errors.New("sent twice in one login")
	// ErrBadAnswer means that the peer's answer is not one that our offer
	// allows. The ends now disagree, so the login must end.
	ErrBadAnswer = errors.New("invalid answer")
)

// A Negotiation is one end's view of the operational keys during one login.
//
// An initiator sends Offers, and a target Declarations. Both pass every key
// from the peer to Receive and send back its replies.
type Negotiation struct {
	wishes, result    Params
	offered, received [len(keys)]bool
	declaredMaxRecv   bool
}

// New starts a negotiation. The wishes are this end's offers and its limits.
func New(wishes Params) *Negotiation {
	wishes.FirstBurstLength = min(wishes.FirstBurstLength, wishes.MaxBurstLength)
	result := Defaults()
	result.MaxXmitDataSegmentLength = min(result.MaxXmitDataSegmentLength, wishes.MaxXmitDataSegmentLength)
	return &Negotiation{wishes: wishes, result: result}
}

// Result returns what holds so far. A key that nobody mentioned has its
// default, whatever the wish.
func (n *Negotiation) Result() Params {
	result := n.result
	result.FirstBurstLength = min(result.FirstBurstLength, result.MaxBurstLength)
	return result
}

// Wishes returns what the negotiation began with.
func (n *Negotiation) Wishes() Params { return n.wishes }

// Received reports whether the peer has sent a key, with any value.
func (n *Negotiation) Received(name string) bool {
	k, i := onWire(name)
	return k != nil && n.received[i]
}

// CheckDigests reports a digest that this end insists on and has not got. Call
// it at the end of the login, since a peer can also refuse by silence.
func (n *Negotiation) CheckDigests() error {
	for i := range keys {
		if k := &keys[i]; k.digest != nil && !k.digest(&n.wishes).Allows(*k.digest(&n.result)) {
			return fmt.Errorf("the peer did not agree to %s=%v", k.name, *k.digest(&n.wishes))
		}
	}
	return nil
}

// Offers returns an initiator's offers and declarations, leaving out keys that
// have been mentioned already. Like Linux, it does not mention iSER in discovery.
func (n *Negotiation) Offers(discovery bool) []iscsi.Pair {
	rdma := n.wishes.RDMAExtensions && !discovery
	var pairs []iscsi.Pair
	for i := range keys {
		k := &keys[i]
		settled := n.offered[i] || n.received[i] && k.rule != declared
		if settled || !k.appliesTo(rdma) || discovery && k.sessionOnly || !n.worthOffering(k) {
			continue
		}
		n.offered[i] = true
		pairs = append(pairs, iscsi.Pair{Key: k.name, Value: k.format(k.get(&n.wishes))})
		if k.rule == declared && k.flag != nil {
			n.recordDeclaration(k, k.get(&n.wishes))
		}
	}
	if !rdma {
		pairs = append(pairs, n.Declarations()...)
	}
	return pairs
}

func (n *Negotiation) worthOffering(k *key) bool {
	switch {
	case k.name == keyMaxRecv: // Declarations has it.
		return false
	case k.name == keyTaggedBuffer:
		return n.wishes.TaggedBufferDeclared
	case k.rule == declared:
		defaults := Defaults()
		return k.get(&n.wishes) != k.get(&defaults)
	}
	return k.rule != local && k.hasField()
}

// Declarations returns this end's MaxRecvDataSegmentLength, once, and not after
// iSER has been agreed. A target calls it in the operational stage, after it has
// passed a request's keys to Receive.
func (n *Negotiation) Declarations() []iscsi.Pair {
	if n.declaredMaxRecv || n.result.RDMAExtensions {
		return nil
	}
	n.declaredMaxRecv = true
	n.result.MaxRecvDataSegmentLength = n.wishes.MaxRecvDataSegmentLength
	k, _ := onWire(keyMaxRecv)
	return []iscsi.Pair{{Key: k.name, Value: k.format(k.get(&n.wishes))}}
}

// Receive records one key from the peer: an offer, a declaration, or the answer
// to one of our offers. A reply that is not empty is the value to send back.
//
// An error with a reply (NotUnderstood with [ErrUnknownKey], or Reject for a bad
// value) only explains it, and the login may go on. An error without a reply
// ([ErrRepeatedKey], [ErrBadAnswer]) must end the login.
func (n *Negotiation) Receive(name, value string) (reply string, err error) {
	k, i := onWire(name)
	refusal := value == iscsi.ValueReject || value == iscsi.ValueIrrelevant || value == iscsi.ValueNotUnderstood
	switch {
	case refusal && (k == nil || k.rule == declared):
		// LIO and tgt answer NotUnderstood to declarations that they do not know.
		return "", nil
	case k == nil:
		return iscsi.ValueNotUnderstood, fmt.Errorf("%w %.64q", ErrUnknownKey, name)
	case n.received[i]:
		return "", fmt.Errorf("%s: %w", name, ErrRepeatedKey)
	}
	n.received[i] = true
	switch {
	case refusal:
		return "", nil // The default stands.
	case n.offered[i] && k.rule != declared:
		if err := n.checkAnswer(k, value); err != nil {
			return "", fmt.Errorf("%w for %s: %w", ErrBadAnswer, name, err)
		}
		return "", nil
	}
	if reply, err = n.answer(k, value); err != nil {
		return iscsi.ValueReject, fmt.Errorf("%s: %w", name, err)
	}
	return reply, nil
}

func (n *Negotiation) answer(k *key, text string) (string, error) {
	switch k.rule {
	case obsolete:
		return iscsi.ValueReject, nil
	case list:
		chosen, err := k.digest(&n.wishes).choose(text)
		*k.digest(&n.result) = chosen
		return chosen.String(), err
	default:
	}
	value, err := k.parse(text)
	if err != nil {
		return "", err
	}
	if k.rule == declared {
		n.recordDeclaration(k, value)
		return "", nil
	}
	value = k.combine(value, k.get(&n.wishes))
	if maxBurst, i := onWire("MaxBurstLength"); k.name == keyFirstBurst && n.received[i] {
		value = min(value, maxBurst.get(&n.result))
	}
	k.set(&n.result, value)
	return k.format(value), nil
}

func (n *Negotiation) recordDeclaration(k *key, value uint32) {
	if k.name == keyMaxRecv {
		n.result.MaxXmitDataSegmentLength = min(value, n.wishes.MaxXmitDataSegmentLength)
		return
	}
	if k.name == keyTaggedBuffer {
		n.result.TaggedBufferDeclared = true
	}
	k.set(&n.result, value)
}

func (n *Negotiation) checkAnswer(k *key, text string) error {
	if k.rule == list {
		for _, offered := range k.digest(&n.wishes).values() {
			if text == offered.String() {
				*k.digest(&n.result) = offered
				return nil
			}
		}
		return fmt.Errorf("%.64q was not offered", text)
	}
	value, err := k.parse(text)
	if err != nil {
		return err
	}
	offer := k.get(&n.wishes)
	if k.combine(offer, value) != value {
		return fmt.Errorf("%s cannot follow from an offer of %s", k.format(value), k.format(offer))
	}
	k.set(&n.result, value)
	return nil
}
