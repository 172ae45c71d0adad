package running

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/sys/threads"
)

// patience is how long a caller waits for a daemon.
const patience = 2 * time.Minute

// ErrStopped is why a daemon that does not run is absent.
var ErrStopped = errors.New("is not running")

// A Daemon is iserd or srptd. One without a StateDir counts as stopped.
type Daemon struct{ Name, StateDir string }

// Send gives the daemon [Verb] with the arguments.
func (d Daemon) Send(arguments string) ([]statetree.Remark, error) {
	return statetree.Send(d.StateDir, Verb+" "+arguments, patience)
}

func (d Daemon) ask(question string) (place Place, err error) {
	var stat syscall.Stat_t
	if syscall.Stat(filepath.Join(d.StateDir, "control"), &stat) == nil && d.StateDir != "" && int(stat.Uid) != os.Geteuid() {
		return place, fmt.Errorf("%s runs as user %d; run this as that user", d.Name, stat.Uid)
	}
	remarks, err := d.Send(question)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENXIO):
		return place, fmt.Errorf("%s %w; start it with: systemctl start %[1]s (or: %[1]s --start-empty)", d.Name, ErrStopped)
	case err != nil:
		return place, fmt.Errorf("%s: %w", d.Name, err)
	case len(remarks) != 1:
		return place, fmt.Errorf("%s has not said where its configuration is", d.Name)
	}
	return place, json.Unmarshal([]byte(remarks[0].Text), &place)
}

// A Turn is one caller's sole use of the running configuration.
type Turn struct {
	// Text is the running configuration, and Saved the path of the daemons' file.
	Text  []byte
	Saved string
	// Unsaved is set if Text has changes from the command line.
	Unsaved bool
	// Daemons serve Text. Absent says, by name, why each of the others does not.
	Daemons []Daemon
	Absent  map[string]error
	// RetiredLUNs are those of all the Daemons.
	RetiredLUNs []lunhistory.RetiredLUN

	base     string
	sequence int64
	places   []Place // of Daemons
	files    []File  // every running file, including the fallbacks of absent daemons
	locks    []*os.File
}

// Begin waits for other callers. It takes the configuration of the first daemon that has one.
func Begin(daemons []Daemon) (*Turn, error) {
	t := &Turn{Absent: map[string]error{}}
	var cause error
	daemons = slices.Clone(daemons)
	for i, d := range daemons {
		if absolute, err := filepath.Abs(d.StateDir); err == nil && d.StateDir != "" {
			daemons[i].StateDir = absolute // The other daemon has another working directory.
		}
	}
	for _, d := range daemons {
		place, err := d.ask(Where)
		if err == nil && len(t.places) > 0 && place.Running != t.places[0].Running {
			err = fmt.Errorf("%s has another --config or --data-dir than %s; give both the same, or name only its state directory", d.Name, t.Daemons[0].Name)
		}
		if err == nil {
			t.Daemons, t.Saved, t.places = append(t.Daemons, d), place.Saved, append(t.places, place)
		} else if t.Absent[d.Name] = err; cause == nil || errors.Is(cause, ErrStopped) && !errors.Is(err, ErrStopped) {
			cause = err
		}
	}
	if len(t.Daemons) == 0 {
		return nil, cause
	}
	for _, d := range daemons {
		if d.StateDir != "" {
			t.files = append(t.files, t.places[0].Running.FallbackIn(d.StateDir))
		}
	}
	t.files = append(t.files, t.places[0].Running)
	err := t.acquireLocks()
	if err == nil {
		err = t.read()
	}
	if err != nil {
		t.End()
		return nil, err
	}
	return t, nil
}

func (t *Turn) read() error {
	// A killed caller's proposal is withdrawn here, or else it is committed before Show returns.
	for _, file := range t.files {
		file.sweepProposals()
	}
	var served [][]byte
	for _, d := range t.Daemons {
		place, err := d.ask(Show)
		if err != nil {
			return err
		} else if place.Served != nil {
			served = append(served, place.Served)
		}
		t.RetiredLUNs = append(t.RetiredLUNs, place.RetiredLUNs...)
	}
	latest, err := ReadLatestWithTimeout(t.files)
	_, timedOut := errors.AsType[*threads.TimeoutError](err)
	switch {
	case latest != nil:
		t.Text, t.base, t.sequence, t.Unsaved = latest.Text, latest.Base, latest.Sequence, true
		return nil
	case (err == nil || timedOut) && len(served) == len(t.Daemons):
		// The saved file has been edited and no daemon has reloaded, or a filesystem is unresponsive.
		t.Text = served[0]
	case err != nil:
		return err
	default:
		saved, err := t.places[0].ReadSavedWithTimeout()
		if err != nil {
			return err
		}
		t.Text = saved.Text
	}
	t.base = Digest(t.Text)
	return nil
}

// GetDataDir returns the daemons' data directory.
func (t *Turn) GetDataDir() string { return filepath.Dir(filepath.Dir(string(t.places[0].Running))) }

// WasEdited reports whether saving would replace edits that no daemon serves.
// It is true if the saved file cannot be read in time, since that may have some.
func (t *Turn) WasEdited() bool {
	saved, err := t.places[0].ReadSavedWithTimeout()
	_, timedOut := errors.AsType[*threads.TimeoutError](err)
	return timedOut || err == nil && !saved.Absent && Digest(saved.Text) != t.base && !slices.Equal(saved.Text, t.Text)
}

// MarkSaved follows the writing of Text to the saved file. It removes the data directory's
// file first, because a fallback must remain as long as an older file does.
func (t *Turn) MarkSaved() error {
	for _, file := range slices.Backward(t.files) {
		err := threads.Run(string(file), FileTimeout, func(context.Context) error {
			if c, err := file.read(); c == nil && err == nil {
				return nil // Even the removal of a missing file blocks on a frozen filesystem.
			}
			return file.Remove()
		})
		if err != nil {
			return err
		}
	}
	return nil
}
