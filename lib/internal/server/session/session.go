package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
)

// maxChannels is above the CPUs of most initiators, which open one for each.
// Linux goes on with fewer.
const maxChannels = 256

// ErrChannelLimit refuses a login that would add to a full session.
var ErrChannelLimit = fmt.Errorf("it has %d channels already, which is the limit", maxChannels)

var errDisconnected = errors.New("disconnected on the operator's request")

// An ID names an I_T nexus.
type ID struct {
	Initiator scsi.Initiator
	// From tells apart initiators that have no name of their own, as in SRP on iWARP.
	From netip.Addr
	// TargetPort is any text that no other port has.
	TargetPort string
}

// A Grant is where a configuration leads an initiator.
type Grant struct {
	Target string
	TPG    *config.TPG
	Port   scsi.Port
	LUNs   []config.Mapping
	// ACLName is the initiator's name as the TPG has admitted it, if that is not the name in its ID.
	ACLName string
}

// A Login asks for a place in a session.
type Login struct {
	ID ID
	// Route asks the configuration being served. Any goroutine may call it, at the
	// login and after every reload.
	Route func() (Grant, error)
	// AddChannel keeps the session's other connections, which are otherwise replaced.
	AddChannel bool
	// EndAtOnce is for a protocol that cannot announce that a reload has ended the
	// session. Its initiator then sees a lost connection rather than missing LUNs.
	EndAtOnce bool
	// Channel, if set, describes the connection for the state tree, from any goroutine.
	Channel func() statetree.Channel
}

type session struct {
	login Login
	grant Grant
	nexus *scsi.Nexus
	ended chan struct{}

	history  *lunhistory.Session
	mappings []config.Mapping // of the latest grant

	acl       aclID      // whose limiter it shares, if there is one
	initiator *initiator // nil until a connection has started

	conns    []*Conn
	joined   int // how many ever have
	replaced bool
	listing  statetree.Session // its ID is 0 until a connection has started
}

// Joined is the grant of a connection's session, and whether that shares it with
// other connections or has replaced them.
type Joined struct {
	Grant
	Shared, Replaced bool
}

// Join adds c to the session that login names, or makes that session. Connections
// that c replaces stop first, so that their writes are fenced before c can retry
// them (RFC 7143 6.3.5).
func (c *Conn) Join(login Login) (joined Joined, err error) {
	h := c.Host
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.sessions[login.ID]
	for ; ; s = h.sessions[login.ID] {
		if h.draining.Load() {
			return joined, errDraining
		}
		// Under the lock, so that a reload finds the session or came before it.
		if joined.Grant, err = login.Route(); err != nil {
			return joined, err
		}
		if err := h.checkCluster(joined.LUNs); err != nil {
			return joined, err
		}
		if s == nil || login.AddChannel && !s.replaced {
			break
		}
		s.replaced, joined.Replaced = true, true
		if err := c.replaceLocked(s); err != nil {
			return joined, err
		}
	}
	if joined.Shared = s != nil; joined.Shared && len(s.conns) == maxChannels {
		return joined, ErrChannelLimit
	}
	if err := c.pass.LogIn(); err != nil {
		return joined, err
	}
	if !joined.Shared {
		s = &session{login: login, grant: joined.Grant, ended: make(chan struct{})}
		s.history = c.beginHistory(login.ID, s.grant)
		s.nexus, h.sessions[login.ID] = scsi.NewNexus(login.ID.Initiator, s.grant.Port, h.lunsLocked(s, s.grant)), s
	}
	c.session, c.number, c.channel = s, s.joined, login.Channel
	s.conns, s.joined = append(s.conns, c), s.joined+1
	h.joined.Add(1)
	joined.Grant = s.grant
	return joined, nil
}

// replaceLocked ends a session's connections and waits for them, without the lock.
func (c *Conn) replaceLocked(s *session) error {
	s.endLocked(fmt.Errorf("the initiator logged in again, replacing this %s", c.protocol.Noun()))
	c.Host.mu.Unlock()
	defer c.Host.mu.Lock()
	ctx, cancel := context.WithDeadlineCause(c.ctx, c.deadline, errLoginTimeout)
	defer cancel()
	select {
	case <-s.ended:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("the session's earlier connection has not ended: %w", context.Cause(ctx))
	}
}

func (s *session) endLocked(cause error) {
	for _, c := range s.conns {
		c.End(cause)
	}
}

