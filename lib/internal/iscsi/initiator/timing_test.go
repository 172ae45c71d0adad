package initiator

import (
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

// script is a transport whose every receive runs the next batch, or else waits.
type script struct {
	batches []func() error
	woken   bool
}

func (*script) ready() bool                                    { return true }
func (*script) send(*iscsi.Header, []byte)                     {}
func (*script) sendCommand(*iscsi.Header, *Command, int) error { return nil }
func (*script) release(*Command) error                         { return nil }
func (*script) flush() error                                   { return nil }
func (*script) close()                                         {}
func (*script) describe(*Info)                                 {}
func (p *script) wake()                                        { p.woken = true }

func (p *script) receive(deadline time.Time) error {
	defer func() { p.woken = false }()
	if len(p.batches) > 0 {
		batch := p.batches[0]
		p.batches = p.batches[1:]
		return batch()
	}
	if !p.woken {
		time.Sleep(time.Until(deadline))
	}
	return nil
}

func scripted() (*Session, *script) {
	s, p := newSession(Portal{}, Options{Depth: 1, Timeout: time.Minute}), new(script)
	s.transport, s.loggedIn, s.state.MaxCmdSN = p, true, 8
	return s, p
}

func answer(s *Session, c *Command, status scsi.Status) func() error {
	return func() error {
		var h iscsi.Header
		(&iscsi.SCSIResponse{TaskTag: c.tag, Status: byte(status)}).Encode(&h)
		return s.handle(&h, nil)
	}
}

func TestSuspensionIsNotTheTargetsFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		suspend := func() error { time.Sleep(time.Hour); return nil }
		partOfAnAnswer := func() error { return nil }
		s, p := scripted()
		var c Command
		p.batches = []func() error{
			suspend, partOfAnAnswer, answer(s, &c, scsi.Busy),
			func() error { time.Sleep(time.Second); return nil }, answer(s, &c, scsi.Good),
			suspend, func() error { return s.handle(&iscsi.Header{byte(iscsi.OpLogoutResponse)}, nil) },
		}
		if err := s.Do(&c); err != nil {
			t.Fatal(err)
		}
		if err := s.Logout(); err != nil {
			t.Fatal(err)
		}

		s, _ = scripted()
		start := time.Now()
		wantError(t, s.Do(&c), ErrTimeout, "did not finish")
		if waited := time.Since(start); waited != time.Minute {
			t.Errorf("a silent target was given %v", waited)
		}
	})
}

func TestDoLeavesAWakeForWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, p := scripted()
		var c Command
		p.batches = []func() error{answer(s, &c, scsi.Good)}
		s.Wake()
		if err := s.Do(&c); err != nil {
			t.Fatal(err)
		}
		for i, wantWoken := range []bool{true, false} {
			start := time.Now()
			if _, err := s.Wait(); err != nil || (time.Since(start) == 0) != wantWoken {
				t.Errorf("Wait %d took %v, with error %v", i, time.Since(start), err)
			}
		}
	})
}

func TestPDUsInOneBatchWithALoginResponse(t *testing.T) {
	login := func(response iscsi.LoginResponse) (*Session, error) {
		s, p := scripted()
		s.loggedIn = false
		p.batches = []func() error{func() error {
			var batch [3]iscsi.Header
			response.Encode(&batch[0])
			(&iscsi.AsyncMessage{Event: iscsi.AsyncLogout, Sequence: iscsi.Sequence{StatSN: 1}}).Encode(&batch[1])
			(&iscsi.NOPIn{TransferTag: 9, Sequence: iscsi.Sequence{ExpCmdSN: 1, MaxCmdSN: 32}}).Encode(&batch[2])
			tcp := tcpTransport{session: s}
			for i := range batch {
				if _, err := tcp.Sink(&batch[i]); err != nil {
					return err
				}
				if err := tcp.Handle(&batch[i], nil, false); err != nil {
					return err
				}
			}
			return nil
		}}
		return s, s.login(LoginConfig{InitiatorName: testName, Wishes: wishes(false)})
	}
	s, err := login(endOperational)
	if err != nil || s.state.MaxCmdSN != 32 || s.state.ExpStatSN != 2 || len(s.pings) != 1 || s.farewell == "" {
		t.Errorf("error %v, state %+v, %d pings, notice %q", err, s.state, len(s.pings), s.farewell)
	}
	_, err = login(goOn)
	wantError(t, err, ErrProtocol, "unexpected")
}
