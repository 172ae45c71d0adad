// Package sessions is iscsiadm's session and host modes, and what node mode
// does to live sessions. Its output is open-iscsi's, which callers parse.
package sessions

import (
	"cmp"
	"errors"
	"io/fs"
	"slices"
	"strconv"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// A Manager shows and changes the kernel's sessions.
type Manager struct {
	root    sysfs.Root
	daemon  daemon
	streams admin.Streams
	version string
}

// New returns a Manager for the running kernel. The version is the one that
// the fullest listings name.
func New(streams admin.Streams, version string) *Manager {
	return &Manager{root: sysfs.System, daemon: new(control.Client), streams: streams, version: version}
}

// IsNodeOperation reports whether a session mode command is really about the
// node record of the session that -r names, and so not for [Manager.Session].
func IsNodeOperation(o *admin.Options) bool {
	return o.Session != "" && !o.Rescan && !o.Stats && !o.Logout && (o.Op != 0 || o.Print <= 0 && !o.JSON)
}

// Session runs session mode.
func (m *Manager) Session(o *admin.Options) error {
	if o.Op == admin.OpNew && o.Session == "" {
		return exit.Errorf(exit.Invalid, "session mode: Operation 'new' only allowed with specific session IDs")
	}
	list, err := m.selected(o.Session)
	switch {
	case err != nil:
		return err
	case o.Rescan:
		return m.Rescan(list)
	case o.Stats:
		return m.Stats(list, o.JSON)
	case o.Logout && o.Op != 0:
		return exit.Errorf(exit.Invalid, "Invalid parameters. Login/logout and op passed in")
	case o.Logout:
		return m.Logout(list)
	case len(list) == 0:
		return exit.Errorf(exit.NotFound, "No active sessions.")
	case o.Print > 3:
		return exit.Errorf(exit.Invalid, "Invalid info level %d. Try 0 - 3.", o.Print)
	case o.JSON:
		return m.printSessionsJSON(list, o.ShowSecrets)
	}
	m.printSessions(list, o.Print, o.ShowSecrets)
	return nil
}

func (m *Manager) selected(idOrPath string) ([]sysfs.Session, error) {
	if idOrPath == "" {
		return m.Match(Filter{})
	}
	session, err := m.Lookup(idOrPath)
	return []sysfs.Session{session}, err
}

// Lookup finds the session that -r names, by its id or by a path in sysfs.
func (m *Manager) Lookup(idOrPath string) (sysfs.Session, error) {
	id, err := strconv.Atoi(idOrPath)
	if err != nil || id <= 0 {
		switch id, err = sysfs.SessionOf(idOrPath); {
		case errors.Is(err, fs.ErrNotExist):
			return sysfs.Session{}, exit.Errorf(exit.Failure, "%s is an invalid session ID or path", idOrPath)
		case err != nil:
			m.streams.Errorf("Unable to find sid in path %s", idOrPath)
			return sysfs.Session{}, exit.Errorf(exit.Invalid, "invalid sid '%s'", idOrPath)
		}
	}
	session, err := m.root.Session(id)
	if err != nil || session.TargetName == "" {
		m.streams.Errorf("could not read session targetname: 5")
		return sysfs.Session{}, exit.Errorf(exit.Sysfs, "Could not get session info for sid %d", id)
	}
	return completed(session), nil
}

// Match lists the sessions that pass the filter. It leaves out those that have
// no target or no portal, as while they are being made or taken apart.
func (m *Manager) Match(filter Filter) ([]sysfs.Session, error) {
	list, err := m.root.Sessions()
	if err != nil {
		return nil, exit.Errorf(exit.Sysfs, "Could not read session info: %w", err)
	}
	for i := range list {
		list[i] = completed(list[i])
	}
	return slices.DeleteFunc(list, func(s sysfs.Session) bool {
		return s.TargetName == "" || s.Connection.PersistentAddress == "" || !filter.Matches(s)
	}), nil
}

// completed lets each portal stand in for the other, since the current one
// cannot be read while the connection is down.
func completed(s sysfs.Session) sysfs.Session {
	c := &s.Connection
	c.Address, c.PersistentAddress = cmp.Or(c.Address, c.PersistentAddress), cmp.Or(c.PersistentAddress, c.Address)
	if c.Port < 0 {
		c.Port = c.PersistentPort
	} else if c.PersistentPort < 0 {
		c.PersistentPort = c.Port
	}
	s.Iface, s.InitiatorName = cmp.Or(s.Iface, defaultName), cmp.Or(s.InitiatorName, s.Host.InitiatorName)
	return s
}
