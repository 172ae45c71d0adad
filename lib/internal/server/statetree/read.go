package statetree

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// statusVersion numbers the JSON form of a [Status].
const statusVersion = 1

// A Status is a tree as read from outside. All its text is printable.
type Status struct {
	Version int    `json:"version"`
	Daemon  string `json:"daemon"`
	Dir     string `json:"state_dir"`
	PID     int    `json:"pid,omitempty"`
	Snapshot
}

// Read returns what the named daemon publishes in a directory. If none lives
// there the state is [Stopped], whatever files a killed one has left.
func Read(stateDir, daemon string) (Status, error) {
	stopped := Status{Version: statusVersion, Daemon: daemon, Dir: oneLine(stateDir), Snapshot: Snapshot{
		State: Stopped, Portals: []string{}, Targets: []string{},
		Stores: []Store{}, Sessions: []Session{}, Reports: []Report{},
	}}
	status := stopped
	root, err := os.OpenRoot(stateDir)
	if err == nil {
		defer root.Close()
		err = dir{root}.readStatus(&status)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist): // never started, or stopped meanwhile
		return stopped, nil
	case err != nil:
		return Status{}, fmt.Errorf("state directory %s: %w", stateDir, err)
	}
	return status, nil
}

func (d dir) readStatus(status *Status) error {
	if err := d.checkFormat(); err != nil {
		return err
	}
	if alive, err := d.daemonLives(); err != nil || !alive {
		return err
	}
	r := reader{dir: d}
	if daemon := r.value(daemonFile); r.err == nil && daemon != status.Daemon {
		return fmt.Errorf("it is in use by %s, not %s", daemon, status.Daemon)
	}
	status.PID = int(r.number(pidFile))
	status.State = r.value(stateFile)
	status.Portals, status.Targets = r.list(portalsFile), r.list(targetsFile)
	for _, line := range r.lines(lastErrorsFile) {
		report, err := parseReport(line)
		r.note(lastErrorsFile, err)
		status.Reports = append(status.Reports, report)
	}
	for _, line := range r.lines(gatewaysFile) {
		gateway, err := parseGateway(line)
		r.note(gatewaysFile, err)
		status.Gateways = append(status.Gateways, gateway)
	}
	var storesErr, sessionsErr, portsErr error
	if status.Ports, portsErr = readEntries(d, portsDir, (*reader).port); len(status.Ports) == 0 {
		status.Ports = nil // only srptd has any
	}
	status.Stores, storesErr = readEntries(d, storesDir, (*reader).store)
	status.Sessions, sessionsErr = readEntries(d, sessionsDir, (*reader).session)
	slices.SortFunc(status.Sessions, func(a, b Session) int { return cmp.Compare(a.ID, b.ID) })
	return cmp.Or(r.err, storesErr, sessionsErr, portsErr)
}

func (d dir) daemonLives() (bool, error) {
	pid, err := d.openRegular(pidFile)
	if err != nil {
		return false, err
	}
	defer pid.Close()
	err = unix.Flock(int(pid.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return true, nil
	}
	return false, os.NewSyscallError("flock", err)
}

// readEntries passes over a directory that lacks a file: it is going away, or
// is not the daemon's.
func readEntries[E entry](d dir, parent string, read func(*reader) E) ([]E, error) {
	names, err := d.list(parent)
	if err != nil {
		return nil, err
	}
	entries := make([]E, 0, len(names))
	for _, name := range names {
		if !name.IsDir() {
			continue
		}
		r := reader{dir: d, under: path.Join(parent, name.Name())}
		if e := read(&r); r.err == nil {
			entries = append(entries, e)
		} else if !errors.Is(r.err, fs.ErrNotExist) {
			return nil, r.err
		}
	}
	return entries, nil
}

// A reader reads the files of one directory and keeps the first failure.
type reader struct {
	dir   dir
	under string
	err   error
}

func (r *reader) note(name string, err error) {
	if r.err == nil && err != nil {
		r.err = fmt.Errorf("%s: %w", path.Join(r.under, name), err)
	}
}

func (r *reader) text(name string) string {
	text, err := r.dir.read(path.Join(r.under, name))
	r.note(name, err)
	return text
}

func (r *reader) value(name string) string { return oneLine(strings.TrimSuffix(r.text(name), "\n")) }

func (r *reader) lines(name string) []string {
	return strings.FieldsFunc(r.text(name), func(c rune) bool { return c == '\n' })
}

func (r *reader) list(name string) []string {
	values := r.lines(name)
	for i := range values {
		values[i] = oneLine(values[i])
	}
	return values
}

func (r *reader) number(name string) int64 {
	number, err := strconv.ParseInt(r.value(name), 10, 64)
	r.note(name, err)
	return number
}

func (r *reader) counts() Counts {
	counts, err := parseCounts(r.text("stat"))
	r.note("stat", err)
	return counts
}

func (r *reader) store() Store {
	store := Store{
		Name: r.value("name"), Size: r.number("size"), WWID: r.value("wwid"),
		State: r.value("state"), Error: r.value("error"), Stat: r.counts(),
	}
	for _, line := range r.lines("reservations") {
		reservation, err := parseReservation(line)
		r.note("reservations", err)
		store.Reservations = append(store.Reservations, reservation)
	}
	return store
}

func (r *reader) port() Port {
	return Port{Name: oneLine(path.Base(r.under)), LoginInfo: r.value("login_info")}
}

func (r *reader) session() Session {
	session := Session{
		Initiator: r.value("initiator"), Target: r.value("target"), Transport: r.value("transport"),
		Provider: r.value("provider"), Peer: r.value("peer"), Stat: r.counts(),
	}
	for _, line := range r.lines("channels") {
		channel, err := parseChannel(line)
		r.note("channels", err)
		session.Channels = append(session.Channels, channel)
	}
	optional := *r // Between an upgrade and its restart, the daemon may write no such file.
	for _, line := range optional.lines("blocked") {
		blocked, err := parseBlockedLUN(line)
		r.note("blocked", err)
		session.Blocked = append(session.Blocked, blocked)
	}
	var err error
	session.ID, err = strconv.ParseUint(path.Base(r.under), 10, 64)
	r.note(".", err)
	return session
}
