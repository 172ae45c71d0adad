package netlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"rdmastor/pdu/iscsi"
)

// Request numbers (enum iscsi_uevent_e).
const (
	createSession      = 11
	destroySession     = 12
	createConnection   = 13
	destroyConnection  = 14
	bindConnection     = 15
	setParam           = 16
	startConnection    = 17
	stopConnection     = 18
	sendPDU            = 19
	getStats           = 20
	connectEndpoint    = 22
	pollEndpoint       = 23
	disconnectEndpoint = 24
	setHostParam       = 26
	unbindSession      = 27
	createBoundSession = 28
)

// A Transport is a driver's handle, as sysfs shows it.
type Transport uint64

// An Endpoint is what carries a connection: a socket's descriptor for TCP, or
// what [Conn.Connect] returned for iSER.
type Endpoint uint64

// A Session names a session in the kernel, and its only connection, number 0.
type Session struct {
	Transport Transport
	SID, Host int
}

// A Param is a setting of a session or its connection (enum iscsi_param).
type Param uint32

// The settings that software transports take.
const (
	MaxRecvDataLength   Param = 0
	MaxXmitDataLength   Param = 1
	HeaderDigest        Param = 2
	DataDigest          Param = 3
	InitialR2T          Param = 4
	MaxR2T              Param = 5
	ImmediateData       Param = 6
	FirstBurst          Param = 7
	MaxBurst            Param = 8
	PDUInOrder          Param = 9
	DataSequenceInOrder Param = 10
	ErrorRecoveryLevel  Param = 11
	ExpStatSN           Param = 14
	TargetName          Param = 15
	PortalGroupTag      Param = 16
	PersistentAddress   Param = 17
	PersistentPort      Param = 18
	RecoveryTimeout     Param = 19
	Username            Param = 22
	UsernameIn          Param = 23
	Password            Param = 24
	PasswordIn          Param = 25
	FastAbort           Param = 26
	AbortTimeout        Param = 27
	LUResetTimeout      Param = 28
	PingTimeout         Param = 30
	PingInterval        Param = 31
	IfaceName           Param = 32
	InitiatorName       Param = 34
	TargetResetTimeout  Param = 35
	DiscoverySession    Param = 43
)

// A HostParam is a setting of a session's SCSI host (enum iscsi_host_param).
type HostParam uint32

// The host settings that software transports take.
const (
	HardwareAddress HostParam = 0
	NetdevName      HostParam = 2
)

// A StopMode says what follows the stop of a connection.
type StopMode uint32

// Terminate fails commands at once. Recover holds them until the connection
// starts again or the recovery timeout passes.
const (
	Terminate StopMode = 1
	Recover   StopMode = 3
)

func words(values ...int) []byte {
	var b []byte
	for _, v := range values {
		b = binary.NativeEndian.AppendUint32(b, uint32(v))
	}
	return b
}

func (e Endpoint) bytes() []byte { return binary.NativeEndian.AppendUint64(nil, uint64(e)) }

// do makes a request whose result is a return code, or is left zero.
func (c *Conn) do(what string, kind uint16, t Transport, fields, payload []byte) error {
	result, err := c.call(kind, t, fields, payload)
	if err == nil {
		err = errno(result[:])
	}
	return refused(what, err)
}

func refused(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the kernel could not %s: %w", what, err)
}

// CreateSession makes a session and its SCSI host. iSER needs the endpoint; TCP passes nil.
func (c *Conn) CreateSession(t Transport, endpoint *Endpoint, maxCommands, queueDepth uint16) (Session, error) {
	kind, fields := uint16(createSession), words(0) // the first CmdSN
	fields = binary.NativeEndian.AppendUint16(fields, maxCommands)
	fields = binary.NativeEndian.AppendUint16(fields, queueDepth)
	if endpoint != nil {
		kind, fields = createBoundSession, append(endpoint.bytes(), fields...)
	}
	result, err := c.call(kind, t, fields, nil)
	sid, host := binary.NativeEndian.Uint32(result[:]), binary.NativeEndian.Uint32(result[4:])
	return Session{t, int(sid), int(host)}, refused("create a session", err)
}

// DestroySession removes a session that has no connection, with its disks.
func (c *Conn) DestroySession(s Session) error {
	return c.do("destroy the session", destroySession, s.Transport, words(s.SID), nil)
}

