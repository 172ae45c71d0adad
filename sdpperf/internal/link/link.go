// Package link makes TCP and SDP connections that can be used alike.
package link

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"time"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
)

// setupTime bounds the making of a connection, at either end.
const setupTime = 10 * time.Second

// A Transport carries a stream of bytes.
type Transport string

// The transports.
const (
	TCP Transport = "tcp"
	SDP Transport = "sdp"
)

// A Conn is a stream on either transport.
type Conn interface {
	net.Conn
	CloseWrite() error
	// Flush follows CloseWrite, and waits until the peer has acknowledged the whole stream.
	// It has no timeout. It fails if the connection ends with unacknowledged data.
	Flush() error
	// Abort closes at once, so that the peer sees a reset and not the end of the stream.
	Abort()
	// SetZcopyThreshold takes the values of [sdp.Config.ZcopyThreshold]. TCP ignores it.
	SetZcopyThreshold(bytes int)
	// ZeroCopied counts the bytes that RDMA Reads have moved, in both directions.
	ZeroCopied() int64
}

type sdpConn struct{ *sdp.Conn }

func (c sdpConn) ZeroCopied() int64 {
	stats := c.Stats()
	return stats.ZcopySent + stats.ZcopyReceived
}

// Options shape SDP connections.
type Options struct {
	RDMA rdma.Mode
	CRC  bool
	// TOS is for dialling; see [verbs.Config.TypeOfService].
	TOS            uint8
	ZcopyThreshold int
}

// A Path says what carries a connection.
type Path struct {
	Transport Transport `json:"transport"`
	Provider  string    `json:"provider,omitempty"`
	Device    string    `json:"device,omitempty"`
	CRC       bool      `json:"crc"`
}

// Carrier names what is under SDP.
func (p Path) Carrier() string {
	if p.Device == "" {
		return "software iWARP"
	}
	return p.Device + " (" + p.Provider + ")"
}

func (p Path) String() string {
	switch {
	case p.Transport == TCP:
		return "TCP"
	case p.Device != "":
		return "SDP on " + p.Carrier()
	case p.CRC:
		return "SDP on " + p.Carrier() + " with CRC"
	}
	return "SDP on " + p.Carrier() + " without CRC"
}

// A Target is somewhere to connect to.
type Target struct {
	Transport Transport
	Host      string
	Port      uint16
	Options
}

// Address returns the host and port.
func (t Target) Address() string { return net.JoinHostPort(t.Host, strconv.Itoa(int(t.Port))) }

// Dial tries each address of the host in turn.
func (t Target) Dial(ctx context.Context) (Conn, Path, error) {
	ips, err := Resolve(ctx, t.Host)
	if err != nil {
		return nil, Path{}, err
	}
	var first error
	for _, ip := range ips {
		conn, path, err := t.dial(ctx, netip.AddrPortFrom(ip, t.Port))
		if err == nil {
			return conn, path, nil
		}
		if first == nil {
			first = err
		}
	}
	return nil, Path{}, first
}

func (t Target) dial(ctx context.Context, addr netip.AddrPort) (Conn, Path, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, setupTime, errors.New("no answer within "+setupTime.String()))
	defer cancel()
	path := Path{Transport: t.Transport}
	if t.Transport == TCP {
		tcp, err := new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		if err != nil {
			return nil, path, err
		}
		return NewTCPConn(tcp.(*net.TCPConn)), path, nil
	}
	dial := func(ctx context.Context, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
		config.TypeOfService = t.TOS
		conn, err := rdma.Dial(ctx, t.RDMA, t.CRC, addr, config)
		if err == nil {
			info := conn.Info()
			path.Provider, path.Device, path.CRC = info.Provider, info.Device, info.CRC
		}
		return conn, err
	}
	conn, err := dialSDP(ctx, dial, addr, sdp.Config{ZcopyThreshold: t.ZcopyThreshold})
	if err != nil {
		return nil, path, err
	}
	return sdpConn{conn}, path, nil
}

// Resolve returns the addresses of a host, of which there is at least one.
func Resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip.Unmap()}, nil // a look-up would lose the zone
	}
	ctx, cancel := context.WithTimeout(ctx, setupTime)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	return ips, err
}
