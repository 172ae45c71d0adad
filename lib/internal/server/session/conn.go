package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
	"rdmastor/internal/sys/buffer"
)

const (
	loginTimeout = 15 * time.Second
	// linger lets the initiator take a last response and disconnect first.
	linger = time.Second
)

var errLoginTimeout = errors.New("the login did not finish in time")

// A Link moves a connection's messages and data. Only Wake is for other goroutines.
type Link interface {
	// Receive waits for input, at most until deadline or Wake, and hands it to the protocol.
	Receive(deadline time.Time) error
	Wake()
	// Flush sends the batch.
	Flush() error
	Flow() Flow
	// Trim frees what an idle connection does not need.
	Trim()
	// Close returns once the link touches no task's buffer.
	Close() error
}

// Flow is how a link's data is moving.
type Flow struct {
	// Copied counts the unsent bytes that are outside the queue's buffers.
	Copied int
	// Progress changes while a write's data comes, or what holds it up moves.
	Progress uint64
	// Delivered says that closing now would lose nothing that was flushed.
	Delivered bool
}

// A Protocol is iSCSI's or SRP's side of one connection, and runs on its goroutine.
type Protocol interface {
	// Noun is "session" or "channel", for messages.
	Noun() string
	// Accept answers the caller, and sets the Conn's Link and Recorder.
	Accept(ctx context.Context, caller portal.Caller) error
	// Tick adds to the batch any news of the window, and a ping if asked to. dead says why
	// the initiator should be given up, if it should. An error ends the connection.
	Tick(ping bool, dead error) error
	// Readmitted follows a reload. If refused is set, the connection must end.
	Readmitted(lunsChanged bool, refused error)
	// Dismiss adds to the batch whatever asks the initiator to reconnect at once.
	// It reports false if the initiator is to end the connection.
	Dismiss() (mayClose bool)
	// Explain says at which stage the connection ended and why, or nil for an ordinary end.
	Explain(cause error) (stage string, abnormal error)
}

// A Conn is a connection. Only its own goroutine uses it, except for End and the
// fields that are fixed when it joins a session.
type Conn struct {
	Host *Host
	// Local and Remote are zero on native InfiniBand.
	Local, Remote netip.AddrPort
	// Peer names the other end in reports, whose causes begin with Initiator if that is set.
	Peer, Initiator string
	End             context.CancelCauseFunc

	Link     Link
	Recorder *trace.Recorder
	Queue    *scsi.Queue // nil until Start
	Watch    Watch

	protocol Protocol
	ctx      context.Context //nolint:containedctx // It is the connection's life.
	pass     *gate.Pass
	session  *session
	number   int // in its session
	channel  func() statetree.Channel

	began, deadline     time.Time // the deadline holds while it is not watched
	watched, closing    bool
	ping                ping
	draining, dismissed bool
	failure             error // why the target is closing it, unless that is orderly
}

// Admit runs a caller's connection, if the gate has room for it.
func (h *Host) Admit(caller portal.Caller, speak func(*Conn) Protocol) {
	_, remote := caller.Ends()
	c := &Conn{Host: h, Local: caller.Local, Remote: caller.Remote, Peer: remote.String(), began: time.Now()}
	if !c.Remote.IsValid() {
		c.Peer = remote.Addr().String()
	}
	c.ctx, c.End = context.WithCancelCause(h.ctx)
	var err error
	if c.pass, err = h.Gate.Enter(remote.Addr(), c.End); err != nil {
		c.End(err)
		caller.Refuse()
		c.Report("accept", err)
		return
	}
	c.protocol = speak(c)
	c.SetLoginTimeout(loginTimeout)
	h.running.Add(1)
	go c.accept(caller)
}

// Account is where the connection's memory counts.
func (c *Conn) Account() *buffer.Account { return c.pass.Account() }

// SetLoginTimeout says how long after the connection began it must be watched.
func (c *Conn) SetLoginTimeout(limit time.Duration) { c.deadline = c.began.Add(limit) }

// BeginWatch ends the login. The Host's timeouts fill in for those that are not set.
func (c *Conn) BeginWatch(timeouts config.Timeouts) {
	c.Watch, c.watched = newWatch(timeouts.Or(c.Host.Timeouts), time.Now()), true
}

