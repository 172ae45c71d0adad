package daemontest

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/storetest"
)

// A Stall stops the first goroutine that logs a message. It lets a test keep a
// connection at a known point.
type Stall struct {
	message           string
	taken             atomic.Bool
	entered, released chan struct{}
	// Release lets the goroutine go on. It may be repeated.
	Release func()
}

// NewStall returns one that waits for message, once it is installed.
func NewStall(message string) *Stall {
	s := &Stall{message: message, entered: make(chan struct{}), released: make(chan struct{})}
	s.Release = sync.OnceFunc(func() { close(s.released) })
	return s
}

// Install makes s the log of a host that is not yet in use.
func (s *Stall) Install(host *session.Host) { host.Log = slog.New(stallHandler{s}) }

// Await returns once a goroutine has stalled. That lasts at most until the test ends.
func (s *Stall) Await(t testing.TB) {
	t.Helper()
	t.Cleanup(s.Release)
	select {
	case <-s.entered:
	case <-time.After(storetest.Patience):
		t.Fatalf("%q was never logged", s.message)
	}
}

// HoldsUp runs f, releases the stall a moment later, and reports whether f
// lasted until then.
func (s *Stall) HoldsUp(f func()) bool {
	timer := time.AfterFunc(storetest.Moment, s.Release)
	defer s.Release()
	f()
	return !timer.Stop()
}

type stallHandler struct{ *Stall }

func (stallHandler) Enabled(context.Context, slog.Level) bool { return true }
func (h stallHandler) WithAttrs([]slog.Attr) slog.Handler     { return h }
func (h stallHandler) WithGroup(string) slog.Handler          { return h }

func (h stallHandler) Handle(_ context.Context, record slog.Record) error {
	if record.Message == h.message && !h.taken.Swap(true) {
		close(h.entered)
		<-h.released
	}
	return nil
}
