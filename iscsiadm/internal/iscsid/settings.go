package iscsid

import (
	"cmp"
	"math"
	"net/netip"
	"strings"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

const (
	transportTCP  = "tcp"
	transportISER = "iser"

	// A segment or burst has from minLength to maxLength bytes (RFC 7143 section 13.12).
	minLength, maxLength = 512, 1<<24 - 1
	// smallSegment is the protocol's default, and the most that the kernel passes up in a PDU.
	smallSegment = 8192
)

// A node is what a session is a login to. target is empty for discovery.
type node struct {
	target           string
	portal           initiator.Portal
	iface, transport string
}

func (n node) same(other node) bool {
	return n.target == other.target && n.iface == other.iface && n.transport == other.transport &&
		n.portal.Port == other.portal.Port && strings.EqualFold(n.portal.Host, other.portal.Host)
}

// settings is what a session takes from its record.
type settings struct {
	node
	tpgt                          int
	initiatorName, initiatorAlias string
	chap                          chap.Config
	wishes                        negotiate.Params

	netdev, hardwareAddress string
	sourceAddress           netip.Addr
	windowSize              int

	loginTimeout, logoutTimeout, activeTimeout time.Duration
	loginRetries, reopenMax                    int
	autoScan                                   bool

	// These are the kernel's. Timeouts are in seconds.
	maxCommands, queueDepth                                           uint16
	recoveryTimeout, abortTimeout, luResetTimeout, targetResetTimeout int
	pingTimeout, pingInterval                                         int
	fastAbort                                                         bool
}

// nodeSettings returns what it could read even with an error.
func nodeSettings(r *db.Record) (settings, error) {
	const session, conn = "node.session.", "node.conn[0]."
	s := ifaceSettings(r)
	s.target, s.tpgt = r.Target(), r.TPGT()
	s.windowSize = r.Int(conn + "tcp.window_size")
	s.loginTimeout = timeout(r, conn+"timeo.login_timeout")
	s.logoutTimeout = timeout(r, conn+"timeo.logout_timeout")
	s.loginRetries = min(r.Int(session+"initial_login_retry_max"), math.MaxUint16)
	s.reopenMax = r.Int(session + "reopen_max")
	s.autoScan = r.Get(session+"scan") != "manual"
	s.maxCommands, s.queueDepth = uint16(r.Int(session+"cmds_max")), uint16(r.Int(session+"queue_depth"))
	s.recoveryTimeout = r.Int(session + "timeo.replacement_timeout")
	s.abortTimeout = r.Int(session + "err_timeo.abort_timeout")
	s.luResetTimeout = r.Int(session + "err_timeo.lu_reset_timeout")
	s.targetResetTimeout = r.Int(session + "err_timeo.tgt_reset_timeout")
	s.pingTimeout, s.pingInterval = r.Int(conn+"timeo.noop_out_timeout"), r.Int(conn+"timeo.noop_out_interval")
	s.fastAbort = r.Bool(session + "iscsi.FastAbort")
	s.wishes = nodeWishes(r)
	err := cmp.Or(s.setPortal(r), s.setCHAP(r, session+"auth."))
	if err == nil && (r.Kind() != db.Node || s.target == "") {
		err = exit.Errorf(exit.Invalid, "the record names no target")
	}
	return s, err
}

func discoverySettings(r, iface *db.Record) (settings, error) {
	const prefix = "discovery.sendtargets."
	s := ifaceSettings(iface)
	s.tpgt = db.UnknownTPGT
	s.loginTimeout = timeout(r, prefix+"timeo.login_timeout")
	s.logoutTimeout = maxGoodbyeWait
	s.activeTimeout = timeout(r, prefix+"timeo.active_timeout")
	s.reopenMax = r.Int(prefix + "reopen_max")
	s.maxCommands, s.queueDepth = 128, 32
	s.wishes = negotiate.Defaults()
	s.wishes.MaxRecvDataSegmentLength = min(length(r, prefix+"iscsi.MaxRecvDataSegmentLength", smallSegment), smallSegment)
	err := cmp.Or(s.setPortal(r), s.setCHAP(r, prefix+"auth."))
	return s, err
}

// ifaceSettings reads an iface record, or the copy of one in a node record.
func ifaceSettings(r *db.Record) settings {
	s := settings{netdev: binding(r.Get(db.KeyNetdev)), hardwareAddress: binding(r.Get(db.KeyHWAddress)), initiatorName: r.Get(db.KeyInitiatorName)}
	s.iface, s.transport = r.IfaceName(), r.Transport()
	s.sourceAddress, _ = netip.ParseAddr(r.Get(db.KeyIPAddress)) // Without one, the route chooses.
	return s
}

// binding returns what ties an iface to a network card, for which "default" means nothing.
func binding(value string) string {
	if strings.EqualFold(value, "default") {
		return ""
	}
	return value
}

func (s *settings) setPortal(r *db.Record) error {
	if r.Address() == "" || r.Port() < 1 || r.Port() > math.MaxUint16 {
		return exit.Errorf(exit.Invalid, "%.255q, port %d is not a portal", r.Address(), r.Port())
	}
	s.portal = initiator.Portal{Host: r.Address(), Port: uint16(r.Port())}
	return nil
}

// setCHAP goes by the secrets and not by authmethod, as open-iscsi does.
func (s *settings) setCHAP(r *db.Record, prefix string) (err error) {
	s.chap.Initiator = chap.Credential{Name: r.Get(prefix + "username"), Secret: r.Get(prefix + "password")}
	s.chap.Target = chap.Credential{Name: r.Get(prefix + "username_in"), Secret: r.Get(prefix + "password_in")}
	if list := r.Get(db.KeyCHAPAlgorithms); list != "" && s.chap.Enabled() {
		s.chap.Algorithms, err = chap.ParseAlgorithms(list)
	}
	if err = cmp.Or(err, s.chap.Check()); err != nil {
		return &exit.Error{Code: exit.Invalid, Err: err}
	}
	return nil
}

func nodeWishes(r *db.Record) negotiate.Params {
	const session, conn = "node.session.iscsi.", "node.conn[0].iscsi."
	within := func(key string, low, high int) uint32 { return uint32(max(low, min(r.Int(key), high))) }
	w := negotiate.Defaults()
	w.InitialR2T, w.ImmediateData = r.Bool(session+"InitialR2T"), r.Bool(session+"ImmediateData")
	w.MaxBurstLength = length(r, session+"MaxBurstLength", 16776192)
	w.FirstBurstLength = min(length(r, session+"FirstBurstLength", 262144), w.MaxBurstLength)
	w.DefaultTime2Wait = within(session+"DefaultTime2Wait", 0, 3600)
	w.DefaultTime2Retain = within(session+"DefaultTime2Retain", 0, 3600)
	w.MaxOutstandingR2T = within(session+"MaxOutstandingR2T", 1, math.MaxUint16)
	receive := length(r, conn+"MaxRecvDataSegmentLength", 262144)
	if r.Transport() == transportISER { // It has no digests.
		w.RDMAExtensions, w.InitiatorRecvDataSegmentLength = true, receive
		w.TargetRecvDataSegmentLength = length(r, conn+"MaxXmitDataSegmentLength", smallSegment)
		return w
	}
	w.MaxRecvDataSegmentLength, w.MaxXmitDataSegmentLength = receive, length(r, conn+"MaxXmitDataSegmentLength", maxLength)
	for _, key := range []string{"HeaderDigest", "DataDigest"} {
		_ = w.Set(key, r.Get(conn+key)) // A record holds only valid lists; without one there is no digest.
	}
	return w
}

// length is a record's length in whole words, or the fallback if the protocol does not allow it.
func length(r *db.Record, key string, fallback uint32) uint32 {
	if n := r.Int(key) &^ 3; n >= minLength && n <= maxLength {
		return uint32(n)
	}
	return fallback
}

// timeout takes 0 for the built-in value, as open-iscsi does.
func timeout(r *db.Record, key string) time.Duration {
	if r.Int(key) <= 0 {
		r = db.New(r.Kind())
	}
	return min(r.Seconds(key), 24*time.Hour)
}

// keepLive prefers what a session has in the kernel to what its record says
// now, so that a recovery logs in as the same initiator, by the same card, with the same limits.
func (s *settings) keepLive(live sysfs.Session) {
	s.node, s.tpgt = nodeOf(live), live.TPGT
	s.initiatorName = cmp.Or(live.InitiatorName, s.initiatorName)
	if netdev, address := binding(live.Host.Netdev), binding(live.Host.HWAddress); netdev != "" || address != "" {
		s.netdev, s.hardwareAddress = netdev, address
	}
	if live.Password != "" {
		s.chap.Initiator = chap.Credential{Name: live.Username, Secret: live.Password}
		s.chap.Target = chap.Credential{Name: live.UsernameIn, Secret: live.PasswordIn}
	}
	for setting, value := range map[*int]int{
		&s.recoveryTimeout: live.RecoveryTimeout, &s.abortTimeout: live.AbortTimeout,
		&s.luResetTimeout: live.LUResetTimeout, &s.targetResetTimeout: live.TargetResetTimeout,
		&s.pingTimeout: live.Connection.PingTimeout, &s.pingInterval: live.Connection.PingInterval,
	} {
		if value >= 0 {
			*setting = value
		}
	}
	if live.Connection.HeaderDigest == 1 && !s.wishes.HeaderDigest.Allows(negotiate.DigestCRC32C) {
		s.wishes.HeaderDigest = negotiate.DigestCRC32COrNone
	}
	if live.Connection.DataDigest == 1 && !s.wishes.DataDigest.Allows(negotiate.DigestCRC32C) {
		s.wishes.DataDigest = negotiate.DigestCRC32COrNone
	}
}
