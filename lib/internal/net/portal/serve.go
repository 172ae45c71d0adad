package portal

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/net/sockdiag"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const (
	acceptRetry      = 100 * time.Millisecond
	relistenInterval = 2 * time.Second
	// mpaStart begins an iWARP request. An iSCSI Login Request begins with 0x43.
	mpaStart = 'M'
)

// A Caller is a peer that has connected and said nothing yet. Call Identify, once.
type Caller struct {
	// Local and Remote are zero on native InfiniBand.
	Local, Remote netip.AddrPort
	config        *Config
	tcp           *net.TCPConn
	request       verbs.Request
}

// RDMACaller is the caller behind an adapter's request.
func RDMACaller(request verbs.Request) Caller {
	peer := request.Peer()
	return Caller{Local: plain(peer.Local.IP), Remote: plain(peer.Remote.IP), request: request}
}

func plain(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// Ends returns Local and Remote or, on native InfiniBand, the GIDs with port 0.
func (c Caller) Ends() (local, remote netip.AddrPort) {
	if c.Remote.IsValid() {
		return c.Local, c.Remote
	}
	peer := c.request.Peer()
	return netip.AddrPortFrom(netip.AddrFrom16(peer.GID), 0), netip.AddrPortFrom(netip.AddrFrom16(peer.Remote.IB.GID), 0)
}

// LookUpUID returns the local user who owns the caller's socket. Call it before Identify.
func (c Caller) LookUpUID() (uint32, error) {
	if c.tcp == nil {
		return 0, errors.New("a connection through an RDMA adapter has no socket")
	}
	return sockdiag.LookUpPeerUID(c.tcp)
}

// Refuse sends the caller away, in place of Identify.
func (c Caller) Refuse() {
	if c.request != nil {
		_ = c.request.Reject(nil) // it may have left already
	} else {
		_ = c.tcp.Close()
	}
}

// Serve hands take every caller until ctx ends, and then closes the portal.
// take must not block.
func (p *Portal) Serve(ctx context.Context, take func(Caller)) {
	var listeners sync.WaitGroup
	for _, a := range p.adapters {
		listeners.Go(func() { p.serveAdapters(ctx, a, take) })
	}
	if p.tcp != nil {
		listeners.Go(func() { p.serveTCP(take) })
		<-ctx.Done()
		_ = p.tcp.Close()
	}
	listeners.Wait()
}

func (p *Portal) serveTCP(take func(Caller)) {
	for {
		tcp, err := p.tcp.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // paused or, as a rule, out of descriptors
			if !errors.Is(err, os.ErrDeadlineExceeded) {
				p.config.Report(p.bound.String(), "accept", err)
			}
			time.Sleep(acceptRetry)
			continue
		}
		if p.config.KeepAlive.Enable {
			_ = tcp.SetKeepAliveConfig(p.config.KeepAlive) // fails only if the peer has left
		}
		local, remote := tcp.LocalAddr().(*net.TCPAddr).AddrPort(), tcp.RemoteAddr().(*net.TCPAddr).AddrPort()
		take(Caller{Local: plain(local), Remote: plain(remote), config: &p.config, tcp: tcp})
	}
}

// serveAdapters listens again whenever it has no listener: adapters and
// addresses come and go.
func (p *Portal) serveAdapters(ctx context.Context, a adapterListener, take func(Caller)) {
	log := p.config.Log.With("address", a.addr.String())
	listener, lastProblem := a.listener, ""
	for {
		if listener != nil {
			if err := serveUntilFailure(ctx, listener, take); ctx.Err() == nil {
				log.Warn("an RDMA listener ended; it will be opened again when it can be", "cause", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(relistenInterval):
		}
		var err error
		if listener, err = a.provider.Listen(a.addr); err == nil {
			log.Info("listening on RDMA adapters")
			lastProblem = ""
			continue
		}
		listener = nil
		if !errors.Is(err, verbs.ErrNoDevice) && err.Error() != lastProblem {
			log.Warn("cannot listen on RDMA adapters", "cause", err)
		}
		lastProblem = err.Error()
	}
}

func serveUntilFailure(ctx context.Context, listener verbs.Listener, take func(Caller)) error {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		request, err := listener.Next()
		if err != nil {
			return err
		}
		take(RDMACaller(request))
	}
}

// TCP takes the place of Identify on a portal that answers only plain TCP. It
// does not wait for the peer to speak.
func (c Caller) TCP() *net.TCPConn { return c.tcp }

// Identify tells plain TCP from software iWARP by the first byte. It returns
// the socket of a plain peer, or else the request of an RDMA one. A peer that
// leaves without a word gives io.EOF.
func (c Caller) Identify(ctx context.Context) (*net.TCPConn, verbs.Request, error) {
	if c.request != nil {
		return nil, c.request, nil
	}
	first, err := peek(ctx, c.tcp)
	switch {
	case err != nil:
	case first != mpaStart && c.config.PlainTCP:
		return c.tcp, nil, nil
	case c.config.Software:
		request, err := iwarp.Provider{CRC: c.config.CRC}.Handshake(ctx, c.tcp)
		return nil, request, err
	default:
		err = errors.New(`the peer speaks iWARP, but --rdma turns software iWARP off or the portal does not have "iser": true`)
	}
	_ = c.tcp.Close()
	return nil, nil, err
}

func peek(ctx context.Context, tcp *net.TCPConn) (byte, error) {
	raw, err := tcp.SyscallConn()
	if err != nil {
		return 0, err
	}
	stop := context.AfterFunc(ctx, func() { _ = tcp.Close() })
	var first [1]byte
	var n int
	waitErr := raw.Read(func(fd uintptr) bool {
		n, _, err = unix.Recvfrom(int(fd), first[:], unix.MSG_PEEK)
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case !stop():
		return 0, context.Cause(ctx)
	case waitErr != nil:
		return 0, waitErr
	case err == nil && n == 0:
		return 0, io.EOF
	}
	return first[0], err
}
