package umad

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"rdmastor/verbs/device"
)

// ibsim's protocol: control messages in the host's byte order, and packets in
// the network's, over datagram sockets in the abstract namespace.
const (
	simMagic         = 0xdeadbeef
	simControlLength = 80
	simDataLength    = 64
	simNameLength    = 32
	simHeaderLength  = 32
	simTimeout       = 10 * time.Second
	simCloseTimeout  = time.Second

	simRefused    = 0
	simConnect    = 1
	simDisconnect = 2
	simNodeInfo   = 7
	simPortInfo   = 8
	simSetSM      = 9
	simPKeys      = 10

	portIsSM = 1 << 1
)

type simConn struct {
	node    string
	serve   bool
	qp      uint32
	client  uint32
	packets *net.UnixConn
	tables  joiner
	// inbox takes packets as fast as they come. ibsim drops what a client's socket
	// cannot hold, which may be as few as ten.
	inbox   chan datagram
	readErr error // set before inbox is closed

	controlMu sync.Mutex
	control   *net.UnixConn

	closeOnce sync.Once
}

type datagram struct {
	packet []byte
	from   Addr
}

func simAddr(format string, args ...any) *net.UnixAddr {
	base := cmp.Or(os.Getenv("IBSIM_SOCKNAME"), "sim")
	return &net.UnixAddr{Net: "unixgram", Name: "@" + base + ":" + fmt.Sprintf(format, args...) + "\x00"}
}

