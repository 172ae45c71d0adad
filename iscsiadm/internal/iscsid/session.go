package iscsid

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
)

// Connection states and recovery stages, as open-iscsi prints them.
const (
	connecting = "TRANSPORT WAIT"
	inLogin    = "IN LOGIN"
	loggedIn   = "LOGGED IN"
	inLogout   = "IN LOGOUT"

	stageNone     = "NO CHANGE"
	stageReopen   = "REOPEN"
	stageRedirect = "REDIRECT"
	stageCleanup  = "CLEANUP"
)

const (
	firstRetryDelay = time.Second
	maxRetryDelay   = 3 * time.Second
	// checkInterval bounds the cost of a failure that the kernel had no memory to report.
	checkInterval = 10 * time.Second
	eventBacklog  = 64
)

var (
	errLogout = errors.New("the session was logged out")
	errGone   = errors.New("the session has left the kernel")
)

type session struct {
	*daemon
	node node
	log  *slog.Logger
	// ctx ends when the session is to log out, or the daemon to exit.
	ctx    context.Context
	cancel context.CancelCauseFunc
	state  atomic.Pointer[control.State]

	events  chan netlink.Event
	recheck chan struct{}
	// scan and refresh wake the goroutine that tends the disks.
	scan, refresh chan struct{}

	wwids wwidTable

	countersLock sync.Mutex
	counters     chan []netlink.Counter

	// ready is closed after the first login and its scan; done at the end, with err set.
	ready, done chan struct{}
	err         error
	// resumed is closed once an adopted session has the connection that it will start with, or none.
	resumed chan struct{}

	// The rest belongs to the session's goroutine. id is fixed once it has a SID.
	id     netlink.Session
	config settings
	// home is where a login starts: the node's portal, or where it has moved for good.
	home initiator.Portal
	// addresses remembers lookups, for a recovery while DNS is down.
	addresses map[string]netip.Addr
	peer      netip.AddrPort
	endpoint  *netlink.Endpoint // iSER's, while it is ours to end
	// hasConnection, bound and up say how far the kernel's connection has come.
	hasConnection, bound, up bool
	// scanPending asks for a scan once the connection is up.
	scanPending bool
	// timeToWait is how long the target wants to be left alone after a failure.
	timeToWait time.Duration
	expStatSN  uint32
	// recordTPGT finds the node's record, whatever group the target has named since.
	recordTPGT int
	// reading delivers the record's CHAP settings, while they are being read.
	reading <-chan chap.Config
	// wwidQuerySucceeded is the result of the latest login's WWID query.
	wwidQuerySucceeded bool
	// dropsAfterWWIDQuery counts the consecutive connections that failed within firstRetryDelay of a successful query.
	dropsAfterWWIDQuery int
}

func newSession(d *daemon, config settings, transport netlink.Transport) *session {
	s := &session{
		daemon: d, node: config.node, config: config, home: config.portal, recordTPGT: config.tpgt,
		log:       d.log.With("target", config.target, "portal", config.portal.String(), "iface", config.iface),
		id:        netlink.Session{Transport: transport},
		addresses: map[string]netip.Addr{},
		events:    make(chan netlink.Event, eventBacklog),
		counters:  make(chan []netlink.Counter, 1),
		recheck:   make(chan struct{}, 1),
		scan:      make(chan struct{}, 1),
		refresh:   make(chan struct{}, 1),
		ready:     make(chan struct{}),
		done:      make(chan struct{}),
	}
	s.ctx, s.cancel = context.WithCancelCause(d.ctx)
	s.setState(connecting, stageNone)
	return s
}

func (s *session) setState(connection, stage string) {
	s.state.Store(&control.State{Connection: connection, Session: stage})
}

func (s *session) awaitLogin() error {
	select {
	case <-s.ready:
		if s.ctx.Err() == nil { // Removing a session ends its scan too.
			return nil
		}
	case <-s.ctx.Done():
	}
	<-s.done
	if s.err != nil {
		return s.err
	}
	return &exit.Error{Code: exit.Login, Err: errLogout}
}

// live is the life of a new session. A first login that fails leaves nothing in the kernel.
func (s *session) live() error {
	if err := s.firstLogin(); err != nil {
		removal := s.destroy()
		if errors.Is(err, errLogout) {
			return removal
		}
		err = s.explain(err)
		s.log.Warn("login failed", "cause", err)
		return errors.Join(err, removal)
	}
	s.log.Info("logged in", "sid", s.id.SID)
	go func() {
		s.scanDisks()
		close(s.ready)
		s.tendDisks()
	}()
	return s.maintain()
}

func (s *session) firstLogin() error {
	deadline := time.Now().Add(time.Duration(s.config.loginRetries) * s.config.loginTimeout)
	return s.retry(stageNone, func(_ int, err error) bool { return !isFatal(err) && time.Now().Before(deadline) })
}

