package initiator

import (
	"errors"
	"fmt"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

// Kinds of failure, for errors.Is. A timeout while connecting is both
// ErrConnect and ErrTimeout.
var (
	ErrConnect  = errors.New("cannot connect")
	ErrLogin    = errors.New("login failed")
	ErrLogout   = errors.New("logout failed")
	ErrLost     = errors.New("lost the connection")
	ErrTimeout  = errors.New("timed out")
	ErrProtocol = errors.New("the target broke the protocol")
	// ErrAuthentication is a login that either end refused for want of
	// credentials or authorization. It is also a [*LoginError] if the target did.
	ErrAuthentication = errors.New("authentication failed")
	ErrNoLUN          = errors.New("no such LUN")
)

func protocolError(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrProtocol, fmt.Errorf(format, args...))
}

// A LoginError is a target's refusal of a login, or its redirection.
type LoginError struct {
	Status iscsi.LoginStatus
	// MovedTo is set if Status is a redirection.
	MovedTo Portal
}

func (e *LoginError) Error() string {
	return fmt.Sprintf("the target answered: %v (status %04x)", e.Status, uint16(e.Status))
}

// Is makes the statuses for bad credentials and no authorization match [ErrAuthentication].
func (e *LoginError) Is(kind error) bool {
	return kind == ErrAuthentication && (e.Status == iscsi.LoginAuthenticationFailed || e.Status == iscsi.LoginNotAuthorized)
}

// A StatusError is a command's bad status. The session goes on.
type StatusError struct {
	Status scsi.Status
	// Sense is zero unless Status is CHECK CONDITION and the target sent some.
	Sense scsi.Sense
}

func (e *StatusError) Error() string {
	if e.Sense == (scsi.Sense{}) {
		return "the target answered " + e.Status.String()
	}
	return e.Sense.String()
}

// senseOf returns the sense in err, or zero.
func senseOf(err error) scsi.Sense {
	if status, ok := errors.AsType[*StatusError](err); ok {
		return status.Sense
	}
	return scsi.Sense{}
}
