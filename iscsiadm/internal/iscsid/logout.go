package iscsid

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/pdu/iscsi"
)

// Together these keep a logout from a dead target under 10 seconds.
const (
	maxSilence     = 5 * time.Second
	maxGoodbyeWait = 3 * time.Second
	pingInterval   = time.Second
)

// maxFlush is how long a target that still answers pings may take to flush its disks.
const maxFlush = 2 * time.Minute

// logOut ends the session: in good order if the target answers, and by force if not.
func (s *session) logOut() error {
	s.setState(inLogout, stageCleanup)
	if s.up {
		switch err := s.removeDisks(); {
		case errors.Is(err, errExiting): // The next daemon finds it unbound, and finishes.
			return &exit.Error{Code: exit.DaemonIO, Err: err}
		case err != nil:
			s.log.Warn("ending the session by force", "sid", s.id.SID, "cause", err)
		default:
			s.sayGoodbye()
		}
	}
	if err := s.destroy(); err != nil {
		return err
	}
	s.log.Info("logged out", "sid", s.id.SID)
	return nil
}

// removeDisks waits while the kernel flushes and detaches the disks. Pings tell
// a slow flush, which must not be cut short, from a target that is gone.
func (s *session) removeDisks() error {
	if s.machine.TargetState(s.id.SID) == targetUnbound {
		return nil
	}
	if err := s.kernel.Unbind(s.id); err != nil {
		return err
	}
	silence, limit, pinging := time.NewTimer(maxSilence), time.After(maxFlush), false
	for tick := time.Tick(pingInterval); ; {
		select {
		case <-s.daemon.ctx.Done():
			return errExiting
		case <-silence.C:
			return errors.New("the target does not answer")
		case <-limit:
			return errors.New("the disks are still busy after " + maxFlush.String())
		case <-tick:
			if s.machine.TargetState(s.id.SID) == targetUnbound { // The event was lost.
				return nil
			}
			pinging = pinging || s.ping() == nil
		case event := <-s.events:
			if err := failureOf(event); err != nil || event.Kind == netlink.Unbound {
				return err
			}
			pinging = false
			silence.Reset(maxSilence)
		}
	}
}

func (s *session) ping() error {
	var header iscsi.Header
	(&iscsi.NOPOut{Immediate: true, TransferTag: iscsi.NoTag}).Encode(&header)
	return s.kernel.Send(s.id, &header, nil)
}

// sayGoodbye sends a Logout. The connection ends whatever the answer.
func (s *session) sayGoodbye() {
	ctx, cancel := context.WithTimeout(context.Background(), min(s.config.logoutTimeout, maxGoodbyeWait))
	defer cancel()
	var header iscsi.Header
	(&iscsi.LogoutRequest{Immediate: true, Reason: iscsi.LogoutCloseSession}).Encode(&header)
	response, err := s.exchange(ctx, &header, nil, iscsi.OpLogoutResponse)
	if err != nil {
		s.log.Debug("the logout was not answered", "sid", s.id.SID, "cause", err)
		return
	}
	s.timeToWait = time.Duration(iscsi.ParseLogoutResponse(&response.Header).Time2Wait) * time.Second // RFC 7143 11.15.3
}

// destroy removes whatever the kernel has of the session. Commands in flight fail.
func (s *session) destroy() error {
	s.setState(inLogout, stageCleanup)
	s.disconnect(netlink.Terminate)
	if s.id.SID == 0 {
		return nil
	}
	defer s.recordWWIDs() // With no devices left, this removes the file.
	var err error
	if s.hasConnection {
		err = s.kernel.DestroyConnection(s.id)
	}
	last := s.kernel.DestroySession(s.id)
	if last == nil {
		return nil
	}
	if _, readErr := s.machine.Session(s.id.SID); errors.Is(readErr, fs.ErrNotExist) {
		return nil
	}
	err = errors.Join(err, last)
	s.log.Error("cannot remove the session", "sid", s.id.SID, "cause", err)
	return &exit.Error{Code: exit.Internal, Err: err}
}
