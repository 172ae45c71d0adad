// Package netlink speaks NETLINK_ISCSI, by which user space drives Linux's
// iSCSI transports. The layouts are those of include/scsi/iscsi_if.h.
package netlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	eventGroup = 1
	// eventBuffer holds the events of some thousand sessions failing at once.
	eventBuffer = 4 << 20
	// maxMessage is above any PDU that the kernel hands up: their data is 8 KiB at most.
	maxMessage = 32 << 10

	// Offsets in struct iscsi_uevent.
	errorOffset   = 4
	handleOffset  = 8
	requestOffset = 16
	eventSize     = 56
)

// resultOffset is where the result union starts: i386 aligns 64-bit fields to 4 bytes.
func resultOffset() int {
	if runtime.GOARCH == "386" {
		return 36
	}
	return 40
}

// ErrWrongNamespace means that the kernel's end of the socket is out of reach.
var ErrWrongNamespace = errors.New("the kernel's iSCSI interface exists only in the host's network namespace, " +
	"and this process is in another; give the container the host's network, or run iscsid on the host")

// A Conn makes requests and receives events. Any goroutine may use it.
type Conn struct {
	requestLock sync.Mutex
	requests    int // a socket in no group, so that it receives only replies
	reply       [unix.NLMSG_HDRLEN + eventSize]byte

	events    *os.File
	raw       syscall.RawConn
	reader    sync.WaitGroup
	eventLock sync.Mutex
	buffer    []byte
	handle    func(Event)
}

// Open connects to the kernel, in which scsi_transport_iscsi must be loaded.
// It calls handle for each event, one at a time; handle must not block or use the Conn.
func Open(handle func(Event)) (*Conn, error) {
	requests, err := openSocket(0)
	if err != nil {
		return nil, err
	}
	events, err := openSocket(eventGroup)
	if err != nil {
		return nil, errors.Join(err, unix.Close(requests))
	}
	// With a smaller buffer overflows come sooner, and they are reported.
	_ = unix.SetsockoptInt(events, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, eventBuffer)
	c := &Conn{
		requests: requests,
		events:   os.NewFile(uintptr(events), "iscsi events"),
		buffer:   make([]byte, maxMessage),
		handle:   handle,
	}
	if c.raw, err = c.events.SyscallConn(); err == nil {
		err = c.probe()
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.reader.Go(func() {
		_ = c.raw.Read(func(fd uintptr) bool { c.drain(fd); return false }) // Only Close ends it.
	})
	return c, nil
}

func openSocket(groups uint32) (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ISCSI)
	if err != nil {
		return 0, fmt.Errorf("cannot open a NETLINK_ISCSI socket: %w", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return 0, errors.Join(fmt.Errorf("cannot bind a NETLINK_ISCSI socket: %w", err), unix.Close(fd))
	}
	return fd, nil
}

// probe makes a request of no transport, which a kernel that hears us calls invalid.
func (c *Conn) probe() error {
	_, err := c.call(0, 0, nil, nil)
	switch {
	case errors.Is(err, unix.EINVAL):
		return nil
	case errors.Is(err, unix.ECONNREFUSED):
		return ErrWrongNamespace
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("the kernel's iSCSI interface needs CAP_SYS_ADMIN on the host: %w", err)
	}
	return err
}

// Close returns once the handler will not be called again.
func (c *Conn) Close() error {
	err := c.events.Close()
	c.reader.Wait()
	c.requestLock.Lock()
	defer c.requestLock.Unlock()
	err = errors.Join(err, unix.Close(c.requests))
	c.requests = -1
	return err
}

// Flush returns once every event that the kernel has raised so far has been handled.
func (c *Conn) Flush() {
	_ = c.raw.Control(c.drain) // After Close there is nothing to handle.
}

func (c *Conn) drain(fd uintptr) {
	c.eventLock.Lock()
	defer c.eventLock.Unlock()
	for {
		n, from, err := unix.Recvfrom(int(fd), c.buffer, 0)
		switch {
		case errors.Is(err, unix.ENOBUFS):
			c.handle(Event{Kind: Overflow})
		case err != nil:
			return
		case fromKernel(from):
			if event, ok := parseEvent(c.buffer[:n]); ok {
				c.handle(event)
			}
		}
	}
}

func fromKernel(from unix.Sockaddr) bool {
	sender, ok := from.(*unix.SockaddrNetlink)
	return ok && sender.Pid == 0
}

func encodeRequest(kind uint16, transport Transport, fields, payload []byte) []byte {
	// The kernel measures strings before it checks their length, so a zero always follows.
	message := make([]byte, (unix.NLMSG_HDRLEN+eventSize+len(payload)+4)&^3)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	binary.NativeEndian.PutUint16(message[4:], kind)
	event := message[unix.NLMSG_HDRLEN:]
	binary.NativeEndian.PutUint32(event, uint32(kind))
	binary.NativeEndian.PutUint64(event[handleOffset:], uint64(transport))
	copy(event[requestOffset:], fields)
	copy(event[eventSize:], payload)
	return message
}

// call returns the start of the reply's result union. The kernel serves a
// request inside sendto, so there is never a reply to wait for.
func (c *Conn) call(kind uint16, transport Transport, fields, payload []byte) (result [8]byte, err error) {
	message := encodeRequest(kind, transport, fields, payload)
	c.requestLock.Lock()
	defer c.requestLock.Unlock()
	if err := unix.Sendto(c.requests, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return result, err
	}
	for {
		n, from, err := unix.Recvfrom(c.requests, c.reply[:], 0)
		switch {
		case errors.Is(err, unix.EAGAIN) && kind == getStats:
			return result, nil // Its answer is an event.
		case err != nil:
			return result, fmt.Errorf("no reply from the kernel: %w", err)
		case !fromKernel(from) || n < len(c.reply):
			continue
		}
		event := c.reply[unix.NLMSG_HDRLEN:]
		if binary.NativeEndian.Uint32(event) == interfaceError {
			return result, errno(event[errorOffset:])
		}
		return [8]byte(event[resultOffset():]), nil
	}
}

// errno reads a return code, which drivers give with either sign.
func errno(b []byte) error {
	code := int32(binary.NativeEndian.Uint32(b))
	if code == 0 {
		return nil
	}
	return unix.Errno(max(code, -code))
}
