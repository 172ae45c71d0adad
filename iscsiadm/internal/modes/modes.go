// Package modes carries out open-iscsi's modes. Its messages and exit statuses
// are open-iscsi's, oddities included, because callers match on them.
package modes

import (
	"errors"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sessions"
)

const defaultPort = 3260

// A command is one run of the program.
type command struct {
	admin.Streams
	o        *admin.Options
	store    *db.Store
	sessions *sessions.Manager
	daemon   control.Client
	hosts    resolver
	// watched means that stderr is a terminal.
	watched bool
	config  *db.Config
	hinted  map[string]bool
}

// Run carries out a command line. Every error has an exit status.
func Run(o *admin.Options, streams admin.Streams) error {
	c := &command{Streams: streams, o: o, store: db.Open("/"), sessions: sessions.New(streams, db.Version), hosts: resolver{}}
	c.watched = cli.IsTerminal(streams.Err)
	if o.JSON && !isListing(o) {
		return exit.Errorf(exit.Invalid, "--json applies only to listings, statistics and discovery without a login.")
	}
	if err := c.run(); err != nil {
		return c.classify(err)
	}
	return nil
}

func isListing(o *admin.Options) bool {
	if o.Login || o.Logout || o.Rescan || o.LoginAll != "" || o.LogoutAll != "" {
		return false
	}
	return o.Op&^admin.OpShow == 0 || o.Discover || o.Mode == "discovery" && o.Type != ""
}

func (c *command) run() error {
	switch c.o.Mode {
	case "discovery", "discoverydb":
		return c.discoveryMode()
	case "node":
		return c.nodeMode()
	case "iface":
		return c.ifaceMode()
	case "host":
		return c.sessions.Host(c.o)
	case "session":
		if sessions.IsNodeOperation(c.o) {
			return c.nodeOfSession()
		}
		return c.sessions.Session(c.o)
	}
	return c.firmwareMode()
}

func offloadError(what string) error {
	return exit.Errorf(exit.Unsupported, "%s needs an offload card, and those are not supported.", what)
}

// checkTransport refuses a node or an iface of an offload card.
func checkTransport(r *db.Record) error {
	if transport := r.Transport(); transport != "tcp" && transport != "iser" {
		return offloadError("Transport " + transport)
	}
	return nil
}

// classify gives a status to an error of the database. A refusal, which may
// have several lines, is printed here.
func (c *command) classify(err error) error {
	if _, ok := errors.AsType[*exit.Error](err); ok || err == nil {
		return err
	}
	if invalid, ok := errors.AsType[*db.InvalidError](err); ok {
		for _, line := range invalid.Lines {
			c.Errorf("%s", line)
		}
		return exit.Silent(exit.Invalid)
	}
	return &exit.Error{Code: exit.Database, Err: err}
}

// report prints err and returns its status.
func (c *command) report(err error) exit.Code { return c.Report(c.classify(err)) }

// explain adds the cause of a failure to open-iscsi's lines, which name none. A
// target's ordinary refusals over TCP stay exactly open-iscsi's, unless -d asks.
func (c *command) explain(err error, transport string) {
	switch exit.CodeOf(err) {
	case exit.Connection, exit.Login, exit.ConnectTimeout, exit.PDUTimeout, exit.SessionExists, exit.LoginFatal, exit.NotAuthorized:
		if transport == "tcp" && c.o.Debug == 0 {
			return
		}
	}
	c.Report(err)
}

func (c *command) settings() []db.Setting {
	settings := make([]db.Setting, len(c.o.Settings))
	for i, s := range c.o.Settings {
		settings[i] = db.Setting{Key: s.Name, Value: s.Value}
	}
	return settings
}

// port returns the port of -p.
func (c *command) port() int {
	if c.o.Port == admin.Unset {
		return defaultPort
	}
	return c.o.Port
}

// StopDaemon is -k. As in open-iscsi, a failure does not change the exit status.
func StopDaemon(priority int, streams admin.Streams) {
	if priority != 0 {
		streams.Errorf("Invalid iscsid priority %d. Priority must be 0.", priority)
	} else if err := new(control.Client).Stop(); err != nil {
		streams.ReportDaemon(streams.Report(err))
		streams.Errorf("Could not stop iscsid. Trying sending iscsid SIGTERM or SIGKILL signals manually")
	}
}
