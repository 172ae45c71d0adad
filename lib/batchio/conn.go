// Package batchio moves bytes over a TCP socket in batches, for protocols whose
// connection goroutine must never block: it takes all that one read delivers,
// answers in one vectored write, and keeps reading while the peer is not.
//
// One goroutine reads (Buffered, Discard, Fill). The writing calls (Reserve,
// Borrow, EndRecord, Flush) must not overlap each other. The rest may be called
// from anywhere.
package batchio

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Conn is a TCP connection whose calls do not allocate once it is warm.
type Conn struct {
	file *os.File
	raw  syscall.RawConn
	reader
	batch
	backlog
}

// New takes over tcp, which it closes whatever the outcome.
func New(tcp *net.TCPConn) (*Conn, error) {
	file, err := detach(tcp)
	if err != nil {
		return nil, fmt.Errorf("taking over a socket: %w", err)
	}
	c := &Conn{file: file}
	if c.waiter, err = NewWaiter(file, c.tryRead); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	c.raw = c.waiter.raw
	c.sendBatchFunc, c.drainFunc, c.tryDrainFunc = c.sendBatch, c.drain, c.tryDrain
	return c, nil
}

// detach moves a socket into an os.File, whose errors, unlike those of package
// net, cost no allocation. Every Wake is such an error.
func detach(tcp *net.TCPConn) (*os.File, error) {
	defer tcp.Close()
	raw, err := tcp.SyscallConn()
	if err != nil {
		return nil, err
	}
	var duplicate int
	var dupErr error
	err = raw.Control(func(fd uintptr) { duplicate, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(err, dupErr); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(duplicate), "tcp"), nil
}

// SegmentSize returns the socket's current maximum segment size.
func (c *Conn) SegmentSize() (size int, err error) {
	if c.raw.Control(func(fd uintptr) { size, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG) }) != nil {
		return 0, net.ErrClosed
	}
	return size, err
}

// Close drops the backlog and makes Fill and Flush return net.ErrClosed. When
// it returns, no system call is using a caller's buffer. It may be repeated.
func (c *Conn) Close() error {
	c.mu.Lock()
	c.failLocked(net.ErrClosed)
	c.mu.Unlock()
	c.waiter.Wake()
	err := c.file.Close()
	c.drainer.Wait()
	released.Add(c.mostKept.Swap(0) + c.grownInput.Swap(0))
	if errors.Is(err, os.ErrClosed) {
		return nil
	}
	return err
}
