// Package iscsid is iscsid: it logs the kernel's iSCSI sessions in and out,
// and logs them in again when their connections fail.
//
// Each session has one goroutine, which alone makes requests that change it.
// sysfs and the node records are enough for the next daemon, ours or
// open-iscsi's, to carry on. Only the devices' WWIDs are saved, in /run.
package iscsid

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
	"rdmastor/pdu/iscsi"
)

// kernel is what sessions use of a [netlink.Conn].
type kernel interface {
	Connect(t netlink.Transport, to netip.AddrPort, scope int) (netlink.Endpoint, error)
	Connected(t netlink.Transport, endpoint netlink.Endpoint) (bool, error)
	Disconnect(t netlink.Transport, endpoint netlink.Endpoint) error
	CreateSession(t netlink.Transport, endpoint *netlink.Endpoint, maxCommands, queueDepth uint16) (netlink.Session, error)
	CreateConnection(s netlink.Session) error
	Bind(s netlink.Session, endpoint netlink.Endpoint) error
	Set(s netlink.Session, param netlink.Param, value string) error
	SetHost(s netlink.Session, param netlink.HostParam, value string) error
	Send(s netlink.Session, header *iscsi.Header, data []byte) error
	Start(s netlink.Session) error
	Stop(s netlink.Session, mode netlink.StopMode) error
	Unbind(s netlink.Session) error
	DestroyConnection(s netlink.Session) error
	DestroySession(s netlink.Session) error
	RequestStatistics(s netlink.Session) error
	Flush()
}

// machine is everything else that sessions ask of the host.
type machine interface {
	Sessions() ([]sysfs.Session, error)
	Session(sid int) (sysfs.Session, error)
	HasConnection(sid int) bool
	Devices(sid int) ([]sysfs.Device, error)
	Scan(host int) error
	RemoveDevice(device sysfs.Device) error

	transport(name string) (netlink.Transport, error)
	TargetState(sid int) string
	storedSettings(live sysfs.Session) settings
	storedCHAP(n node, tpgt int) chap.Config
	identify(s *settings) error
	Identity() control.Identity
	checkLogout(sid int) error
	explainISER(portal netip.AddrPort) string
	resetsConnections() bool
	readDeviceIDs(url initiator.URL, options initiator.Options, luns []uint16) (map[uint16]initiator.DeviceID, error)
}

// errExiting ends a session's goroutine and leaves the session in the kernel.
var errExiting = errors.New("iscsid is exiting")

type daemon struct {
	ctx     context.Context
	kernel  kernel
	machine machine
	log     *slog.Logger
	running sync.WaitGroup
	// stateDirectory holds the WWID file of each session.
	stateDirectory string

	// creating is held from a session's birth in the kernel until it is in bySID,
	// so that it is not taken for a stray.
	creating sync.Mutex

	lock sync.Mutex
	// sessions includes those that the kernel does not have yet.
	sessions map[*session]struct{}
	bySID    map[int]*session
}

// newDaemon returns a daemon that works until ctx ends. The caller sets its kernel.
func newDaemon(ctx context.Context, m machine, log *slog.Logger) *daemon {
	return &daemon{ctx: ctx, machine: m, log: log, stateDirectory: defaultStateDirectory, sessions: map[*session]struct{}{}, bySID: map[int]*session{}}
}

// wait returns, after the context has ended, once no session is being changed.
func (d *daemon) wait() {
	d.lock.Lock()   // No start is under way after this, and later ones see the context's end.
	d.lock.Unlock() //nolint:staticcheck // A barrier.
	d.running.Wait()
}

// startLocked runs a session's life, whose result is that of its logout.
func (d *daemon) startLocked(s *session, life func() error) error {
	if d.ctx.Err() != nil {
		return &exit.Error{Code: exit.DaemonIO, Err: errExiting}
	}
	d.sessions[s] = struct{}{}
	d.running.Go(func() {
		s.err = life()
		s.cancel(nil)
		d.lock.Lock()
		delete(d.sessions, s)
		delete(d.bySID, s.id.SID)
		d.lock.Unlock()
		close(s.done)
	})
	return nil
}