// Finish ends the connection once the batch has left. failure, if any, goes in its trace.
func (c *Conn) Finish(failure error) {
	c.watched, c.closing, c.deadline, c.failure = false, true, time.Now().Add(linger), failure
}

// IsEnding reports whether the target has begun to end the connection, by End, Finish or a drain.
func (c *Conn) IsEnding() bool { return c.ctx.Err() != nil || c.closing || c.dismissed }

// Report tells the operator why something was refused or dropped.
func (c *Conn) Report(stage string, cause error) {
	if c.Initiator != "" {
		cause = fmt.Errorf("%s: %w", c.Initiator, cause)
	}
	c.Host.Report(c.Peer, stage, cause)
}

func (c *Conn) accept(caller portal.Caller) {
	ctx, cancel := context.WithDeadlineCause(c.ctx, c.deadline, errLoginTimeout)
	err := c.protocol.Accept(ctx, caller)
	if cancel(); err != nil {
		c.stop(err)
		return
	}
	context.AfterFunc(c.ctx, c.Link.Wake)
	c.serve(c.receive())
}

// serve runs the loop, from just after a receive that returned err, and then stops the
// connection. If a disk blocks it, it returns early, and another call goes on with it.
func (c *Conn) serve(err error) {
	for ; ; err = c.receive() {
		if err == nil {
			if c.Queue != nil && !c.Queue.Start() {
				return
			}
			err = c.answer()
		}
		switch {
		case c.closing && (err != nil || c.Link.Flow().Delivered && !c.draining):
			err = nil
		case c.ctx.Err() != nil:
			err = context.Cause(c.ctx)
		case err == nil:
			continue
		}
		c.stop(err)
		return
	}
}

// receive waits for input, and handles all that has come.
func (c *Conn) receive() error {
	deadline := c.deadline
	if c.Queue != nil && !c.Queue.MaySleep() {
		deadline = c.began
	} else if c.watched {
		deadline = c.Watch.nextTick()
	}
	c.Recorder.NewBatch()
	return c.Link.Receive(deadline)
}

// answer sends all that is ready in one batch.
func (c *Conn) answer() error {
	if c.Queue != nil {
		c.Queue.Poll()
		c.dismissIfDrained()
		if ping := c.writesNeedPing(); c.watched && (c.Queue.WindowOpened() || ping) {
			if err := c.protocol.Tick(ping, nil); err != nil {
				return err
			}
		}
	}
	err := c.Link.Flush()
	if err == nil && c.Queue != nil {
		err = c.Queue.Unsent(c.Link.Flow().Copied)
	}
	switch now := time.Now(); {
	case err != nil:
		return err
	case c.watched && c.Watch.due(now):
		return c.tick(now)
	case !c.watched && !now.Before(c.deadline):
		return errLoginTimeout
	}
	return nil
}

func (c *Conn) tick(now time.Time) error {
	doing := activity{Progress: c.Link.Flow().Progress}
	if c.Queue != nil {
		doing.Busy, doing.AwaitsData = c.Queue.Tick()
	}
	if !doing.Busy && c.Watch.trimDue() {
		c.Link.Trim()
	}
	if err := c.protocol.Tick(c.Watch.tick(now, doing)); err != nil {
		return err
	}
	return c.Link.Flush()
}

// stop follows the order in the package comment. A nil cause is an orderly end.
func (c *Conn) stop(cause error) {
	defer c.End(net.ErrClosed)
	if c.Link != nil {
		if err := c.Link.Close(); err != nil {
			c.Host.Report(c.Peer, "close", err)
		}
	}
	if c.session != nil {
		defer c.Host.joined.Add(-1)
	}
	if c.Queue != nil {
		c.Queue.Stop()
		defer c.Queue.Close()
	}
	defer c.Host.running.Done()
	if c.pass.Leave(); c.session != nil {
		c.leave()
	}

	stage, cause := c.protocol.Explain(cause)
	if c.Host.ctx.Err() != nil || c.Host.draining.Load() {
		cause = nil
	} else if cause != nil {
		c.Report(stage, cause)
	}
	if c.Recorder != nil {
		c.Recorder.End(trace.Ending{Cause: cmp.Or(c.failure, cause), LoggedIn: c.Queue != nil})
	}
}
