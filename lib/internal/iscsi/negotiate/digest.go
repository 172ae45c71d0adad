package negotiate

import (
	"fmt"
	"slices"
	"strings"
)

// A Digest is the value of HeaderDigest or DataDigest. A wish may be any of the
// four lists; a result is DigestNone or DigestCRC32C.
type Digest uint8

// The lists, each with its preferred value first.
const (
	DigestNone Digest = iota
	DigestCRC32C
	DigestNoneOrCRC32C
	DigestCRC32COrNone
)

func (d Digest) values() []Digest {
	switch d {
	case DigestNoneOrCRC32C:
		return []Digest{DigestNone, DigestCRC32C}
	case DigestCRC32COrNone:
		return []Digest{DigestCRC32C, DigestNone}
	default:
		return []Digest{d}
	}
}

// Allows reports whether value is on the list.
func (d Digest) Allows(value Digest) bool { return slices.Contains(d.values(), value) }

// String gives the list as it is on the wire.
func (d Digest) String() string {
	switch d {
	case DigestCRC32C:
		return "CRC32C"
	case DigestNoneOrCRC32C:
		return "None,CRC32C"
	case DigestCRC32COrNone:
		return "CRC32C,None"
	default:
		return "None"
	}
}

// parseDigest reads a list, passing over values that it does not know.
func parseDigest(text string) (Digest, error) {
	var known []Digest
	for name := range strings.SplitSeq(text, ",") {
		for _, value := range DigestNoneOrCRC32C.values() {
			if strings.EqualFold(strings.TrimSpace(name), value.String()) && !slices.Contains(known, value) {
				known = append(known, value)
			}
		}
	}
	switch {
	case len(known) == 0:
		return 0, fmt.Errorf("%.64q has neither None nor CRC32C", text)
	case len(known) == 1:
		return known[0], nil
	case known[0] == DigestNone:
		return DigestNoneOrCRC32C, nil
	}
	return DigestCRC32COrNone, nil
}

// choose returns the first value of an offer that d allows (RFC 7143 section 6.2.1).
func (d Digest) choose(offer string) (Digest, error) {
	offered, err := parseDigest(offer)
	if err != nil {
		return 0, err
	}
	for _, value := range offered.values() {
		if d.Allows(value) {
			return value, nil
		}
	}
	return 0, fmt.Errorf("%.64q does not allow %v, the only value supported", offer, d)
}
