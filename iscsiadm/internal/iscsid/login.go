package iscsid

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/pdu/iscsi"
)

const maxRedirects = 16

// isid is open-iscsi's formula. Neither daemon stores the ISID, and a target
// knows a session's reservations by it, so both must derive the same.
func isid(sid int) [6]byte {
	return [6]byte{0x00, 0x02, 0x3d, byte(sid >> 16), byte(sid >> 8), byte(sid)}
}

// isFatal reports whether a first login should not be tried again.
func isFatal(err error) bool {
	switch exit.CodeOf(err) {
	case exit.ConnectTimeout, exit.PDUTimeout, exit.Login:
		return false
	default:
		return true
	}
}

// logIn makes one attempt, following redirections. A failure leaves the connection stopped.
func (s *session) logIn(stage string) error {
	portal := s.home
	for range maxRedirects {
		err := s.logInAt(portal, stage)
		if err == nil {
			return nil
		}
		s.setState(connecting, stage)
		s.disconnect(netlink.Recover)
		refusal, ok := errors.AsType[*initiator.LoginError](err)
		if !ok || !refusal.Status.Redirect() {
			return err
		}
		portal = refusal.MovedTo
		s.log.Info("redirected", "to", portal.String())
		if refusal.Status == iscsi.LoginMovedPermanently {
			s.home = portal
		}
		if stage == stageNone {
			stage = stageRedirect
		}
	}
	return exit.Errorf(exit.Login, "the target redirected the login %d times in a row", maxRedirects)
}

func (s *session) logInAt(portal initiator.Portal, stage string) error {
	ctx, cancel := context.WithTimeout(s.ctx, s.config.loginTimeout)
	defer cancel()
	s.setState(connecting, stage)
	if err := s.connect(ctx, portal); err != nil {
		return err
	}
	s.setState(inLogin, stage)
	if err := s.describe(); err != nil {
		return &exit.Error{Code: exit.Login, Err: err}
	}
	result, err := s.negotiate(ctx)
	if err != nil {
		return err
	}
	if err := s.start(ctx, result); err != nil {
		return &exit.Error{Code: exit.Login, Err: err}
	}
	s.up, s.expStatSN = true, result.ExpStatSN
	s.timeToWait = time.Duration(result.Params.DefaultTime2Wait) * time.Second
	s.setState(loggedIn, stageNone)
	return nil
}

// attach puts the kernel's connection on an endpoint, making the session if this is its first.
func (s *session) attach(endpoint netlink.Endpoint) error {
	if s.id.SID == 0 {
		if err := s.create(); err != nil {
			return &exit.Error{Code: exit.Internal, Err: err}
		}
	}
	if err := s.discardEvents(); err != nil {
		return err
	}
	s.bound = true // Even a refusal may need a stop to clear it.
	if err := s.kernel.Bind(s.id, endpoint); err != nil {
		return &exit.Error{Code: exit.Login, Err: err}
	}
	return nil
}

func (s *session) create() error {
	s.creating.Lock()
	defer s.creating.Unlock()
	id, err := s.kernel.CreateSession(s.id.Transport, s.endpoint, s.config.maxCommands, s.config.queueDepth)
	if err != nil {
		return err
	}
	s.id = id
	s.lock.Lock()
	s.bySID[id.SID] = s
	s.lock.Unlock()
	err = s.kernel.CreateConnection(id)
	s.hasConnection = err == nil
	return err
}

type paramValue struct {
	param netlink.Param
	value string
}

func number[T int | uint16 | uint32](n T) string { return strconv.FormatInt(int64(n), 10) }

func flag(on bool) string {
	if on {
		return "1"
	}
	return "0"
}

func (s *session) setAll(values []paramValue) error {
	for _, v := range values {
		if v.value == "" {
			continue
		}
		if err := s.kernel.Set(s.id, v.param, v.value); err != nil {
			return err
		}
	}
	return nil
}

// describe tells the kernel what is known before login. Other programs read it back from sysfs.
func (s *session) describe() error {
	c := &s.config
	err := s.setAll([]paramValue{
		{netlink.TargetName, c.target},
		{netlink.PersistentAddress, c.portal.Host},
		{netlink.PersistentPort, number(c.portal.Port)},
		{netlink.RecoveryTimeout, number(c.recoveryTimeout)},
		{netlink.Username, c.chap.Initiator.Name},
		{netlink.UsernameIn, c.chap.Target.Name},
		{netlink.Password, c.chap.Initiator.Secret},
		{netlink.PasswordIn, c.chap.Target.Secret},
		{netlink.FastAbort, flag(c.fastAbort)},
		{netlink.AbortTimeout, number(c.abortTimeout)},
		{netlink.LUResetTimeout, number(c.luResetTimeout)},
		{netlink.TargetResetTimeout, number(c.targetResetTimeout)},
		{netlink.PingTimeout, number(c.pingTimeout)},
		{netlink.PingInterval, number(c.pingInterval)},
		{netlink.IfaceName, c.iface},
		{netlink.InitiatorName, c.initiatorName},
		{netlink.DiscoverySession, flag(c.target == "")},
	})
	if err == nil && c.netdev != "" {
		err = s.kernel.SetHost(s.id, netlink.NetdevName, c.netdev)
	}
	if err == nil && c.hardwareAddress != "" {
		err = s.kernel.SetHost(s.id, netlink.HardwareAddress, c.hardwareAddress)
	}
	return err
}

