package link

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Linux has no event for an empty send queue, so Flush polls at intervals between these two.
const (
	minFlushInterval = time.Millisecond
	maxFlushInterval = 100 * time.Millisecond
)

// A TCPConn is a [Conn] on TCP.
type TCPConn struct {
	*net.TCPConn
	writer *tcpWriter
}

// A tcpWriter holds the socket error that a Write has consumed. Linux reports that error
// only once: a later read returns 0, as at the end of the stream.
type tcpWriter struct {
	mu  sync.Mutex // held throughout a Write
	err error
}

// NewTCPConn has anything but Close reset the connection, the death of this process included.
func NewTCPConn(tcp *net.TCPConn) TCPConn {
	_ = tcp.SetLinger(0) // fails only on a closed socket
	return TCPConn{tcp, new(tcpWriter)}
}

func (c TCPConn) Write(b []byte) (int, error) {
	c.writer.mu.Lock()
	defer c.writer.mu.Unlock()
	n, err := c.TCPConn.Write(b)
	// EPIPE means that the peer's FIN preceded its reset, or that the error was consumed earlier.
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != syscall.EPIPE {
		c.writer.err = err
	}
	return n, err
}

// Read returns io.EOF only after the peer's FIN.
func (c TCPConn) Read(b []byte) (int, error) {
	n, err := c.TCPConn.Read(b)
	if !errors.Is(err, io.EOF) {
		return n, err
	}
	if disconnected, _, stateErr := c.getSendState(); stateErr != nil || !disconnected {
		return n, cmp.Or(stateErr, err)
	}
	c.writer.mu.Lock() // no Write blocks on a disconnected socket
	defer c.writer.mu.Unlock()
	return n, cmp.Or(c.writer.err, err)
}

// Flush keeps the socket open until its send queue is empty. Linux discards the queue
// of a closed socket whose peer advertises a zero window for a few minutes.
func (c TCPConn) Flush() error {
	const finLength = 1 // SIOCOUTQ counts sequence numbers
	for interval := minFlushInterval; ; interval = min(2*interval, maxFlushInterval) {
		switch disconnected, unacknowledged, err := c.getSendState(); {
		case err != nil:
			return err
		case disconnected && unacknowledged > finLength:
			return fmt.Errorf("%v did not acknowledge the last %d bytes: %w", c.RemoteAddr(), unacknowledged-finLength, syscall.ECONNRESET)
		case disconnected || unacknowledged == 0:
			return nil
		}
		time.Sleep(interval)
	}
}

func (c TCPConn) getSendState() (disconnected bool, unacknowledged int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return false, 0, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var info *unix.TCPInfo
		if info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			disconnected = info.State == unix.BPF_TCP_CLOSE
			unacknowledged, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
		}
	})
	return disconnected, unacknowledged, cmp.Or(controlErr, err)
}

func (c TCPConn) Close() error {
	_ = c.SetLinger(-1)
	return c.TCPConn.Close()
}

func (c TCPConn) Abort() { _ = c.TCPConn.Close() }

func (TCPConn) SetZcopyThreshold(int) {}
func (TCPConn) ZeroCopied() int64     { return 0 }
