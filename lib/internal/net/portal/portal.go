// Package portal listens on one address for a target: on TCP, by software iWARP
// on the same port, and on RDMA adapters. A connection's first bytes tell iWARP
// from plain TCP. The target gets each as a [Caller], and passes it to package session.
package portal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"rdmastor/internal/net/rdma"
	"rdmastor/verbs"
)

// Config says what a portal answers.
type Config struct {
	// Addr may have port 0. An InfiniBand address is for adapters alone.
	Addr verbs.Addr
	// PlainTCP admits peers that do not speak iWARP.
	PlainTCP bool
	// Software and Adapters admit RDMA peers; CRC is for the former.
	Software, Adapters, CRC bool
	// NeedAdapters makes it an error if adapters cannot be listened on at once.
	NeedAdapters bool
	// FreeBind lets the address be one that no interface has yet.
	FreeBind bool
	// KeepAlive, if enabled, replaces Go's defaults for TCP's own probes.
	KeepAlive net.KeepAliveConfig
	// Listeners, if set, lets the TCP listener outlast the program.
	Listeners *Listeners

	Log *slog.Logger
	// Report is told why a caller could not be accepted.
	Report func(peer, stage string, cause error)
}

// WithRDMA returns c with the RDMA peers that --rdma and --crc admit.
func (c Config) WithRDMA(mode rdma.Mode, crc bool) Config {
	c.Software, c.CRC = mode == rdma.Auto || mode == rdma.IWARP, crc
	c.NeedAdapters = mode == rdma.Verbs
	// Linux would take a loopback address for every adapter.
	c.Adapters = c.NeedAdapters || mode == rdma.Auto && !c.Addr.IP.Addr().IsLoopback()
	return c
}

// A Portal is bound from Open on, and answers during Serve.
type Portal struct {
	config Config
	bound  verbs.Addr

	tcp      *net.TCPListener
	adapters []adapterListener
}

type adapterListener struct {
	provider verbs.Provider
	addr     verbs.Addr
	listener verbs.Listener // nil while no adapter has the address
}

// Open binds the address. Linux's siw takes the TCP port of an RDMA listener
// for itself, so whichever is needed more binds first.
func Open(config Config) (*Portal, error) {
	p := &Portal{config: config, bound: config.Addr}
	var err error
	if needsTCP := config.PlainTCP || config.Software; !needsTCP {
		err = p.openAdapters()
	} else if config.NeedAdapters && config.Addr.IP.Port() != 0 {
		if err = p.openAdapters(); err == nil {
			err = p.openTCP()
		}
		if p.Adapters() && errors.Is(err, unix.EADDRINUSE) {
			config.Log.Warn("the TCP port is taken, by siw or another program, so only RDMA adapters are served there",
				"address", p.bound.String())
			err = nil
		}
	} else if err = p.openTCP(); err == nil && config.Adapters {
		err = p.openAdapters()
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Addr returns the address that is bound.
func (p *Portal) Addr() verbs.Addr { return p.bound }

// Software reports whether software iWARP is answered.
func (p *Portal) Software() bool { return p.config.Software }

// Adapters reports whether RDMA adapters are, as soon as there are any.
func (p *Portal) Adapters() bool { return len(p.adapters) > 0 }

// Close frees a portal that will not be served.
func (p *Portal) Close() {
	if p.tcp != nil {
		_ = p.tcp.Close()
	}
	for _, a := range p.adapters {
		if a.listener != nil {
			_ = a.listener.Close()
		}
	}
}

// openAdapters makes the IPv6 wildcard cover IPv4 too, as it does on TCP.
func (p *Portal) openAdapters() error {
	if p.bound.IP.Addr() != netip.IPv6Unspecified() {
		return p.listenForAdapters(p.bound)
	}
	if err := p.listenForAdapters(verbs.Addr{IP: netip.AddrPortFrom(netip.IPv4Unspecified(), p.bound.IP.Port())}); err != nil || !p.Adapters() {
		return err
	}
	if err := p.listenForAdapters(p.bound); err != nil {
		p.config.Log.Warn("RDMA adapters are served over IPv4 only", "cause", err)
	}
	return nil
}

func (p *Portal) listenForAdapters(addr verbs.Addr) error {
	err := rdma.ErrNotBuiltIn
	provider, builtIn := rdma.Adapter(p.config.Log)
	if builtIn {
		var listener verbs.Listener
		if listener, err = provider.Listen(addr); err == nil {
			if addr.IP.IsValid() {
				port := listener.Addr().IP.Port()
				addr.IP, p.bound.IP = netip.AddrPortFrom(addr.IP.Addr(), port), netip.AddrPortFrom(p.bound.IP.Addr(), port)
			}
			p.adapters = append(p.adapters, adapterListener{provider, addr, listener})
			return nil
		}
	}
	log := p.config.Log.With("address", addr.String())
	absent := errors.Is(err, verbs.ErrNoDevice)
	switch {
	case p.config.NeedAdapters, p.tcp == nil && !absent:
		return fmt.Errorf("cannot listen for RDMA adapters on %v: %w", addr, err)
	case !p.bound.IP.IsValid(): // the portal for IP has said so
	case p.tcp == nil:
		log.Warn("waiting for an RDMA adapter", "cause", err)
	case errors.Is(err, unix.EADDRINUSE):
		log.Warn("dropped the listener for RDMA adapters and kept the one on TCP: " +
			"kernel siw or another RDMA program wants the same port; --rdma verbs prefers adapters")
		return nil
	case absent, errors.Is(err, rdma.ErrNotBuiltIn):
		log.Info("serving RDMA by software iWARP only", "cause", err)
	default:
		log.Warn("serving RDMA by software iWARP only", "cause", err)
	}
	if builtIn {
		p.adapters = append(p.adapters, adapterListener{provider: provider, addr: addr})
	}
	return nil
}

func (p *Portal) openTCP() (err error) {
	if p.tcp, err = p.config.Listeners.listen(p.bound.IP, p.bindTCP); err != nil {
		return fmt.Errorf("cannot open the portal: %w", err)
	}
	p.bound.IP = netip.AddrPortFrom(p.bound.IP.Addr(), p.tcp.Addr().(*net.TCPAddr).AddrPort().Port())
	return nil
}

func (p *Portal) bindTCP() (*net.TCPListener, error) {
	addr, network := p.bound.IP, "tcp"
	if addr.Addr().Is4() {
		network = "tcp4"
	}
	// Multipath TCP, Go's default, has no records, which MPA's CRC needs for siw.
	var listen net.ListenConfig
	listen.SetMultipathTCP(false)
	listener, err := listen.Listen(context.Background(), network, addr.String())
	if errors.Is(err, unix.EADDRNOTAVAIL) && p.config.FreeBind {
		p.config.Log.Warn("no interface has this portal's address; it will be served when one does", "address", addr.String())
		listen.Control = bindFreely
		listener, err = listen.Listen(context.Background(), network, addr.String())
	}
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

func bindFreely(_, _ string, socket syscall.RawConn) error {
	var err error
	controlErr := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
	return errors.Join(controlErr, err)
}
