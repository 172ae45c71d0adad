// Package threads bounds the threads that wait for disks. Each blocking call
// holds one, and Go ends a process that is refused another.
//
// Nothing is set aside for a store. The more a store or its volume holds, the
// sooner it must wait, so some threads are always left for those that have none.
package threads

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/cgroup"
)

const (
	// PerShare is the most that one share holds.
	PerShare = 64
	// A waiting thread costs about 30 KiB, most of it in the kernel.
	mostThreads, leastThreads = 2048, 16
)

// A Pool is the threads that all stores may hold together.
type Pool struct {
	limit   int32
	used    atomic.Int32
	waiters atomic.Int32

	mu      sync.Mutex
	volumes map[uint64]*atomic.Int32
	waiting []*Share // in the order of their turns
}

// NewPool allows limit threads.
func NewPool(limit int) *Pool { return &Pool{limit: int32(limit), volumes: map[uint64]*atomic.Int32{}} }

// Process is the process's pool. It has a quarter of the tasks that ulimit -u and
// the control group allow, since other processes count against those too.
var Process = sync.OnceValue(func() *Pool {
	tasks := uint64(cgroup.Limit("pids", "pids.max", "pids.max"))
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NPROC, &limit) == nil {
		tasks = min(tasks, limit.Cur)
	}
	return NewPool(int(max(leastThreads, min(mostThreads, tasks/4))))
})

// A Share is one user's part of a pool. It is safe for concurrent use.
type Share struct {
	pool   *Pool
	volume *atomic.Int32
	held   atomic.Int32
	line   []chan struct{} // under the pool's lock
}

// NewShare starts with no threads. Shares with the same volume, which is a
// filesystem's or a device's number, are likely to hang together. 0 is no volume.
func (p *Pool) NewShare(volume uint64) *Share {
	if volume == 0 {
		return &Share{pool: p, volume: new(atomic.Int32)}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.volumes[volume] == nil {
		p.volumes[volume] = new(atomic.Int32)
	}
	return &Share{pool: p, volume: p.volumes[volume]}
}

// claim counts one more thread and reports whether that was allowed.
func (s *Share) claim() bool {
	held, onVolume, free := s.held.Add(1)-1, s.volume.Add(1)-1, s.pool.limit-s.pool.used.Add(1)+1
	if held == 0 {
		return onVolume < free
	}
	// The last quarter of the pool is only for a share's first thread.
	return held < PerShare && 2*onVolume < free && 4*held < free-s.pool.limit/4
}

func (s *Share) unclaim() {
	s.held.Add(-1)
	s.volume.Add(-1)
	s.pool.used.Add(-1)
}

// TryTake takes a thread if it can at once. Give must follow.
func (s *Share) TryTake() bool {
	if s.claim() {
		return true
	}
	s.Give()
	return false
}

// Take waits for a thread. Give must follow.
func (s *Share) Take() {
	if s.TryTake() {
		return
	}
	p, turn := s.pool, make(chan struct{})
	p.mu.Lock()
	if s.line = append(s.line, turn); len(s.line) == 1 {
		p.waiting = append(p.waiting, s)
	}
	p.waiters.Add(1)
	p.grantLocked()
	p.mu.Unlock()
	<-turn
}

// Give returns a thread.
func (s *Share) Give() {
	if s.unclaim(); s.pool.waiters.Load() > 0 {
		s.pool.mu.Lock()
		defer s.pool.mu.Unlock()
		s.pool.grantLocked()
	}
}

// grantLocked serves the waiting shares in turn. One that is served goes to the back.
func (p *Pool) grantLocked() {
	for i := 0; i < len(p.waiting); {
		s := p.waiting[i]
		if !s.claim() {
			s.unclaim()
			i++
			continue
		}
		close(s.line[0])
		p.waiters.Add(-1)
		p.waiting = slices.Delete(p.waiting, i, i+1)
		if s.line = s.line[1:]; len(s.line) > 0 {
			p.waiting = append(p.waiting, s)
		}
	}
}
