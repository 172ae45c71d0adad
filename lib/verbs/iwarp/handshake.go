package iwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"rdmastor/internal/batchio"
	"rdmastor/verbs"
)

// requestTimeout is how long a client may take over its MPA request, as in Linux.
const requestTimeout = 5 * time.Second

var errAnswered = errors.New("iwarp: the request was already answered")

// Handshake reads the MPA request on a socket that the caller accepted and has
// taken no byte from. It lets one port serve several protocols: a request
// starts with 'M', which MSG_PEEK shows. Handshake owns tcp whatever the
// outcome, and gives up after five seconds or when ctx ends.
func (p Provider) Handshake(ctx context.Context, tcp *net.TCPConn) (verbs.Request, error) {
	sock, peer, err := adopt(tcp)
	if err != nil {
		return nil, err
	}
	frame, err := awaitStartupFrame(ctx, sock, requestKey, requestTimeout)
	if err != nil {
		_ = sock.Close()
		return nil, fmt.Errorf("iwarp: reading the MPA request of %v: %w", peer.Remote, err)
	}
	peer.PrivateData = frame.privateData
	r := &request{sock: sock, peer: peer, frame: frame, crc: p.CRC}
	if frame.markers {
		_ = r.refuse(nil)
		return nil, fmt.Errorf("iwarp: %v needs MPA markers, which are not supported", peer.Remote)
	}
	return r, nil
}

type request struct {
	sock     *batchio.Conn
	peer     verbs.Peer
	frame    startupFrame
	crc      bool
	answered atomic.Bool
}

func (r *request) Peer() verbs.Peer { return r.peer }

func (r *request) Accept(ctx context.Context, config verbs.Config) (verbs.Conn, error) {
	if r.answered.Swap(true) {
		return nil, errAnswered
	}
	if err := errors.Join(ctx.Err(), checkConfig(config, verbs.MaxAcceptData)); err != nil {
		_ = r.refuse(nil)
		return nil, err
	}
	reply, agreed := answer(r.frame, config, r.crc)
	c := newConn(r.sock, r.peer, config)
	c.mu.Lock()
	c.establishLocked(agreed)
	c.mu.Unlock()
	if config.Prepare != nil {
		if err := config.Prepare(c); err != nil {
			_, _ = r.refuse(nil), c.Close()
			return nil, err
		}
	}
	if err := sendStartupFrame(r.sock, reply, replyKey); err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("iwarp: accepting %v: %w", r.peer.Remote, err)
	}
	return c, nil
}

func (r *request) Reject(privateData []byte) error {
	if r.answered.Swap(true) {
		return errAnswered
	}
	if err := checkPrivateData(privateData, verbs.MaxRejectData); err != nil {
		_ = r.refuse(nil)
		return err
	}
	return r.refuse(privateData)
}

func (r *request) refuse(privateData []byte) error {
	reply, _ := answer(r.frame, verbs.Config{PrivateData: privateData}, r.crc)
	reply.reject = true
	if err := errors.Join(sendStartupFrame(r.sock, reply, replyKey), r.sock.Close()); err != nil {
		return fmt.Errorf("iwarp: rejecting %v: %w", r.peer.Remote, err)
	}
	return nil
}

// adopt takes over tcp, which it closes on failure.
func adopt(tcp *net.TCPConn) (*batchio.Conn, verbs.Peer, error) {
	peer := verbs.Peer{Local: addrOf(tcp.LocalAddr()), Remote: addrOf(tcp.RemoteAddr())}
	_ = tcp.SetNoDelay(true) // fails only on a dead socket, which the next call reports
	sock, err := batchio.New(tcp)
	if err != nil {
		return nil, peer, fmt.Errorf("iwarp: %w", err)
	}
	return sock, peer, nil
}

func addrOf(addr net.Addr) verbs.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	ip := tcp.AddrPort()
	return verbs.Addr{IP: netip.AddrPortFrom(ip.Addr().Unmap(), ip.Port())}
}

// disconnected reports whether err means that the peer closed its socket, which
// shows as a reset if it had unread input.
func disconnected(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func sendStartupFrame(sock *batchio.Conn, frame startupFrame, key string) error {
	sock.Borrow(frame.marshal(key))
	sock.EndRecord()
	return sock.Flush()
}

// awaitStartupFrame leaves what follows the frame in sock's buffer.
func awaitStartupFrame(ctx context.Context, sock *batchio.Conn, key string, timeout time.Duration) (startupFrame, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(ctx, sock.Wake)()
	return readStartupFrame(readerFunc(func(p []byte) (int, error) {
		for len(sock.Buffered()) == 0 {
			if err := ctx.Err(); err != nil {
				return 0, err
			}
			if _, err := sock.Fill(nil, time.Time{}); err != nil {
				return 0, err
			}
		}
		n := copy(p, sock.Buffered())
		sock.Discard(n)
		return n, nil
	}), key)
}

type readerFunc func(p []byte) (int, error)

func (read readerFunc) Read(p []byte) (int, error) { return read(p) }
