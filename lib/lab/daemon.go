package lab

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// A Daemon is one of our targets, running on a machine of a lab.
type Daemon struct {
	*Process
	StateDir string

	program string
	args    []string
	killed  bool
}

// Status is the part of "NAME status --json" that tests look at. It is spelled
// out again here so that a change to that format fails a test.
type Status struct {
	State    string          `json:"state"`
	Portals  []string        `json:"portals"`
	Sessions []SessionStatus `json:"sessions"`
	Stores   []struct {
		WWID  string `json:"wwid"`
		State string `json:"state"`
		Error string `json:"error"`
		Size  int64  `json:"size"`
	} `json:"stores"`
	Gateways []struct {
		Number  int      `json:"number"`
		Health  string   `json:"health"`
		Portals []string `json:"portals"`
	} `json:"gateways"`
	Errors []struct {
		Cause string `json:"cause"`
	} `json:"last_errors"`
}

// SessionStatus is a session as its target sees it.
type SessionStatus struct {
	Initiator string `json:"initiator"`
	Target    string `json:"target"`
	Transport string `json:"transport"`
	Provider  string `json:"provider"`
}

// StartDaemon builds a tool, such as "iserd", and runs it with a state
// directory of its own. It returns once the daemon serves, and stops it when t ends.
func (m *Machine) StartDaemon(t testing.TB, tool string, args ...string) *Daemon {
	t.Helper()
	d := &Daemon{program: m.lab.Build(t, "rdmastor/"+tool), StateDir: m.TempDir(t) + "/state", args: args}
	d.startProcess(t, m.Start)
	m.lab.cleanup(t, func() {
		if !d.killed {
			d.Stop(t)
		}
	})
	return d
}

func (d *Daemon) startProcess(t testing.TB, start func(testing.TB, string, ...string) *Process) {
	t.Helper()
	d.Process = start(t, `exec "$@"`, append([]string{d.program, "--state-dir", d.StateDir}, d.args...)...)
	d.Until(t, `grep -qx running "$1/state"`, d.StateDir)
}

// StopAndStart ends the daemon, and starts a new process with the same arguments and state directory.
func (d *Daemon) StopAndStart(t testing.TB) {
	t.Helper()
	d.Stop(t)
	d.startProcess(t, d.machine.launch) // StartDaemon's cleanup stops it.
}

// Kill ends the daemon with SIGKILL.
func (d *Daemon) Kill(t testing.TB) {
	t.Helper()
	d.killed = true
	d.Signal(syscall.SIGKILL)
	d.Result(t)
}

// Reload has the daemon apply its configuration again, which must succeed.
func (d *Daemon) Reload(t testing.TB) {
	t.Helper()
	d.machine.Run(t, `"$1" reload --state-dir "$2"`, d.program, d.StateDir)
}

// Command runs another of the daemon's commands, which may fail.
func (d *Daemon) Command(t testing.TB, args ...string) Result {
	t.Helper()
	return d.machine.Try(t, `"$@"`, append([]string{d.program, "--state-dir", d.StateDir}, args...)...)
}

// AwaitReady waits until every store is ready.
func (d *Daemon) AwaitReady(t testing.TB) {
	t.Helper()
	d.Until(t, `! grep -vx ready "$1"/stores/*/state || { cat "$1"/stores/*/error; false; }`, d.StateDir)
}

// Restart has the daemon become its program anew, which must succeed.
func (d *Daemon) Restart(t testing.TB) {
	t.Helper()
	d.machine.Run(t, `"$1" restart --state-dir "$2"`, d.program, d.StateDir)
}

// Stop sends SIGTERM and expects a clean exit. It may be repeated.
func (d *Daemon) Stop(t testing.TB) {
	t.Helper()
	d.Signal(syscall.SIGTERM)
	d.Wait(t)
}

// Status asks the running daemon for its status.
func (d *Daemon) Status(t testing.TB) Status {
	t.Helper()
	var status Status
	text := d.machine.Run(t, `"$1" status --json --state-dir "$2"`, d.program, d.StateDir)
	if err := json.Unmarshal([]byte(text), &status); err != nil {
		t.Fatalf("status --json: %v in\n%s", err, text)
	}
	return status
}

// Trace switches the daemon's trace "on" or "off", and returns its path.
func (d *Daemon) Trace(t testing.TB, state string) string {
	t.Helper()
	return strings.TrimSpace(d.machine.Run(t, `"$1" trace "$3" --state-dir "$2"`, d.program, d.StateDir, state))
}

// Session waits until the daemon lists a session with the named target.
func (d *Daemon) Session(t testing.TB, target string) (found SessionStatus) {
	t.Helper()
	d.machine.lab.Eventually(t, func() error {
		status := d.Status(t)
		for _, found = range status.Sessions {
			if found.Target == target {
				return nil
			}
		}
		return fmt.Errorf("no session with %s in %+v", target, status)
	})
	return found
}
