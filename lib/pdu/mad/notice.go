package mad

// Generic traps (14.2.5.1).
const (
	TrapGIDInService      uint16 = 64
	TrapGIDOutOfService   uint16 = 65
	TrapCapabilityChanged uint16 = 144
)

// InformInfo subscribes to a generic trap, from every port and of every type
// and producer, or ends that subscription (13.4.8.3).
type InformInfo struct {
	Subscribe bool
	Trap      uint16
	// QP is the subscriber's queue pair. The SA needs it only to unsubscribe.
	QP uint32
}

const (
	informInfoLength = 36
	// reportResponseTime gives the subscriber about two seconds to acknowledge.
	reportResponseTime = 19
)

// ParseInformInfo decodes the start of b.
func ParseInformInfo(b []byte) (InformInfo, error) {
	if err := need(b, informInfoLength, "InformInfo"); err != nil {
		return InformInfo{}, err
	}
	return InformInfo{Subscribe: b[23] != 0, Trap: be.Uint16(b[26:]), QP: be.Uint32(b[28:]) >> 8}, nil
}

// Append appends the attribute.
func (i InformInfo) Append(b []byte) []byte {
	b, out := grow(b, informInfoLength)
	be.PutUint16(out[16:], 0xffff) // every LID
	out[22], out[23] = 1, flag(i.Subscribe)
	be.PutUint16(out[24:], 0xffff) // every type
	be.PutUint16(out[26:], i.Trap)
	be.PutUint32(out[28:], i.QP<<8|reportResponseTime)
	be.PutUint32(out[32:], 0xffffff) // every producer
	return b
}

// A Notice is the event in a Report (13.4.8.2).
type Notice struct {
	// Generic is false for a vendor's notice, of which nothing more is decoded.
	Generic bool
	Trap    uint16
	// GID is the port that came into service or went out of it.
	GID [16]byte
	// LID is the port whose Capabilities have changed.
	LID          uint16
	Capabilities uint32
}

const noticeLength = 80

// ParseNotice decodes the start of b.
func ParseNotice(b []byte) (Notice, error) {
	if err := need(b, noticeLength, "a Notice"); err != nil {
		return Notice{}, err
	}
	if b[0]&0x80 == 0 {
		return Notice{}, nil
	}
	n := Notice{Generic: true, Trap: be.Uint16(b[4:])}
	switch n.Trap {
	case TrapGIDInService, TrapGIDOutOfService:
		n.GID = [16]byte(b[16:])
	case TrapCapabilityChanged:
		n.LID, n.Capabilities = be.Uint16(b[12:]), be.Uint32(b[16:])
	}
	return n, nil
}

// Append appends the attribute.
func (n Notice) Append(b []byte) []byte {
	b, out := grow(b, noticeLength)
	out[0] = flag(n.Generic) << 7
	be.PutUint16(out[4:], n.Trap)
	switch n.Trap {
	case TrapGIDInService, TrapGIDOutOfService:
		copy(out[16:], n.GID[:])
	case TrapCapabilityChanged:
		be.PutUint16(out[12:], n.LID)
		be.PutUint32(out[16:], n.Capabilities)
	}
	return b
}
