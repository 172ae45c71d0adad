// Package control is the protocol between iscsiadm and its daemon.
//
// It uses the abstract socket of open-iscsi's daemon, so that the two can never
// run together. A connection carries one request. The client sends eight zero
// bytes, which open-iscsi reads as an empty and unknown command, then a request
// in JSON, and shuts its side. The daemon answers with JSON replies: one at
// once, one every few seconds while it works, and a last one marked done.
//
// A request that begins otherwise is in open-iscsi's protocol, which the daemon answers too.
package control

import (
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
)

const (
	// Socket is where the daemon listens. Each network namespace has its own.
	Socket = "@ISCSIADM_ABSTRACT_NAMESPACE"

	// version changes when either end could misread the other.
	version      = 1
	preambleSize = 8
	maxRequest   = 1 << 20

	heartbeat = 2 * time.Second
	// patience is how long either end bears the other's silence.
	patience = 30 * time.Second
)

// LoginOptions vary a login.
type LoginOptions struct {
	// NoWait returns as soon as the daemon has accepted the request.
	NoWait bool `json:"no_wait,omitempty"`
	// Multiple allows another session for a node that has one.
	Multiple bool `json:"multiple,omitempty"`
}

// State is the daemon's view of a session, in open-iscsi's words.
type State struct {
	// Connection is "iSCSI Connection State", such as "LOGGED IN" or "TRANSPORT WAIT".
	Connection string `json:"connection"`
	// Session is "Internal iscsid Session State": "NO CHANGE", "REOPEN", "REDIRECT" or "CLEANUP".
	Session string `json:"session"`
}

// A Counter is one of a session's statistics.
type Counter = netlink.Counter

type operation string

const (
	opLogin    operation = "login"
	opLogout   operation = "logout"
	opState    operation = "state"
	opStats    operation = "stats"
	opDiscover operation = "discover"
	opStop     operation = "stop"
)

type request struct {
	Version   int          `json:"version"`
	Operation operation    `json:"operation"`
	SID       int          `json:"sid,omitempty"`
	Record    *db.Record   `json:"record,omitempty"`
	Iface     *db.Record   `json:"iface,omitempty"`
	Options   LoginOptions `json:"options,omitzero"`
}

type reply struct {
	Version  int                `json:"version"`
	Done     bool               `json:"done,omitempty"`
	Code     exit.Code          `json:"code,omitempty"`
	Cause    string             `json:"cause,omitempty"`
	SID      int                `json:"sid,omitempty"`
	State    State              `json:"state,omitzero"`
	Counters []Counter          `json:"counters,omitempty"`
	Targets  []initiator.Target `json:"targets,omitempty"`
}

// checkPeer fails unless the other end belongs to uid. An abstract socket has no
// permissions: anyone may connect to it, or bind it first.
func checkPeer(conn *net.UnixConn, uid uint32) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	var readErr error
	err = raw.Control(func(fd uintptr) { peer, readErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(err, readErr); err != nil {
		return err
	}
	if peer.Uid != uid {
		return fmt.Errorf("process %d belongs to user %d", peer.Pid, peer.Uid)
	}
	return nil
}
