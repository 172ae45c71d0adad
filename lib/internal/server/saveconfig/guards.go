package saveconfig

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
)

// A guard is what an unknown key may have been meant to forbid. rtslib passes over
// such a key, which leaves open what its writer wanted closed.
type guard int

const (
	guardsNothing guard = iota
	guardsWrites
	guardsLogins
)

var (
	// These match keys with their punctuation taken out.
	writeWords = regexp.MustCompile(`readonly|writ.*prot|writ(e)?able|^(ro|rw|wp|protect(ed)?)$`)
	loginWords = regexp.MustCompile(`auth|chap|pass(w|$)|secret|userid|username|^(en|dis)able`)
	noteWords  = regexp.MustCompile(`^(comment|note|remark|desc|label|name$|owner$)`)
)

// guardOf rates an unknown key. fallback is for one that resembles nothing.
func guardOf(key string, fallback guard) guard {
	letters := strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return r
		}
		return -1
	}, key)
	resembles := func(names ...string) bool {
		return len(letters) < 32 && slices.ContainsFunc(names, func(name string) bool { return levenshtein.ComputeDistance(letters, name) <= 2 })
	}
	switch {
	case strings.IndexAny(key, "_#/") == 0, noteWords.MatchString(letters): // JSON has no comments, so people use keys
		return guardsNothing
	case writeWords.MatchString(letters), resembles("readonly", "writeprotect", "prodmodewriteprotect", "demomodewriteprotect"):
		return guardsWrites
	case loginWords.MatchString(letters), resembles("authentication", "enable", "attributes", "nodeacls", "fabricmodules"):
		return guardsLogins
	}
	return fallback
}

// closedBy is the first unknown key that may guard writes, and the first that may guard logins.
type closedBy struct{ writes, logins string }

// keys reads the unknown keys of o, and warns of each. most is what can be closed there.
func (c *closedBy) keys(o object, known string, fallback, most guard) {
	for _, stray := range o.strays(known) {
		if !c.take(stray, min(guardOf(stray.key(), fallback), most)) {
			stray.warnUnknown(known)
		}
	}
}

// attributes is keys for a set that varies with the kernel. It returns the harmless ones.
func (c *closedBy) attributes(o object, known string, most guard) (unused []string) {
	for _, stray := range o.strays(known) {
		if g := guardOf(stray.key(), guardsNothing); (g > most || !c.take(stray, g)) && !warnIfLimit(stray) {
			unused = append(unused, stray.path)
		}
	}
	return unused
}

func (c *closedBy) take(stray node, g guard) bool {
	switch g {
	case guardsWrites:
		stray.omitf("is not a known key, and may be meant to forbid writes, so they are forbidden; " +
			"use write_protect on a mapped LUN, or remove the key")
		c.writes = cmp.Or(c.writes, stray.path)
	case guardsLogins:
		stray.omitf("is not a known key, and may be meant to restrict logins, so nobody is admitted here; correct or remove it")
		c.logins = cmp.Or(c.logins, stray.path)
	}
	return g != guardsNothing
}
