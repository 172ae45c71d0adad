package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/ceph"
)

// These bound the pause between a store's tries to attach itself again.
const firstRetry, slowestRetry = time.Second, 30 * time.Second

var (
	errSuspended = errors.New("the target is restarting")
	errLinkLost  = errors.New("this gateway lost its place meanwhile")
)

// An attachment is a store's image as one link has it.
type attachment struct {
	store *Store
	link  *link
	image *ceph.Image
	gate  *gateway.Image
	lease headerLease
	space *spaceMonitor
}

// Open waits for a cluster that does not answer, however long, and for a dead server of the image to be expelled.
func (c *Client) Open(spec Spec) (*Store, store.Info, error) {
	s := &Store{pool: c.pool(spec.Name.poolName), spec: spec, identity: spec.Known}
	info, err := s.attach()
	for errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, errLinkLost) {
		time.Sleep(firstRetry)
		info, err = s.attach()
	}
	if err != nil {
		return nil, store.Info{}, about(spec.Name, err)
	}
	s.size.Store(info.Size)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stores[s] = struct{}{}
	return s, info, nil
}

func (s *Store) attach() (info store.Info, err error) {
	s.pool.attaching <- struct{}{}
	defer func() { <-s.pool.attaching }()
	a := &attachment{store: s}
	if a.link, err = s.pool.acquire(); err != nil {
		return info, err
	}
	if info, err = a.open(); err == nil {
		err = a.serve()
	}
	if err != nil && a.link.member.Lost(false) != nil {
		err = fmt.Errorf("%w: %w", errLinkLost, err)
	}
	if err != nil {
		_ = a.close() // The first error says more.
	}
	return info, err
}

func (a *attachment) open() (info store.Info, err error) {
	s, l := a.store, a.link
	// An image that has been renamed is still the disk that hosts know, and another of its name is not.
	a.image, err = openImage(l.ceph, s.spec.Name, s.identity.ImageID, func(image *ceph.Image) {
		_ = a.readHeader(image) // After a failure the lease expires, and the next request repeats the read.
	})
	if err != nil {
		if errors.Is(err, errImageNotFound) {
			s.deleted.Store(true)
		}
		return info, err
	}
	info, own, err := s.pool.client.describe(l.ceph, a.image, s.spec)
	if err != nil {
		return info, err
	} else if s.identity == (Identity{}) {
		s.identity = Identity{own.ID, info.Serial}
	} else if s.identity.Serial != info.Serial {
		return info, errors.New("its name now leads to another cluster or pool")
	}
	a.space = l.getSpaceMonitor(own.DataPoolID)
	if err := a.readHeader(a.image); err != nil {
		return info, fmt.Errorf("reading its header: %w", err)
	}

	missed := s.size.Load() > 0
	l.changing.Lock()
	a.gate, err = l.member.Attach(own.ID, s.spec.Settings, func(update gateway.Update) {
		s.deliver(update, missed)
		missed = false
	})
	if l.changing.Unlock(); err != nil {
		return info, err
	}
	if own.Features&ceph.ExclusiveLock != 0 && !s.spec.ReadOnly { // This keeps out QEMU and the kernel's rbd too.
		if err := a.image.Lock(); err != nil {
			return info, fmt.Errorf("another Ceph client keeps its exclusive lock (%w); rbd status lists them", err)
		}
	}
	return info, nil
}

// serve makes a the store's attachment, unless the store or the link has ended meanwhile.
func (a *attachment) serve() error {
	s, l := a.store, a.link
	s.mu.Lock()
	defer s.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := cmp.Or(s.detached, l.cause); err != nil {
		return err
	}
	l.attachments[a] = struct{}{}
	s.current.Store(a)
	return nil
}

func (a *attachment) close() (err error) {
	l := a.link
	if a.image != nil {
		err = a.image.Close()
	}
	l.mu.Lock()
	delete(l.attachments, a)
	l.mu.Unlock()
	if a.gate != nil && !l.pool.client.stopping.Load() && l.member.Lost(false) == nil {
		l.changing.Lock()
		err = errors.Join(err, a.gate.Detach())
		l.changing.Unlock()
	}
	return errors.Join(err, l.release())
}

// lose follows the loss of a's link.
func (s *Store) lose(a *attachment, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current.Load() == a {
		s.fail(cause)
		go func() { _ = a.close() }() // It is blocklisted by then.
		go s.recover()
	}
}

func (s *Store) fail(cause error) {
	s.fault.Store(&cause)
	s.current.Store(nil)
}

func (s *Store) recover() {
	s.recovering.Lock()
	defer s.recovering.Unlock()
	for pause := firstRetry; s.isWanted(); pause = min(2*pause, slowestRetry) {
		if _, err := s.attach(); err != nil {
			s.fault.Store(new(fmt.Errorf("it cannot be served again yet: %w", err)))
			time.Sleep(pause)
		}
	}
}

func (s *Store) isWanted() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.detached == nil && s.current.Load() == nil
}

// detach lets go of the image, and keeps the store from attaching itself again.
func (s *Store) detach(cause error) error {
	s.mu.Lock()
	a := s.current.Load()
	if !errors.Is(s.detached, ceph.ErrClosed) {
		s.detached = cause
	}
	s.fail(cause)
	if s.mu.Unlock(); a == nil {
		return nil
	}
	return a.close()
}

func (s *Store) resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(s.detached, errSuspended) {
		s.detached = nil
		go s.recover()
	}
}

// Close has nothing to flush, since nothing is cached.
func (s *Store) Close() error {
	c := s.pool.client
	c.mu.Lock()
	delete(c.stores, s)
	c.mu.Unlock()
	if err := s.detach(ceph.ErrClosed); err != nil {
		c.log.Warn("an image was not let go of, so the next server will expel this one", "image", s.spec.Name.String(), "cause", err)
	}
	return nil
}
