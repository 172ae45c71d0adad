package iscsitarget

import (
	"bytes"
	"errors"
	"fmt"

	"rdmastor/pdu/iscsi"
)

// maxDiscoveryBacklog is small, since anyone may open a discovery session.
const maxDiscoveryBacklog = 256 << 10

var errNotReading = errors.New("the initiator keeps sending but takes no replies")

// checkSize refuses a PDU with more data than the target agreed to take.
func (c *conn) checkSize(h *iscsi.Header) error {
	limit := int(c.params.MaxRecvDataSegmentLength)
	switch {
	case c.phase == loggingIn && h.Opcode() != iscsi.OpLoginRequest:
		return fmt.Errorf("%v came where a Login Request must; is the peer an iSCSI initiator?", h.Opcode())
	case c.phase == loggingIn:
		limit = loginSegment
	case c.params.RDMAExtensions:
		limit = int(c.params.TargetRecvDataSegmentLength)
	}
	if h.DataLength() > limit {
		return fmt.Errorf("%v has %d bytes of data, more than the %d allowed", h.Opcode(), h.DataLength(), limit)
	}
	return nil
}

// handle takes any PDU but solicited Data-Out. An error ends the connection.
func (c *conn) handle(h *iscsi.Header, data []byte) error {
	if err := c.checkSize(h); err != nil {
		return err
	}
	opcode := h.Opcode()
	if opcode == iscsi.OpNOPOut {
		c.Watch.HeardPing = true
	} else {
		c.Watch.Heard = true
	}
	switch {
	case c.phase == loggingIn:
		c.login.handle(iscsi.ParseLoginRequest(h), data)
		return nil
	case c.phase >= leaving:
		return nil
	case c.phase == discovering && c.mover.Unsent() > maxDiscoveryBacklog:
		return errNotReading
	case opcode == iscsi.OpDataOut && c.phase == serving:
		return c.handleUnsolicited(iscsi.ParseDataOut(h), data)
	case opcode == iscsi.OpSNACK:
		c.reject(h, iscsi.RejectProtocolError) // there is no recovery at level 0
		return nil
	case opcode == iscsi.OpSCSICommand && c.phase == serving, opcode == iscsi.OpTaskRequest && c.phase == serving,
		opcode == iscsi.OpNOPOut, opcode == iscsi.OpTextRequest, opcode == iscsi.OpLogoutRequest:
	default:
		return fmt.Errorf("%v is not allowed in this session", opcode)
	}

	if due, err := c.takeCmdSN(h); !due {
		return err
	}
	switch opcode {
	case iscsi.OpSCSICommand:
		return c.handleCommand(h, data)
	case iscsi.OpTaskRequest:
		c.handleTaskRequest(iscsi.ParseTaskRequest(h))
	case iscsi.OpNOPOut:
		c.handleNOP(iscsi.ParseNOPOut(h), data)
	case iscsi.OpTextRequest:
		return c.handleText(h, data)
	default:
		c.handleLogout(iscsi.ParseLogoutRequest(h))
	}
	return nil
}

// takeCmdSN reports whether a request is due. One outside the window is ignored
// (RFC 7143 4.2.2.1); a gap inside it could never be filled on one connection.
func (c *conn) takeCmdSN(h *iscsi.Header) (due bool, err error) {
	switch cmdSN := h.CmdSN(); {
	case h.Immediate():
		return true, nil
	case iscsi.Before(cmdSN, c.expCmdSN) || iscsi.Before(c.maxCmdSN, cmdSN):
		c.Host.Log.Warn("ignored a request outside the command window", "peer", c.Peer,
			"cmdsn", cmdSN, "expected", c.expCmdSN, "max", c.maxCmdSN)
		return false, nil
	case cmdSN != c.expCmdSN:
		return false, fmt.Errorf("%v has CmdSN %d where %d is due", h.Opcode(), cmdSN, c.expCmdSN)
	}
	c.expCmdSN++
	return true, nil
}

func (c *conn) reject(h *iscsi.Header, reason iscsi.RejectReason) {
	c.Report("request", fmt.Errorf("rejected a %v: %v", h.Opcode(), reason))
	reject := iscsi.Reject{Reason: reason, DataLength: iscsi.HeaderLength, Sequence: c.status()}
	reject.Encode(&c.out)
	c.mover.send(&c.out, bytes.Clone(h[:]))
}

func (c *conn) handleNOP(ping iscsi.NOPOut, data []byte) {
	if ping.TaskTag == iscsi.NoTag {
		c.PingAnswered(ping.TransferTag)
		return
	}
	data = data[:min(len(data), c.maxReply)]
	pong := iscsi.NOPIn{DataLength: len(data), LUN: ping.LUN, TaskTag: ping.TaskTag, TransferTag: iscsi.NoTag, Sequence: c.status()}
	pong.Encode(&c.out)
	c.mover.send(&c.out, data)
}

func (c *conn) handleLogout(request iscsi.LogoutRequest) {
	respond := func(result iscsi.LogoutResult) {
		response := iscsi.LogoutResponse{Result: result, TaskTag: request.TaskTag, Sequence: c.status()}
		response.Encode(&c.out)
		c.mover.send(&c.out, nil)
	}
	leave := func() {
		respond(iscsi.LogoutClosed)
		c.finish(nil)
	}
	switch {
	case request.Reason == iscsi.LogoutCloseConnection && request.CID != c.cid:
		respond(iscsi.LogoutCIDNotFound)
	case request.Reason != iscsi.LogoutCloseConnection && request.Reason != iscsi.LogoutCloseSession:
		respond(iscsi.LogoutRecoveryUnsupported)
	case c.Queue == nil:
		leave()
	default:
		if request.Reason == iscsi.LogoutCloseSession {
			c.RecordLogout()
		}
		c.phase = leaving
		c.Queue.Abort(everyTask, leave)
	}
}
