// Package initiator is an iSCSI initiator in user space, over TCP or iSER.
//
// A [Session] has one connection, no goroutine of its own, and no recovery:
// the first failure of the connection ends it. It makes progress, and answers
// the target's pings, only inside its own methods, so its goroutine must not
// block for long elsewhere.
package initiator

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/pdu/iscsi"
)

// A transport moves PDUs and command data for a session.
type transport interface {
	// ready reports whether there is room to send another command or ping answer.
	ready() bool
	// send queues a PDU. data stays untouched until flush.
	send(h *iscsi.Header, data []byte)
	// sendCommand queues c's PDU with its first immediate bytes, and lets the
	// target at the rest of its data until release.
	sendCommand(h *iscsi.Header, c *Command, immediate int) error
	release(c *Command) error
	flush() error
	// receive waits until deadline at most, and gives the session what arrived.
	receive(deadline time.Time) error
	wake()
	// close returns once nothing touches any command's data.
	close()
	describe(info *Info)
}

// Info describes a session.
type Info struct {
	// Portal is the one reached, after any redirection.
	Portal      Portal
	TargetAlias string
	// Provider is the RDMA provider, and empty on TCP. Device is its adapter.
	Provider, Device string
	// CRC reports that software iWARP computes MPA's checksum.
	CRC    bool
	Params negotiate.Params
}

// A Session is a login to a target. It is for one goroutine, but for Wake.
type Session struct {
	options   Options
	portal    Portal
	transport transport
	loggedIn  bool
	state     LoginResult
	// header is where PDUs are encoded: a local would escape to the heap.
	header iscsi.Header
	// err is why the session ended.
	err error
	// farewell is the target's notice that it would end the connection.
	farewell string

	// A command goes from waiting to slots, and from there to finished, or to
	// delayed and back to waiting.
	waiting, delayed   []*Command
	slots              []*Command
	freeSlots          []uint16
	finished, returned []*Command
	unfinished         int
	generation         uint16

	// now is read once per batch. No timeout or retry is due before alarm.
	// listened is when the last look for input began. All are by readClock.
	now, alarm, listened time.Time
	// away is how far readClock is behind the real time.
	away time.Duration
	// woken is a Wake that no Wait has answered.
	woken atomic.Bool

	pings []iscsi.NOPIn
	// reply is the answer to the login, text or logout request under way.
	reply *reply
	// early holds PDUs that came in one batch with a login response, after it.
	early []reply
}

type reply struct {
	opcode  iscsi.Opcode
	arrived bool
	header  iscsi.Header
	data    []byte
}

func newSession(portal Portal, options Options) *Session {
	s := &Session{options: options, portal: portal, slots: make([]*Command, options.Depth)}
	for slot := range options.Depth {
		s.freeSlots = append(s.freeSlots, uint16(slot))
	}
	return s
}

// Info describes the session.
func (s *Session) Info() Info {
	info := Info{Portal: s.portal, TargetAlias: s.state.TargetAlias, Params: s.state.Params}
	s.transport.describe(&info)
	return info
}

// Submit queues c for the next Wait. c and its data are the session's until
// Wait returns c or an error, or the session is closed.
func (s *Session) Submit(c *Command) {
	c.Err, c.Transferred, c.task = nil, 0, task{}
	s.waiting = append(s.waiting, c)
	s.unfinished++
}

// Wait sends what it can in one batch, waits for input or Wake, and returns the
// commands that have finished: perhaps none. The slice is valid until the next
// Wait. An error has ended the session, and every command in it.
func (s *Session) Wait() ([]*Command, error) {
	if len(s.finished) == 0 {
		if s.woken.Load() {
			s.transport.wake() // Do may have used up the transport's.
		}
		if err := s.step(time.Time{}); err != nil {
			return nil, err
		}
	}
	s.woken.Store(false)
	s.finished, s.returned = s.returned[:0], s.finished
	return s.returned, nil
}

// Wake makes the current Wait return, or else the next. Any goroutine may call it.
func (s *Session) Wake() {
	s.woken.Store(true)
	s.transport.wake()
}

