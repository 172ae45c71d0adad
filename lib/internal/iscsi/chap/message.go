package chap

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"rdmastor/pdu/iscsi"
)

const (
	keyAlgorithm  = "CHAP_A"
	keyIdentifier = "CHAP_I"
	keyChallenge  = "CHAP_C"
	keyName       = "CHAP_N"
	keyResponse   = "CHAP_R"

	// maxBinary is the longest challenge or response (RFC 7143 section 12.1.3).
	maxBinary = 1024
)

// IsKey reports whether a login key belongs to CHAP.
func IsKey(key string) bool {
	return key == keyAlgorithm || key == keyIdentifier || key == keyChallenge || key == keyName || key == keyResponse
}

// A message is the CHAP keys of one step.
type message map[string]string

func parseMessage(pairs []iscsi.Pair) (message, error) {
	m := message{}
	for _, pair := range pairs {
		if !IsKey(pair.Key) {
			continue
		}
		if m.has(pair.Key) {
			return nil, fmt.Errorf("%w: %s came twice", ErrMalformed, pair.Key)
		}
		m[pair.Key] = pair.Value
	}
	return m, nil
}

func (m message) has(key string) bool {
	_, found := m[key]
	return found
}

// expect checks that m has these keys and no others.
func (m message) expect(keys ...string) error {
	for _, key := range keys {
		if !m.has(key) {
			return fmt.Errorf("%w: %s is missing", ErrMalformed, key)
		}
	}
	if len(m) != len(keys) {
		return fmt.Errorf("%w: a key came out of turn", ErrMalformed)
	}
	return nil
}

// parseByte reads a decimal or hexadecimal number (RFC 7143 section 6.1).
func parseByte(text string) (byte, bool) {
	base := 10
	if digits, found := strings.CutPrefix(strings.ToLower(text), "0x"); found {
		text, base = digits, 16
	}
	value, err := strconv.ParseUint(text, base, 8)
	return byte(value), err == nil
}

// binary reads a hexadecimal or base64 value (RFC 7143 section 6.1).
func (m message) binary(key string) ([]byte, error) {
	text := m[key]
	prefix, digits := text[:min(2, len(text))], text[min(2, len(text)):]
	var value []byte
	var err error
	switch prefix {
	case "0x", "0X":
		value, err = hex.DecodeString(strings.Repeat("0", len(digits)%2) + digits)
	case "0b", "0B":
		value, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(digits, "="))
	}
	if err != nil || len(value) == 0 || len(value) > maxBinary {
		return nil, fmt.Errorf("%w: %s is not 1 to %d bytes in hexadecimal or base64", ErrMalformed, key, maxBinary)
	}
	return value, nil
}

type challenge struct {
	algorithm  Algorithm
	identifier byte
	value      []byte
}

// newChallenge is as long as the hash, which is what LIO and open-iscsi send.
func newChallenge(algorithm Algorithm) challenge {
	random := make([]byte, 1+algorithm.newHash().Size())
	rand.Read(random)
	return challenge{algorithm, random[0], random[1:]}
}

func (m message) challenge(algorithm Algorithm) (challenge, error) {
	identifier, ok := parseByte(m[keyIdentifier])
	if !ok {
		return challenge{}, fmt.Errorf("%w: %s is not a number from 0 to 255", ErrMalformed, keyIdentifier)
	}
	value, err := m.binary(keyChallenge)
	return challenge{algorithm, identifier, value}, err
}

func (c challenge) pairs() []iscsi.Pair {
	return []iscsi.Pair{
		{Key: keyIdentifier, Value: strconv.Itoa(int(c.identifier))},
		{Key: keyChallenge, Value: "0x" + hex.EncodeToString(c.value)},
	}
}

// response is that of RFC 1994 section 4.1.
func (c challenge) response(secret string) []byte {
	h := c.algorithm.newHash()
	h.Write([]byte{c.identifier})
	h.Write([]byte(secret))
	h.Write(c.value)
	return h.Sum(nil)
}

func (c challenge) answer(self Credential) []iscsi.Pair {
	return []iscsi.Pair{
		{Key: keyName, Value: self.Name},
		{Key: keyResponse, Value: "0x" + hex.EncodeToString(c.response(self.Secret))},
	}
}

// verify checks the peer's answer to c.
func (c challenge) verify(m message, peer Credential) error {
	response, err := m.binary(keyResponse)
	if err != nil {
		return err
	}
	proven := subtle.ConstantTimeCompare(response, c.response(peer.Secret)) == 1
	switch {
	case peer.Name != "" && subtle.ConstantTimeCompare([]byte(m[keyName]), []byte(peer.Name)) != 1:
		return fmt.Errorf("%w: the peer gave the user name %.64q, which is not the one expected", ErrFailed, m[keyName])
	case !proven:
		return fmt.Errorf("%w: the peer's password for %.64q is not the one expected", ErrFailed, m[keyName])
	}
	return nil
}
