package statetree

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// errSuspended is the cause with which Suspend cancels the commands' context.
var errSuspended = errors.New("commands are suspended for a restart")

// A command is a line of the control FIFO that has been read and not answered.
type command struct {
	line string
	// deferred is set while it waits for the end of a suspension. It has had no effect yet.
	deferred bool
}

// Suspend is for [Options.Restart], whose context it cancels. It stops reading commands, defers
// those that have not begun, and waits up to timeout for the others to be answered.
// Deferred commands run when resume is called, or else in the next program.
func (t *Tree) Suspend(timeout time.Duration) (resume func(), err error) {
	t.mu.Lock()
	t.resumed = make(chan struct{})
	t.setControlDeadlineLocked(time.Unix(1, 0))
	t.cancelCommands(errSuspended)
	t.mu.Unlock()
	t.inputMu.Lock()
	resume = func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.commandContext, t.cancelCommands = context.WithCancelCause(t.lifetime)
		t.setControlDeadlineLocked(time.Time{})
		for _, c := range t.commands {
			c.deferred = false
		}
		close(t.resumed)
		t.resumed = nil
		t.inputMu.Unlock()
	}
	// The caller is the one command that stays active.
	for deadline := time.Now().Add(timeout); t.countActiveCommands() > 1; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			resume()
			return nil, fmt.Errorf("an earlier command has not finished after %v", timeout)
		}
	}
	return resume, nil
}

func (t *Tree) setControlDeadlineLocked(deadline time.Time) {
	if t.claim != nil {
		_ = t.control.SetReadDeadline(deadline) // It fails only for a FIFO that is closed.
	}
}

func (t *Tree) countActiveCommands() (count int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.commands {
		if !c.deferred {
			count++
		}
	}
	return count
}

// isDeferrable is true for the commands that wait behind a restart.
func isDeferrable(words []string) bool {
	return len(words) > 0 && slices.Contains([]string{"reload", "restart", "configuration"}, strings.ToLower(words[0]))
}

// executeDeferrable executes c again if a suspension has kept it from beginning.
func (t *Tree) executeDeferrable(c *command, words []string, token string) ([]Remark, error) {
	for {
		t.mu.Lock()
		ctx := t.commandContext
		t.mu.Unlock()
		remarks, err := t.execute(ctx, words, token)
		if err == nil || !errors.Is(err, t.options.ErrNotBegun) || !errors.Is(context.Cause(ctx), errSuspended) || t.lifetime.Err() != nil {
			return remarks, err
		}
		t.mu.Lock()
		resumed := t.resumed
		c.deferred = resumed != nil
		t.mu.Unlock()
		if resumed != nil {
			<-resumed
		}
	}
}