// Do runs c to its end. Other commands that finish meanwhile are kept for Wait.
func (s *Session) Do(c *Command) error {
	s.Submit(c)
	for !c.done {
		if err := s.step(time.Time{}); err != nil {
			return err
		}
	}
	s.finished = slices.DeleteFunc(s.finished, func(other *Command) bool { return other == c })
	return c.Err
}

// Logout ends the session in good order, and closes it whatever the outcome.
// It returns nil if the session had ended already.
func (s *Session) Logout() error {
	defer s.Close()
	if s.err != nil || s.unfinished > 0 {
		return nil // Closing abandons commands as well as a logout would.
	}
	request := iscsi.LogoutRequest{
		Immediate: true, Reason: iscsi.LogoutCloseSession,
		TaskTag: controlTag, CmdSN: s.state.CmdSN, ExpStatSN: s.state.ExpStatSN,
	}
	request.Encode(&s.header)
	response, err := s.exchange(nil, iscsi.OpLogoutResponse, s.readClock().Add(s.options.Timeout))
	if err != nil {
		return fmt.Errorf("%w: %w", ErrLogout, err)
	}
	if result := iscsi.ParseLogoutResponse(&response.header).Result; result != iscsi.LogoutClosed {
		return fmt.Errorf("%w: the target answered: %v", ErrLogout, result)
	}
	if s.Info().Device != "" {
		s.awaitHangUp()
	}
	return nil
}

// awaitHangUp gives the target a moment to disconnect first. On an adapter our
// disconnect can overtake the acknowledgement of its Logout Response, and
// Linux's target logs a kernel warning when that Send is flushed.
func (s *Session) awaitHangUp() {
	for deadline := s.readClock().Add(200 * time.Millisecond); s.readClock().Before(deadline); {
		if s.step(deadline) != nil {
			return
		}
	}
}

// Close drops the connection. When it returns, nothing touches a command's data.
func (s *Session) Close() { _ = s.fail(net.ErrClosed) }

// fail ends the session, and returns the first cause.
func (s *Session) fail(cause error) error {
	if s.err == nil {
		s.err = cause
		s.transport.close()
	}
	return s.err
}

// lost explains a failure of the transport.
func (s *Session) lost(err error) error {
	switch {
	case s.farewell != "":
		return fmt.Errorf("%w: %s", ErrLost, s.farewell)
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w: the target closed it", ErrLost)
	}
	return fmt.Errorf("%w: %w", ErrLost, err)
}

// step sends one batch and handles one, waiting until deadline at most if that is set.
func (s *Session) step(deadline time.Time) error {
	if s.err != nil {
		return s.err
	}
	s.readClock()
	if err := s.checkClock(); err != nil {
		return s.fail(err)
	}
	s.answerPings()
	if err := s.startCommands(); err != nil {
		return s.fail(err)
	}
	if err := s.transport.flush(); err != nil {
		return s.fail(err)
	}
	if err := s.listen(earlier(deadline, s.alarm)); err != nil {
		return s.fail(err)
	}
	// Data that an R2T asked for must be out before its command can be returned.
	if err := s.transport.flush(); err != nil {
		return s.fail(err)
	}
	return nil
}

// exchange sends s.header with data, and waits for the one response.
func (s *Session) exchange(data []byte, opcode iscsi.Opcode, deadline time.Time) (*reply, error) {
	request, sent := s.header, false
	response := &reply{opcode: opcode}
	s.reply = response
	defer func() { s.reply = nil }()
	for !response.arrived {
		if s.expired(deadline) {
			return nil, s.fail(fmt.Errorf("%w: no %v within %v", ErrTimeout, opcode, s.options.Timeout))
		}
		if s.err == nil && !sent && s.transport.ready() {
			s.transport.send(&request, data)
			sent = true
		}
		// A target may hang up straight after a refusal or a logout.
		if err := s.step(deadline); err != nil && !response.arrived {
			return nil, err
		}
	}
	return response, nil
}
