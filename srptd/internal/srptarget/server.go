// Package srptarget is srptd's SRP target.
//
// Each channel is a connection of package session. This package adds the login,
// the credits, the information units and discovery.
package srptarget

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/verbs"
)

// Options are the settings that are not in a configuration.
type Options struct {
	RDMA rdma.Mode
	// CRC makes software iWARP ask for MPA's checksum.
	CRC bool
	// Sim names nodes of ibsim, which stand in for InfiniBand ports.
	Sim []string
}

// A Server serves one configuration at a time.
type Server struct {
	config  atomic.Pointer[config.Config]
	host    *session.Host
	portals []*portal.Portal
	// serviceID is what native InfiniBand logins ask for, or 0 if they cannot.
	serviceID uint64
	discovery *discovery

	mu    sync.Mutex
	ports []statetree.Port
}

// ibServices is the only range of service IDs, beside those of IP, that Linux
// lets a program listen on (RDMA_PS_IB). A port number goes in its low 16 bits.
const ibServices = 0x013f_0000

// Start returns once every address is listened on, or waits for an adapter.
func Start(cfg *config.Config, host *session.Host, options Options) (*Server, error) {
	s := &Server{host: host}
	s.config.Store(cfg)
	s.discovery = s.newDiscovery()
	if err := s.open(options); err != nil {
		s.discovery.close()
		for _, p := range s.portals {
			p.Close()
		}
		return nil, err
	}
	s.findPorts()
	s.host.Go(s.watchPorts)
	for _, p := range s.portals {
		s.host.Go(func() { p.Serve(host.Context(), s.admit) })
	}
	return s, nil
}

func (s *Server) open(options Options) error {
	adaptersOnly := len(s.config.Load().Listen) == 0
	addrs := s.config.Load().Listen
	if adaptersOnly {
		if options.RDMA == rdma.IWARP {
			return errors.New("--rdma iwarp needs --listen: SRP has no authentication, so a configuration file opens only the adapter ports that it names")
		}
		addrs = []netip.AddrPort{netip.AddrPortFrom(netip.IPv6Unspecified(), config.SRPT.DefaultPort())}
	}
	for _, addr := range addrs {
		settings := portal.Config{Addr: verbs.Addr{IP: addr}, Log: s.host.Log, Report: s.host.Report}.WithRDMA(options.RDMA, options.CRC)
		settings.Software = settings.Software && !adaptersOnly
		settings.Listeners = &s.host.Listeners
		timeouts := s.host.Timeouts
		settings.KeepAlive = net.KeepAliveConfig{Enable: true, Idle: timeouts.Ping, Interval: timeouts.Answer / 3, Count: 3}
		p, err := portal.Open(settings)
		if err != nil {
			return err
		}
		s.portals = append(s.portals, p)
		if addr.Addr().IsUnspecified() && p.Adapters() && s.serviceID == 0 {
			s.openInfiniBand(p.Addr().IP.Port())
		}
	}
	if len(options.Sim) > 0 && s.serviceID == 0 {
		s.serviceID = ibServices | uint64(config.SRPT.DefaultPort())
	}
	return s.discovery.attach(options.Sim)
}

// openInfiniBand may fail on a machine that has no use for it, or in a network
// namespace, so that is no reason to stop.
func (s *Server) openInfiniBand(port uint16) {
	addr := verbs.Addr{IB: verbs.IBAddr{ServiceID: ibServices | uint64(port)}}
	p, err := portal.Open(portal.Config{Addr: addr, Adapters: true, Log: s.host.Log, Report: s.host.Report})
	if err != nil {
		s.host.Log.Warn("native InfiniBand logins are not served", "cause", err)
		return
	}
	s.portals, s.serviceID = append(s.portals, p), addr.IB.ServiceID
}

func (s *Server) admit(caller portal.Caller) {
	s.host.Admit(caller, func(conn *session.Conn) session.Protocol { return &channel{conn: conn, server: s} })
}

// Reload implements daemon.Server. The addresses come from the command line, so they stay.
func (s *Server) Reload(cfg *config.Config) (released []<-chan struct{}, err error) {
	if err := context.Cause(s.host.Context()); err != nil {
		return nil, err
	}
	s.config.Store(cfg)
	return s.host.Readmit(), nil
}

// Addrs returns the IP addresses that the server listens on.
func (s *Server) Addrs() []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, p := range s.portals {
		if addr := p.Addr().IP; addr.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Unbound implements daemon.Server. The addresses come from the command line, so all must open.
func (*Server) Unbound() []error { return nil }

// Ports returns the ways in, each with its login line.
func (s *Server) Ports() []statetree.Port {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.ports)
}

// Close implements daemon.Server.
func (s *Server) Close() { s.host.Close() }
