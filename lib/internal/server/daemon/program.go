// Package daemon is the part of iserd and srptd that knows no protocol: the
// commands, from the configuration to the exit status.
// A daemon's main adds its own flags and a function that starts its [Server].
//
// # What outlasts what
//
//	                        reload  restart   crash or stop    reboot
//	RAM disks               yes     handover  systemd's store  no
//	reservations            yes     handover  volatile file    only with APTPL
//	relative port IDs       yes     handover  record file      record file
//	locks, TCP listeners    yes     handover  no               no
//
// A Ceph image keeps its reservations itself, through all four.
//
// One reload or restart runs at a time. None waits long for a store: calls that
// may hang go through a [threads.Survey], and finish in the background.
package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
)

// A Program is one daemon. Its commands print their own errors and return the
// exit status.
type Program struct {
	cli.Tool
	Stdout, Stderr io.Writer
	// Open opens the stores that Serve serves.
	Open Opener
}

// A Server answers initiators.
type Server interface {
	// Addrs returns the addresses that it listens on.
	Addrs() []netip.AddrPort
	// Unbound says why a file's portals that are not among them could not be opened.
	Unbound() []error
	// Ports returns the ways in that have login lines, which come and go.
	Ports() []statetree.Port
	// Reload serves another configuration, or else changes nothing. Sessions that
	// it still admits go on, and are told of changes to their LUNs. Once every
	// channel of released is closed, nothing uses a store that is gone.
	Reload(*config.Config) (released []<-chan struct{}, err error)
	// Close stops listening and ends every session. Once it has returned,
	// nothing new reaches a store.
	Close()
}

// A StartFunc returns once every listener is up, or else leaves none.
type StartFunc func(*config.Config, *session.Host) (Server, error)

// Fail prints an error on one line and returns the status.
func (p Program) Fail(status int, err error) int {
	p.print(config.Problems{{Severity: config.Error, Message: err.Error()}})
	return status
}

func (p Program) print(problems config.Problems) {
	for _, problem := range problems {
		p.say(string(problem.Severity), problem.WithEffect())
	}
}

func (p Program) say(severity, text string) {
	_, _ = fmt.Fprintf(p.Stderr, "%s: %s: %s\n", p.Name, cli.Printable(severity), cli.Printable(text))
}

func writeJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// A Path is a flag that names a file. An empty one is refused, so that an unset
// shell variable does not select the default.
type Path string

// UnmarshalText implements [encoding.TextUnmarshaler].
func (p *Path) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return errors.New("the path is empty")
	}
	*p = Path(text)
	return nil
}
