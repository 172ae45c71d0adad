package store

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A flusher runs one sync at a time, and lets those who waited share the next one.
//
// After a failed sync the kernel marks the pages that it could not write as clean,
// so the next one would succeed without them. If acknowledged writes were among
// them, the failure is kept.
type flusher struct {
	sync     func() error
	begun    atomic.Uint64 // how many syncs have started
	failures atomic.Uint64
	cached   atomic.Bool // a write since the last sync began may be only in the page cache
	lost     atomic.Pointer[error]

	mu     sync.Mutex // held during a sync
	latest error      // the last sync's result
}

var errFlushFailedMeanwhile = errors.New("a flush failed while it was in the page cache")

func (f *flusher) flush() error {
	begun := f.begun.Load()
	f.mu.Lock()
	defer f.mu.Unlock()
	// A sync that started after this call did covers the caller's writes.
	if f.lost.Load() == nil && f.begun.Load() == begun {
		f.begun.Add(1)
		cached := f.cached.Swap(false)
		if f.syncLocked() != nil && (cached || f.cached.Load()) {
			f.lost.Store(new(f.latest))
		}
	}
	return f.latest
}

func (f *flusher) syncLocked() error {
	for f.latest = f.sync(); errors.Is(f.latest, unix.EINTR); {
		f.latest = f.sync()
	}
	if f.latest != nil {
		f.failures.Add(1)
	}
	return f.latest
}

// vouch ends a write to the page cache that began at a count of failures. Linux
// reports a failed writeback only once, perhaps to another caller's sync.
func (f *flusher) vouch(failures uint64, flushed bool) error {
	if !flushed && !f.cached.Load() {
		f.cached.Store(true)
	}
	if f.failures.Load() != failures {
		return errFlushFailedMeanwhile
	}
	return nil
}

// forgive ends a kept failure, if a sync succeeds now.
func (f *flusher) forgive() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.syncLocked() == nil {
		f.lost.Store(nil)
	}
	return f.latest
}
