package rbd

import (
	"sync"

	"rdmastor/internal/store/gateway"
)

// Admit implements [store.Shared].
func (s *Store) Admit(t *gateway.Ticket, connection *gateway.Connection, key string, start, end int64) error {
	a, err := s.attachment()
	if err != nil {
		return err
	}
	return a.gate.Admit(t, connection, key, start, end)
}

// Acquire implements [store.Shared].
func (s *Store) Acquire(connection *gateway.Connection, key string) error {
	return s.await(func(a *attachment) error { return a.gate.Acquire(connection, key, &a.link.changing) })
}

// Fault implements [store.Shared].
func (s *Store) Fault() error {
	a, err := s.attachment()
	if err != nil {
		return err
	}
	return a.gate.Fault()
}

// Change does not call edit once it has returned.
func (s *Store) Change(edit func(gateway.Update) (state, event []byte)) error {
	var mu sync.Mutex
	defer func() {
		mu.Lock()
		defer mu.Unlock()
		edit = func(gateway.Update) (state, event []byte) { return nil, nil }
	}()
	return s.await(func(a *attachment) error {
		return a.gate.Change(func(update gateway.Update) (state, event []byte) {
			mu.Lock()
			defer mu.Unlock()
			return edit(update)
		})
	})
}

// Follow implements [store.Shared].
func (s *Store) Follow(f func(update gateway.Update, missed bool)) {
	s.following.Lock()
	defer s.following.Unlock()
	s.follower = f
	f(s.latest, false)
}

func (s *Store) deliver(update gateway.Update, missed bool) {
	s.following.Lock()
	defer s.following.Unlock()
	if s.follower != nil {
		s.follower(update, missed)
	}
	s.latest, s.latest.Event = update, nil
}