// Start gives a connection that has joined its queue. The session's first one
// lists it, with the names that about has.
func (c *Conn) Start(transport scsi.Transport, queue scsi.QueueConfig, about statetree.Session) {
	h, s := c.Host, c.session
	queue.Account, queue.Warn = c.pass.Account(), func(cause error) { c.Report("request", cause) }
	queue.Resume = func() { c.serve(nil) }
	defer h.Changed()
	h.mu.Lock()
	defer h.mu.Unlock()
	if s.initiator == nil {
		s.initiator = h.loads.arrive(about.Initiator)
	}
	queue.Host = &s.initiator.meter
	c.Queue = s.nexus.NewQueue(transport, queue)
	if c.countLoginAsPing(); s.listing.ID != 0 {
		return
	}
	h.lastNumber++
	about.ID, about.Target, about.Peer = h.lastNumber, s.grant.Target, c.Peer
	s.listing = about
	h.Log.Info("session began", "session", about.ID, "initiator", about.Initiator, "target", about.Target,
		"transport", about.Transport, "provider", about.Provider, "peer", about.Peer)
}

// leave ends c's session with its last connection.
func (c *Conn) leave() {
	h, s := c.Host, c.session
	h.mu.Lock()
	defer h.mu.Unlock()
	if s.conns = slices.DeleteFunc(s.conns, func(other *Conn) bool { return other == c }); len(s.conns) > 0 {
		return
	}
	s.nexus.Close()
	s.history.End()
	delete(h.sessions, s.login.ID)
	close(s.ended)
	if h.Changed(); s.listing.ID != 0 {
		h.loads.depart(s.initiator)
		h.Log.Info("session ended", "session", s.listing.ID, "initiator", s.listing.Initiator, "peer", s.listing.Peer)
	}
}

// Readmit routes every session again, once the configuration has been replaced.
// When every channel of released is closed, nothing uses a store that is gone.
func (h *Host) Readmit() (released []<-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.sessions {
		now, refused := s.login.Route()
		if refused == nil && now.Target != s.grant.Target {
			refused = fmt.Errorf("it now reaches the target %s", now.Target)
		}
		if refused != nil {
			now.LUNs = nil
			for _, c := range s.conns {
				if c.Queue == nil || s.login.EndAtOnce {
					c.End(fmt.Errorf("after a reload: %w", refused))
				}
			}
		}
		changed, done := s.nexus.Remap(h.lunsLocked(s, now))
		released = append(released, done)
		for _, c := range s.conns {
			if c.Queue != nil {
				c.Queue.Do(c.Queue.UnlessStopped(func() { c.protocol.Readmitted(changed, refused) }))
			}
		}
	}
	h.dropLimitersLocked()
	return released
}

// Find returns the protocol of a session's first connection, or nil.
func (h *Host) Find(id ID) Protocol {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.sessions[id]; s != nil {
		return s.conns[0].protocol
	}
	return nil
}

// EndOthers ends the other sessions of c's target.
func (c *Conn) EndOthers(cause error) {
	c.Host.mu.Lock()
	defer c.Host.mu.Unlock()
	for _, s := range c.Host.sessions {
		if s != c.session && s.grant.Target == c.session.grant.Target {
			s.endLocked(cause)
		}
	}
}

// Sessions returns the sessions that are logged in, oldest first.
func (h *Host) Sessions() []statetree.Session {
	h.mu.Lock()
	defer h.mu.Unlock()
	sessions := make([]statetree.Session, 0, len(h.sessions))
	for _, s := range h.sessions {
		listing := s.listing
		listing.Stat = statetree.Counts(s.nexus.Stats().Counts())
		for _, refusal := range s.history.ListRefusals() {
			listing.Blocked = append(listing.Blocked, statetree.BlockedLUN{LUN: refusal.LUN, Store: refusal.Store, KnownWWID: refusal.KnownWWID})
		}
		for _, c := range s.conns {
			if c.channel != nil {
				channel := c.channel()
				channel.Number, channel.Peer = c.number, c.Peer
				listing.Channels = append(listing.Channels, channel)
			}
		}
		if listing.ID != 0 {
			sessions = append(sessions, listing)
		}
	}
	slices.SortFunc(sessions, func(a, b statetree.Session) int { return cmp.Compare(a.ID, b.ID) })
	return sessions
}

// Disconnect ends a listed session, and waits until it has stopped or ctx is done.
func (h *Host) Disconnect(ctx context.Context, id uint64) error {
	var ended chan struct{}
	h.mu.Lock()
	for _, s := range h.sessions {
		if id != 0 && s.listing.ID == id {
			s.endLocked(errDisconnected)
			ended = s.ended
		}
	}
	h.mu.Unlock()
	if ended == nil {
		return fmt.Errorf("there is no session %d", id)
	}
	select {
	case <-ended:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("session %d was told to end and has not yet; it may be waiting for a store", id)
	}
}
