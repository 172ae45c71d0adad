package iscsi

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
)

// Answers that may stand for the value of any key (section 6.2).
const (
	ValueReject        = "Reject"
	ValueIrrelevant    = "Irrelevant"
	ValueNotUnderstood = "NotUnderstood"
)

const maxKeyLength = 63

// A Pair is one key=value of a Login or Text PDU (section 6.1).
type Pair struct {
	Key, Value string
}

// ParsePairs decodes text in order, keeping repeated keys. Join the data of
// continued PDUs first: a pair may span them. Values are not checked, so quote
// them in messages.
func ParsePairs(text []byte) ([]Pair, error) {
	var pairs []Pair
	for len(text) > 0 {
		field, rest, terminated := bytes.Cut(text, []byte{0})
		if !terminated {
			return nil, errors.New("iscsi: the last key=value pair has no terminating NUL")
		}
		text = rest
		if len(field) == 0 {
			continue // Some peers count their padding as data.
		}
		key, value, found := strings.Cut(string(field), "=")
		if !found {
			return nil, fmt.Errorf("iscsi: text %.64q has no \"=\"", field)
		}
		if !validKey(key) {
			return nil, fmt.Errorf("iscsi: %.64q is not a valid key name", key)
		}
		pairs = append(pairs, Pair{key, value})
	}
	return pairs, nil
}

func validKey(key string) bool {
	unprintable := func(r rune) bool { return r <= ' ' || r > '~' }
	return key != "" && len(key) <= maxKeyLength && !strings.ContainsFunc(key, unprintable)
}

// AppendPair appends key=value and its terminator. Neither may contain a NUL.
func AppendPair(text []byte, key, value string) []byte {
	text = append(text, key...)
	text = append(text, '=')
	text = append(text, value...)
	return append(text, 0)
}
