package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const (
	// mpaKey begins an iWARP request (RFC 5044 section 7.1.1).
	mpaKey = "MPA ID Req Frame"
	// silence is how long a client may say nothing before it counts as plain TCP, whose server may speak first.
	silence = 200 * time.Millisecond
	// maxArrivals bounds the TCP connections that have been accepted and not yet handed over.
	maxArrivals = 256
	// retryPause follows a failed accept, as when out of descriptors.
	retryPause = 50 * time.Millisecond
)

// SharedConfig describes a port that SDP shares with some other program's protocol.
type SharedConfig struct {
	ListenConfig
	// V6Only and ReusePort are the options of the TCP listener.
	V6Only, ReusePort bool
	// OnTCP and OnSDP own the connection that they are given. They may block until Close begins.
	OnTCP func(*net.TCPConn)
	OnSDP func(Conn, Path)
}

// A SharedListener differs from a [Listener] in assuming nothing of what plain TCP clients say, and when.
type SharedListener struct {
	config     SharedConfig
	tcp        *net.TCPListener
	offers     byte
	locator    *net.UDPConn // nil if its port was taken
	adapters   []*adapterListener
	checked    checkedClients
	requests   *requestQueue
	streams    *sdp.Listener
	sdpStopped atomic.Bool
	stop       context.CancelFunc
	workers    sync.WaitGroup
}

// Share takes over tcp, which listens at config.Addr, and adds SDP. On an error it closes tcp.
func Share(tcp *net.TCPListener, config SharedConfig) (*SharedListener, error) {
	adapters, err := config.listenOnAdapters()
	// A member of an SO_REUSEPORT group must answer the port checks that another member's offer causes.
	if err != nil && (!config.ReusePort || !config.TCP) {
		_ = tcp.Close()
		return nil, err
	}
	return startSharedListener(tcp, config, adapters), nil
}

func startSharedListener(tcp *net.TCPListener, config SharedConfig, adapters []verbs.Listener) *SharedListener {
	ctx, stop := context.WithCancel(context.Background())
	l := &SharedListener{config: config, tcp: tcp, stop: stop, requests: newRequestQueue(verbs.Addr{IP: config.Addr})}
	if config.RDMA != rdma.Verbs {
		l.offers |= offersSoftware
	}
	sources := []verbs.Listener{l.requests}
	for _, adapter := range adapters {
		source := &adapterListener{Listener: adapter}
		if config.TCP {
			source.checked = &l.checked
		}
		l.offers |= offersAdapters
		l.adapters, sources = append(l.adapters, source), append(sources, source)
	}
	l.streams = sdp.Listen(sdp.Config{ZcopyThreshold: config.ZcopyThreshold, OnDrop: l.logDrop}, sources...)
	l.workers.Go(l.acceptSDP)
	l.workers.Go(func() { l.acceptTCP(ctx) })
	var err error
	if l.locator, err = config.openLocator(); err != nil {
		config.Log.Warn("clients with the rule both will use TCP, since they cannot ask for SDP", "address", config.Addr.String(), "cause", err)
	} else {
		l.workers.Go(func() { answerLocator(l.locator, config.Addr.Port(), l.offers) })
	}
	return l
}

func (c SharedConfig) dualStack() bool { return c.Addr.Addr() == netip.IPv6Unspecified() && !c.V6Only }

func (c SharedConfig) listenOnAdapters() (listeners []verbs.Listener, err error) {
	provider, builtIn := rdma.Adapter(c.Log)
	switch {
	case c.RDMA == rdma.IWARP:
	case !builtIn:
		err = rdma.ErrNotBuiltIn
	case c.Addr.Addr().IsLoopback():
		err = errors.New("--rdma verbs cannot listen on loopback")
	default:
		addrs := []netip.AddrPort{c.Addr}
		if c.dualStack() {
			addrs = []netip.AddrPort{netip.AddrPortFrom(netip.IPv4Unspecified(), c.Addr.Port()), c.Addr}
		}
		for _, addr := range addrs {
			var listener verbs.Listener
			if listener, err = provider.Listen(verbs.Addr{IP: addr}); err != nil {
				break
			}
			listeners = append(listeners, listener)
		}
	}
	if len(listeners) == 0 && c.RDMA == rdma.Verbs {
		return nil, fmt.Errorf("cannot listen for RDMA adapters: %w", err)
	}
	return listeners, nil
}

