package daemon

import (
	"errors"
	"log/slog"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/logging"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
)

// A fakeStore notes how it ends. Unless nil, hang holds up every flush.
type fakeStore struct {
	store.Store
	hang            chan struct{}
	failure         error
	flushed, closed atomic.Bool
}

func (f *fakeStore) Size() int64 { return 1 << 20 }

func (f *fakeStore) Flush() error {
	if f.hang != nil {
		<-f.hang
	}
	f.flushed.Store(f.failure == nil)
	return f.failure
}

func (f *fakeStore) Close() error {
	defer f.closed.Store(true)
	return f.Flush()
}

func (f *fakeStore) open(*store.Spec) (store.Store, store.Info, error) {
	return f, store.Info{Size: f.Size(), BlockSize: 512}, nil
}

// A fakeServer is its own Close.
type fakeServer func()

func (fakeServer) Addrs() []netip.AddrPort {
	return []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}
}
func (fakeServer) Reload(*config.Config) ([]<-chan struct{}, error) { return nil, nil }
func (fakeServer) Unbound() []error                                 { return nil }
func (fakeServer) Ports() []statetree.Port                          { return nil }
func (f fakeServer) Close()                                         { f() }

// stopWith stops a service with two stores, on a simulated clock.
func stopWith(t *testing.T, server fakeServer, bad, good *fakeStore) (ok bool, printed string) {
	t.Setenv("NOTIFY_SOCKET", "")
	var stderr strings.Builder
	s := &service{
		program: Program{Tool: cli.Tool{Name: "testd"}, Stderr: &stderr},
		host:    session.NewHost(slog.New(slog.DiscardHandler), gate.Limits{}),
		server:  server,
		log:     &logging.Logger{Logger: slog.New(slog.DiscardHandler)},
	}
	for name, backing := range map[string]*fakeStore{"bad": bad, "good": good} {
		s.open = backing.open
		s.disks = append(s.disks, s.openDisk(&config.Store{Name: name}))
	}
	began := time.Now()
	ok = s.stop()
	if took := time.Since(began); took > flushLimit {
		t.Errorf("stopping took %v", took)
	}
	return ok, stderr.String()
}

func TestStoresCloseOnlyAfterTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := new(fakeStore), new(fakeStore)
		ok, printed := stopWith(t, func() {
			time.Sleep(2 * sessionGrace)
			if a.closed.Load() || b.closed.Load() {
				t.Error("a store was closed under a session")
			}
		}, a, b)
		if !ok || printed != "" || !a.closed.Load() || !b.closed.Load() {
			t.Errorf("ok %v, closed %v and %v, printed %q", ok, a.closed.Load(), b.closed.Load(), printed)
		}
	})
}

func TestAFailedFlushIsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		good := new(fakeStore)
		ok, printed := stopWith(t, func() {}, &fakeStore{failure: errors.New("disk on fire")}, good)
		if ok || printed != "testd: error: store \"bad\" was not flushed: disk on fire\n" || !good.closed.Load() {
			t.Errorf("ok %v, closed %v, printed %q", ok, good.closed.Load(), printed)
		}
	})
}

func TestAHungStoreCostsOnlyItself(t *testing.T) {
	for name, holdsServer := range map[string]bool{"in its flush": false, "under a session": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				bad, good := &fakeStore{hang: make(chan struct{})}, new(fakeStore)
				defer close(bad.hang)
				ok, printed := stopWith(t, func() {
					if holdsServer {
						<-bad.hang
					}
				}, bad, good)
				if ok || !good.flushed.Load() || strings.Contains(printed, "good") ||
					!strings.Contains(printed, `store "bad" was not flushed: it was still busy after 4s`) ||
					strings.Contains(printed, "sessions had not ended") != holdsServer {
					t.Errorf("ok %v, flushed %v, printed %q", ok, good.flushed.Load(), printed)
				}
			})
		})
	}
}
