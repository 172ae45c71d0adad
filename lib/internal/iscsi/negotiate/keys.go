package negotiate

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"rdmastor/pdu/iscsi"
)

// A rule is how the two ends' values of a key give the result. Booleans count
// as 0 and 1, which makes AND the minimum and OR the maximum.
type rule uint8

const (
	minimum  rule = iota
	maximum       // as minimum, but the higher value wins
	list          // the first offered value that the other end supports
	declared      // stated by one end and not answered
	obsolete      // always answered with Reject (RFC 7143 section 13.25)
	local         // configured, and never on the wire

	and = minimum
	or  = maximum
)

// A transport says on which connections a key has a meaning.
type transport uint8

const (
	anyTransport transport = iota
	tcpOnly
	iserOnly
)

type key struct {
	name      string
	rule      rule
	transport transport
	// sessionOnly keys are irrelevant to discovery.
	sessionOnly bool

	// A key is a number from low to high, a boolean, or a list of digests.
	// A boolean with no field is always No.
	number    func(*Params) *uint32
	low, high uint32
	flag      func(*Params) *bool
	digest    func(*Params) *Digest
}

const (
	keyMaxRecv      = "MaxRecvDataSegmentLength"
	keyFirstBurst   = "FirstBurstLength"
	keyTaggedBuffer = "TaggedBufferForSolicitedDataOnly"

	minSegment = 512
	maxSegment = iscsi.MaxDataLength
)

// keys is in the order of an initiator's offers.
var keys = [...]key{
	{name: "HeaderDigest", rule: list, digest: func(p *Params) *Digest { return &p.HeaderDigest }},
	{name: "DataDigest", rule: list, digest: func(p *Params) *Digest { return &p.DataDigest }},
	{name: "DefaultTime2Wait", rule: maximum, high: 3600,
		number: func(p *Params) *uint32 { return &p.DefaultTime2Wait }},
	{name: "DefaultTime2Retain", rule: minimum, high: 3600,
		number: func(p *Params) *uint32 { return &p.DefaultTime2Retain }},
	{name: "ErrorRecoveryLevel", rule: minimum, high: 2,
		number: func(p *Params) *uint32 { return &p.ErrorRecoveryLevel }},
	{name: "IFMarker", rule: and},
	{name: "OFMarker", rule: and},
	{name: "IFMarkInt", rule: obsolete},
	{name: "OFMarkInt", rule: obsolete},
	{name: "InitialR2T", rule: or, sessionOnly: true,
		flag: func(p *Params) *bool { return &p.InitialR2T }},
	{name: "ImmediateData", rule: and, sessionOnly: true,
		flag: func(p *Params) *bool { return &p.ImmediateData }},
	{name: "MaxBurstLength", rule: minimum, sessionOnly: true, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.MaxBurstLength }},
	{name: keyFirstBurst, rule: minimum, sessionOnly: true, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.FirstBurstLength }},
	{name: "MaxOutstandingR2T", rule: minimum, sessionOnly: true, low: 1, high: math.MaxUint16,
		number: func(p *Params) *uint32 { return &p.MaxOutstandingR2T }},
	{name: "MaxConnections", rule: minimum, sessionOnly: true, low: 1, high: math.MaxUint16,
		number: func(p *Params) *uint32 { return &p.MaxConnections }},
	{name: "DataPDUInOrder", rule: or, sessionOnly: true,
		flag: func(p *Params) *bool { return &p.DataPDUInOrder }},
	{name: "DataSequenceInOrder", rule: or, sessionOnly: true,
		flag: func(p *Params) *bool { return &p.DataSequenceInOrder }},
	{name: keyMaxRecv, rule: declared, transport: tcpOnly, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.MaxRecvDataSegmentLength }},
	{name: "MaxXmitDataSegmentLength", rule: local, transport: tcpOnly, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.MaxXmitDataSegmentLength }},

	{name: "RDMAExtensions", rule: and, transport: iserOnly,
		flag: func(p *Params) *bool { return &p.RDMAExtensions }},
	{name: "InitiatorRecvDataSegmentLength", rule: minimum, transport: iserOnly, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.InitiatorRecvDataSegmentLength }},
	{name: "TargetRecvDataSegmentLength", rule: minimum, transport: iserOnly, low: minSegment, high: maxSegment,
		number: func(p *Params) *uint32 { return &p.TargetRecvDataSegmentLength }},
	{name: "MaxOutstandingUnexpectedPDUs", rule: declared, transport: iserOnly, high: math.MaxUint32,
		number: func(p *Params) *uint32 { return &p.MaxOutstandingUnexpectedPDUs }},
	{name: "MaxAHSLength", rule: declared, transport: iserOnly, high: math.MaxUint32,
		number: func(p *Params) *uint32 { return &p.MaxAHSLength }},
	{name: keyTaggedBuffer, rule: declared, transport: iserOnly,
		flag: func(p *Params) *bool { return &p.TaggedBufferForSolicitedDataOnly }},
	{name: "iSERHelloRequired", rule: declared, transport: iserOnly,
		flag: func(p *Params) *bool { return &p.ISERHelloRequired }},
}

// onWire finds a key that a peer may send, and its place in the table.
func onWire(name string) (*key, int) {
	for i := range keys {
		if keys[i].name == name && keys[i].rule != local {
			return &keys[i], i
		}
	}
	return nil, 0
}

func (k *key) appliesTo(rdma bool) bool {
	return k.transport == anyTransport || (k.transport == iserOnly) == rdma
}

func (k *key) hasField() bool { return k.number != nil || k.flag != nil || k.digest != nil }

func (k *key) get(p *Params) uint32 {
	switch {
	case k.number != nil:
		return *k.number(p)
	case k.digest != nil:
		return uint32(*k.digest(p))
	case k.flag != nil && *k.flag(p):
		return 1
	}
	return 0
}

func (k *key) set(p *Params, value uint32) {
	switch {
	case k.number != nil:
		*k.number(p) = value
	case k.digest != nil:
		*k.digest(p) = Digest(value)
	case k.flag != nil:
		*k.flag(p) = value != 0
	}
}

func (k *key) combine(a, b uint32) uint32 {
	if k.rule == maximum {
		return max(a, b)
	}
	return min(a, b)
}

func (k *key) parse(text string) (uint32, error) {
	if k.digest != nil {
		digest, err := parseDigest(text)
		return uint32(digest), err
	}
	if k.number == nil {
		switch {
		case strings.EqualFold(text, "Yes"):
			return 1, nil
		case strings.EqualFold(text, "No"):
			return 0, nil
		}
		return 0, fmt.Errorf("%.64q is neither Yes nor No", text)
	}
	digits, base := text, 10
	if hex, ok := strings.CutPrefix(strings.ToLower(text), "0x"); ok {
		digits, base = hex, 16
	}
	value, err := strconv.ParseUint(digits, base, 32)
	if err != nil || uint32(value) < k.low || uint32(value) > k.high {
		return 0, fmt.Errorf("%.64q is not a number from %d to %d", text, k.low, k.high)
	}
	return uint32(value), nil
}

func (k *key) format(value uint32) string {
	switch {
	case k.number != nil:
		return strconv.FormatUint(uint64(value), 10)
	case k.digest != nil:
		return Digest(value).String()
	case value != 0:
		return "Yes"
	}
	return "No"
}
