// Package storetest has a store whose calls a test can hold, fail and inspect.
package storetest

import (
	"bytes"
	"cmp"
	"sync"
	"testing"
	"time"
)

// Patience is how long a test waits for what must happen.
const Patience = 30 * time.Second

// Moment is how long a test watches for what must not happen, where it has no
// way to tell that everything has come to rest.
const Moment = 50 * time.Millisecond

// A Store keeps its bytes in memory, yet may block, as a disk does.
type Store struct {
	mu            sync.Mutex
	data, durable []byte
	reads, writes []*Hold
	closed        bool
	err, flushErr error
}

// New returns a zeroed store.
func New(size int) *Store { return &Store{data: make([]byte, size), durable: make([]byte, size)} }

// A Hold stops one call before it takes effect.
type Hold struct {
	entered, released chan struct{}
	// Release lets the call go on. It may be repeated.
	Release func()
}

// HoldWrite holds the next write, at most until the test ends.
func (s *Store) HoldWrite(t testing.TB) *Hold { return s.hold(t, &s.writes) }

// HoldRead holds the next read, at most until the test ends.
func (s *Store) HoldRead(t testing.TB) *Hold { return s.hold(t, &s.reads) }

func (s *Store) hold(t testing.TB, holds *[]*Hold) *Hold {
	h := &Hold{entered: make(chan struct{}), released: make(chan struct{})}
	h.Release = sync.OnceFunc(func() { close(h.released) })
	t.Cleanup(h.Release)
	s.mu.Lock()
	defer s.mu.Unlock()
	*holds = append(*holds, h)
	return h
}

// passLocked waits out the first of holds, without the lock.
func (s *Store) passLocked(holds *[]*Hold) {
	if len(*holds) == 0 {
		return
	}
	h := (*holds)[0]
	*holds = (*holds)[1:]
	s.mu.Unlock()
	defer s.mu.Lock()
	close(h.entered)
	<-h.released
}

// Await returns once the call is being held.
func (h *Hold) Await(t testing.TB) {
	t.Helper()
	select {
	case <-h.entered:
	case <-time.After(Patience):
		t.Fatal("the call never reached the store")
	}
}

// Fail makes every call return err, until it is called with nil.
func (s *Store) Fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
}

// FailFlush makes Flush alone return err, until it is called with nil.
func (s *Store) FailFlush(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flushErr = err
}

// Bytes returns a copy of a range.
func (s *Store) Bytes(offset, length int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return bytes.Clone(s.data[offset:][:length])
}

// Durable returns what a power cut would leave of a range.
func (s *Store) Durable(offset, length int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return bytes.Clone(s.durable[offset:][:length])
}

// Size implements store.Store.
func (s *Store) Size() int64 { return int64(len(s.data)) }

// Read implements store.Store.
func (s *Store) Read(p []byte, offset int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.passLocked(&s.reads)
	copy(p, s.data[offset:][:len(p)])
	return s.err
}

// Write implements store.Store.
func (s *Store) Write(p []byte, offset int64, durable bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.passLocked(&s.writes)
	if s.err != nil {
		return s.err
	}
	copy(s.data[offset:][:len(p)], p)
	if durable {
		copy(s.durable[offset:], p)
	}
	return nil
}

// Discard implements store.Store, as a write of zeros.
func (s *Store) Discard(offset, length int64) error {
	return s.Write(make([]byte, length), offset, false)
}

// Extent implements store.Store.
func (s *Store) Extent(offset int64) (int64, bool, error) { return s.Size() - offset, true, nil }

// Flush implements store.Store.
func (s *Store) Flush() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := cmp.Or(s.err, s.flushErr)
	if err == nil {
		copy(s.durable, s.data)
	}
	return err
}

// Close implements store.Store.
func (s *Store) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return nil
}

// Closed reports whether Close has been called.
func (s *Store) Closed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

// AsRAM is a Store that claims never to block, so that it is served as a RAM
// disk is. A hold on it stops the goroutine that submitted the command.
type AsRAM struct{ *Store }

// InMemory implements store.Cached.
func (AsRAM) InMemory() bool { return true }

// TryRead implements store.Cached.
func (s AsRAM) TryRead(p []byte, offset int64) bool { return s.Read(p, offset) == nil }
