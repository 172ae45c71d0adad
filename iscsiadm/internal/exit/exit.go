// Package exit holds open-iscsi's exit statuses, which its callers depend on.
package exit

import (
	"errors"
	"fmt"
)

// A Code is an exit status.
type Code int

// The statuses, in open-iscsi's order.
const (
	OK Code = iota
	Failure
	SessionNotFound
	NoMemory
	Connection
	Login
	Database
	Invalid
	ConnectTimeout
	Internal
	Logout
	PDUTimeout
	NoTransport
	Access
	TransportCaps
	SessionExists
	BadRequest
	ISNSUnavailable
	DaemonIO
	LoginFatal
	DaemonUnreachable
	NotFound
	Sysfs
	HostNotFound
	NotAuthorized
	ISNSQuery
	ISNSRegistration
	Unsupported
	Busy
	Again
	UnknownDiscoveryType
	ChildTerminated
	NotConnected
	RequestTimeout
)

var texts = [...]string{
	Failure:              "unknown error",
	SessionNotFound:      "session not found",
	NoMemory:             "no available memory",
	Connection:           "encountered connection failure",
	Login:                "encountered iSCSI login failure",
	Database:             "encountered iSCSI database failure",
	Invalid:              "invalid parameter",
	ConnectTimeout:       "connection timed out",
	Internal:             "internal error",
	Logout:               "encountered iSCSI logout failure",
	PDUTimeout:           "iSCSI PDU timed out",
	NoTransport:          "iSCSI driver not found. Please make sure it is loaded, and retry the operation",
	Access:               "daemon access denied",
	TransportCaps:        "iSCSI driver does not support requested capability.",
	SessionExists:        "session exists",
	BadRequest:           "Unknown request",
	ISNSUnavailable:      "iSNS service not supported",
	DaemonIO:             "could not communicate to iscsid",
	LoginFatal:           "encountered non-retryable iSCSI login failure",
	DaemonUnreachable:    "could not connect to iscsid",
	NotFound:             "no objects found",
	Sysfs:                "sysfs lookup failure",
	HostNotFound:         "host not found",
	NotAuthorized:        "iSCSI login failed due to authorization failure",
	ISNSQuery:            "iSNS query failed",
	ISNSRegistration:     "iSNS registration failed",
	Unsupported:          "operation not supported",
	Busy:                 "device or resource in use",
	Again:                "operation failed but retry may succeed",
	UnknownDiscoveryType: "unknown discovery type",
	ChildTerminated:      "child process terminated",
	NotConnected:         "target likely not connected",
	RequestTimeout:       "iscsid request timed out",
}

// String returns open-iscsi's words for c, which callers search for.
func (c Code) String() string {
	if c < 0 || int(c) >= len(texts) {
		return texts[Failure]
	}
	return texts[c]
}

// An Error is a failure that has chosen its exit status.
type Error struct {
	Code Code
	// Err says why. It is nil if that has been printed already, or needs no words.
	Err error
}

func (e *Error) Error() string {
	if e.Err == nil {
		return e.Code.String()
	}
	return e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// Errorf returns an error with a status and a message.
func Errorf(code Code, format string, args ...any) error {
	return &Error{code, fmt.Errorf(format, args...)}
}

// Silent returns an error that only sets the status, or nil for OK.
func Silent(code Code) error {
	if code == OK {
		return nil
	}
	return &Error{Code: code}
}

// IsSilent reports whether err has nothing to print.
func IsSilent(err error) bool {
	chosen, ok := errors.AsType[*Error](err)
	return err == nil || ok && chosen.Err == nil
}

// CodeOf returns the status of the outermost [Error] in err: OK for nil, and
// Failure if there is none.
func CodeOf(err error) Code {
	if err == nil {
		return OK
	}
	if chosen, ok := errors.AsType[*Error](err); ok {
		return chosen.Code
	}
	return Failure
}
