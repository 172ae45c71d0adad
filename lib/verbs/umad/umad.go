// Package umad sends and receives InfiniBand management datagrams of the Subnet
// Administration (SA) and Device Management (DM) classes, in pure Go: through
// Linux's /dev/infiniband/umadN, or through the socket of ibsim, a simulator.
// Package rdmastor/pdu/mad encodes them.
package umad

import (
	"errors"
	"strings"
	"time"
)

// A Conn is one local port's datagram service. Its methods may be called at
// once, but Receive by only one goroutine.
type Conn interface {
	// Send sends one datagram. A request's response is delivered if it comes
	// within wait; for a response, wait is 0. Nothing is retried, and each try of
	// a request needs a TID whose low half is new. The high half is overwritten.
	Send(packet []byte, to Addr, wait time.Duration) error
	// Receive returns the next datagram, with the segments of an SA table joined.
	// It fails with os.ErrDeadlineExceeded at the deadline, if that is not zero,
	// and with net.ErrClosed after Close. A request that gets no response
	// yields nothing.
	Receive(deadline time.Time) (packet []byte, from Addr, err error)
	// Port reads the local port's present state.
	Port() (Port, error)
	// Close wakes Receive. It may be repeated.
	Close() error
}

// An Addr is the other end of a datagram. A response goes to the Addr that its
// request came from.
type Addr struct {
	LID uint16
	// QP is the queue pair; 0 stands for 1, where agents listen.
	QP uint32
	SL uint8
	// PKeyIndex selects one of the local port's PKeys.
	PKeyIndex uint16
	// GID, unless zero, adds a global route header, which RoCE needs.
	GID [16]byte
	// FallbackGID takes the place of a zero GID on a port that sends nothing
	// without that header, as some virtual functions do.
	FallbackGID [16]byte
	// gidIndex selects the local port's GID for that header.
	gidIndex uint8
	// pathBits selects among the LIDs of a local port that has several.
	pathBits uint8
}

// Port is the state of a local port.
type Port struct {
	// Device and Number are as in sysfs. On ibsim they are "ibsim0" and 1, as the
	// simulator's own library has it.
	Device string
	Number int
	// InfiniBand is false on RoCE, which has no LIDs and no SA.
	InfiniBand bool
	Active     bool
	LID, SMLID uint16
	SMSL       uint8
	GID        [16]byte
	// PKeys is the partition table, by index. Unused entries are zero.
	PKeys        []uint16
	Capabilities uint32
	// QP is the queue pair that the Conn sends from.
	QP uint32
}

// Options says which requests a Conn receives, besides responses to its own.
type Options struct {
	// ServeDM receives Device Management's Get and Set.
	ServeDM bool
	// Reports receives the SA's Reports, once subscribed to.
	Reports bool
}

// ErrTaken means that another agent on the port, in a process or in the kernel,
// already receives the requests that Options asks for.
var ErrTaken = errors.New("another agent already receives these requests")

// SimPrefix starts the name of a node of ibsim.
const SimPrefix = "sim:"

const (
	classSA = 0x03
	classDM = 0x06

	headerLength = 24
	packetLength = 256
	agentQP      = 1
	// maxTable bounds an SA table: a record for every LID is under 6 MiB.
	maxTable = 16 << 20
)

// Open opens a device, such as /dev/infiniband/umad0, or attaches to a node of
// ibsim, named as sim:NODE. IBSIM_SOCKNAME selects the simulator, as it does
// for ibsim itself.
func Open(name string, options Options) (Conn, error) {
	if node, ok := strings.CutPrefix(name, SimPrefix); ok {
		return openSim(node, options)
	}
	return openKernel(name, options)
}

func checkPacket(packet []byte) error {
	if len(packet) != packetLength || packet[1] != classSA && packet[1] != classDM {
		return errors.New("umad: not an SA or DM datagram of 256 bytes")
	}
	return nil
}

func (a Addr) queuePair() uint32 { return max(a.QP, agentQP) }
