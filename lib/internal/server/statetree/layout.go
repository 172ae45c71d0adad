package statetree

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"rdmastor/internal/cli"
)

// formatLine marks a directory as a state tree. Its number changes when a file
// changes its meaning, not when one is added.
const formatLine = "rdmastor-state 1"

const (
	formatFile     = "format"
	daemonFile     = "daemon"
	pidFile        = "pid"
	stateFile      = "state"
	portalsFile    = "portals"
	targetsFile    = "targets"
	gatewaysFile   = "gateways"
	debugLevelFile = "debug_level"
	controlFile    = "control"
	metricsFile    = "metrics.prom"
	lastErrorsFile = "last_errors"
	loadFile       = "load.json"

	storesDir   = "stores"
	sessionsDir = "sessions"
	portsDir    = "ports"
	repliesDir  = "replies"

	lockFile = ".rdmastor-lock"
	// Files and directories are built under these names, then renamed.
	stagedFile = ".rdmastor-file"
	stagedDir  = ".rdmastor-dir"
)

// topFiles lists the files beside formatFile, in the order of their removal.
func topFiles() []string {
	return []string{
		stateFile, portalsFile, targetsFile, gatewaysFile, debugLevelFile, controlFile, metricsFile, loadFile, lastErrorsFile, pidFile, daemonFile,
	}
}

// MaxValue is the most bytes of one name or cause that the tree keeps.
const MaxValue = 1024

func oneLine(text string) string { return cli.Clip(cli.Printable(text), MaxValue) }

// A file is one value in the directory of a store or a session.
type file struct{ name, content string }

func valueFile(name, value string) file { return file{name, oneLine(value) + "\n"} }

// An entry is something that has a directory of its own.
type entry interface {
	dirName() string
	files() []file
}

func (s Store) files() []file {
	return []file{
		valueFile("name", s.Name),
		valueFile("size", fmt.Sprint(s.Size)),
		valueFile("wwid", s.WWID),
		valueFile("error", s.Error),
		{"reservations", formatReservations(s.Reservations)},
		valueFile("state", s.State),
		{"stat", formatCounts(s.Stat)},
	}
}

func (s Session) files() []file {
	return []file{
		valueFile("initiator", s.Initiator),
		valueFile("target", s.Target),
		valueFile("transport", s.Transport),
		valueFile("provider", s.Provider),
		valueFile("peer", s.Peer),
		{"blocked", formatBlockedLUNs(s.Blocked)},
		{"channels", formatChannels(s.Channels)},
		{"stat", formatCounts(s.Stat)},
	}
}

func (s Session) dirName() string { return fmt.Sprint(s.ID) }

// dirName turns any name into one path element, distinct for distinct names.
func (s Store) dirName() string {
	const maxLength = 200
	var name strings.Builder
	for i, c := range []byte(s.Name) {
		if isWordByte(c) || i > 0 && (c == '.' || c == ':') {
			name.WriteByte(c)
		} else {
			fmt.Fprintf(&name, "%%%02X", c)
		}
	}
	if name.Len() > 0 && name.Len() <= maxLength {
		return name.String()
	}
	sum := sha256.Sum256([]byte(s.Name))
	return fmt.Sprintf("%.*s~%x", maxLength, name.String(), sum[:16])
}

func isWordByte(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '-'
}

// SystemDir returns where the named daemon keeps its tree when root runs it.
func SystemDir(daemon string) string { return filepath.Join("/run", daemon) }

// DefaultDir returns where the named daemon keeps its tree for this user.
func DefaultDir(daemon string) string {
	if os.Geteuid() == 0 {
		return SystemDir(daemon)
	}
	if runtime := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(runtime) {
		return filepath.Join(runtime, daemon)
	}
	return filepath.Join(os.TempDir(), fmt.Sprintf("%s-%d", daemon, os.Geteuid()))
}
