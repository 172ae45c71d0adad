package sdp

import "encoding/binary"

// The sizes of the messages that travel as connection private data, which a
// fabric may pad.
const (
	HelloLength    = 32
	HelloAckLength = 24
)

// Version is OFED's: major and minor, a nibble each.
const Version = 0x22

// Hello asks for a connection. It is OFED's up to the two IP addresses, which
// would not fit the 56 bytes that RDMA/CM carries over InfiniBand and RoCE.
type Hello struct {
	// Bufs is how many receive buffers the sender has posted.
	Bufs    uint16
	Version uint8
	// IPVersion is 4 or 6.
	IPVersion uint8
	// MaxAdverts is how many SrcAvails the sender can have open towards it.
	MaxAdverts uint8
	// WantedSize is what the sender would like the peer's receive buffers to
	// hold, and ReceiveSize what its own do. Both include the header.
	WantedSize, ReceiveSize uint32
	Port                    uint16
}

// ParseHello decodes message, header included.
func ParseHello(message []byte) (Hello, error) {
	if err := expect(message, IDHello, HelloLength); err != nil {
		return Hello{}, err
	}
	be := binary.BigEndian
	return Hello{
		Bufs:        be.Uint16(message[2:]),
		Version:     message[16],
		IPVersion:   message[17] >> 4,
		MaxAdverts:  message[19],
		WantedSize:  be.Uint32(message[20:]),
		ReceiveSize: be.Uint32(message[24:]),
		Port:        be.Uint16(message[28:]),
	}, nil
}

// Encode overwrites the start of message, header included.
func (h *Hello) Encode(message []byte) {
	*(*[HelloLength]byte)(message) = [HelloLength]byte{16: h.Version, 17: h.IPVersion << 4, 19: h.MaxAdverts}
	(&Header{ID: IDHello, Bufs: h.Bufs, Length: HelloLength}).Encode(message)
	be := binary.BigEndian
	be.PutUint32(message[20:], h.WantedSize)
	be.PutUint32(message[24:], h.ReceiveSize)
	be.PutUint16(message[28:], h.Port)
}

// HelloAck accepts a connection. Its fields are as in [Hello].
type HelloAck struct {
	Bufs        uint16
	Version     uint8
	MaxAdverts  uint8
	ReceiveSize uint32
}

// ParseHelloAck decodes message, header included.
func ParseHelloAck(message []byte) (HelloAck, error) {
	if err := expect(message, IDHelloAck, HelloAckLength); err != nil {
		return HelloAck{}, err
	}
	be := binary.BigEndian
	return HelloAck{
		Bufs:        be.Uint16(message[2:]),
		Version:     message[16],
		MaxAdverts:  message[19],
		ReceiveSize: be.Uint32(message[20:]),
	}, nil
}

// Encode overwrites the start of message, header included.
func (h *HelloAck) Encode(message []byte) {
	*(*[HelloAckLength]byte)(message) = [HelloAckLength]byte{16: h.Version, 19: h.MaxAdverts}
	(&Header{ID: IDHelloAck, Bufs: h.Bufs, Length: HelloAckLength}).Encode(message)
	binary.BigEndian.PutUint32(message[20:], h.ReceiveSize)
}
