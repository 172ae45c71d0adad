package config

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

// A Severity says what a [Problem] means for the daemon.
type Severity string

const (
	// Error means that something is wrong. It costs its [Problem.Effect], or else everything.
	Error Severity = "error"
	// Warning means that an item is not supported, doubtful or without effect.
	Warning Severity = "warning"
)

// A Problem is one thing wrong with a configuration. It never shows a secret.
type Problem struct {
	Severity Severity `json:"severity"`
	// Path is a JSON path such as targets[0].tpgs[0].tag, a flag or a DISK
	// argument. It is empty if the problem is with the whole file.
	Path    string `json:"path"`
	Message string `json:"message"`
	// Effect says what an error costs, if the rest can be served.
	Effect string `json:"effect,omitempty"`
	// Omits marks a warning about something that may be left out or closed by mistake.
	Omits bool `json:"-"`
	// OmitsDisk marks a warning about a disk that is not served. The daemon goes on without it, but a check fails.
	OmitsDisk bool `json:"-"`
	// Subject is like Path, with names for indexes, so that it outlasts an edit elsewhere.
	Subject string `json:"-"`
}

// String returns one line, without the severity.
func (p Problem) String() string {
	if p.Path == "" {
		return p.Message
	}
	return p.Path + ": " + p.Message
}

// WithEffect is String for a configuration that is served in spite of the problem.
func (p Problem) WithEffect() string {
	if p.Effect == "" {
		return p.String()
	}
	return p.String() + "; " + p.Effect
}

// Problems are listed in the order found.
type Problems []Problem

// HasErrors reports whether any problem is an [Error].
func (ps Problems) HasErrors() bool {
	return slices.ContainsFunc(ps, func(p Problem) bool { return p.Severity == Error })
}

// Fatal reports whether nothing can be served.
func (ps Problems) Fatal() bool {
	return slices.ContainsFunc(ps, func(p Problem) bool { return p.Severity == Error && p.Effect == "" })
}

// MayOmit reports whether something may be left out or closed by mistake.
func (ps Problems) MayOmit() bool {
	return ps.HasErrors() || slices.ContainsFunc(ps, func(p Problem) bool { return p.Omits })
}

var indexes = regexp.MustCompile(`\[\d+\]`)

// Beyond returns the problems that old does not have too.
func (ps Problems) Beyond(old Problems) Problems {
	identity := func(p Problem) [2]string { return [2]string{p.Subject, indexes.ReplaceAllString(p.Message, "")} }
	known := map[[2]string]int{}
	for _, p := range old {
		known[identity(p)]++
	}
	return slices.DeleteFunc(slices.Clone(ps), func(p Problem) bool {
		known[identity(p)]--
		return known[identity(p)] >= 0
	})
}

// Errorf adds an [Error].
func (ps *Problems) Errorf(path, format string, args ...any) {
	*ps = append(*ps, Problem{Severity: Error, Path: path, Message: fmt.Sprintf(format, args...)})
}

// Warnf adds a [Warning].
func (ps *Problems) Warnf(path, format string, args ...any) {
	*ps = append(*ps, Problem{Severity: Warning, Path: path, Message: fmt.Sprintf(format, args...)})
}

// Quote makes text from a user or a peer fit on one line of a message.
func Quote(text string) string {
	const limit = 256
	if len(text) > limit {
		return strconv.Quote(text[:limit]) + "..."
	}
	return strconv.Quote(text)
}
