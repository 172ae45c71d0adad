package umad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/verbs/device"
)

var be, host = binary.BigEndian, binary.NativeEndian

// From rdma/ib_user_mad.h.
const (
	userHeaderLength = 64
	generalQKey      = 0x80010000
	// ioctlRegisterAgent is _IOWR(0x1b, 1, struct ib_user_mad_reg_req).
	ioctlRegisterAgent = 0xc01c1b01
	// ioctlEnablePKey is _IO(0x1b, 3). The direction bits of _IO depend on the
	// architecture, so they are borrowed from another request of that kind.
	ioctlEnablePKey = unix.BLKFLSBUF&^0xffff | 0x1b03
)

// A registration is struct ib_user_mad_reg_req.
type registration struct {
	id                      uint32
	methods                 [16]byte
	qp, class, classVersion uint8
	_                       [3]byte
	rmppVersion             uint8
}

// receive adds a method below 32 to the mask, which is an array of C longs.
func (r *registration) receive(method int) {
	if bits.UintSize == 64 {
		host.PutUint64(r.methods[:], host.Uint64(r.methods[:])|1<<method)
	} else {
		host.PutUint32(r.methods[:], host.Uint32(r.methods[:])|1<<method)
	}
}

type kernelConn struct {
	file             *os.File
	raw              syscall.RawConn
	device           string
	port             int
	saAgent, dmAgent uint32
	closed           atomic.Bool
}

func openKernel(name string, options Options) (Conn, error) {
	resolved, err := filepath.EvalSymlinks(name)
	if err != nil {
		return nil, err
	}
	c := &kernelConn{}
	if c.device, c.port, err = locate(madClass(), filepath.Base(resolved)); err != nil {
		return nil, fmt.Errorf("%s is not a umad device: %w", name, err)
	}
	if c.file, err = os.OpenFile(name, os.O_RDWR|unix.O_NONBLOCK, 0); err != nil {
		return nil, err
	}
	if err := c.setUp(options); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", name, err), c.file.Close())
	}
	return c, nil
}

func (c *kernelConn) setUp(options Options) (err error) {
	if c.raw, err = c.file.SyscallConn(); err != nil {
		return err
	}
	if err := c.ioctl(ioctlEnablePKey, nil); err != nil {
		return fmt.Errorf("enabling P_Key indexes: %w", err)
	}
	sa := registration{qp: agentQP, class: classSA, classVersion: 2, rmppVersion: 1}
	dm := registration{qp: agentQP, class: classDM, classVersion: 1}
	const get, set, report = 1, 2, 6
	if options.Reports {
		sa.receive(report)
	}
	if options.ServeDM {
		dm.receive(get)
		dm.receive(set)
	}
	for _, agent := range []*registration{&sa, &dm} {
		err := c.ioctl(ioctlRegisterAgent, agent)
		if errors.Is(err, unix.EINVAL) && agent.methods != [16]byte{} {
			err = ErrTaken
		}
		if err != nil {
			return fmt.Errorf("registering for class %d: %w", agent.class, err)
		}
	}
	c.saAgent, c.dmAgent = sa.id, dm.id
	return nil
}

func (c *kernelConn) ioctl(request uintptr, argument *registration) error {
	var errno syscall.Errno
	if err := c.raw.Control(func(fd uintptr) {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(argument)))
	}); err != nil || errno == 0 {
		return err
	}
	return errno
}

func (c *kernelConn) Send(packet []byte, to Addr, wait time.Duration) error {
	if err := checkPacket(packet); err != nil {
		return err
	}
	agent := c.saAgent
	if packet[1] == classDM {
		agent = c.dmAgent
	}
	_, err := c.file.Write(append(userHeader(agent, to, wait), packet...))
	// This refusal is all that tells of such a port: sysfs does not.
	if errors.Is(err, unix.EINVAL) && to.GID == [16]byte{} && to.FallbackGID != [16]byte{} {
		to.GID = to.FallbackGID
		return c.Send(packet, to, wait)
	}
	return c.explain(err)
}

// userHeader encodes struct ib_user_mad_hdr.
func userHeader(agent uint32, to Addr, wait time.Duration) []byte {
	b := make([]byte, userHeaderLength, userHeaderLength+packetLength)
	host.PutUint32(b[0:], agent)
	if wait > 0 {
		host.PutUint32(b[8:], uint32(min(max(wait.Milliseconds(), 1), math.MaxInt32)))
	}
	be.PutUint32(b[20:], to.queuePair())
	be.PutUint32(b[24:], generalQKey)
	be.PutUint16(b[28:], to.LID)
	b[30], b[31] = to.SL, to.pathBits
	if to.GID != [16]byte{} {
		const hopLimit = 64
		b[32], b[33], b[34] = 1, to.gidIndex, hopLimit
		copy(b[36:], to.GID[:])
	}
	host.PutUint16(b[56:], to.PKeyIndex)
	return b
}

func sender(header []byte) Addr {
	from := Addr{
		QP: be.Uint32(header[20:]), LID: be.Uint16(header[28:]), SL: header[30], pathBits: header[31],
		PKeyIndex: host.Uint16(header[56:]),
	}
	if header[32] != 0 {
		from.gidIndex, from.GID = header[33], [16]byte(header[36:])
	}
	return from
}

func (c *kernelConn) Receive(deadline time.Time) ([]byte, Addr, error) {
	if err := c.file.SetReadDeadline(deadline); err != nil {
		return nil, Addr{}, c.explain(err)
	}
	b := make([]byte, userHeaderLength+packetLength)
	for {
		n, err := c.file.Read(b)
		switch length := int(host.Uint32(b[16:])); {
		case errors.Is(err, unix.ENOSPC) && length > len(b) && length <= maxTable:
			b = make([]byte, length) // the table stays queued, and its header gave the size
		case err != nil:
			return nil, Addr{}, c.explain(err)
		case n >= userHeaderLength+headerLength && host.Uint32(b[4:]) == 0: // else our own request, timed out
			return b[userHeaderLength:n], sender(b), nil
		}
	}
}

func (c *kernelConn) explain(err error) error {
	if err != nil && c.closed.Load() {
		return net.ErrClosed
	}
	return err
}

func (c *kernelConn) Port() (Port, error) { return readPort(device.Class(), c.device, c.port) }

func (c *kernelConn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return c.file.Close()
}
