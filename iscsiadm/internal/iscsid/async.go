package iscsid

import (
	"errors"
	"time"

	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

// Unit attentions that change what the kernel should know of the disks (SPC-5 annex F).
const (
	capacityChanged scsi.SenseCode = 0x2a09
	lunsChanged     scsi.SenseCode = 0x3f0e
)

// handlePDU deals with what the kernel passes up in the full feature phase.
// An error means that the connection must be made anew.
func (s *session) handlePDU(event netlink.Event) error {
	switch event.Header.Opcode() {
	case iscsi.OpAsyncMessage:
		return s.handleAsync(iscsi.ParseAsyncMessage(&event.Header), event.Data)
	case iscsi.OpNOPIn: // The kernel answers pings, and passes up only late answers to ours.
	default:
		s.log.Debug("ignoring a PDU", "sid", s.id.SID, "opcode", event.Header.Opcode().String())
	}
	return nil
}

// handleAsync follows RFC 7143 section 11.9.1.
func (s *session) handleAsync(message iscsi.AsyncMessage, data []byte) error {
	switch message.Event {
	case iscsi.AsyncSCSI:
		s.handleSense(data)
	case iscsi.AsyncLogout:
		s.sayGoodbye()
		return errors.New("the target asked for a logout")
	case iscsi.AsyncNegotiate:
		return errors.New("the target asked to negotiate again")
	case iscsi.AsyncDropConnection, iscsi.AsyncDropSession:
		s.timeToWait = time.Duration(message.Parameter2) * time.Second
		s.log.Warn("the target will drop the connection", "sid", s.id.SID, "wait", s.timeToWait)
	default:
		s.log.Debug("ignoring an asynchronous message", "sid", s.id.SID, "event", message.Event.String())
	}
	return nil
}

func (s *session) handleSense(data []byte) {
	const lengthSize = 2
	sense, err := scsi.ParseSense(data[min(lengthSize, len(data)):])
	switch {
	case err != nil:
		s.log.Debug("ignoring a SCSI event", "sid", s.id.SID, "cause", err)
	case sense.Code == lunsChanged:
		offer(s.scan, struct{}{})
	case sense.Code == capacityChanged:
		offer(s.refresh, struct{}{})
	}
}
