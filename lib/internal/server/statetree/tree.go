// Package statetree publishes a daemon's state as a tree of plain files, takes
// commands through it, and reads it back for the status command.
//
// The tree pulls: once a second, and soon after a nudge, its own goroutine asks
// for a [Snapshot] and rewrites the files that differ. Nothing on the I/O path
// touches the filesystem. Names and causes are escaped on their way in, so
// callers pass them as they came.
package statetree

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"time"
)

const (
	refreshInterval = time.Second
	// nudgeGap turns a storm of changes into a few refreshes.
	nudgeGap = 20 * time.Millisecond
)

// Options connect a tree to its daemon.
type Options struct {
	Dir    string
	Daemon string
	Log    *slog.Logger
	// Level is shown in debug_level and set by writes to it.
	Level *DebugLevel
	// Snapshot must not block. The tree keeps what it returns.
	Snapshot func() Snapshot
	// Changed delivers a value when a refresh should not wait for the next second.
	Changed <-chan struct{}
	// These obey commands, several at once. Each must return once ctx is done.
	Reload func(ctx context.Context, dryRun bool) ([]Remark, error)
	// Restart returns only if it fails. The next program answers the token.
	Restart func(ctx context.Context, token string) ([]Remark, error)
	// Configure takes the arguments of the command that package running describes.
	Configure         func(context.Context, []string) ([]Remark, error)
	Trace             func(ctx context.Context, on bool) error
	Disconnect        func(ctx context.Context, session uint64) error
	ClearReservations func(ctx context.Context, store string) error
	Unblock           func(ctx context.Context, store string) error
	// ErrNotBegun is what Reload, Restart and Configure return if ctx is done before they have had an effect.
	ErrNotBegun error
	// Inherited is the tree of this process's earlier program, if any.
	Inherited Inheritance
}

// A Tree is a state directory in use.
type Tree struct {
	options      Options
	lifetime     context.Context // until Close
	stop         context.CancelFunc
	loops        sync.WaitGroup
	levelWritten chan struct{}

	// inputMu is held while the control FIFO is read, and during a suspension. It guards
	// the two fields below, and is taken before mu.
	inputMu     sync.Mutex
	queuedLines []string // inherited, and not yet started
	partialLine []byte

	mu        sync.Mutex // guards writes to the directory, and the fields below
	claim     *claim     // nil while the directory is gone and cannot be made again
	control   *os.File
	sources   []io.Closer // closed to wake the loops
	publisher *publisher
	replies   []string // tokens, oldest first
	lastFault string   // the latest failure to refresh, logged once

	commands       []*command // oldest first
	commandContext context.Context
	cancelCommands context.CancelCauseFunc
	resumed        chan struct{} // non-nil during a suspension, and closed at its end
}

// Open claims the directory, making it if need be, and publishes the first
// snapshot. It refuses a directory that another daemon uses, that other users
// can write to, or in which it would have to replace someone else's file.
func Open(options Options) (*Tree, error) {
	ctx, stop := context.WithCancel(context.Background())
	t := &Tree{
		options: options, lifetime: ctx, stop: stop, levelWritten: make(chan struct{}, 1),
		replies: options.Inherited.Replies, queuedLines: options.Inherited.QueuedLines, partialLine: options.Inherited.PartialLine,
	}
	t.commandContext, t.cancelCommands = context.WithCancelCause(ctx)
	t.mu.Lock()
	err := t.buildLocked(ctx, options.Inherited)
	t.mu.Unlock()
	if err != nil {
		_ = t.Close() // The first cause is the one to tell.
		return nil, fmt.Errorf("state directory %s: %w", options.Dir, err)
	}
	t.loops.Go(func() { t.run(ctx) })
	return t, nil
}

func (t *Tree) buildLocked(ctx context.Context, inherited Inheritance) (err error) {
	if t.claim, t.control, err = claimDir(t.options.Dir, t.options.Daemon, inherited); err != nil {
		return err
	}
	t.sources, t.publisher = []io.Closer{t.control}, newPublisher(t.claim.dir, t.options.Daemon)
	t.watchDebugLevelLocked()
	if err := cmp.Or(t.showDebugLevelLocked(), t.publisher.publish(t.options.Snapshot())); err != nil {
		return err
	}
	// The pid comes last, so that a reader who sees it finds a whole tree.
	if err := t.claim.announce(); err != nil {
		return err
	}
	control := t.control
	t.loops.Go(func() { t.serveControl(ctx, control) })
	return nil
}

func (t *Tree) run(ctx context.Context) {
	tick := time.NewTicker(refreshInterval)
	defer tick.Stop()
	levelWasEmpty := false
	for {
		select {
		case <-ctx.Done():
			return
		case <-t.levelWritten:
			levelWasEmpty = t.loadDebugLevel(false) && levelWasEmpty
		case <-tick.C:
			t.restore(ctx)
			levelWasEmpty = t.loadDebugLevel(levelWasEmpty)
			t.Refresh()
		case <-t.options.Changed:
			t.Refresh()
			time.Sleep(nudgeGap)
		}
	}
}

// restore puts back a tree that has been deleted, whole or in part.
func (t *Tree) restore(ctx context.Context) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ctx.Err() != nil || t.resumed != nil || t.claim != nil && t.claim.isWhole() && !t.publisher.lacksFiles {
		return
	}
	_ = t.releaseLocked() // What matters is whether it can be built again.
	err := t.buildLocked(ctx, Inheritance{})
	if t.noteFaultLocked(err); err != nil {
		_ = t.releaseLocked()
		return
	}
	t.options.Log.Warn("the state tree had been deleted, and was put back", "dir", t.options.Dir)
}

// Refresh brings the files up to date before it returns. A failure is logged
// and the next refresh tries again: a full /run must not stop the disks.
func (t *Tree) Refresh() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.claim != nil {
		t.noteFaultLocked(t.publisher.publish(t.options.Snapshot()))
	}
}

func (t *Tree) noteFaultLocked(err error) {
	if err == nil {
		t.lastFault = ""
	} else if err.Error() != t.lastFault {
		t.lastFault = err.Error()
		t.options.Log.Warn("the state tree is out of date", "dir", t.options.Dir, "cause", err)
	}
}

func (t *Tree) closeSourcesLocked() (err error) {
	for _, source := range t.sources {
		err = errors.Join(err, source.Close())
	}
	t.sources = nil
	return err
}

func (t *Tree) releaseLocked() error {
	err := t.closeSourcesLocked()
	if t.claim != nil {
		err = errors.Join(err, t.claim.release())
	}
	t.claim = nil
	return err
}

// Close stops publishing and deletes the tree. Call it once, and last.
func (t *Tree) Close() error {
	t.stop()
	t.mu.Lock()
	err := t.closeSourcesLocked()
	t.mu.Unlock()
	t.loops.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := errors.Join(err, t.releaseLocked()); err != nil {
		return fmt.Errorf("state directory %s: %w", t.options.Dir, err)
	}
	return nil
}
