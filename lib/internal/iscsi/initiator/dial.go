package initiator

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/net/rdma"
	"rdmastor/pdu/iscsi"
)

const (
	// MaxDepth is the most commands that a session keeps in flight.
	MaxDepth = 1024

	defaultTimeout = 30 * time.Second
	maxRedirects   = 8
	// What Linux offers.
	maxBurst   = 16776192
	firstBurst = 256 << 10
	tcpSegment = 256 << 10
)

// Options shape a session. Only InitiatorName is required.
type Options struct {
	InitiatorName string
	// ISID, unless it is zero, names the session, which replaces any of that name.
	ISID [6]byte
	// CHAP holds the credentials, if any.
	CHAP chap.Config
	// Timeout bounds connecting, login, logout, and each command with its retries.
	Timeout time.Duration
	// ConnectTimeout, unless it is 0, replaces Timeout for connecting.
	ConnectTimeout time.Duration
	// Device, unless it is empty, is the network interface that TCP must use.
	Device string
	// SourceAddress, unless it is zero, is the local address that TCP must use.
	SourceAddress netip.Addr
	// HeaderDigest and DataDigest require CRC32C digests over TCP.
	HeaderDigest, DataDigest bool
	// Depth is how many commands may be in flight, from 1 to MaxDepth.
	Depth int
	// RDMA and CRC are as for [rdma.Dial].
	RDMA rdma.Mode
	CRC  bool
	// TOS is the type of service of an iSER connection.
	TOS uint8
}

// Dial logs in to u's target, following redirections.
func Dial(u URL, options Options) (*Session, error) {
	return establish(u, options, func(s *Session) error {
		if u.ISER {
			_, _ = (&Disk{Session: s, LUN: u.LUN}).inquire() // Any answer will do.
		}
		return s.err
	})
}

// establish logs in and runs first, which must be harmless to repeat.
//
// tgt's iSER enters the full feature phase only when it sees its last login
// response leave. On siw a quick request can overtake that, and tgt hangs up.
// Nothing on the wire says when it is safe, so pause, and longer if need be.
func establish(u URL, options Options, first func(*Session) error) (s *Session, err error) {
	pauses := []time.Duration{0}
	if u.ISER {
		pauses = []time.Duration{5 * time.Millisecond, 100 * time.Millisecond, time.Second}
	}
	for _, pause := range pauses {
		if s, err = loginAt(u, options); err != nil {
			return nil, err
		}
		time.Sleep(pause)
		if err = first(s); err == nil {
			return s, nil
		}
		s.Close()
		if !errors.Is(err, ErrLost) {
			break
		}
	}
	return nil, err
}

// loginAt opens a discovery session if u has no target.
func loginAt(u URL, options Options) (*Session, error) {
	options.Timeout = cmp.Or(options.Timeout, defaultTimeout)
	options.Depth = min(max(options.Depth, 1), MaxDepth)
	options.RDMA = cmp.Or(options.RDMA, rdma.Auto)
	config := LoginConfig{InitiatorName: options.InitiatorName, TargetName: u.Target, Wishes: wishes(u.ISER), CHAP: options.CHAP}
	if options.HeaderDigest && !u.ISER {
		config.Wishes.HeaderDigest = negotiate.DigestCRC32C
	}
	if options.DataDigest && !u.ISER {
		config.Wishes.DataDigest = negotiate.DigestCRC32C
	}
	// An ISID of the random type (RFC 7143 section 11.12.5): with a fixed one,
	// a second process would replace the session of the first.
	config.ISID[0] = 0x80
	rand.Read(config.ISID[1:])
	config.ISID = cmp.Or(options.ISID, config.ISID)

	for range maxRedirects + 1 {
		s := newSession(u.Portal, options)
		if err := s.connect(u.ISER); err != nil {
			return nil, fmt.Errorf("%w to %v: %w", ErrConnect, u.Portal, err)
		}
		err := s.login(config)
		if err == nil {
			return s, nil
		}
		s.Close()
		refused, ok := errors.AsType[*LoginError](err)
		if !ok || !refused.Status.Redirect() {
			return nil, fmt.Errorf("%w at %v as %s: %w", ErrLogin, u.Portal, options.InitiatorName, err)
		}
		u.Portal = refused.MovedTo
	}
	return nil, fmt.Errorf("%w: redirected more than %d times, last to %v", ErrLogin, maxRedirects, u.Portal)
}

func wishes(iser bool) negotiate.Params {
	p := negotiate.Defaults()
	p.DefaultTime2Retain = 0
	p.MaxBurstLength, p.FirstBurstLength = maxBurst, firstBurst
	if iser {
		// Linux and RFC 7145 place a write's address differently once some of its
		// data is unsolicited. So there is no unsolicited Data-Out, and see
		// Session.immediateLength.
		p.RDMAExtensions, p.InitialR2T = true, true
		p.TaggedBufferDeclared, p.TaggedBufferForSolicitedDataOnly = true, false
		p.InitiatorRecvDataSegmentLength, p.TargetRecvDataSegmentLength = iserSegment, iserSegment
		p.MaxRecvDataSegmentLength, p.MaxXmitDataSegmentLength = iserSegment, iserSegment
		return p
	}
	p.InitialR2T = false
	p.MaxRecvDataSegmentLength, p.MaxXmitDataSegmentLength = tcpSegment, iscsi.MaxDataLength
	return p
}

// connect tries each of the portal's addresses, and reports the first failure.
func (s *Session) connect(iser bool) error {
	timeout := cmp.Or(s.options.ConnectTimeout, s.options.Timeout)
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	addresses, err := resolve(ctx, s.portal.Host)
	for i, address := range addresses {
		failure := s.connectTo(ctx, netip.AddrPortFrom(address.Unmap(), s.portal.Port), iser, len(addresses)-i)
		if failure == nil {
			return nil
		}
		err = cmp.Or(err, failure)
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		if iser {
			return fmt.Errorf("%w after %v: %w", ErrTimeout, timeout, err)
		}
		return fmt.Errorf("%w after %v", ErrTimeout, timeout)
	}
	return err
}

func resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address}, nil // The resolver would drop a zone.
	}
	return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
}

// connectTo takes one of so many shares of the time that is left.
func (s *Session) connectTo(ctx context.Context, address netip.AddrPort, iser bool, shares int) (err error) {
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(shares))
	defer cancel()
	if iser {
		s.transport, err = dialISER(ctx, address, s)
	} else {
		s.transport, err = dialTCP(ctx, address, s)
	}
	return err
}

func (s *Session) login(config LoginConfig) error {
	login := NewLogin(config)
	deadline := s.readClock().Add(s.options.Timeout)
	for done := false; !done; {
		response, err := s.exchange(login.Request(&s.header), iscsi.OpLoginResponse, deadline)
		if err != nil {
			return err
		}
		if done, err = login.Response(&response.header, response.data); err != nil {
			return err
		}
		if !done && len(s.early) > 0 {
			return protocolError("it sent an unexpected %v", s.early[0].header.Opcode())
		}
	}
	s.state, s.loggedIn = login.Result(), true
	if t, ok := s.transport.(*tcpTransport); ok {
		t.conn.HeaderDigest, t.conn.DataDigest = s.options.HeaderDigest, s.options.DataDigest
	}
	for _, pdu := range s.early {
		if err := s.handle(&pdu.header, pdu.data); err != nil {
			return err
		}
	}
	s.early = nil
	return nil
}
