package main

import (
	"errors"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/pdu/iscsi"
	"rdmastor/verbs"
)

func usageError(format string, args ...any) error { return exit.Errorf(exit.Invalid, format, args...) }

// ioStatus returns the exit status for an error of -m io.
func ioStatus(err error) exit.Code {
	if chosen, ok := errors.AsType[*exit.Error](err); ok {
		return chosen.Code
	}
	if refused, ok := errors.AsType[*initiator.LoginError](err); ok {
		switch {
		case refused.Status == iscsi.LoginAuthenticationFailed || refused.Status == iscsi.LoginNotAuthorized:
			return exit.NotAuthorized
		case !refused.Status.Temporary():
			return exit.LoginFatal
		}
	}
	is := func(kind error) bool { return errors.Is(err, kind) }
	switch {
	case is(rdma.ErrNotBuiltIn) || is(verbs.ErrNoDevice):
		return exit.NoTransport
	case is(initiator.ErrConnect) && is(initiator.ErrTimeout):
		return exit.ConnectTimeout
	case is(initiator.ErrLogout):
		return exit.Logout
	case is(initiator.ErrTimeout):
		return exit.PDUTimeout
	case is(initiator.ErrAuthentication):
		return exit.LoginFatal
	case is(initiator.ErrLogin):
		return exit.Login
	case is(initiator.ErrConnect) || is(initiator.ErrLost):
		return exit.Connection
	case is(initiator.ErrNoLUN):
		return exit.NotFound
	}
	return exit.Failure
}
