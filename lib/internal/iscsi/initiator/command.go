package initiator

import (
	"fmt"
	"slices"
	"time"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
	"rdmastor/verbs"
)

// A task tag is a generation and then a slot, so that a stale one matches
// nothing. controlTag, for text and logout, names no slot.
const (
	slotBits   = 16
	controlTag = MaxDepth
)

// A Command is one SCSI command. It may be submitted again once it has finished.
type Command struct {
	LUN uint16
	CDB [16]byte
	// Data is sent if Write is set, and otherwise filled.
	Data  []byte
	Write bool
	// AllowShort says that Data is only room for an answer of any length.
	AllowShort bool
	// ID is the caller's.
	ID int

	// Err is why the command failed: a [*StatusError] as a rule.
	Err error
	// Transferred counts the bytes of Data that a successful command moved.
	Transferred int

	task
}

// task is the session's record of a command.
type task struct {
	tag uint32
	// moved counts the bytes that PDUs have carried in this attempt.
	moved             int
	deadline, retryAt time.Time
	attentions, busy  int
	done              bool
	// exposed is Data as an iSER target may reach it.
	exposed   verbs.Region
	isExposed bool
}

// startCommands sends waiting commands while the window and the slots allow.
func (s *Session) startCommands() error {
	started := 0
	for _, c := range s.waiting {
		if len(s.freeSlots) == 0 || iscsi.Before(s.state.MaxCmdSN, s.state.CmdSN) || !s.transport.ready() {
			break
		}
		if err := s.start(c); err != nil {
			return err
		}
		started++
	}
	s.waiting = slices.Delete(s.waiting, 0, started)
	return nil
}

func (s *Session) start(c *Command) error {
	last := len(s.freeSlots) - 1
	slot := s.freeSlots[last]
	s.freeSlots, s.slots[slot] = s.freeSlots[:last], c
	s.generation++
	c.tag, c.moved = uint32(s.generation)<<slotBits|uint32(slot), 0

	unsolicited := 0
	if c.Write {
		c.moved = s.immediateLength(len(c.Data))
		if !s.state.Params.InitialR2T {
			unsolicited = min(len(c.Data), int(s.state.Params.FirstBurstLength)) - c.moved
		}
	}
	pdu := iscsi.SCSICommand{
		Final:          unsolicited == 0,
		Read:           !c.Write && len(c.Data) > 0,
		Write:          c.Write && len(c.Data) > 0,
		Attribute:      iscsi.AttributeSimple,
		DataLength:     c.moved,
		LUN:            scsi.EncodeLUN(c.LUN),
		TaskTag:        c.tag,
		ExpectedLength: uint32(len(c.Data)),
		CmdSN:          s.state.CmdSN,
		ExpStatSN:      s.state.ExpStatSN,
		CDB:            c.CDB,
	}
	pdu.Encode(&s.header)
	s.state.CmdSN++
	if err := s.transport.sendCommand(&s.header, c, c.moved); err != nil {
		return err
	}
	s.sendData(c, iscsi.NoTag, unsolicited)
	return nil
}

// immediateLength says how much of a write goes in its command PDU. Over iSER
// that is all or nothing: Linux's targets take the advertised address to be
// that of the first solicited byte, and the RFC's that of the first byte, so
// only then do they agree.
func (s *Session) immediateLength(length int) int {
	p := &s.state.Params
	switch {
	case !p.ImmediateData:
		return 0
	case !p.RDMAExtensions:
		return min(length, int(p.FirstBurstLength), int(p.MaxXmitDataSegmentLength))
	case length <= int(min(p.FirstBurstLength, p.TargetRecvDataSegmentLength)):
		return length
	}
	return 0
}

// sendData sends c's next length bytes as one sequence of Data-Out PDUs.
func (s *Session) sendData(c *Command, transferTag uint32, length int) {
	for dataSN, end := uint32(0), c.moved+length; c.moved < end; dataSN++ {
		size := min(end-c.moved, int(s.state.Params.MaxXmitDataSegmentLength))
		pdu := iscsi.DataOut{
			Final:       c.moved+size == end,
			DataLength:  size,
			LUN:         scsi.EncodeLUN(c.LUN),
			TaskTag:     c.tag,
			TransferTag: transferTag,
			ExpStatSN:   s.state.ExpStatSN,
			DataSN:      dataSN,
			Offset:      uint32(c.moved),
		}
		pdu.Encode(&s.header)
		s.transport.send(&s.header, c.Data[c.moved:c.moved+size])
		c.moved += size
	}
}

// find returns the command in flight that h belongs to.
func (s *Session) find(h *iscsi.Header) (*Command, error) {
	tag := h.TaskTag()
	if slot := int(uint16(tag)); slot < len(s.slots) && s.slots[slot] != nil && s.slots[slot].tag == tag {
		return s.slots[slot], nil
	}
	return nil, protocolError("it sent a %v for task %#x, which is not in flight", h.Opcode(), tag)
}

// checkClock starts the clocks of new commands, requeues those whose delay is
// over, and fails if any is overdue.
func (s *Session) checkClock() error {
	for _, c := range s.waiting {
		if c.deadline.IsZero() {
			c.deadline = s.now.Add(s.options.Timeout)
			s.alarm = earlier(s.alarm, c.deadline)
		}
	}
	if s.alarm.IsZero() || s.now.Before(s.alarm) {
		return nil
	}
	s.alarm = time.Time{}
	s.delayed = slices.DeleteFunc(s.delayed, func(c *Command) bool {
		if s.now.Before(c.retryAt) {
			s.alarm = earlier(s.alarm, c.retryAt)
			return false
		}
		s.waiting = append(s.waiting, c)
		return true
	})
	if s.overdue(s.slots) {
		return fmt.Errorf("%w: the target did not finish a command within %v", ErrTimeout, s.options.Timeout)
	}
	if s.overdue(s.waiting) {
		return fmt.Errorf("%w: the target had no room for a command within %v", ErrTimeout, s.options.Timeout)
	}
	return nil
}

// overdue also brings the alarm forward to the commands' first deadline.
func (s *Session) overdue(commands []*Command) bool {
	for _, c := range commands {
		if c == nil {
			continue
		}
		if s.expired(c.deadline) {
			return true
		}
		s.alarm = earlier(s.alarm, c.deadline)
	}
	return false
}
