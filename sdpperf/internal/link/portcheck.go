package link

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
)

// On RoCE and InfiniBand, RDMA ports are separate from TCP ports. A port check is one exchange on
// the TCP port that ties the two together. The client learns that the owner of the TCP port also
// owns the RDMA port. The server learns that its firewall admits the client's address.
//
// The request is portCheckKey. The reply is portCheckReply and, if the server
// listens on adapters at the connection's local address, that address. The server then closes.
const (
	portCheckKey   = "SDP Port Request" // as long as mpaKey
	portCheckReply = "SDP Port Reply "
	// portCheckTimeout bounds the exchange, which a plain server may never answer.
	portCheckTimeout = 2 * time.Second
	// portCheckLifetime is how long after a port check the server admits the client's address on adapters.
	portCheckLifetime = 2 * setupTime
	// portCheckRequired is the private data of a rejection.
	portCheckRequired = "SDP1 a port check over TCP must come first"
)

// checkPort reports whether the listener on the TCP port of server also owns its RDMA port.
func checkPort(ctx context.Context, server netip.AddrPort) (ownsAdapterPort bool, err error) {
	const maxReplyLength = 128
	ctx, cancel := context.WithTimeout(ctx, portCheckTimeout)
	defer cancel()
	tcp, err := new(net.Dialer).DialContext(ctx, "tcp", server.String())
	if err != nil {
		return false, fmt.Errorf("the port check failed: %w", err)
	}
	defer tcp.Close()
	defer context.AfterFunc(ctx, func() { _ = tcp.SetDeadline(time.Now()) })()
	var reply []byte
	if _, err = io.WriteString(tcp, portCheckKey); err == nil {
		reply, err = io.ReadAll(io.LimitReader(tcp, maxReplyLength))
	}
	address, valid := bytes.CutPrefix(reply, []byte(portCheckReply))
	if err != nil || !valid {
		return false, fmt.Errorf("the server on TCP port %d did not confirm the offer of SDP", server.Port())
	}
	// Behind address translation the server has another address, and the RDMA port at this one is not its own.
	return string(address) == normalizeAddrPort(server).String(), nil
}

// dialSDP makes a port check and dials again if the server requires that.
func dialSDP(ctx context.Context, dial sdp.Dialer, server netip.AddrPort, config sdp.Config) (*sdp.Conn, error) {
	conn, err := sdp.Dial(ctx, dial, server, config)
	if rejected, ok := errors.AsType[*verbs.RejectedError](err); !ok || !bytes.HasPrefix(rejected.PrivateData, []byte(portCheckRequired)) {
		return conn, err
	}
	switch ownsAdapterPort, checkErr := checkPort(ctx, server); {
	case checkErr != nil:
		return nil, fmt.Errorf("%w; %w", err, checkErr)
	case !ownsAdapterPort:
		return nil, fmt.Errorf("%w; the server on TCP port %d does not own that RDMA port", err, server.Port())
	}
	return sdp.Dial(ctx, dial, server, config)
}

func normalizeAddrPort(address netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(address.Addr().Unmap().WithZone(""), address.Port())
}

// answerPortCheck takes a connection whose input holds portCheckKey, and closes it.
func (l *SharedListener) answerPortCheck(tcp *net.TCPConn) {
	defer tcp.Close()
	_, _ = io.CopyN(io.Discard, tcp, int64(len(portCheckKey))) // unread input would make Close reset the connection
	reply, local := portCheckReply, normalizeAddrPort(tcp.LocalAddr().(*net.TCPAddr).AddrPort())
	if slices.ContainsFunc(l.adapters, func(a *adapterListener) bool { return a.listensOn(local.Addr()) }) {
		l.checked.add(tcp.RemoteAddr().(*net.TCPAddr).AddrPort())
		reply += local.String()
	}
	_, _ = io.WriteString(tcp, reply) // the client detects a failure
}

// checkedClients holds the IP addresses that made a port check within portCheckLifetime.
type checkedClients struct {
	mu        sync.Mutex
	expiry    map[netip.Addr]time.Time
	nextSweep time.Time
}

func (c *checkedClients) add(client netip.AddrPort) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if c.expiry == nil {
		c.expiry = map[netip.Addr]time.Time{}
	}
	if now.After(c.nextSweep) {
		maps.DeleteFunc(c.expiry, func(_ netip.Addr, expiry time.Time) bool { return now.After(expiry) })
		c.nextSweep = now.Add(portCheckLifetime)
	}
	c.expiry[normalizeAddrPort(client).Addr()] = now.Add(portCheckLifetime)
}

func (c *checkedClients) contains(client netip.AddrPort) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Before(c.expiry[normalizeAddrPort(client).Addr()])
}

// An adapterListener is a [SharedListener]'s RDMA port for one address family.
type adapterListener struct {
	verbs.Listener
	// checked, unless it is nil, holds the only clients that are admitted.
	checked *checkedClients
	closed  atomic.Bool
}

func (a *adapterListener) listensOn(ip netip.Addr) bool {
	return !a.closed.Load() && a.Addr().IP.Addr().Unmap().Is4() == ip.Is4()
}

func (a *adapterListener) Next() (verbs.Request, error) {
	for {
		request, err := a.Listener.Next()
		if err != nil { // the port is released
			a.closed.Store(true)
			return nil, err
		}
		if a.checked == nil || a.checked.contains(request.Peer().Remote.IP) {
			return request, nil
		}
		_ = request.Reject([]byte(portCheckRequired)) // fails only if the client has gone
	}
}

func (a *adapterListener) Close() error {
	a.closed.Store(true)
	return a.Listener.Close()
}