// Unbind starts to remove a session's disks. The first call ends in an [Unbound] event.
func (c *Conn) Unbind(s Session) error {
	return c.do("remove the session's disks", unbindSession, s.Transport, words(s.SID), nil)
}

// CreateConnection gives a session its connection.
func (c *Conn) CreateConnection(s Session) error {
	_, err := c.call(createConnection, s.Transport, words(s.SID, 0), nil)
	return refused("create a connection", err)
}

// DestroyConnection removes a stopped connection.
func (c *Conn) DestroyConnection(s Session) error {
	return c.do("destroy the connection", destroyConnection, s.Transport, words(s.SID, 0), nil)
}

// Bind puts a new or stopped connection on an endpoint.
func (c *Conn) Bind(s Session, endpoint Endpoint) error {
	const leading = 1
	return c.do("bind the connection", bindConnection, s.Transport, slices.Concat(words(s.SID, 0), endpoint.bytes(), words(leading)), nil)
}

// Start begins the full feature phase.
func (c *Conn) Start(s Session) error {
	return c.do("start the connection", startConnection, s.Transport, words(s.SID, 0), nil)
}

// Stop takes a connection off its endpoint.
func (c *Conn) Stop(s Session, mode StopMode) error {
	return c.do("stop the connection", stopConnection, s.Transport, words(s.SID, 0, 0, 0, int(mode)), nil)
}

// Set changes a setting of a bound connection. One that the driver lacks is no error.
func (c *Conn) Set(s Session, param Param, value string) error {
	return c.set(fmt.Sprintf("set parameter %d", param), setParam, s.Transport, words(s.SID, 0, int(param)), value)
}

// SetHost is like Set, for the session's host.
func (c *Conn) SetHost(s Session, param HostParam, value string) error {
	return c.set(fmt.Sprintf("set host parameter %d", param), setHostParam, s.Transport, words(s.Host, int(param)), value)
}

func (c *Conn) set(what string, kind uint16, t Transport, fields []byte, value string) error {
	err := c.do(what, kind, t, append(fields, words(len(value)+1)...), []byte(value+"\x00"))
	if errors.Is(err, unix.ENOSYS) {
		return nil
	}
	return err
}

// Send queues a PDU. The kernel chooses its task tag and CmdSN.
func (c *Conn) Send(s Session, header *iscsi.Header, data []byte) error {
	return c.do("send a "+header.Opcode().String(), sendPDU, s.Transport, words(s.SID, 0, len(header), len(data)), slices.Concat(header[:], data))
}

// RequestStatistics raises a [Statistics] event.
func (c *Conn) RequestStatistics(s Session) error {
	return c.do("read the statistics", getStats, s.Transport, words(s.SID, 0), nil)
}

// Connect starts an RDMA connection. scope is the interface of a link-local IPv6 address.
func (c *Conn) Connect(t Transport, to netip.AddrPort, scope int) (Endpoint, error) {
	const nonBlocking = 1
	address := make([]byte, unix.SizeofSockaddrInet6)
	binary.BigEndian.PutUint16(address[2:], to.Port())
	if to.Addr().Is4() {
		binary.NativeEndian.PutUint16(address, unix.AF_INET)
		copy(address[4:], to.Addr().AsSlice())
	} else {
		binary.NativeEndian.PutUint16(address, unix.AF_INET6)
		copy(address[8:], to.Addr().AsSlice())
		binary.NativeEndian.PutUint32(address[24:], uint32(scope))
	}
	result, err := c.call(connectEndpoint, t, words(nonBlocking), address)
	return Endpoint(binary.NativeEndian.Uint64(result[:])), refused("start an RDMA connection", err)
}

// Connected reports whether Connect has finished. It does not wait, since the
// kernel would hold up every other request meanwhile.
func (c *Conn) Connected(t Transport, endpoint Endpoint) (bool, error) {
	const failed = -1 // Other negative codes mean that a signal came.
	result, err := c.call(pollEndpoint, t, append(endpoint.bytes(), words(0)...), nil)
	code := int32(binary.NativeEndian.Uint32(result[:]))
	if err == nil && code == failed {
		return false, errors.New("the RDMA connection failed")
	}
	return code > 0, refused("poll the RDMA connection", err)
}

// Disconnect ends what Connect began. Call it once: endpoint numbers are reused.
func (c *Conn) Disconnect(t Transport, endpoint Endpoint) error {
	return c.do("end the RDMA connection", disconnectEndpoint, t, endpoint.bytes(), nil)
}
