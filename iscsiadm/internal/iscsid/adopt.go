package iscsid

import (
	"fmt"
	"net/netip"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
)

// Values of a session's target_state, which kernels before 6.3 lack.
const (
	targetUnscanned = "ALLOCATED"
	targetUnbinding = "UNBINDING"
	targetUnbound   = "UNBOUND"
)

// isBroken reports whether a session needs a login. What could not be read counts as healthy.
func isBroken(live sysfs.Session) bool {
	return live.Connection.State != "up" && (live.Connection.State != "" || live.State == "FAILED" || live.State == "FREE")
}

// reasonToRenew says why a connection that looks healthy cannot be trusted, if it cannot.
// open-iscsi trusts none, and logs every session in again.
func (d *daemon) reasonToRenew(live sysfs.Session) string {
	switch {
	case live.Connection.State == "": // The session's own state stays LOGGED_IN until a daemon stops the connection.
		return "this kernel does not show whether the connection has failed"
	case live.Host.Transport == transportTCP && !d.machine.resetsConnections():
		return "on this kernel the old connection could deliver a write after it has failed"
	}
	return ""
}

// awaitResumed gives new connections the time to log in. A logout that came sooner
// would find the session down, and end it without flushing its disks.
func awaitResumed(sessions ...*session) {
	limit := time.After(maxSilence)
	for _, s := range sessions {
		select {
		case <-s.resumed:
		case <-limit:
			return
		}
	}
}

func isSoftware(live sysfs.Session) bool {
	return live.Host.Transport == transportTCP || live.Host.Transport == transportISER
}

func nodeOf(live sysfs.Session) node {
	portal := initiator.Portal{Host: live.Connection.PersistentAddress, Port: uint16(live.Connection.PersistentPort)}
	return node{target: live.TargetName, portal: portal, iface: live.Iface, transport: live.Host.Transport}
}

// adoptAll takes over the sessions that an earlier daemon, or the initramfs, left in the kernel.
func (d *daemon) adoptAll() error {
	d.creating.Lock()
	defer d.creating.Unlock()
	sessions, err := d.machine.Sessions()
	if err != nil {
		return fmt.Errorf("cannot list the kernel's sessions: %w", err)
	}
	var adopted []*session
	for _, live := range sessions {
		if !isSoftware(live) {
			d.log.Warn("leaving a session of an offload adapter alone", "sid", live.ID, "transport", live.Host.Transport)
		} else if s, err := d.adopt(live); err != nil {
			d.log.Error("cannot take over a session", "sid", live.ID, "cause", err)
		} else {
			adopted = append(adopted, s)
		}
	}
	awaitResumed(adopted...)
	return nil
}

// find returns a session, taking it over if another program has made it since the daemon started.
func (d *daemon) find(sid int) (*session, error) {
	if s := d.lookup(sid); s != nil {
		return s, nil
	}
	d.creating.Lock()
	defer d.creating.Unlock()
	if s := d.lookup(sid); s != nil {
		return s, nil
	}
	live, err := d.machine.Session(sid)
	switch {
	case err != nil || live.TargetName == "":
		return nil, exit.Errorf(exit.SessionNotFound, "there is no session %d", sid)
	case !isSoftware(live):
		return nil, exit.Errorf(exit.Unsupported, "session %d uses the transport %q; only tcp and iser are supported", sid, live.Host.Transport)
	}
	s, err := d.adopt(live)
	if err == nil {
		awaitResumed(s)
	}
	return s, err
}

func (d *daemon) lookup(sid int) *session {
	d.lock.Lock()
	defer d.lock.Unlock()
	return d.bySID[sid]
}

func (d *daemon) adopt(live sysfs.Session) (*session, error) {
	transport, err := d.machine.transport(live.Host.Transport)
	if err != nil {
		return nil, err
	}
	s := newSession(d, settings{node: nodeOf(live), tpgt: live.TPGT}, transport)
	s.id.SID, s.id.Host = live.ID, live.Host.Number
	s.hasConnection = d.machine.HasConnection(live.ID)
	s.bound, s.up = s.hasConnection, s.hasConnection && !isBroken(live)
	if address, err := netip.ParseAddr(live.Connection.Address); err == nil {
		s.addresses[s.home.Host] = address
	}
	if s.up {
		s.setState(loggedIn, stageNone)
	} else {
		s.setState(connecting, stageReopen)
	}
	if d.isUnfinished(live, s.up) {
		s.log.Warn("removing a session whose login or logout was left unfinished", "sid", live.ID)
		s.cancel(errLogout)
		s.up = s.up && live.TargetName != ""
	}
	close(s.ready)
	s.resumed = make(chan struct{})
	d.lock.Lock()
	defer d.lock.Unlock()
	if err := d.startLocked(s, func() error { return s.resume(live) }); err != nil {
		return nil, err
	}
	d.bySID[live.ID] = s
	return s, nil
}

// isUnfinished reports whether a session's daemon died while making or removing it.
// One that has disks is kept, unless their removal has begun.
func (d *daemon) isUnfinished(live sysfs.Session, up bool) bool {
	state := d.machine.TargetState(live.ID)
	if state == targetUnbinding || state == targetUnbound || !d.machine.HasConnection(live.ID) {
		return true
	}
	if disks, err := d.machine.Devices(live.ID); err != nil || len(disks) > 0 {
		return false
	}
	// Some kernels that lack a target state call a connection in recovery "down" too.
	return live.TargetName == "" || !up && live.NeverLoggedIn() || live.Connection.State == "down" && state != ""
}

// resume is the life of an adopted session. A connection that can be trusted is sent nothing.
func (s *session) resume(live sysfs.Session) error {
	if s.ctx.Err() != nil {
		s.config.logoutTimeout = maxGoodbyeWait
		close(s.resumed)
		return s.maintain()
	}
	s.config = s.machine.storedSettings(live)
	s.timeToWait = time.Duration(s.config.wishes.DefaultTime2Wait) * time.Second
	s.recordWWIDs()
	s.log.Info("took over a session", "sid", live.ID, "healthy", s.up)
	if s.up && s.checkHealth() != nil { // It failed before its events were ours.
		s.up = false
	}
	if reason := s.reasonToRenew(live); s.up && reason != "" {
		s.renew(reason)
	}
	close(s.resumed)
	go s.tendDisks()
	s.scanPending = s.machine.TargetState(live.ID) == targetUnscanned
	return s.maintain()
}

// renew makes one attempt at a new connection. If that fails, recovery goes on from there.
func (s *session) renew(reason string) {
	s.log.Info("logging in again", "sid", s.id.SID, "cause", reason)
	s.disconnect(netlink.Recover)
	if err := s.logIn(stageReopen); err != nil {
		s.log.Warn("cannot log in; trying again", "cause", err)
		return
	}
	offer(s.refresh, struct{}{})
}
