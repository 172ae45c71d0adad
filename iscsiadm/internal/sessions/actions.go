package sessions

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// maxParallel bounds the threads and sockets of one command.
const maxParallel = 128

// A daemon is the part of [control.Client] that sessions need.
type daemon interface {
	Logout(sid int) error
	State(sid int) (control.State, error)
	Stats(sid int) ([]control.Counter, error)
}

// states asks the daemon about each session. Without one the states are empty,
// and a listing still succeeds.
func (m *Manager) states(list []sysfs.Session) []control.State {
	states := make([]control.State, len(list))
	for i, s := range list {
		state, err := m.daemon.State(s.ID)
		if err == nil {
			states[i] = state
		} else if exit.CodeOf(err) != exit.SessionNotFound {
			break // Each further call would wait as long, and fail alike.
		}
	}
	return states
}

// label has the persistent address but the current port, as in open-iscsi.
func label(s sysfs.Session) string {
	return fmt.Sprintf("[sid: %d, target: %s, portal: %s,%d]", s.ID, s.TargetName, s.Connection.PersistentAddress, s.Connection.Port)
}

// inParallel returns each session's error.
func inParallel(list []sysfs.Session, do func(sysfs.Session) error) []error {
	errs := make([]error, len(list))
	slots := make(chan struct{}, maxParallel)
	var group sync.WaitGroup
	for i, s := range list {
		slots <- struct{}{}
		group.Go(func() {
			errs[i] = do(s)
			<-slots
		})
	}
	group.Wait()
	return errs
}

// byTarget brings each target's sessions together, where its first one stands.
func byTarget(list []sysfs.Session) []sysfs.Session {
	first := map[string]int{}
	for i, s := range slices.Backward(list) {
		first[s.TargetName] = i
	}
	return slices.SortedStableFunc(slices.Values(list), func(a, b sysfs.Session) int {
		return cmp.Compare(first[a.TargetName], first[b.TargetName])
	})
}

// Logout ends the sessions in parallel, and reports on each.
func (m *Manager) Logout(list []sysfs.Session) error {
	if len(list) == 0 {
		return exit.Errorf(exit.NotFound, "No matching sessions found")
	}
	p := printer{streams: m.streams}
	list = byTarget(list)
	for _, s := range list {
		p.line("Logging out of session %s", label(s))
	}
	status := exit.OK
	for i, err := range inParallel(list, func(s sysfs.Session) error { return m.daemon.Logout(s.ID) }) {
		if err == nil {
			p.line("Logout of %s successful.", label(list[i]))
			continue
		}
		status = exit.CodeOf(err)
		m.streams.Errorf("Could not logout of %s.", label(list[i]))
		m.streams.ReportDaemon(status)
		m.streams.Report(err)
	}
	if status != exit.OK {
		return exit.Errorf(status, "Could not logout of all requested sessions")
	}
	return nil
}

func noSession() error { return exit.Errorf(exit.NotFound, "No session found.") }

func incomplete(code exit.Code) error {
	return exit.Errorf(code, "Could not execute operation on all sessions: %v", code)
}

// Rescan finds new LUNs and new sizes, on all the sessions at once.
func (m *Manager) Rescan(list []sysfs.Session) error {
	if len(list) == 0 {
		return noSession()
	}
	for _, s := range list {
		printer{streams: m.streams}.line("Rescanning session %s", label(s))
	}
	var failure error
	for i, err := range inParallel(list, m.root.Rescan) {
		if err == nil || !m.root.HasConnection(list[i].ID) {
			continue
		}
		m.streams.Errorf("Could not rescan session sid %d: %v", list[i].ID, err)
		if failure = incomplete(exit.Sysfs); errors.Is(err, fs.ErrPermission) {
			failure = incomplete(exit.Access)
		}
	}
	return failure
}

type statsJSON struct {
	SID      int               `json:"sid"`
	Target   string            `json:"target"`
	Counters map[string]uint64 `json:"counters"`
}

// Stats prints the sessions' counters.
func (m *Manager) Stats(list []sysfs.Session, asJSON bool) error {
	var entries []statsJSON
	for _, s := range list {
		counters, err := m.daemon.Stats(s.ID)
		if err != nil && !m.root.HasConnection(s.ID) {
			continue
		} else if err != nil {
			return incomplete(m.streams.Report(err))
		}
		entry := statsJSON{s.ID, s.TargetName, map[string]uint64{}}
		for _, counter := range counters {
			entry.Counters[counter.Name] = counter.Value
		}
		if entries = append(entries, entry); !asJSON {
			printer{streams: m.streams}.stats(s, counters)
		}
	}
	switch {
	case len(entries) == 0:
		return noSession()
	case !asJSON:
		return nil
	}
	return m.streams.JSON(struct {
		Version  int         `json:"version"`
		Sessions []statsJSON `json:"sessions"`
	}{admin.JSONVersion, entries})
}

func (p printer) stats(s sysfs.Session, counters []control.Counter) {
	p.line("Stats for session %s", label(s))
	p.line("iSCSI SNMP:")
	extended := false
	for _, counter := range counters {
		if counter.Custom && !extended {
			p.line("iSCSI Extended:")
			extended = true
		}
		p.indented(1).line("%s: %d", counter.Name, counter.Value)
	}
}
