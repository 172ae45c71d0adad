package lab

import (
	"errors"
	"path"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// An Implementation is a pair of iscsiadm and iscsid.
type Implementation string

// The implementations.
const (
	Stock Implementation = "stock" // Debian's open-iscsi
	Ours  Implementation = "ours"
)

// An Initiator is an iscsid in the guest, driving the kernel's initiators.
type Initiator struct {
	// Guest is the guest, with the running daemon's implementation first in PATH.
	Guest  *Machine
	Daemon *Process

	lab *Lab
	// ifacePrefix selects the iface records that As has made.
	ifacePrefix string
}

// No pings, and long time-outs: a starved guest would miss them through no fault of the target.
const iscsidConf = `node.conn[0].timeo.noop_out_interval = 0
node.conn[0].timeo.noop_out_timeout = 0
node.conn[0].timeo.login_timeout = 60
node.conn[0].timeo.logout_timeout = 60
node.session.initial_login_retry_max = 1
node.session.timeo.replacement_timeout = 10
node.session.err_timeo.abort_timeout = 60
node.session.err_timeo.lu_reset_timeout = 60
discovery.sendtargets.timeo.login_timeout = 60
discovery.sendtargets.timeo.active_timeout = 60
discovery.sendtargets.reopen_max = 1
`

// With returns the same machine, on which scripts find impl's iscsiadm and iscsid.
func (m *Machine) With(t testing.TB, impl Implementation) *Machine {
	t.Helper()
	bin := "/usr/sbin"
	if impl == Ours {
		bin = path.Dir(m.lab.Build(t, "rdmastor/iscsiadm"))
		m.Run(t, `[[ -e $1/iscsid ]] || ln -s iscsiadm "$1/iscsid"`, bin)
	}
	with := *m
	with.prelude += "PATH=" + bin + ":$PATH; "
	return &with
}

// OpenISCSI is short for Initiator with Stock.
func (l *Lab) OpenISCSI(t testing.TB) *Initiator {
	t.Helper()
	return l.Initiator(t, Stock)
}

// Initiator runs impl's iscsid, with an empty database, until t ends.
func (l *Lab) Initiator(t testing.TB, impl Implementation) *Initiator {
	t.Helper()
	l.Guest.Run(t, `
		rm -rf /etc/iscsi/{nodes,send_targets,static,ifaces} /run/iscsid.pid
		echo "InitiatorName=$1" >/etc/iscsi/initiatorname.iscsi
		printf %s "$2" >/etc/iscsi/iscsid.conf`, GuestInitiator, iscsidConf)
	o := &Initiator{lab: l}
	l.cleanup(t, func() {
		o.Kill(t)
		if left := l.Guest.Run(t, "ls /sys/class/iscsi_session"); left != "" {
			l.ruin(errors.New("a session was left behind"))
			t.Errorf("left behind: %s", left)
		}
	})
	o.Switch(t, impl)
	if impl == Stock { // Its iscsiadm goes without iscsid.conf unless the daemon names that file within a second.
		o.Daemon.Until(t, node+`
			node -o new
			record=$(node)
			node -o delete
			[[ $record == *'abort_timeout = 60'* ]]`, "default", "127.0.0.1", GuestInitiator)
	}
	return o
}

// Kill ends the daemon with SIGKILL. The kernel keeps the sessions.
func (o *Initiator) Kill(t testing.TB) {
	t.Helper()
	if o.Daemon != nil {
		o.Daemon.Signal(syscall.SIGKILL)
		o.Daemon.Result(t)
	}
}

// Switch kills the daemon and starts impl's in its place.
func (o *Initiator) Switch(t testing.TB, impl Implementation) {
	t.Helper()
	o.Kill(t)
	o.Guest = o.lab.Guest.With(t, impl)
	daemon := o.Guest.launch(t, "exec iscsid --foreground")
	o.Daemon = daemon
	t.Cleanup(func() {
		if output := daemon.snapshot().output(); t.Failed() && output != "" {
			t.Logf("output of iscsid (%s):\n%s", impl, output)
		}
	})
	daemon.Until(t, "grep -q ISCSIADM /proc/net/unix")
}

// As returns a second initiator, for logins and discovery under another name through the same daemon.
func (o *Initiator) As(t testing.TB, name string) *Initiator {
	t.Helper()
	other := *o
	other.ifacePrefix = "other-"
	for _, transport := range []Transport{TCP, ISER} {
		o.Guest.Run(t, `
			iscsiadm -m iface -I "$1" -o new
			iscsiadm -m iface -I "$1" -o update -n iface.transport_name -v "$2" -n iface.initiatorname -v "$3"`,
			other.iface(transport), string(transport), name)
	}
	return &other
}

func (o *Initiator) iface(transport Transport) string {
	if transport == TCP && o.ifacePrefix == "" {
		return "default"
	}
	return o.ifacePrefix + string(transport)
}

// Discover asks portal for its targets, in a discovery session on transport.
func (o *Initiator) Discover(t testing.TB, transport Transport, portal string) []Target {
	t.Helper()
	var targets []Target
	listing := o.Guest.Run(t, `iscsiadm -m discovery -t sendtargets -I "$1" -p "$2" -o nonpersistent`, o.iface(transport), portal)
	for line := range strings.Lines(listing) {
		portalAndTag, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		portal, _, _ := strings.Cut(portalAndTag, ",")
		targets = append(targets, Target{Portal: portal, Name: name})
	}
	return targets
}

// node runs iscsiadm on the record that $1, $2 and $3 name.
const node = `node() { iscsiadm -m node -I "$iface" -p "$portal" -T "$name" "$@"; }
iface=$1 portal=$2 name=$3
`

// TryLogin is Login for a target that may refuse.
func (o *Initiator) TryLogin(t testing.TB, transport Transport, target Target, settings ...string) Result {
	t.Helper()
	record := []string{o.iface(transport), target.Portal, target.Name}
	result := o.Guest.Try(t, node+`
		node -o new
		pairs=()
		for setting in "${@:4}"; do pairs+=(-n "${setting%%=*}" -v "${setting#*=}"); done
		(($# == 3)) || node -o update "${pairs[@]}"
		node --login`, append(record, settings...)...)
	if result.Status == 0 {
		o.lab.cleanup(t, func() {
			const noSession = 21 // the test has logged out by itself
			if logout := o.Guest.Try(t, node+"node --logout", record...); logout.Status != 0 && logout.Status != noSession {
				o.lab.ruin(errors.New("a session was left behind"))
				t.Errorf("logging out of %s: %v", target.Name, logout)
			}
		})
	}
	return result
}

// A Session is a login by the guest's kernel.
type Session struct {
	lab    *Lab
	sysfs  string
	Target Target
}

// Login logs in until t ends. Each setting is a NAME=VALUE of the node record,
// such as node.session.iscsi.InitialR2T=Yes.
func (o *Initiator) Login(t testing.TB, transport Transport, target Target, settings ...string) *Session {
	t.Helper()
	if result := o.TryLogin(t, transport, target, settings...); result.Status != 0 {
		t.Fatalf("logging in to %s: %v", target.URL(transport), result)
	}
	// The newest session with the target has the highest number.
	sysfs := o.lab.Guest.Run(t, `dirname "$(grep -lxF "$1" /sys/class/iscsi_session/*/targetname | sort -V | tail -1)"`, target.Name)
	return &Session{lab: o.lab, sysfs: strings.TrimSpace(sysfs), Target: target}
}

// Disk waits for a LUN's block device and returns its path.
func (s *Session) Disk(t testing.TB, lun int) string {
	t.Helper()
	// The node appears before the kernel lets it be opened.
	return s.lab.Guest.Until(t, `
		cd "$1"/device/target*/*:"$2"
		disk=/dev/$(basename block/*)
		: <"$disk"
		echo 120 >timeout
		printf %s "$disk"`, s.sysfs, strconv.Itoa(lun))
}

// Attribute returns a file of the session's directory in /sys/class/iscsi_session.
func (s *Session) Attribute(t testing.TB, name string) string {
	t.Helper()
	return strings.TrimSpace(s.lab.Guest.Run(t, `cat "$1/$2"`, s.sysfs, name))
}

// Sysfs returns the session's directory in /sys/class/iscsi_session.
func (s *Session) Sysfs() string { return s.sysfs }

var initiatorError = regexp.MustCompile(`(?im)^.*(conn error|ping timeout|I/O error|timing out command|recovery timed out|\biser: |\bsiw: |EXT4-fs error).*$`)

// CheckHealthy fails the test unless the session is up and the kernel has
// logged no error. Linux reconnects and retries, so I/O that succeeds proves less.
func (s *Session) CheckHealthy(t testing.TB) {
	t.Helper()
	if state := s.Attribute(t, "state"); state != "LOGGED_IN" {
		t.Errorf("the session is %s", state)
	}
	if lines := initiatorError.FindAllString(s.lab.KernelLog(t), 10); lines != nil {
		t.Errorf("the guest's kernel logged errors:\n%s", strings.Join(lines, "\n"))
	}
}
