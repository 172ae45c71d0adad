// Package chap is iSCSI's CHAP (RFC 7143 section 12.1.3, RFC 1994), one-way and
// mutual, for initiators and targets alike. It does no I/O, and its errors
// repeat neither secrets nor responses. Agreeing on AuthMethod is the caller's business.
package chap

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha3"
	"errors"
	"fmt"
	"hash"
	"slices"
	"strings"
)

// MaxLength is the most bytes in a name or a secret.
const MaxLength = 255

var (
	// ErrFailed means that the peer did not prove who it is.
	ErrFailed = errors.New("CHAP authentication failed")
	// ErrMalformed means that the peer's keys are missing, repeated or unreadable.
	ErrMalformed = errors.New("malformed CHAP exchange")
)

// An Algorithm is a value of CHAP_A.
type Algorithm uint8

// The algorithms, as IANA numbers them.
const (
	MD5     Algorithm = 5
	SHA1    Algorithm = 6
	SHA256  Algorithm = 7
	SHA3256 Algorithm = 8
)

// Algorithms lists all that are supported. MD5 is first because every target
// means the same by its number: tgt takes 7 for SHA-1.
func Algorithms() []Algorithm { return []Algorithm{MD5, SHA3256, SHA256, SHA1} }

// String gives the name that iscsid.conf uses.
func (a Algorithm) String() string {
	switch a {
	case MD5:
		return "MD5"
	case SHA1:
		return "SHA1"
	case SHA256:
		return "SHA256"
	case SHA3256:
		return "SHA3-256"
	}
	return fmt.Sprintf("algorithm %d", uint8(a))
}

// ParseAlgorithms reads a list such as "SHA3-256,SHA256,SHA1,MD5".
func ParseAlgorithms(list string) ([]Algorithm, error) {
	var algorithms []Algorithm
	known := Algorithms()
	for name := range strings.SplitSeq(list, ",") {
		i := slices.IndexFunc(known, func(a Algorithm) bool { return strings.EqualFold(a.String(), strings.TrimSpace(name)) })
		if i < 0 {
			return nil, fmt.Errorf("%.32q is not SHA3-256, SHA256, SHA1 or MD5", name)
		}
		if !slices.Contains(algorithms, known[i]) {
			algorithms = append(algorithms, known[i])
		}
	}
	return algorithms, nil
}

func (a Algorithm) newHash() hash.Hash {
	switch a {
	case SHA1:
		return sha1.New()
	case SHA256:
		return sha256.New()
	case SHA3256:
		return sha3.New256()
	default:
		return md5.New()
	}
}

// A Credential is what one end proves itself with. Without a secret it counts as absent.
type Credential struct {
	Name, Secret string
}

// String leaves out the secret, so that printing a Credential is harmless.
func (c Credential) String() string { return c.Name }

// GoString is String for the %#v verb.
func (c Credential) GoString() string { return fmt.Sprintf("chap.Credential{Name:%q}", c.Name) }

// Config is the same at both ends of a login. The zero value is no authentication.
type Config struct {
	// Initiator is open-iscsi's username and password.
	Initiator Credential
	// Target is its username_in and password_in. An initiator that has it
	// demands mutual CHAP, and takes any name if Name is empty.
	Target Credential
	// Alternatives are what a target takes in place of Initiator.
	Alternatives []Credential
	// Algorithms are in order of preference. None means all of [Algorithms].
	Algorithms []Algorithm
}

// Enabled reports whether there is any secret.
func (c Config) Enabled() bool { return c.Initiator.Secret != "" || c.Mutual() }

// Mutual reports whether the target has a secret.
func (c Config) Mutual() bool { return c.Target.Secret != "" }

// Check reports why an initiator cannot use c, if it is enabled.
func (c Config) Check() error {
	if c.Mutual() && c.Initiator.Secret == c.Target.Secret {
		return errors.New("mutual CHAP needs a different password for each direction (RFC 7143 section 9.2.1)")
	}
	return c.CheckTarget()
}

// CheckTarget is Check for a target. That may have one secret for both directions,
// since it answers a challenge only for an initiator that has shown it knows the secret.
func (c Config) CheckTarget() error {
	switch {
	case !c.Enabled():
		return nil
	case c.Initiator.Secret == "":
		return errors.New("mutual CHAP needs a user name and a password for the initiator too")
	case c.Initiator.Name == "":
		return errors.New("CHAP has a password but no user name")
	case max(len(c.Initiator.Name), len(c.Initiator.Secret), len(c.Target.Name), len(c.Target.Secret)) > MaxLength:
		return fmt.Errorf("a CHAP user name or password is longer than the limit of %d bytes", MaxLength)
	case strings.ContainsRune(c.Initiator.Name+c.Target.Name, 0):
		return errors.New("a CHAP user name has a NUL byte")
	}
	for _, a := range c.Algorithms {
		if !slices.Contains(Algorithms(), a) {
			return fmt.Errorf("CHAP %v is not supported", a)
		}
	}
	return nil
}

func (c Config) algorithms() []Algorithm {
	if len(c.Algorithms) == 0 {
		return Algorithms()
	}
	return c.Algorithms
}
