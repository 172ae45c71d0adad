package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/ceph"
)

// extentWindow is how far one call of Extent looks. Without an object map, each object in it is asked.
const extentWindow = 16 << 20

// A Store is a [store.Shared], a [store.Async] and a [store.Backed].
type Store struct {
	pool *pool
	spec Spec
	// size is what hosts have been told, and actual what the image has.
	size, actual atomic.Int64
	deleted      atomic.Bool // The image header no longer exists.
	current      atomic.Pointer[attachment]
	fault        atomic.Pointer[error] // why current is nil

	recovering sync.Mutex // held to attach, once it has been opened
	identity   Identity   // fixed once it has been opened

	mu       sync.Mutex
	detached error

	following sync.Mutex
	follower  func(gateway.Update, bool)
	latest    gateway.Update
}

func (s *Store) attachment() (*attachment, error) {
	if a := s.current.Load(); a != nil {
		return a, nil
	}
	return nil, *s.fault.Load()
}

// Identity is for the [Spec] with which another program opens the same image.
func (s *Store) Identity() Identity { return s.identity }

// Size implements [store.Store].
func (s *Store) Size() int64 { return s.size.Load() }

func (s *Store) start(r ceph.Request) {
	a, err := s.attachment()
	// COMPARE AND WRITE is exempt, because hosts fence each other with it.
	if err == nil && r.Op == ceph.Write {
		err = a.space.checkSpace()
	}
	if err != nil {
		r.Done(err)
		return
	}
	a.startRequest(r)
}

func (s *Store) do(r ceph.Request) error {
	done := make(chan error, 1)
	r.Done = func(err error) { done <- err }
	s.start(r)
	return <-done
}

// Start needs no batch: librbd queues each request for its own threads.
func (s *Store) Start(_ *store.Batch, r *store.Request) bool {
	op := ceph.Read
	if r.Write {
		op = ceph.Write
	}
	s.start(ceph.Request{Op: op, Offset: r.Offset, Data: r.Data, Done: r.Done})
	return true
}

func (s *Store) Read(p []byte, offset int64) error {
	return s.do(ceph.Request{Op: ceph.Read, Offset: offset, Data: p})
}

// Write is always durable.
func (s *Store) Write(p []byte, offset int64, _ bool) error {
	return s.do(ceph.Request{Op: ceph.Write, Offset: offset, Data: p})
}

// Discard is not librbd's, which leaves data in what is not aligned.
func (s *Store) Discard(offset, length int64) error {
	return s.do(ceph.Request{Op: ceph.Zero, Offset: offset, Length: length})
}

// Flush implements [store.Store].
func (s *Store) Flush() error { return s.do(ceph.Request{Op: ceph.Flush}) }

// CompareAndWrite implements [store.Shared].
func (s *Store) CompareAndWrite(data []byte, offset int64) (int, error) {
	err := s.do(ceph.Request{Op: ceph.CompareAndWrite, Offset: offset, Length: ceph.MaxCompare, Data: data})
	if mismatch, ok := errors.AsType[ceph.Mismatch](err); ok {
		return int(mismatch), nil
	}
	return -1, err
}

// await runs a call that may hang with its link, and gives it up when that is lost.
func (s *Store) await(call func(*attachment) error) error {
	a, err := s.attachment()
	if err != nil {
		return err
	}
	return a.awaitCall(call)
}

// awaitCall returns the result of call, or the cause of the link's loss if that comes first.
func (a *attachment) awaitCall(call func(*attachment) error) error {
	done := make(chan error, 1)
	a.link.waiting.Add(1)
	go func() {
		defer a.link.waiting.Add(-1)
		done <- call(a)
	}()
	select {
	case err := <-done:
		return err
	case <-a.link.lost:
		return a.link.member.Lost(false)
	}
}

// Extent implements [store.Store].
func (s *Store) Extent(offset int64) (length int64, allocated bool, err error) {
	var start, end int64
	err = s.await(func(a *attachment) (err error) {
		start, end, err = a.image.Extent(offset, min(extentWindow, s.Size()-offset))
		if err == nil && !a.checkLease() {
			err = a.readHeader(a.image)
		}
		return cmp.Or(s.checkRange(offset+1), err)
	})
	switch {
	case err != nil:
		return 0, false, err
	case start > offset:
		return start - offset, false, nil
	}
	return max(1, end-offset), true, nil
}

// FollowDevice implements [store.Backed].
func (s *Store) FollowDevice() bool {
	actual, size := s.actual.Load(), s.size.Load()
	actual -= actual % int64(cmp.Or(s.spec.BlockSize, store.DefaultBlockSize))
	return actual > size && s.size.CompareAndSwap(size, actual)
}

// Grow ignores size: an image has its own.
func (s *Store) Grow(int64) error {
	s.FollowDevice()
	return nil
}

// Length implements [store.Backed].
func (s *Store) Length() int64 { return s.Size() }

// Lost implements [store.Backed].
func (s *Store) Lost() error {
	if s.deleted.Load() {
		return fmt.Errorf("%w: the image %q has been deleted; remove its store from the configuration", store.ErrDataLost, s.spec.Name)
	}
	if actual, size := s.actual.Load(), s.Size(); actual < size {
		return fmt.Errorf("%w: the image %q has shrunk from %d to %d bytes; give it that size again to accept the loss", store.ErrDataLost, s.spec.Name, size, actual)
	}
	return nil
}

// Reopen has nothing to do: the store recovers by itself.
func (s *Store) Reopen() error { return s.Lost() }