func (s *session) negotiate(ctx context.Context) (initiator.LoginResult, error) {
	login := initiator.NewLogin(initiator.LoginConfig{
		InitiatorName: s.config.initiatorName, InitiatorAlias: s.config.initiatorAlias, TargetName: s.config.target,
		ISID: isid(s.id.SID), Wishes: s.config.wishes, CHAP: s.config.chap,
	})
	for {
		var request iscsi.Header
		text := login.Request(&request)
		response, err := s.exchange(ctx, &request, text, iscsi.OpLoginResponse)
		if err != nil {
			return initiator.LoginResult{}, err
		}
		copy(response.Header[16:20], request[16:20]) // The kernel put its own task tag on the request.
		done, err := login.Response(&response.Header, response.Data)
		if err != nil {
			return initiator.LoginResult{}, &exit.Error{Code: refusalCode(err), Err: err}
		}
		if done {
			return login.Result(), nil
		}
	}
}

func refusalCode(err error) exit.Code {
	refusal, ok := errors.AsType[*initiator.LoginError](err)
	switch {
	case !ok:
		return exit.LoginFatal
	case refusal.Status == iscsi.LoginAuthenticationFailed || refusal.Status == iscsi.LoginNotAuthorized:
		return exit.NotAuthorized
	case refusal.Status.Temporary():
		return exit.Login
	}
	return exit.LoginFatal
}

// exchange sends a PDU and waits for its answer.
func (s *session) exchange(ctx context.Context, request *iscsi.Header, data []byte, answer iscsi.Opcode) (netlink.Event, error) {
	if err := s.kernel.Send(s.id, request, data); err != nil {
		return netlink.Event{}, &exit.Error{Code: exit.Login, Err: err}
	}
	for {
		select {
		case <-ctx.Done():
			return netlink.Event{}, exit.Errorf(exit.PDUTimeout, "%v sent no %v in time", s.peer, answer)
		case event := <-s.events:
			if err := failureOf(event); err != nil {
				return event, &exit.Error{Code: exit.PDUTimeout, Err: fmt.Errorf("%v sent no %v: %w", s.peer, answer, err)}
			}
			if event.Kind == netlink.ReceivedPDU && event.Header.Opcode() == answer {
				return event, nil
			}
		}
	}
}

// start gives the kernel what was agreed, and lets commands flow.
func (s *session) start(ctx context.Context, result initiator.LoginResult) error {
	p := result.Params
	if p.RDMAExtensions {
		p.MaxRecvDataSegmentLength, p.MaxXmitDataSegmentLength = p.InitiatorRecvDataSegmentLength, p.TargetRecvDataSegmentLength
	}
	if result.PortalGroupTag >= 0 {
		s.config.tpgt = result.PortalGroupTag
	}
	err := s.setAll([]paramValue{
		{netlink.MaxRecvDataLength, number(p.MaxRecvDataSegmentLength)},
		{netlink.MaxXmitDataLength, number(p.MaxXmitDataSegmentLength)},
		{netlink.HeaderDigest, flag(p.HeaderDigest == negotiate.DigestCRC32C)},
		{netlink.DataDigest, flag(p.DataDigest == negotiate.DigestCRC32C)},
		{netlink.InitialR2T, flag(p.InitialR2T)},
		{netlink.MaxR2T, number(p.MaxOutstandingR2T)},
		{netlink.ImmediateData, flag(p.ImmediateData)},
		{netlink.FirstBurst, number(min(p.FirstBurstLength, p.MaxBurstLength))},
		{netlink.MaxBurst, number(p.MaxBurstLength)},
		{netlink.PDUInOrder, flag(p.DataPDUInOrder)},
		{netlink.DataSequenceInOrder, flag(p.DataSequenceInOrder)},
		{netlink.ErrorRecoveryLevel, "0"},
		{netlink.ExpStatSN, number(result.ExpStatSN)},
		{netlink.PortalGroupTag, number(s.config.tpgt)},
	})
	if err != nil {
		return err
	}
	if err := s.removeReplacedDevices(ctx, result.Params); err != nil {
		return err
	}
	err = s.kernel.Start(s.id)
	if errors.Is(err, syscall.ENOTCONN) { // The connection has failed since the login.
		s.recordImmediateDrop()
	}
	return err
}
