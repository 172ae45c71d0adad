package initiator

import (
	"encoding/binary"
	"fmt"
	"time"

	"rdmastor/pdu/scsi"
)

const (
	maxAttentions  = 16
	firstBusyDelay = time.Millisecond
	busyDoublings  = 8
)

// An outcome is the end of a task, from a SCSI Response or the last Data-In.
type outcome struct {
	// failure is the iSCSI response code; the rest is valid only if it is 0.
	failure             uint8
	status              scsi.Status
	overflow, underflow bool
	residual            uint32
	// segment is a SCSI Response's data.
	segment []byte
}

// complete takes c out of flight, and finishes it or arranges its retry.
func (s *Session) complete(c *Command, o outcome) error {
	slot := uint16(c.tag)
	s.slots[slot], s.freeSlots = nil, append(s.freeSlots, slot)
	if err := s.transport.release(c); err != nil {
		return err
	}
	var sense scsi.Sense
	if o.status == scsi.CheckCondition {
		sense = parseSense(o.segment)
	}
	switch {
	case o.failure != 0:
		c.Err = fmt.Errorf("the target failed to run the command (iSCSI response 0x%02x)", o.failure)
	case o.status == scsi.Good || sense.Key == scsi.RecoveredError:
		c.Transferred, c.Err = s.transferred(c, o)
	case s.retry(c, o.status, sense):
		return nil
	default:
		c.Err = &StatusError{Status: o.status, Sense: sense}
	}
	c.done = true
	s.unfinished--
	s.finished = append(s.finished, c)
	return nil
}

// parseSense returns zero for sense that is missing or unreadable: the status
// alone still fails the command.
func parseSense(segment []byte) scsi.Sense {
	if len(segment) < 2 {
		return scsi.Sense{}
	}
	length := min(int(binary.BigEndian.Uint16(segment)), len(segment)-2)
	sense, _ := scsi.ParseSense(segment[2 : 2+length])
	return sense
}

// transferred checks the length of a successful command.
func (s *Session) transferred(c *Command, o outcome) (int, error) {
	n := len(c.Data)
	if o.underflow {
		n -= int(min(o.residual, uint32(n)))
	}
	if !s.state.Params.RDMAExtensions { // RDMA moves data unseen.
		n = min(n, c.moved)
	}
	switch {
	case c.AllowShort:
	case n < len(c.Data):
		return 0, fmt.Errorf("the target reported success, but moved only %d of %d bytes", n, len(c.Data))
	case o.overflow && o.residual > 0:
		return 0, fmt.Errorf("the target reported success, but wanted %d bytes more than the %d expected", o.residual, n)
	}
	return n, nil
}

// retry queues c again if the target did not run it and asks for just that.
func (s *Session) retry(c *Command, status scsi.Status, sense scsi.Sense) bool {
	if sense.Key == scsi.UnitAttention && c.attentions < maxAttentions {
		c.attentions++
		s.waiting = append(s.waiting, c)
		return true
	}
	if status != scsi.Busy && status != scsi.TaskSetFull {
		return false
	}
	delay := firstBusyDelay << min(c.busy, busyDoublings)
	c.busy++
	c.retryAt = s.readClock().Add(delay)
	// Leave the last attempt time to be answered, so that the error says BUSY.
	if c.deadline.Sub(c.retryAt) < s.options.Timeout/4 {
		return false
	}
	s.delayed = append(s.delayed, c)
	s.alarm = earlier(s.alarm, c.retryAt)
	return true
}
