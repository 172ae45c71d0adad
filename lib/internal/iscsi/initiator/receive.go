package initiator

import (
	"bytes"
	"fmt"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

// maxPings is how many of the target's pings may wait for room to answer.
const maxPings = 64

// handle takes one PDU. The data of a Data-In is already where placeData said;
// any other data is valid only during the call.
func (s *Session) handle(h *iscsi.Header, data []byte) error {
	op := h.Opcode()
	if s.loginAnswered() {
		s.early = append(s.early, reply{header: *h, data: bytes.Clone(data)})
		return nil
	}
	if !s.loggedIn {
		return s.takeReply(h, data)
	}
	sequence := h.Sequence()
	s.moveWindow(sequence)
	if op != iscsi.OpDataIn && op != iscsi.OpR2T && op != iscsi.OpNOPIn {
		s.state.ExpStatSN = sequence.StatSN + 1
	}
	switch op {
	case iscsi.OpDataIn:
		return s.takeData(h)
	case iscsi.OpSCSIResponse:
		return s.takeResponse(h, data)
	case iscsi.OpR2T:
		return s.takeR2T(h)
	case iscsi.OpNOPIn:
		return s.takePing(iscsi.ParseNOPIn(h))
	case iscsi.OpAsyncMessage:
		s.takeNews(iscsi.ParseAsyncMessage(h).Event)
		return nil
	case iscsi.OpReject:
		what := "PDU"
		if len(data) >= iscsi.HeaderLength {
			what = (*iscsi.Header)(data).Opcode().String()
		}
		return fmt.Errorf("the target rejected a %s: %v", what, iscsi.ParseReject(h).Reason)
	}
	return s.takeReply(h, data)
}

// loginAnswered reports that a login response, perhaps the last, is yet to be read.
func (s *Session) loginAnswered() bool { return !s.loggedIn && s.reply != nil && s.reply.arrived }

// moveWindow ignores numbers that are stale or senseless (RFC 7143 section 4.2.2.1).
func (s *Session) moveWindow(n iscsi.Sequence) {
	if !iscsi.Before(n.MaxCmdSN, n.ExpCmdSN-1) && iscsi.Before(s.state.MaxCmdSN, n.MaxCmdSN) {
		s.state.MaxCmdSN = n.MaxCmdSN
	}
}

func (s *Session) takeReply(h *iscsi.Header, data []byte) error {
	r := s.reply
	if r == nil || r.arrived || r.opcode != h.Opcode() {
		return protocolError("it sent an unexpected %v", h.Opcode())
	}
	r.arrived, r.header, r.data = true, *h, bytes.Clone(data)
	return nil
}

// placeData returns where the data of a Data-In belongs. The session has asked
// for data in order, so counting bytes proves that there is no gap.
func (s *Session) placeData(h *iscsi.Header) ([]byte, error) {
	c, err := s.find(h)
	if err != nil {
		return nil, err
	}
	pdu := iscsi.ParseDataIn(h)
	switch {
	case c.Write:
		return nil, protocolError("it sent Data-In for a write")
	case pdu.DataLength == 0:
		return nil, nil
	case pdu.Offset != uint32(c.moved) || pdu.DataLength > len(c.Data)-c.moved:
		return nil, protocolError("it sent %d bytes for offset %d of a %d-byte read that had reached %d",
			pdu.DataLength, pdu.Offset, len(c.Data), c.moved)
	}
	return c.Data[c.moved : c.moved+pdu.DataLength], nil
}

func (s *Session) takeData(h *iscsi.Header) error {
	c, err := s.find(h)
	if err != nil {
		return err
	}
	pdu := iscsi.ParseDataIn(h)
	c.moved += pdu.DataLength
	if !pdu.HasStatus {
		return nil
	}
	s.state.ExpStatSN = pdu.StatSN + 1
	return s.complete(c, outcome{
		status: scsi.Status(pdu.Status), overflow: pdu.Overflow, underflow: pdu.Underflow, residual: pdu.Residual,
	})
}

func (s *Session) takeResponse(h *iscsi.Header, data []byte) error {
	c, err := s.find(h)
	if err != nil {
		return err
	}
	pdu := iscsi.ParseSCSIResponse(h)
	return s.complete(c, outcome{
		failure: pdu.Response, status: scsi.Status(pdu.Status), segment: data,
		overflow: pdu.Overflow, underflow: pdu.Underflow, residual: pdu.Residual,
	})
}

func (s *Session) takeR2T(h *iscsi.Header) error {
	c, err := s.find(h)
	if err != nil {
		return err
	}
	pdu := iscsi.ParseR2T(h)
	switch {
	case !c.Write:
		return protocolError("it sent an R2T for a read")
	case pdu.Offset != uint32(c.moved) || pdu.Length == 0 || pdu.Length > uint32(len(c.Data)-c.moved):
		return protocolError("it asked for %d bytes at offset %d of a %d-byte write that had reached %d",
			pdu.Length, pdu.Offset, len(c.Data), c.moved)
	}
	s.sendData(c, pdu.TransferTag, int(pdu.Length))
	return nil
}

func (s *Session) takePing(ping iscsi.NOPIn) error {
	if ping.TransferTag == iscsi.NoTag {
		return nil // It only moves the window.
	}
	if len(s.pings) == maxPings {
		return protocolError("it sent over %d pings without taking an answer", maxPings)
	}
	s.pings = append(s.pings, ping)
	return nil
}

func (s *Session) answerPings() {
	for s.loggedIn && len(s.pings) > 0 && s.transport.ready() {
		answer := iscsi.NOPOut{
			Immediate: true, LUN: s.pings[0].LUN, TaskTag: iscsi.NoTag, TransferTag: s.pings[0].TransferTag,
			CmdSN: s.state.CmdSN, ExpStatSN: s.state.ExpStatSN,
		}
		answer.Encode(&s.header)
		s.transport.send(&s.header, nil)
		s.pings = s.pings[1:]
	}
}

// takeNews notes why the connection may be about to end. With nowhere to move
// to, the session works on until the target does end it.
func (s *Session) takeNews(event iscsi.AsyncEvent) {
	switch event {
	case iscsi.AsyncLogout, iscsi.AsyncDropConnection, iscsi.AsyncDropSession, iscsi.AsyncNegotiate:
		s.farewell = "the target ended it after a notice: " + event.String()
	default:
	}
}