// dispatch passes a kernel event to its session. It never blocks.
func (d *daemon) dispatch(event netlink.Event) {
	d.lock.Lock()
	defer d.lock.Unlock()
	if event.Kind == netlink.Overflow {
		d.log.Warn("the kernel dropped events; checking every session in sysfs")
		for s := range d.sessions {
			offer(s.recheck, struct{}{})
		}
		return
	}
	switch s := d.bySID[event.SID]; {
	case s == nil:
	case event.Kind == netlink.Statistics:
		offer(s.counters, event.Counters)
	case !offer(s.events, event):
		offer(s.recheck, struct{}{})
	}
}

func offer[T any](to chan<- T, value T) bool {
	select {
	case to <- value:
		return true
	default:
		return false
	}
}

// Login implements [control.Daemon].
func (d *daemon) Login(node *db.Record, options control.LoginOptions) (int, error) {
	config, err := nodeSettings(node)
	if err != nil {
		return 0, err
	}
	return d.login(config, options)
}

func (d *daemon) login(config settings, options control.LoginOptions) (int, error) {
	for {
		s, err := d.prepare(config)
		if err != nil {
			return 0, err
		}
		other, err := d.startLogin(s, options.Multiple)
		switch {
		case err != nil:
			return 0, err
		case other == nil && options.NoWait:
			return 0, nil
		case other == nil:
			if err := s.awaitLogin(); err != nil {
				return 0, err
			}
			return s.id.SID, nil
		case other.ctx.Err() != nil: // It is on its way out.
			<-other.done
			continue
		}
		// A caller that was killed and tries again must not hear "exists" before the disks do.
		if !options.NoWait {
			if err := other.awaitLogin(); err != nil {
				return 0, err
			}
		}
		return 0, exit.Errorf(exit.SessionExists, "the node has a session already")
	}
}

func (d *daemon) prepare(config settings) (*session, error) {
	transport, err := d.machine.transport(config.transport)
	if err != nil {
		return nil, err
	}
	if err := d.machine.identify(&config); err != nil {
		return nil, err
	}
	return newSession(d, config, transport), nil
}

// startLogin starts s, unless it returns another session of the same node.
func (d *daemon) startLogin(s *session, multiple bool) (*session, error) {
	d.lock.Lock()
	defer d.lock.Unlock()
	for other := range d.sessions {
		if !multiple && other.node.same(s.node) {
			s.cancel(nil) // Else the daemon's context would keep it for ever.
			return other, nil
		}
	}
	return nil, d.startLocked(s, s.live)
}

// Logout implements [control.Daemon].
func (d *daemon) Logout(sid int) error {
	s, err := d.find(sid)
	if err != nil {
		return err
	}
	if err := d.machine.checkLogout(sid); err != nil {
		return err
	}
	s.cancel(errLogout)
	<-s.done
	return s.err
}

// Identity implements [control.Daemon].
func (d *daemon) Identity() control.Identity { return d.machine.Identity() }

// State implements [control.Daemon].
func (d *daemon) State(sid int) (control.State, error) {
	s, err := d.find(sid)
	if err != nil {
		return control.State{}, err
	}
	return *s.state.Load(), nil
}

// Stats implements [control.Daemon].
func (d *daemon) Stats(sid int) ([]control.Counter, error) {
	const patience = 10 * time.Second
	s, err := d.find(sid)
	if err != nil {
		return nil, err
	}
	s.countersLock.Lock()
	defer s.countersLock.Unlock()
	select {
	case <-s.counters: // Another process asked for these, some time ago.
	default:
	}
	if err := d.kernel.RequestStatistics(s.id); err != nil {
		return nil, &exit.Error{Code: exit.Internal, Err: err}
	}
	select {
	case counters := <-s.counters:
		return counters, nil
	case <-time.After(patience):
		return nil, exit.Errorf(exit.Internal, "the kernel sent no statistics within %v", patience)
	}
}
