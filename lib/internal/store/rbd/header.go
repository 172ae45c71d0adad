package rbd

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"rdmastor/internal/sys/ceph"
)

// librbd learns of a resize through its watch on the image header, and does not report that the watch has expired.
// So a read of the header grants a lease, and a request is submitted or completed only under an unexpired lease.
// This covers a stopped process and a network partition alike.
const (
	// headerLeaseDuration is below the 5 seconds for which rbd resize waits for a watcher, and the watch timeout of 30.
	headerLeaseDuration = 4 * time.Second
	// headerRenewalAge is the age at which a request renews the lease in the background. An idle image costs nothing.
	headerRenewalAge = time.Second
)

// A headerLease records when an attachment last read its image header.
type headerLease struct {
	readMutex sync.Mutex                // serializes the reads, so that results are applied in order
	readAt    atomic.Pointer[time.Time] // start of the last read; set before the attachment serves

	mu       sync.Mutex
	renewing bool
	waiters  []func(error)
}

// getAge uses the wall clock too, because the monotonic clock stops while the machine is suspended.
func (h *headerLease) getAge() time.Duration {
	now, readAt := time.Now(), *h.readAt.Load()
	return max(now.Sub(readAt), now.Round(0).Sub(readAt))
}

// readHeader updates the store's record of whether image exists and of its size, and renews the lease.
func (a *attachment) readHeader(image *ceph.Image) error {
	a.lease.readMutex.Lock()
	defer a.lease.readMutex.Unlock()
	startTime := time.Now()
	headerSize, err := image.ReadHeaderSize()
	isDeleted := errors.Is(err, syscall.ENOENT)
	var cached ceph.ImageInfo
	if err == nil {
		cached, err = image.Info()
	}
	select {
	case <-a.link.lost: // The next attachment may have stored a newer result.
		return a.link.member.Lost(false)
	default:
	}
	switch {
	case isDeleted:
		a.store.deleted.Store(true)
	case err != nil:
		return err
	default:
		// librbd truncates requests to its cached size, so growth counts only once librbd has seen it.
		a.store.actual.Store(min(headerSize, cached.Size))
		a.store.deleted.Store(false)
	}
	a.lease.readAt.Store(&startTime)
	return nil
}

// checkLease reports whether the lease is unexpired, and starts a renewal if one is due.
func (a *attachment) checkLease() bool {
	age := a.lease.getAge()
	if age >= headerRenewalAge && age < headerLeaseDuration {
		a.renewLease(nil)
	}
	return age < headerLeaseDuration
}

// renewLease does not block. It calls waiter, unless that is nil, with the result of a header read that starts later.
func (a *attachment) renewLease(waiter func(error)) {
	h := &a.lease
	h.mu.Lock()
	defer h.mu.Unlock()
	if waiter != nil {
		h.waiters = append(h.waiters, waiter)
	}
	if !h.renewing {
		h.renewing = true
		go a.runRenewals()
	}
}

// runRenewals reads the header until no waiter is left.
func (a *attachment) runRenewals() {
	for h, pending := &a.lease, true; pending; {
		h.mu.Lock()
		waiters := h.waiters
		h.waiters = nil
		h.mu.Unlock()

		err := a.awaitCall(func(a *attachment) error { return a.readHeader(a.image) })
		for _, waiter := range waiters {
			waiter(err)
		}

		h.mu.Lock()
		pending = len(h.waiters) > 0
		h.renewing = pending
		h.mu.Unlock()
	}
}

// startRequest does not block. It validates r against the header before submission, and again before
// a successful completion, because the lease can expire while Ceph has the request.
func (a *attachment) startRequest(r ceph.Request) {
	done, end := r.Done, r.Offset+cmp.Or(r.Length, int64(len(r.Data)))
	r.Done = func(result error) {
		_, isMismatch := errors.AsType[ceph.Mismatch](result)
		switch {
		case result != nil && !isMismatch:
			done(result)
		case a.checkLease():
			done(cmp.Or(a.store.checkRange(end), result))
		default:
			a.renewLease(func(err error) { done(cmp.Or(err, a.store.checkRange(end), result)) })
		}
	}
	if a.checkLease() {
		a.submitRequest(r, end)
		return
	}
	deferred := r // Only this copy escapes to the heap.
	a.renewLease(func(err error) {
		if err != nil {
			done(err)
			return
		}
		a.submitRequest(deferred, end)
	})
}

// submitRequest passes r, whose range ends at the byte offset end, to librbd.
func (a *attachment) submitRequest(r ceph.Request, end int64) {
	if err := a.store.checkRange(end); err != nil {
		r.Done(err)
		return
	}
	a.image.Start(r)
}

// checkRange fails if the image has been deleted or is smaller than end bytes.
// librbd would truncate a write past the end, and report no error.
func (s *Store) checkRange(end int64) error {
	if s.deleted.Load() || end > s.actual.Load() {
		return s.Lost()
	}
	return nil
}