func openSim(node string, options Options) (Conn, error) {
	if node == "" || len(node) >= simNameLength || strings.ContainsRune(node, 0) {
		return nil, fmt.Errorf("%q cannot be a node of ibsim: a name has 1 to %d bytes", node, simNameLength-1)
	}
	c := &simConn{node: node, serve: options.ServeDM, qp: agentQP, inbox: make(chan datagram, 1024)}
	if err := c.attach(options); err != nil {
		return nil, fmt.Errorf("%s%s: %w", SimPrefix, node, err)
	}
	go c.read()
	if options.ServeDM {
		if err := c.claimRequests(); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	return c, nil
}

func (c *simConn) attach(options Options) (err error) {
	// Other clients use their process ID, which is below 1<<22.
	id := 1<<22 + rand.Uint32N(1<<23)
	if options.Reports {
		c.qp = id // requests for queue pair 1 go to the node's subnet manager
	}
	if c.control, err = net.DialUnix("unixgram", simAddr("ctl%d", id), simAddr("ctl")); err != nil {
		return fmt.Errorf("ibsim is not running: %w", cmp.Or(errors.Unwrap(err), err))
	}
	if c.packets, err = net.ListenUnixgram("unixgram", simAddr("in%d", id)); err != nil {
		return errors.Join(err, c.control.Close())
	}
	request := host.AppendUint32(host.AppendUint32(host.AppendUint32(nil, id), c.qp), 0)
	reply, err := c.ask(simConnect, append(request, c.node...), simTimeout)
	if errors.Is(err, errSimRefused) {
		err = errors.New("ibsim has no such node, or has its ten clients already")
	}
	if err != nil {
		return errors.Join(err, c.control.Close(), c.packets.Close())
	}
	c.client = host.Uint32(reply)
	return nil
}

// claimRequests flags the client as the port's subnet manager, since ibsim
// hands requests to no other.
func (c *simConn) claimRequests() error {
	_, err := c.ask(simSetSM, host.AppendUint32(nil, 1), simTimeout)
	return err
}

var errSimRefused = errors.New("ibsim refused a control message")

func (c *simConn) ask(kind uint32, data []byte, timeout time.Duration) ([]byte, error) {
	c.controlMu.Lock()
	defer c.controlMu.Unlock()
	b := make([]byte, simControlLength)
	for i, field := range []uint32{simMagic, c.client, kind, simDataLength} {
		host.PutUint32(b[4*i:], field)
	}
	copy(b[simControlLength-simDataLength:], data)
	if err := c.control.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	_, err := c.control.Write(b)
	for err == nil {
		var n int
		switch n, err = c.control.Read(b); {
		case n != simControlLength:
		case host.Uint32(b[8:]) == simRefused:
			return nil, errSimRefused
		case host.Uint32(b[8:]) == kind: // else a late reply to an earlier message
			return b[simControlLength-simDataLength:], nil
		}
	}
	return nil, fmt.Errorf("ibsim does not answer: %w", cmp.Or(errors.Unwrap(err), err))
}

func (c *simConn) Port() (Port, error) {
	var replies [3][]byte
	for i, kind := range []uint32{simNodeInfo, simPortInfo, simPKeys} {
		var err error
		if replies[i], err = c.ask(kind, nil, simTimeout); err != nil {
			return Port{}, err
		}
	}
	node, info, keys := replies[0], replies[1], replies[2]
	port := Port{
		Device: "ibsim0", Number: 1, InfiniBand: true, QP: c.qp, Active: info[32]&0x0f == device.PortActive,
		LID: be.Uint16(info[16:]), SMLID: be.Uint16(info[18:]), SMSL: info[36] & 0x0f, Capabilities: be.Uint32(info[20:]),
	}
	copy(port.GID[:8], info[8:])
	// This NodeInfo is of no port. ibsim numbers port GUIDs from the node's.
	be.PutUint64(port.GID[8:], be.Uint64(node[12:])+uint64(info[28]))
	for ; len(keys) > 0; keys = keys[2:] {
		port.PKeys = append(port.PKeys, be.Uint16(keys))
	}
	if c.serve && port.Capabilities&portIsSM == 0 { // a relinked port has lost the flag
		return port, c.claimRequests()
	}
	return port, nil
}

func (c *simConn) Send(packet []byte, to Addr, _ time.Duration) error {
	if err := checkPacket(packet); err != nil {
		return err
	}
	b := make([]byte, simHeaderLength, simHeaderLength+packetLength)
	be.PutUint16(b[0:], to.LID)
	be.PutUint32(b[8:], to.queuePair())
	be.PutUint32(b[12:], c.qp)
	be.PutUint64(b[24:], packetLength)
	if err := c.packets.SetWriteDeadline(time.Now().Add(simTimeout)); err != nil {
		return err
	}
	_, err := c.packets.WriteToUnix(append(b, packet...), simAddr("out%d", c.client))
	return err
}

func (c *simConn) read() {
	defer close(c.inbox)
	for {
		b := make([]byte, simHeaderLength+packetLength)
		n, err := c.packets.Read(b)
		if err != nil {
			c.readErr = err
			return
		}
		d := parseSimPacket(b[:n])
		if d.packet = c.tables.add(d.packet); d.packet == nil {
			continue
		}
		select {
		case c.inbox <- d:
		default: // as on a real port that nobody reads
		}
	}
}

// parseSimPacket returns no packet for one that is malformed, or our own come back.
func parseSimPacket(b []byte) datagram {
	if len(b) < simHeaderLength {
		return datagram{}
	}
	length, packet := be.Uint64(b[24:]), b[simHeaderLength:]
	if bounced := be.Uint32(b[16:]) != 0; bounced || length < headerLength || checkPacket(packet) != nil {
		return datagram{}
	}
	return datagram{packet[:min(length, packetLength)], Addr{LID: be.Uint16(b[4:]), QP: be.Uint32(b[12:])}}
}

func (c *simConn) Receive(deadline time.Time) ([]byte, Addr, error) {
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	select {
	case d, ok := <-c.inbox:
		if !ok {
			return nil, Addr{}, c.readErr
		}
		return d.packet, d.from, nil
	case <-expired:
		return nil, Addr{}, os.ErrDeadlineExceeded
	}
}

func (c *simConn) Close() (err error) {
	c.closeOnce.Do(func() {
		// A simulator that has gone needs no farewell, so these errors do not count.
		if c.serve {
			_, _ = c.ask(simSetSM, nil, simCloseTimeout)
		}
		_, _ = c.ask(simDisconnect, nil, simCloseTimeout)
		err = errors.Join(c.control.Close(), c.packets.Close())
		for range c.inbox { // until read has ended
			continue
		}
	})
	return err
}
