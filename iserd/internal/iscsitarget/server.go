// Package iscsitarget is iserd's iSCSI target (RFC 7143), over TCP and over iSER
// (RFC 7145). A session has one connection and error recovery level 0.
//
// Package session runs each connection. A conn adds iSCSI's requests and numbering,
// a login brings it to the full feature phase, and a datamover is all that differs
// between TCP and iSER.
//
// A write comes through the datamover to conn.handleCommand, which submits it to
// the connection's scsi.Queue. The queue fetches the rest of its data, by R2T or
// RDMA Read, and in the end replies. For that the datamover is also the queue's
// scsi.Transport, and it is the session's Link.
package iscsitarget

import (
	"context"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
)

// Options are the settings that are not in a configuration.
type Options struct {
	RDMA rdma.Mode
	// CRC makes software iWARP ask for MPA's checksum.
	CRC bool
	// PortalsFromFile lets the server start without the portals that cannot be opened.
	PortalsFromFile bool
	// NoImmediateData has all write data fetched over iSER, whatever a TPG says.
	NoImmediateData bool
}

// A Server serves one configuration at a time.
type Server struct {
	host    *session.Host
	options Options
	layout  atomic.Pointer[layout]
	// changing is held by Reload, so that Close finds its work done or not begun.
	changing sync.Mutex
	tsihs    atomic.Uint32
	// unverifiedInitiators get no unsolicited data over iSER. See addressConvention.
	unverifiedInitiators initiatorSet
}

// A layout is a configuration and the portals that serve it.
type layout struct {
	config  *config.Config
	targets map[string]*config.Target
	portals []*address
}

// Start returns once every portal is listening or, of a file's, at least one.
func Start(cfg *config.Config, host *session.Host, options Options) (*Server, error) {
	s := &Server{host: host, options: options}
	s.layout.Store(&layout{config: cfg})
	_, err := s.apply(cfg, options.PortalsFromFile)
	if unbound := s.Unbound(); len(unbound) > 0 && len(s.Addrs()) == 0 && !host.Inherited {
		err = unbound[0]
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Reload implements daemon.Server.
func (s *Server) Reload(cfg *config.Config) (released []<-chan struct{}, err error) {
	return s.apply(cfg, false)
}

func (s *Server) apply(cfg *config.Config, mayLackPortals bool) (released []<-chan struct{}, err error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if err := context.Cause(s.host.Context()); err != nil {
		return nil, err
	}
	next := &layout{config: cfg, targets: map[string]*config.Target{}}
	for _, target := range cfg.Targets {
		next.targets[target.Name] = target
	}
	if next.portals, err = s.rebind(cfg, mayLackPortals); err != nil {
		return nil, err
	}
	s.layout.Store(next)
	released = s.host.Readmit()
	// Only now are all ports known, which discovery reports.
	for _, a := range next.portals {
		s.serve(a)
	}
	return released, nil
}

// Addrs returns the addresses that the server listens on.
func (s *Server) Addrs() []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, a := range s.layout.Load().portals {
		if a.unbound == nil {
			addrs = append(addrs, netip.AddrPortFrom(a.addr.Addr(), a.port))
		}
	}
	return addrs
}

// Unbound implements daemon.Server.
func (s *Server) Unbound() (causes []error) {
	for _, a := range s.layout.Load().portals {
		if a.unbound != nil {
			causes = append(causes, a.unbound)
		}
	}
	return causes
}

// Ports implements daemon.Server. iSCSI has discovery in place of login lines.
func (*Server) Ports() []statetree.Port { return nil }

// Close implements daemon.Server.
func (s *Server) Close() {
	s.changing.Lock()
	defer s.changing.Unlock()
	s.host.Close()
}

func (s *Server) nextTSIH() uint16 { return uint16((s.tsihs.Add(1)-1)%math.MaxUint16 + 1) }
