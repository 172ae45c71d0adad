package iscsitarget

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/verbs"
)

// An address is listened on. A wildcard stands in for the configured addresses
// that it covers, which could not be bound beside it.
type address struct {
	addr   netip.AddrPort // as configured; the port may be 0
	iser   bool
	port   uint16         // as bound
	portal *portal.Portal // nil while it is closed
	stop   func()         // nil until it is served; returns once it is closed
	// An optional one that cannot be opened stays closed, with the cause, until a reload.
	optional bool
	unbound  error
}

// covers reports whether a listener on wide gets the connections for narrow.
func covers(wide, narrow netip.AddrPort) bool {
	addr := wide.Addr()
	return wide.Port() == narrow.Port() && (addr.WithZone("") == narrow.Addr().WithZone("") ||
		addr.IsUnspecified() && (addr.Is6() || narrow.Addr().Is4()))
}

func planPortals(cfg *config.Config) []*address {
	var portals []*address
	for _, target := range cfg.Targets {
		for _, tpg := range target.TPGs {
			for _, configured := range tpg.Portals {
				portals = addPortal(portals, &address{addr: configured.Addr, iser: configured.ISER})
			}
		}
	}
	return portals
}

func addPortal(portals []*address, added *address) []*address {
	for _, p := range portals {
		if covers(p.addr, added.addr) {
			p.iser = p.iser || added.iser
			return portals
		}
	}
	portals = slices.DeleteFunc(portals, func(p *address) bool {
		covered := covers(added.addr, p.addr)
		added.iser = added.iser || covered && p.iser
		return covered
	})
	return append(portals, added)
}

// boundPort returns the port on which a configured address is served, or 0 if it is not.
func (l *layout) boundPort(addr netip.AddrPort) uint16 {
	return l.portals[slices.IndexFunc(l.portals, func(a *address) bool { return covers(a.addr, addr) })].port
}

// rebind keeps the portals that cfg still has, closes the others and opens the
// new ones, whose ports those may have held. If that fails it goes back.
func (s *Server) rebind(cfg *config.Config, allOptional bool) ([]*address, error) {
	current, wanted := s.layout.Load(), planPortals(cfg)
	for _, a := range wanted {
		a.optional = allOptional || slices.ContainsFunc(current.portals, func(old *address) bool { return old.addr == a.addr && old.unbound != nil })
	}
	for _, old := range current.portals {
		if i := slices.IndexFunc(wanted, func(a *address) bool { return a.addr == old.addr && a.iser == old.iser }); i >= 0 && old.unbound == nil {
			wanted[i] = old
		} else {
			old.close()
		}
	}
	err := s.open(wanted, cfg)
	if err == nil {
		return wanted, nil
	}
	for _, a := range wanted {
		if !slices.Contains(current.portals, a) {
			a.close()
		}
	}
	err = errors.Join(err, s.open(current.portals, current.config))
	for _, a := range current.portals {
		s.serve(a)
	}
	return nil, err
}

// open binds those of the addresses that are closed.
func (s *Server) open(addresses []*address, cfg *config.Config) (err error) {
	for _, a := range addresses {
		if a.portal != nil || a.unbound != nil {
			continue
		}
		// At boot the network may come up after us. LIO binds regardless too.
		addr := netip.AddrPortFrom(a.addr.Addr(), cmp.Or(a.port, a.addr.Port()))
		settings := portal.Config{Addr: verbs.Addr{IP: addr}, PlainTCP: true, FreeBind: cfg.File != "", Log: s.host.Log, Report: s.host.Report}
		if settings.Listeners = &s.host.Listeners; a.iser {
			settings = settings.WithRDMA(s.options.RDMA, s.options.CRC)
		}
		if a.portal, err = portal.Open(settings); err != nil && a.optional && a.port == 0 {
			a.unbound = err
			continue
		} else if err != nil {
			return err
		}
		if a.port == 0 { // and no one reads it yet
			a.port = a.portal.Addr().IP.Port()
		}
	}
	return nil
}

// serve starts to answer on a, if it is open and does not yet.
func (s *Server) serve(a *address) {
	if a.portal == nil || a.stop != nil {
		return
	}
	ctx, cancel := context.WithCancel(s.host.Context())
	listener, closed := a.portal, make(chan struct{})
	a.stop = func() {
		cancel()
		<-closed
	}
	s.host.Go(func() {
		defer close(closed)
		listener.Serve(ctx, func(caller portal.Caller) {
			s.host.Admit(caller, func(c *session.Conn) session.Protocol {
				c.Local = netip.AddrPortFrom(c.Local.Addr(), a.addr.Port()) // as it was configured
				return &conn{Conn: c, server: s}
			})
		})
	})
}

func (a *address) close() {
	if a.stop != nil {
		a.stop()
	} else if a.portal != nil {
		a.portal.Close()
	}
	a.portal, a.stop = nil, nil
}
