package iscsi

// AsyncEvent is the subject of an AsyncMessage.
type AsyncEvent uint8

// The events of section 11.9.1.
const (
	AsyncSCSI            AsyncEvent = 0x00
	AsyncLogout          AsyncEvent = 0x01
	AsyncDropConnection  AsyncEvent = 0x02
	AsyncDropSession     AsyncEvent = 0x03
	AsyncNegotiate       AsyncEvent = 0x04
	AsyncTasksTerminated AsyncEvent = 0x05
	AsyncVendor          AsyncEvent = 0xff
)

var asyncEventNames = map[AsyncEvent]string{
	AsyncSCSI:            "SCSI event",
	AsyncLogout:          "logout requested",
	AsyncDropConnection:  "dropping the connection",
	AsyncDropSession:     "dropping all connections",
	AsyncNegotiate:       "negotiation requested",
	AsyncTasksTerminated: "tasks terminated",
	AsyncVendor:          "vendor event",
}

func (v AsyncEvent) String() string { return nameOf(asyncEventNames, v, "asynchronous event") }

// AsyncMessage is news from a target that belongs to no task (section 11.9).
type AsyncMessage struct {
	DataLength int
	LUN        uint64
	Sequence
	Event      AsyncEvent
	VendorCode uint8
	Parameter1 uint16
	Parameter2 uint16
	Parameter3 uint16
}

// ParseAsyncMessage decodes h.
func ParseAsyncMessage(h *Header) AsyncMessage {
	return AsyncMessage{
		DataLength: h.DataLength(),
		LUN:        h.u64(8),
		Sequence:   h.Sequence(),
		Event:      AsyncEvent(h[36]),
		VendorCode: h[37],
		Parameter1: h.u16(38),
		Parameter2: h.u16(40),
		Parameter3: h.u16(42),
	}
}

// Encode overwrites h with the PDU.
func (p *AsyncMessage) Encode(h *Header) {
	h.start(OpAsyncMessage, false, flagFinal, p.DataLength, NoTag)
	h.put64(8, p.LUN)
	h.SetSequence(p.Sequence)
	h[36] = byte(p.Event)
	h[37] = p.VendorCode
	h.put16(38, p.Parameter1)
	h.put16(40, p.Parameter2)
	h.put16(42, p.Parameter3)
}
