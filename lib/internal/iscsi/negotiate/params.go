// Package negotiate settles iSCSI's operational keys (RFC 7143 section 13) and
// iSER's (RFC 7145 section 6), for initiators and targets alike. It does no I/O.
// Names, addresses, SessionType and authentication are the caller's business.
package negotiate

import (
	"errors"
	"strings"

	"rdmastor/pdu/iscsi"
)

// ErrUnknownKey means that a key is not an operational one.
var ErrUnknownKey = errors.New("unknown key")

// Params holds either what one end would like, or what two ends have agreed.
// Markers are always off.
type Params struct {
	HeaderDigest, DataDigest Digest

	MaxConnections     uint32
	MaxBurstLength     uint32
	FirstBurstLength   uint32
	MaxOutstandingR2T  uint32
	DefaultTime2Wait   uint32
	DefaultTime2Retain uint32
	ErrorRecoveryLevel uint32
	// MaxRecvDataSegmentLength is the most data that this end takes in a PDU.
	MaxRecvDataSegmentLength uint32
	// MaxXmitDataSegmentLength is the most that it sends: in a result, the
	// lower of its own limit and the peer's MaxRecvDataSegmentLength.
	MaxXmitDataSegmentLength uint32

	InitialR2T          bool
	ImmediateData       bool
	DataPDUInOrder      bool
	DataSequenceInOrder bool

	// RDMAExtensions, as a wish, says that the connection is an RDMA one.
	RDMAExtensions bool
	// With RDMAExtensions these replace the two segment lengths above.
	InitiatorRecvDataSegmentLength uint32
	TargetRecvDataSegmentLength    uint32
	// In a result these are what the peer declared; 0 is no limit.
	MaxOutstandingUnexpectedPDUs uint32
	MaxAHSLength                 uint32
	// These are the initiator's declarations.
	ISERHelloRequired                bool
	TaggedBufferForSolicitedDataOnly bool
	// TaggedBufferDeclared tells a declared No from silence. Linux is silent,
	// yet behaves as if it had said Yes. An initiator sets it to declare the key.
	TaggedBufferDeclared bool
}

// Defaults returns the values that hold for keys that nobody mentions.
func Defaults() Params {
	return Params{
		MaxConnections:                 1,
		MaxBurstLength:                 262144,
		FirstBurstLength:               65536,
		MaxOutstandingR2T:              1,
		DefaultTime2Wait:               2,
		DefaultTime2Retain:             20,
		MaxRecvDataSegmentLength:       8192,
		MaxXmitDataSegmentLength:       8192,
		InitialR2T:                     true,
		ImmediateData:                  true,
		DataPDUInOrder:                 true,
		DataSequenceInOrder:            true,
		InitiatorRecvDataSegmentLength: 8192,
		TargetRecvDataSegmentLength:    8192,
		MaxAHSLength:                   256,
	}
}

// Set sets a wish from a configuration file, ignoring case and outer spaces.
// It also takes LIO's MaxXmitDataSegmentLength. The error, which does not
// repeat the key, is [ErrUnknownKey] or says what is wrong with the value.
func (p *Params) Set(name, value string) error {
	for i := range keys {
		if k := &keys[i]; strings.EqualFold(k.name, name) {
			return k.configure(p, strings.TrimSpace(value))
		}
	}
	return ErrUnknownKey
}

func (k *key) configure(p *Params, text string) error {
	if k.rule == obsolete {
		return nil
	}
	value, err := k.parse(text)
	if err == nil {
		k.set(p, value)
	}
	return err
}

// Pairs lists the values in force on a connection, for display.
func (p Params) Pairs() []iscsi.Pair {
	var pairs []iscsi.Pair
	for i := range keys {
		k := &keys[i]
		if k.appliesTo(p.RDMAExtensions) && k.hasField() {
			pairs = append(pairs, iscsi.Pair{Key: k.name, Value: k.format(k.get(&p))})
		}
	}
	return pairs
}
