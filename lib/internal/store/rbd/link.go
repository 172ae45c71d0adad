package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/ceph"
)

const (
	// recordObject is in each pool whose images are served. Its keys are sequence numbers in hex,
	// after latestKey, which holds the latest.
	recordObject, latestKey = "rdmastor.gateways", "!latest"
	// A client that was frozen writes again when its blocklist entry expires.
	blocklistTerm = 10 * 365 * 24 * time.Hour
	// Each image that is being opened holds a thread.
	maxAttaching = 16
)

// forced are the settings on which the gateways' guarantees rest.
var forced = map[string]string{
	"rbd_cache": "false", "rbd_persistent_cache_mode": "disabled", "rbd_io_scheduler": "none",
	"rbd_read_from_replica_policy": "default", "rbd_non_blocking_aio": "true", "rados_osd_op_timeout": "0",
	// A read from a replica does not carry the epoch of a blocklist entry to the primary OSD.
	ceph.ReplicaReadPolicy: "default",
}

type pool struct {
	client    *Client
	name      poolName
	attaching chan struct{}
	link      atomic.Pointer[link]
	checker   checker

	turn        sync.Mutex // held to make or end a link, and to count its users
	predecessor string     // the address of a lost link that has not been blocklisted
}

type link struct {
	pool   *pool
	ceph   *ceph.Pool
	record *ceph.Object
	member *gateway.Member
	users  int
	// waiting counts the calls, other than I/O, that hosts wait for.
	waiting atomic.Int32
	// lost is closed once its requests have been failed, and retired once another link may be made.
	lost, retired chan struct{}
	// changing keeps this process's own changes from making each other start again.
	changing sync.Mutex

	mu            sync.Mutex
	attachments   map[*attachment]struct{}
	cause         error                   // of its end
	spaceMonitors map[int64]*spaceMonitor // by the ID of a data pool
}

// acquire returns the pool's link, and makes one if need be. release must follow.
func (p *pool) acquire() (*link, error) {
	p.turn.Lock()
	defer p.turn.Unlock()
	l := p.link.Load()
	for ; l != nil && l.member.Lost(false) != nil; l = p.link.Load() {
		p.turn.Unlock()
		<-l.retired
		p.turn.Lock()
	}
	if l == nil {
		var err error
		if l, err = p.join(); err != nil {
			return nil, err
		}
		p.predecessor = ""
		p.link.Store(l)
		go l.member.Ask()
		go l.member.Tend()
		go l.watch()
		go l.pruneRecord()
		go l.publish() // They may have changed meanwhile.
	}
	l.users++
	return l, nil
}

func (p *pool) join() (*link, error) {
	connection, err := ceph.Connect(p.name.access, p.name.pool, forced)
	if err != nil {
		return nil, err
	}
	l := &link{pool: p, ceph: connection, lost: make(chan struct{}), retired: make(chan struct{}), attachments: map[*attachment]struct{}{}}
	var watching sync.Mutex // An answer may need the record.
	watching.Lock()
	l.member = gateway.NewMember(l, connection.Address, func(err error) {
		p.client.log.Warn("a gateway is being fenced", "pool", p.name.pool, "cause", err)
	})
	l.record, err = connection.Watch(recordObject, func(seq uint64) []byte {
		watching.Lock()
		ready := l.record != nil
		if watching.Unlock(); !ready {
			return nil
		}
		return l.member.Answer(seq)
	})
	if watching.Unlock(); err != nil {
		connection.Close()
		return nil, fmt.Errorf("cannot use the object %s, for which the Ceph user needs osd 'profile rbd' on the pool: %w", recordObject, err)
	}
	err = l.member.Join(p.client.info(), p.predecessor)
	for lastCause := ""; errors.Is(err, gateway.ErrOlderRelease); err = l.member.Join(p.client.info(), p.predecessor) {
		if cause := err.Error(); cause != lastCause {
			p.client.log.Warn("the pool's images wait for another daemon to stop", "pool", p.name.pool, "cause", cause)
			lastCause = cause
		}
		time.Sleep(gateway.RoundInterval)
	}
	if err != nil {
		l.disconnect()
		return nil, err
	}
	return l, nil
}

func (l *link) disconnect() {
	l.record.Close()
	l.ceph.Close()
}

// release ends the link with its last user. One that has been lost stays in the record, to be expelled.
func (l *link) release() (err error) {
	l.pool.turn.Lock()
	defer l.pool.turn.Unlock()
	if l.users--; l.users > 0 {
		return nil
	}
	err = l.leaveLocked()
	go l.disconnect()
	return err
}

// leave ends the link ahead of its users.
func (l *link) leave() {
	l.pool.turn.Lock()
	defer l.pool.turn.Unlock()
	_ = l.leaveLocked() // If it fails, the others expel this gateway.
}

func (l *link) leaveLocked() error {
	if l.member.Lost(false) != nil || !l.end(ceph.ErrClosed) {
		return nil
	}
	defer l.retireLocked()
	return l.member.Leave()
}

// end reports whether cause is the first. Nothing attaches afterwards.
func (l *link) end(cause error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := l.cause == nil
	l.cause = cmp.Or(l.cause, cause)
	return first
}

func (l *link) retireLocked() {
	l.pool.link.Store(nil)
	close(l.retired)
}

func (l *link) attached() (all []*attachment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for a := range l.attachments {
		all = append(all, a)
	}
	return all
}

func (l *link) busy() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for a := range l.attachments {
		if a.image.Busy() {
			return true
		}
	}
	return l.waiting.Load() > 0
}

// watch gives the link up once its member is lost.
func (l *link) watch() {
	cause := l.member.Lost(false)
	for ; cause == nil; cause = l.member.Lost(l.busy()) {
		time.Sleep(gateway.RoundInterval / 2)
	}
	if !l.end(cause) {
		return
	}
	l.pool.client.log.Error("this gateway has lost its place, and fails its commands until it has joined again", "pool", l.pool.name.pool, "cause", cause)
	close(l.lost)
	for _, a := range l.attached() {
		a.image.Abandon(cause)
		a.store.lose(a, cause)
	}
	for l.member.Writing() {
		time.Sleep(time.Millisecond)
	}
	l.pool.turn.Lock()
	defer l.pool.turn.Unlock()
	l.pool.predecessor = l.ceph.Address
	l.retireLocked()
}

func (l *link) publish() {
	l.changing.Lock()
	defer l.changing.Unlock()
	_ = l.member.Publish(l.pool.client.info()) // If the link is lost, the next joins with them.
}

// pruneRecord deletes the entries of deleted images, now and at intervals, until the link is retired.
func (l *link) pruneRecord() {
	for ticker := time.Tick(time.Hour); ; {
		if err := l.member.Prune(l.ceph.ImageExists); err != nil && l.member.Lost(false) == nil {
			l.pool.client.log.Warn("the entries of deleted images stay in the gateways' record", "pool", l.pool.name.pool, "cause", err)
		}
		select {
		case <-ticker:
		case <-l.retired:
			return
		}
	}
}
