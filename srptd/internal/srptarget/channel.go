package srptarget

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"rdmastor/internal/server/rdmalink"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
	"rdmastor/pdu/srp"
)

const (
	// credits is how many requests a channel may have outstanding, as with ib_srpt.
	credits = 128
	// inboxes leaves room for the answer to a credit request, and a logout.
	inboxes = credits + 2
)

// A channel is SRP's side of one connection.
type channel struct {
	*rdmalink.Link
	conn            *session.Conn
	server          *Server
	initiator       string // its name, once it has logged in
	immediateOffset int    // 0 without immediate data
	// Any goroutine may read these.
	counts struct{ commands, immediate, tables, aborts, credits atomic.Uint64 }

	buffers []buffer // by task slot
	spoken  bool     // anything has come

	held      int    // credits that the initiator has, or will have
	managing  int    // task management requests not yet answered
	creditTag uint64 // of the last credit request
	crediting bool   // it has not been answered

	command srp.Command
	scratch []byte
}

func (c *channel) snapshot() statetree.Channel {
	return statetree.Channel{
		Credits: c.counts.credits.Load(), Commands: c.counts.commands.Load(),
		Immediate: c.counts.immediate.Load(), Tables: c.counts.tables.Load(), Aborts: c.counts.aborts.Load(),
	}
}

func (*channel) Noun() string { return "channel" }

func (c *channel) Flush() error {
	c.offerCredits(false)
	c.counts.credits.Store(uint64(c.held))
	return c.Link.Flush()
}

func (c *channel) Tick(ping bool, dead error) error {
	// On iWARP a ping cannot leave until the initiator has spoken, and Linux may
	// never use a channel. TCP's own probes notice if that one dies.
	if dead != nil && (c.spoken || c.Unsent() == 0) {
		return dead
	}
	c.offerCredits(ping)
	return nil
}

// Readmitted announces no new LUNs: Linux scans for them only when it is asked to.
func (*channel) Readmitted(bool, error) {}

// Dismiss sends no SRP_T_LOGOUT: Linux only logs that, and reconnects after reconnect_delay in any case.
func (*channel) Dismiss() (mayClose bool) { return true }

func (c *channel) Explain(cause error) (stage string, abnormal error) {
	switch {
	case errors.Is(cause, io.EOF): // SRP's logout is a disconnect
		return "", nil
	case c.conn.Queue == nil:
		return "login", cause
	}
	return c.Noun(), fmt.Errorf("%s: %w", c.initiator, cause)
}

// owed counts the credits of requests that have ended, answered or not, and
// have not been given back. Being derived, it cannot drift.
func (c *channel) owed() int { return credits - c.held - c.conn.Queue.Occupied() - c.managing }

func (c *channel) grant() uint32 {
	owed := c.owed()
	c.held += owed
	return uint32(owed)
}

// offerCredits returns those of tasks that another channel aborted, for which
// no response of this one may ever come. Offering none serves as a ping.
func (c *channel) offerCredits(ping bool) {
	if c.crediting || !ping && c.owed() == 0 {
		return
	}
	c.crediting, c.creditTag = true, uint64(c.conn.NewPing())
	request := srp.Credit{Type: srp.TypeCreditRequest, Tag: c.creditTag, Credits: c.grant()}
	c.send(nil, request.Append(c.scratch[:0]))
}

func (c *channel) send(t *scsi.Task, iu []byte) {
	c.scratch = iu
	c.conn.Recorder.SRP(trace.Sent, iu)
	copy(c.Send(len(iu), t), iu)
}

// Message takes an information unit.
func (c *channel) Message(iu []byte) error {
	c.spoken = true
	c.conn.Recorder.SRP(trace.Received, iu)
	if len(iu) == 0 {
		return errors.New("an information unit is empty")
	}
	switch kind := srp.Type(iu[0]); kind {
	case srp.TypeCommand, srp.TypeTaskManagement:
		if c.held == 0 {
			return fmt.Errorf("a request came without a credit; there are %d", credits)
		}
		c.held--
		c.conn.Watch.Heard = true
		if kind == srp.TypeCommand {
			return c.handleCommand(iu)
		}
		return c.handleManagement(iu)
	case srp.TypeCreditResponse:
		response, err := srp.ParseCredit(iu)
		if err == nil && (!c.crediting || response.Tag != c.creditTag) {
			err = errors.New("a credit response answers no request")
		}
		if c.crediting, c.conn.Watch.HeardPing = false, true; err == nil {
			c.conn.PingAnswered(uint32(response.Tag))
		}
		return err
	case srp.TypeInitiatorLogout:
		return io.EOF
	default:
		return fmt.Errorf("an information unit has the unknown type 0x%02x", iu[0])
	}
}

// handleManagement answers once the affected tasks can reach neither the store
// nor the initiator's memory, which Linux frees on any answer.
func (c *channel) handleManagement(iu []byte) error {
	request, err := srp.ParseTaskManagement(iu)
	if err != nil {
		return err
	}
	c.managing++
	respond := func(result srp.Result) {
		c.managing--
		c.server.host.Log.Info("task management", "peer", c.conn.Peer, "function", request.Function.String(), "result", uint8(result))
		response := srp.Response{Tag: request.Tag, Credits: c.grant(), HasResult: true, Result: result}
		c.send(nil, response.Append(c.scratch[:0]))
	}
	complete := func() { respond(srp.ResultComplete) }

	switch function := request.Function; {
	case function == srp.AbortTask: // whatever the LUN, so that the task is surely gone
		if c.conn.Queue.Find(request.TaskTag) != nil {
			c.counts.aborts.Add(1)
		}
		c.conn.Queue.Abort(func(t *scsi.Task) bool { return t.Tag == request.TaskTag }, complete)
	case function != srp.AbortTaskSet && function != srp.ClearTaskSet && function != srp.ResetLUN:
		respond(srp.ResultUnsupported)
	case !c.conn.Queue.Has(request.LUN):
		respond(srp.ResultFailed)
	case function == srp.ResetLUN:
		c.conn.Queue.Reset(request.LUN, complete)
	default: // each nexus has its own task set, so clearing it is aborting it
		c.conn.Queue.Abort(func(t *scsi.Task) bool { return t.LUN == request.LUN }, complete)
	}
	return nil
}
