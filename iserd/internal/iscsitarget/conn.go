package iscsitarget

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

// A datamover is TCP or iSER, as a connection uses it (RFC 5047).
type datamover interface {
	// send adds a PDU to the batch; data must stay as it is until the flush.
	send(h *iscsi.Header, data []byte)
	// Unsent counts the bytes that wait for the initiator to take them.
	Unsent() int
	// begin is told of a task before it is submitted.
	begin(t *scsi.Task) error
}

type phase uint8

const (
	loggingIn phase = iota
	discovering
	serving
	leaving // a logout waits for aborted tasks
	closing // the last response has been queued
)

// A conn is iSCSI's side of a connection: its phase, its numbering and its requests.
type conn struct {
	*session.Conn
	server *Server
	mover  datamover
	phase  phase
	login  *login // nil once it has succeeded
	terms

	statSN, expCmdSN, maxCmdSN uint32
	out                        iscsi.Header // the PDU being sent
	lastPing                   iscsi.NOPIn

	dataSNs  []uint32 // by task slot: of the next Data-Out
	managing int      // task management requests not yet answered
	text     textExchange
}

// terms are what a login settles.
type terms struct {
	target    string // empty in discovery
	tsih, cid uint16
	params    negotiate.Params
	// window counts commands, and maxReply is the most data in a NOP-In or a Text Response.
	window, maxReply int
	// provider is the RDMA provider's name, and empty on TCP.
	provider string
}

func (t *terms) overRDMA() bool { return t.provider != "" }

func (*conn) Noun() string { return "session" }

func (c *conn) Accept(ctx context.Context, caller portal.Caller) error {
	c.login = &login{conn: c, userErr: c.server.layout.Load().config.AdmitUser(c.Remote.Addr(), caller.LookUpUID)}
	stream, request, err := caller.Identify(ctx)
	switch {
	case err != nil:
		return err
	case stream != nil:
		return c.acceptTCP(stream)
	}
	return c.acceptISER(ctx, request)
}

func (c *conn) Explain(cause error) (stage string, abnormal error) {
	stage = "login"
	switch c.phase {
	case discovering:
		stage = "discovery"
	case serving, leaving:
		stage = c.Noun()
	}
	switch {
	case !errors.Is(cause, io.EOF) && !errors.Is(cause, syscall.ECONNRESET) && !errors.Is(cause, syscall.EPIPE):
		return stage, cause
	case c.phase == discovering || c.phase == loggingIn && c.login.rounds == 0 && !c.overRDMA():
		return stage, nil // open-iscsi leaves discovery so, and monitors only knock
	}
	return stage, errors.New("the initiator disconnected without logging out")
}

// finish ends the connection once the response just queued has left.
func (c *conn) finish(failure error) {
	c.phase = closing
	c.Finish(failure)
}

// dismiss is finish for a connection that is refused or dropped.
func (c *conn) dismiss(stage string, cause error) {
	c.Report(stage, cause)
	c.finish(cause)
}

func (c *conn) Tick(pingDue bool, dead error) error {
	if dead != nil || c.phase != serving {
		return dead
	}
	advertised := c.maxCmdSN
	ping := iscsi.NOPIn{TaskTag: iscsi.NoTag, Sequence: c.sequence()}
	switch {
	case pingDue:
		ping.TransferTag = c.NewPing()
		c.lastPing = ping
	case c.maxCmdSN != advertised: // no answer may come to open the window
		ping.TransferTag = iscsi.NoTag
	default:
		return nil
	}
	ping.Encode(&c.out)
	c.mover.send(&c.out, nil)
	return nil
}

func (c *conn) Readmitted(lunsChanged bool, refused error) {
	if c.phase == serving && refused != nil {
		c.announce(iscsi.AsyncMessage{Event: iscsi.AsyncDropSession}, nil)
		c.dismiss("reload", refused)
	} else if c.phase == serving && lunsChanged {
		// open-iscsi scans for LUNs on this, but not on the unit attention.
		var sense senseSegment
		c.announce(iscsi.AsyncMessage{Event: iscsi.AsyncSCSI}, sense.encode(wire.Sense{Key: wire.UnitAttention, Code: wire.LUNsChanged}))
	}
}

// Dismiss gives a Time2Wait of 0, here or in the Logout Response (RFC 7143 11.9.1). Over iSER the
// initiator must leave first: Linux fails a command that it queues just as the target disconnects.
func (c *conn) Dismiss() (mayClose bool) {
	if c.overRDMA() {
		c.announce(iscsi.AsyncMessage{Event: iscsi.AsyncLogout, Parameter3: uint16(session.FinishLimit / time.Second)}, nil)
		return false
	}
	c.announce(iscsi.AsyncMessage{Event: iscsi.AsyncDropConnection, Parameter1: c.cid}, nil)
	c.phase = closing
	return true
}

func (c *conn) announce(message iscsi.AsyncMessage, data []byte) {
	message.DataLength, message.Sequence = len(data), c.status()
	message.Encode(&c.out)
	c.mover.send(&c.out, data)
}

// sequence returns the numbers for a PDU that carries no status.
func (c *conn) sequence() iscsi.Sequence {
	open := c.window
	if c.Queue != nil {
		open -= c.Queue.Occupied()
	}
	if limit := c.expCmdSN + uint32(open) - 1; iscsi.Before(c.maxCmdSN, limit) {
		c.maxCmdSN = limit
	}
	return iscsi.Sequence{StatSN: c.statSN, ExpCmdSN: c.expCmdSN, MaxCmdSN: c.maxCmdSN}
}

// status returns the numbers for a PDU that does, and uses up a StatSN.
func (c *conn) status() iscsi.Sequence {
	sequence := c.sequence()
	c.statSN++
	return sequence
}