func (c SharedConfig) openLocator() (*net.UDPConn, error) {
	network, level, option := "udp6", unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO
	if c.Addr.Addr().Is4() {
		network, level, option = "udp4", unix.IPPROTO_IP, unix.IP_PKTINFO
	} else if c.dualStack() {
		network = "udp"
	}
	listen := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) {
			if err = unix.SetsockoptInt(int(fd), level, option, 1); err == nil && c.ReusePort {
				err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
			}
		})
		return errors.Join(controlErr, err)
	}}
	udp, err := listen.ListenPacket(context.Background(), network, locatorAddr(c.Addr).String())
	if err != nil {
		return nil, err
	}
	return udp.(*net.UDPConn), nil
}

// String says what is answered.
func (l *SharedListener) String() string {
	providers := map[byte]string{offersSoftware: "software iWARP", offersAdapters: "adapters", offersSoftware | offersAdapters: "adapters and software iWARP"}
	if l.offers == 0 {
		return "TCP"
	}
	if l.config.TCP {
		return "TCP, and SDP on " + providers[l.offers]
	}
	return "SDP on " + providers[l.offers]
}

// StopSDP leaves only plain TCP, and the connections that were handed over. It returns false if it was called before.
func (l *SharedListener) StopSDP() bool {
	if l.sdpStopped.Swap(true) {
		return false
	}
	if l.locator != nil {
		_ = l.locator.Close()
	}
	_ = l.streams.Close()
	return true
}

// Close frees the ports, and leaves the connections that were handed over.
func (l *SharedListener) Close() {
	l.stop()
	_ = l.tcp.Close()
	l.StopSDP()
	l.workers.Wait()
}

func (l *SharedListener) logDrop(peer string, cause error) { LogDrop(l.config.Log, peer, cause) }

func (l *SharedListener) acceptSDP() {
	for {
		accepted, err := l.streams.Accept()
		if err != nil { // closed: l.requests cannot fail
			return
		}
		conn := accepted.(*sdp.Conn)
		l.config.OnSDP(sdpConn{conn}, Path{SDP, conn.Provider(), conn.Device(), conn.CRC()})
	}
}

func (l *SharedListener) acceptTCP(ctx context.Context) {
	places := make(chan struct{}, maxArrivals)
	for ctx.Err() == nil {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			if ctx.Err() == nil {
				l.logDrop(l.config.Addr.String(), err)
				time.Sleep(retryPause)
			}
			continue
		}
		places <- struct{}{}
		l.workers.Go(func() {
			l.handOver(ctx, tcp)
			<-places
		})
	}
}

func (l *SharedListener) handOver(ctx context.Context, tcp *net.TCPConn) {
	peer := tcp.RemoteAddr().String()
	var key string
	if !l.sdpStopped.Load() {
		key = peekKey(ctx, tcp, l.config.TCP)
	}
	switch {
	case key == portCheckKey:
		l.answerPortCheck(tcp)
	case key == mpaKey && l.config.RDMA != rdma.Verbs:
		if request, err := (iwarp.Provider{CRC: l.config.CRC}).Handshake(ctx, tcp); err == nil {
			l.requests.put(request)
		} else if ctx.Err() == nil {
			l.logDrop(peer, err)
		}
	case l.config.TCP:
		l.config.OnTCP(tcp)
	default:
		NewTCPConn(tcp).Abort()
		l.logDrop(peer, errors.New("it uses plain TCP, and the rule for this port is sdp"))
	}
}

// peekKey returns a client's first bytes without taking them. It waits while they could become mpaKey or portCheckKey.
func peekKey(ctx context.Context, tcp *net.TCPConn, mayBePlain bool) string {
	patience := setupTime
	if mayBePlain {
		patience = silence
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return ""
	}
	_ = tcp.SetReadDeadline(time.Now().Add(patience)) // fails only on a closed socket
	defer func() { _ = tcp.SetReadDeadline(time.Time{}) }()
	defer context.AfterFunc(ctx, func() { _ = tcp.SetReadDeadline(time.Now()) })()
	var said string
	peek := func(fd uintptr) (decided bool) {
		first := make([]byte, len(mpaKey))
		n, _, err := unix.Recvfrom(int(fd), first, unix.MSG_PEEK)
		if n <= 0 {
			return !errors.Is(err, unix.EAGAIN)
		}
		said = string(first[:n])
		return n == len(first) || !strings.HasPrefix(mpaKey, said) && !strings.HasPrefix(portCheckKey, said)
	}
	if raw.Read(peek) != nil { // the time may have passed while this process was not running
		_ = raw.Control(func(fd uintptr) { peek(fd) })
	}
	return said
}
