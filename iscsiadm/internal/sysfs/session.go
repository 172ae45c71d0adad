package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A Session is one of the kernel's sessions, with its only connection.
type Session struct {
	ID   int
	Host Host
	// State is LOGGED_IN, FAILED or FREE.
	State string
	// Creator is the netlink port that made the session, or -1 for an adapter's firmware.
	Creator int

	TargetName           string
	TPGT                 int
	Iface, InitiatorName string

	Username, Password, UsernameIn, PasswordIn string

	// Timeouts are in seconds.
	RecoveryTimeout, TargetResetTimeout, LUResetTimeout, AbortTimeout int

	FirstBurstLength, MaxBurstLength, MaxOutstandingR2T int
	// These are 1, 0, or -1 if unknown.
	ImmediateData, InitialR2T int

	Connection Connection
}

// NeverLoggedIn reports whether a session's first login is unfinished. The kernel
// starts the burst length at 0, which no login can agree on.
func (s *Session) NeverLoggedIn() bool { return s.Connection.State != "up" && s.MaxBurstLength == 0 }

// A Connection is a session's connection 0.
type Connection struct {
	// State is "up", "down", "failed" or "bound"; it is empty before Linux 5.7.
	State string
	// Address and Port are the peer now, after any redirection. They may be
	// unknown while the connection is down.
	Address string
	Port    int
	// PersistentAddress and PersistentPort are the portal that was asked for.
	PersistentAddress string
	PersistentPort    int

	// Digests are 1, 0, or -1 if unknown.
	HeaderDigest, DataDigest int

	MaxRecvDataSegmentLength, MaxXmitDataSegmentLength int
	PingTimeout, PingInterval                          int
	ExpStatSN                                          uint32
}

func sessionName(id int) string { return "session" + strconv.Itoa(id) }

func (r Root) sessionDir(id int) string { return r.class("iscsi_session", sessionName(id)) }

func (r Root) connectionDir(id int) string {
	return r.class("iscsi_connection", fmt.Sprintf("connection%d:0", id))
}

// Sessions lists the sessions. One that is being set up, or that serves
// for discovery, has no TargetName.
func (r Root) Sessions() ([]Session, error) {
	return numbered(r.class("iscsi_session", ""), "session", r.Session)
}

// Session reads one session. The error is [fs.ErrNotExist] if there is none.
func (r Root) Session(id int) (Session, error) {
	dir := r.sessionDir(id)
	host, err := r.hostOf(id)
	if err != nil {
		return Session{}, err
	}
	s := Session{
		ID:                 id,
		Host:               host,
		State:              read(dir, "state"),
		Creator:            readInt(dir, "creator"),
		TargetName:         read(dir, "targetname"),
		TPGT:               readInt(dir, "tpgt"),
		Iface:              read(dir, "ifacename"),
		InitiatorName:      read(dir, "initiatorname"),
		Username:           read(dir, "username"),
		Password:           read(dir, "password"),
		UsernameIn:         read(dir, "username_in"),
		PasswordIn:         read(dir, "password_in"),
		RecoveryTimeout:    readInt(dir, "recovery_tmo"),
		TargetResetTimeout: readInt(dir, "tgt_reset_tmo"),
		LUResetTimeout:     readInt(dir, "lu_reset_tmo"),
		AbortTimeout:       readInt(dir, "abort_tmo"),
		FirstBurstLength:   readInt(dir, "first_burst_len"),
		MaxBurstLength:     readInt(dir, "max_burst_len"),
		MaxOutstandingR2T:  readInt(dir, "max_outstanding_r2t"),
		ImmediateData:      readInt(dir, "immediate_data"),
		InitialR2T:         readInt(dir, "initial_r2t"),
		Connection:         readConnection(r.connectionDir(id)),
	}
	// If it went meanwhile, some of the above is missing.
	if _, err := os.Stat(dir); err != nil {
		return Session{}, err
	}
	return s, nil
}

// HasConnection reports whether a session has its connection, which is made after it and destroyed before it.
// A failure to look, as when memory is short, is no proof that it has gone.
func (r Root) HasConnection(id int) bool {
	_, err := os.Stat(r.connectionDir(id))
	return !errors.Is(err, fs.ErrNotExist)
}

// TargetState says whether a session's SCSI target is scanned or unbound. Old kernels have none.
func (r Root) TargetState(id int) string { return read(r.sessionDir(id), "target_state") }

func readConnection(dir string) Connection {
	expStatSN, _ := strconv.ParseUint(read(dir, "exp_statsn"), 10, 32)
	return Connection{
		State:                    read(dir, "state"),
		Address:                  read(dir, "address"),
		Port:                     readInt(dir, "port"),
		PersistentAddress:        read(dir, "persistent_address"),
		PersistentPort:           readInt(dir, "persistent_port"),
		HeaderDigest:             readInt(dir, "header_digest"),
		DataDigest:               readInt(dir, "data_digest"),
		MaxRecvDataSegmentLength: readInt(dir, "max_recv_dlength"),
		MaxXmitDataSegmentLength: readInt(dir, "max_xmit_dlength"),
		PingTimeout:              readInt(dir, "ping_tmo"),
		PingInterval:             readInt(dir, "recv_tmo"),
		ExpStatSN:                uint32(expStatSN),
	}
}

// hostOf relies on the link to a session's directory, which passes through its host's.
func (r Root) hostOf(id int) (Host, error) {
	link, err := os.Readlink(r.sessionDir(id))
	if err != nil {
		return Host{}, err
	}
	host, found := lastNumber(link, "host")
	if !found {
		return Host{}, fmt.Errorf("session %d is on no host: %w", id, fs.ErrNotExist)
	}
	return r.Host(host)
}

func lastNumber(path, prefix string) (int, bool) {
	for _, name := range slices.Backward(strings.Split(path, "/")) {
		if n, ok := number(name, prefix); ok {
			return n, true
		}
	}
	return 0, false
}

// SessionOf returns the id of the session that a path in sysfs belongs to: that
// of the session itself, or of one of its targets, LUNs or disks.
func SessionOf(path string) (int, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return 0, err
	}
	id, found := lastNumber(resolved, "session")
	if !found {
		return 0, fmt.Errorf("%q is not part of an iSCSI session", path)
	}
	return id, nil
}
