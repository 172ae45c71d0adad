// Package iwarp is a verbs provider in pure Go: MPA, DDP and RDMAP (RFC 5044,
// 6581, 5041 and 5040) over a TCP socket. It needs no device and no privilege,
// and speaks the same wire protocol as an iWARP adapter or Linux's siw.
//
// No goroutine stands between a caller and the socket. Post frames a batch and
// writes it; Poll reads, places data and answers the peer's Reads. Neither
// allocates once a connection is warm.
//
// Work of any size may be inline. Unless CRC is on or the work has to wait,
// inline data goes to the socket uncopied, and it may change meanwhile without
// harm to the stream. Work completes only once the socket has taken its bytes,
// so a caller that bounds its unfinished work bounds the provider's memory.
//
// MPA markers are not supported; a peer that needs them is refused.
package iwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
)

// replyTimeout is how long a dialler waits for the MPA reply, as in Linux.
const replyTimeout = 10 * time.Second

// Provider makes software iWARP connections.
type Provider struct {
	// CRC asks for MPA's checksum, which is also used when the peer asks.
	CRC bool
}

// Name returns "iwarp".
func (Provider) Name() string { return "iwarp" }

// Dial connects to addr, which must be an IP address.
func (p Provider) Dial(ctx context.Context, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
	if err := errors.Join(checkAddr(addr), checkConfig(config, verbs.MaxDialData)); err != nil {
		return nil, err
	}
	tcp, err := dialler(config.TypeOfService).DialContext(ctx, "tcp", addr.IP.String())
	if err != nil {
		return nil, fmt.Errorf("iwarp: %w", err)
	}
	sock, peer, err := adopt(tcp.(*net.TCPConn))
	if err != nil {
		return nil, err
	}
	c := newConn(sock, peer, config)
	if err := p.connect(ctx, c, config); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func dialler(tos uint8) *net.Dialer {
	return &net.Dialer{Control: func(network, _ string, socket syscall.RawConn) (err error) {
		level, option := unix.IPPROTO_IP, unix.IP_TOS
		if network == "tcp6" {
			level, option = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
		}
		controlErr := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, int(tos)) })
		return errors.Join(controlErr, err)
	}}
}

func (p Provider) connect(ctx context.Context, c *conn, config verbs.Config) error {
	if config.Prepare != nil {
		if err := config.Prepare(c); err != nil {
			return err
		}
	}
	request := requestFor(config, p.CRC)
	var reply startupFrame
	err := sendStartupFrame(c.sock, request, requestKey)
	if err == nil {
		reply, err = awaitStartupFrame(ctx, c.sock, replyKey, replyTimeout)
	}
	const hint = "is it a plain TCP service, such as iSCSI without iSER?"
	switch remote := c.info.Remote; {
	case disconnected(err):
		return fmt.Errorf("iwarp: %v hung up instead of answering the MPA request; %s (%w)", remote, hint, io.ErrUnexpectedEOF)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, errNotMPA):
		return fmt.Errorf("iwarp: %v sent no MPA reply; %s (%w)", remote, hint, err)
	case err != nil:
		return fmt.Errorf("iwarp: connecting to %v: %w", remote, err)
	case reply.reject:
		return &verbs.RejectedError{PrivateData: reply.privateData}
	}
	agreed, f := conclude(request, reply)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.info.PrivateData = reply.privateData
	c.establishLocked(agreed)
	if f != nil {
		c.failLocked(f)
		return f
	}
	c.speakFirstLocked(agreed.opener)
	return c.err
}

func checkAddr(addr verbs.Addr) error {
	if !addr.IP.IsValid() {
		return fmt.Errorf("iwarp: %v is not an IP address: %w", addr, verbs.ErrNoDevice)
	}
	return nil
}

func checkConfig(config verbs.Config, maxData int) error {
	if min(config.SendDepth, config.ReceiveDepth, config.OutboundReads, config.InboundReads) < 0 {
		return errors.New("iwarp: a queue depth or a number of Reads is negative")
	}
	return checkPrivateData(config.PrivateData, maxData)
}

// checkPrivateData holds callers to what every fabric carries, though MPA
// could take more.
func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("iwarp: %d bytes of private data are over the limit of %d", len(data), limit)
	}
	return nil
}
