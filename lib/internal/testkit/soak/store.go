package soak

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"rdmastor/internal/store"
)

// A mood says how a store misbehaves.
type mood struct {
	// Errno, unless it is 0, fails a third of the calls. A write may land in part.
	Errno syscall.Errno
	// Stall holds the next write for so long before it lands.
	Stall time.Duration
	// Volatile keeps writes in the process until they are flushed, as a disk's
	// cache does, so that killing it cuts the power. It cannot be taken back.
	Volatile bool
}

// A faultyStore passes its calls to a file, as its mood allows.
type faultyStore struct {
	store.Cached

	mu        sync.Mutex
	mood      mood
	unflushed map[int64][]byte // blocks by offset
}

func (s *faultyStore) wrap(file store.Cached) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Cached = file
}

func (s *faultyStore) setMood(m mood) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mood = m
}

// begin returns the mood for one call, and the error that the call must end in.
func (s *faultyStore) begin(writes bool) (mood, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.mood
	if writes {
		s.mood.Stall = 0
	}
	if m.Errno != 0 && rand.N(3) == 0 {
		return m, m.Errno
	}
	return m, nil
}

func (s *faultyStore) TryRead(p []byte, offset int64) bool {
	m, err := s.begin(false)
	return err == nil && !m.Volatile && s.Cached.TryRead(p, offset)
}

// Start lets a direct store take batches while it is to behave.
func (s *faultyStore) Start(b *store.Batch, r *store.Request) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.mood == mood{} && s.Cached.(store.Async).Start(b, r)
}

func (s *faultyStore) Read(p []byte, offset int64) error {
	m, err := s.begin(false)
	if err != nil {
		return err
	}
	if !m.Volatile {
		return s.Cached.Read(p, offset)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	err = s.Cached.Read(p, offset)
	for at := 0; at < len(p); at += blockSize {
		copy(p[at:], s.unflushed[offset+int64(at)])
	}
	return err
}

func (s *faultyStore) Write(p []byte, offset int64, durable bool) error {
	m, err := s.begin(true)
	time.Sleep(m.Stall)
	if err != nil {
		p = p[:rand.N(len(p)/blockSize+1)*blockSize]
	}
	if !m.Volatile {
		return errors.Join(err, s.Cached.Write(p, offset, durable))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for block := range slices.Chunk(p, blockSize) {
		// A cache also writes some blocks early, in any order.
		if s.unflushed[offset] = bytes.Clone(block); durable || rand.N(8) == 0 {
			err = errors.Join(err, s.writeBackLocked(offset))
		}
		offset += blockSize
	}
	return err
}

func (s *faultyStore) writeBackLocked(offset int64) error {
	defer delete(s.unflushed, offset)
	return s.Cached.Write(s.unflushed[offset], offset, false)
}

func (s *faultyStore) writeBack() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for offset := range s.unflushed {
		err = errors.Join(err, s.writeBackLocked(offset))
	}
	return err
}

func (s *faultyStore) Flush() error {
	if _, err := s.begin(false); err != nil {
		return err
	}
	return errors.Join(s.writeBack(), s.Cached.Flush())
}

func (s *faultyStore) Close() error { return errors.Join(s.writeBack(), s.Cached.Close()) }

// A stallingStore is a null disk whose writes can be made to hang.
type stallingStore struct {
	store.Store
	until *atomic.Pointer[time.Time]
}

// Write holds a thread, as a hung disk does.
func (s stallingStore) Write(p []byte, offset int64, durable bool) error {
	for until := s.until.Load(); until != nil && time.Now().Before(*until); until = s.until.Load() {
		_ = syscall.Nanosleep(&syscall.Timespec{Nsec: 50e6}, nil)
	}
	return s.Store.Write(p, offset, durable)
}