// retry logs in, backing off between failures for as long as again says so.
func (s *session) retry(stage string, again func(failures int, err error) bool) error {
	var logged string
	for failures, delay := 1, firstRetryDelay; ; failures, delay = failures+1, min(2*delay, maxRetryDelay) {
		err := s.logIn(stage)
		if err == nil {
			return nil
		}
		if s.ctx.Err() != nil {
			return s.interruption()
		}
		if isLost(err) || !again(failures, err) {
			return err
		}
		if err.Error() != logged {
			logged = err.Error()
			s.log.Warn("cannot log in; trying again", "cause", s.explain(err))
		}
		if err := s.pause(delay); err != nil {
			return err
		}
	}
}

func isLost(err error) bool { return errors.Is(err, errGone) || errors.Is(err, netlink.HostRemoved) }

// interruption says why the context ended.
func (s *session) interruption() error {
	if errors.Is(context.Cause(s.ctx), errLogout) {
		return errLogout
	}
	return &exit.Error{Code: exit.DaemonIO, Err: errExiting}
}

// pause waits between logins, unless the session is interrupted or lost.
func (s *session) pause(delay time.Duration) error {
	for timeout := time.After(delay); ; {
		select {
		case <-timeout:
			return s.discardEvents()
		case <-s.ctx.Done():
			return s.interruption()
		case event := <-s.events:
			if err := failureOf(event); isLost(err) {
				return err
			}
		}
	}
}

// discardEvents forgets the news of past connections, but for the loss of the session.
func (s *session) discardEvents() error {
	s.kernel.Flush()
	for {
		select {
		case event := <-s.events:
			if err := failureOf(event); isLost(err) {
				return err
			}
		default:
			if s.id.SID == 0 || s.machine.HasConnection(s.id.SID) {
				return nil
			}
			return errGone
		}
	}
}

func failureOf(event netlink.Event) error {
	switch event.Kind {
	case netlink.ConnectionFailed:
		return event.Failure
	case netlink.Destroyed:
		return errGone
	default:
		return nil
	}
}

// maintain keeps an established session logged in until it ends.
func (s *session) maintain() error {
	for {
		since := time.Now()
		err := s.watch()
		if s.ctx.Err() == nil && !isLost(err) {
			s.log.Warn("lost the connection", "sid", s.id.SID, "cause", err)
			if time.Since(since) < firstRetryDelay { // Do not spin on a target that drops every login.
				s.timeToWait = max(s.timeToWait, firstRetryDelay)
				s.recordImmediateDrop()
			} else {
				s.dropsAfterWWIDQuery = 0
			}
			if err = s.recoverConnection(); err == nil {
				continue
			}
		}
		switch {
		case s.ctx.Err() == nil:
			s.log.Error("giving up the session", "sid", s.id.SID, "cause", err)
			s.cancel(errLogout)
			return s.destroy()
		case errors.Is(s.interruption(), errLogout):
			return s.logOut()
		default:
			return s.interruption()
		}
	}
}

// watch serves the full feature phase, and says what ended it.
func (s *session) watch() error {
	if !s.up {
		return errors.New("it was down when iscsid started")
	}
	for check := time.Tick(checkInterval); ; {
		if s.scanPending {
			s.scanPending = false
			offer(s.scan, struct{}{})
		}
		var err error
		select {
		case <-s.ctx.Done():
			return s.interruption()
		case <-check:
			s.recordWWIDs() // Another program may have scanned the host.
			err = s.checkHealth()
		case <-s.recheck:
			err = s.checkAfterLostEvents()
			s.scanPending = true // A lost event may have announced a LUN.
		case event := <-s.events:
			if err = failureOf(event); event.Kind == netlink.ReceivedPDU {
				err = s.handlePDU(event)
			}
		}
		if err != nil {
			s.up = false
			return err
		}
	}
}

func (s *session) checkHealth() error {
	live, err := s.machine.Session(s.id.SID)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errGone
	case err == nil && isBroken(live):
		return errors.New("sysfs shows that it failed")
	}
	return nil
}

// checkAfterLostEvents assumes the worst where sysfs cannot tell, since the kernel reports a failure only once.
func (s *session) checkAfterLostEvents() error {
	if live, err := s.machine.Session(s.id.SID); err == nil && live.Connection.State == "" {
		return errors.New("events were lost, and this kernel does not show whether the connection has failed")
	}
	return s.checkHealth()
}

func (s *session) recoverConnection() error {
	s.setState(connecting, stageReopen)
	s.disconnect(netlink.Recover)
	if err := s.pause(s.timeToWait); err != nil {
		return err
	}
	limit := s.config.reopenMax
	secrets := secretChooser{session: s, proven: s.config.chap}
	again := func(failures int, err error) bool {
		if errors.Is(err, initiator.ErrAuthentication) {
			secrets.afterRefusal()
		}
		return limit <= 0 || failures <= limit
	}
	if err := s.retry(stageReopen, again); err != nil {
		return err
	}
	s.log.Warn("recovered the connection", "sid", s.id.SID)
	offer(s.refresh, struct{}{})
	return nil
}
