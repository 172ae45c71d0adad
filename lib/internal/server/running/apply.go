package running

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/sys/threads"
)

// A Change is a new running configuration.
type Change struct {
	Text []byte
	// Daemon names the only daemon that it concerns, if there is just one.
	Daemon  string
	Lenient bool
}

// An InDoubtError is a failure of [Turn.Apply] after which the change may be in effect.
type InDoubtError struct{ error }

func newProposalName() string { return rand.Text() }

// Apply returns once the daemons serve the change. It ends the use of the turn.
func (t *Turn) Apply(change Change) ([]statetree.Remark, error) {
	if err := t.Absent[change.Daemon]; err != nil {
		return nil, err
	}
	first := max(0, slices.IndexFunc(t.Daemons, func(d Daemon) bool { return d.Name == change.Daemon }))
	var follower Daemon
	if len(t.Daemons) > 1 {
		follower = t.Daemons[1-first]
	}
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // Every kernel has this clock.
	proposal := Config{
		Base: t.base, Sequence: max(t.sequence+1, uptime.Nano()), Follower: follower.StateDir, Lenient: change.Lenient, Text: change.Text,
	}
	if follower.Name != "" && change.Daemon == "" {
		if _, err := t.sendProposal(1-first, Try, proposal); err != nil {
			return nil, err
		}
	}
	remarks, err := t.sendProposal(first, Apply, proposal)
	switch {
	case errors.Is(err, statetree.ErrDaemonStopped):
		return t.recoverOutcome(proposal, t.Daemons[first], follower)
	case errors.Is(err, statetree.ErrTimeout):
		return nil, InDoubtError{fmt.Errorf("%w; the change may still take effect", err)}
	case errors.Is(err, statetree.ErrRemarksLost), slices.ContainsFunc(remarks, func(r statetree.Remark) bool { return r.Kind == Uncommitted }):
		return nil, InDoubtError{err}
	case err == nil && t.Unsaved:
		// A change back to the saved text leaves no running file that would supersede a stopped daemon's fallback.
		if latest, err := ReadLatestWithTimeout(t.places[first].Files()); latest == nil && err == nil {
			_ = t.MarkSaved() // The change has been made in any case.
		}
	}
	return remarks, err
}

// sendProposal writes proposal where the daemon with the given index reads it, and sends it verb.
func (t *Turn) sendProposal(index int, verb string, proposal Config) ([]statetree.Remark, error) {
	name := newProposalName()
	var errs []error
	for _, file := range t.places[index].Files() {
		file = file.Proposal(name)
		err := threads.Run(string(file), FileTimeout, func(context.Context) error {
			if err := os.MkdirAll(filepath.Dir(string(file)), 0o700); err != nil {
				return err
			}
			return file.write(proposal)
		})
		if err != nil {
			errs = append(errs, err)
			continue
		}
		remarks, err := t.Daemons[index].Send(verb + " " + name)
		_ = file.removeWithTimeout() // The next caller sweeps.
		return remarks, err
	}
	return nil, fmt.Errorf("nothing was changed: %w", errors.Join(errs...))
}

// recoverOutcome finds out whether leader had committed proposal when it stopped without an answer.
func (t *Turn) recoverOutcome(proposal Config, leader, follower Daemon) ([]statetree.Remark, error) {
	stopped := fmt.Errorf("%s: %w", leader.Name, statetree.ErrDaemonStopped)
	latest, err := ReadLatestWithTimeout(t.files)
	if latest == nil && err == nil {
		var saved SavedFile
		saved, err = t.places[0].ReadSavedWithTimeout()
		latest = &Config{Text: saved.Text}
	}
	if err != nil {
		return nil, InDoubtError{fmt.Errorf("%w, and the change may have been recorded: %w", stopped, err)}
	} else if !bytes.Equal(latest.Text, proposal.Text) {
		return nil, fmt.Errorf("nothing was changed: %w", stopped)
	}
	remarks := []statetree.Remark{{Kind: string(config.Warning), Text: leader.Name + " has stopped; it serves the change when it starts"}}
	return append(remarks, follower.SendFollow()...), nil
}

// SendFollow has the daemon, if it has a state directory, reload from the running configuration.
// A failure is among the remarks.
func (d Daemon) SendFollow() []statetree.Remark {
	if d.StateDir == "" {
		return nil
	}
	remarks, err := d.Send(Follow)
	if err != nil {
		text := fmt.Sprintf("%s has not followed; reload it: %v", cmp.Or(d.Name, "the other daemon"), err)
		remarks = append(remarks, statetree.Remark{Kind: string(config.Warning), Text: text})
	}
	return remarks
}
