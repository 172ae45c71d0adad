package divert

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The time between sweeps, while the program runs and after it.
const (
	sweepInterval     = 2 * time.Second
	lastSweepInterval = 50 * time.Millisecond
)

// An entry describes a socket of the program's that is connected to the supervisor, or that must never be.
type entry struct {
	// local and remote are what the program is told. They are zero until the dial has succeeded.
	local, remote netip.AddrPort
	listener      *listener
	// restriction, if set, is why the socket must stay on TCP.
	restriction error
	onClose     context.CancelFunc
}

// A registry keeps an entry for as long as any process has its socket open.
//
// No event tells of the last close, and a copy of the descriptor would prevent it. But an
// epoll set holds no reference to its members, and lists in /proc those that still exist.
type registry struct {
	epoll  int
	ticker *time.Ticker

	mu      sync.Mutex
	entries map[uint64]entry // by cookie
}

func newRegistry() (*registry, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return &registry{epoll: epoll, ticker: time.NewTicker(sweepInterval), entries: map[uint64]entry{}}, err
}

// add returns a context that ends soon after the socket's last close.
func (r *registry) add(sock socket, e entry) (open context.Context, err error) {
	r.remove(sock)
	cookie := sock.cookie(unix.SO_COOKIE)
	r.mu.Lock()
	defer r.mu.Unlock()
	if known := r.entries[cookie]; known.restriction != nil {
		return nil, fmt.Errorf("%w: %w", known.restriction, unix.EOPNOTSUPP)
	}
	return r.insertLocked(sock, cookie, e)
}

// markRestricted makes add fail for the rest of the socket's life. It fails if the socket is connected to the supervisor.
func (r *registry) markRestricted(sock socket, restriction error) (err error) {
	cookie := sock.cookie(unix.SO_COOKIE)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch known, exists := r.entries[cookie]; {
	case !exists:
		_, err = r.insertLocked(sock, cookie, entry{restriction: restriction})
	case known.restriction == nil:
		err = fmt.Errorf("the supervisor already carries this connection; give it the rule tcp: %w", unix.EOPNOTSUPP)
	}
	return err
}

func (r *registry) insertLocked(sock socket, cookie uint64, e entry) (open context.Context, err error) {
	event := unix.EpollEvent{Fd: int32(cookie), Pad: int32(cookie >> 32)}
	if err := unix.EpollCtl(r.epoll, unix.EPOLL_CTL_ADD, int(sock), &event); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	open, e.onClose = context.WithCancel(context.Background())
	r.entries[cookie] = e
	return open, nil
}

func (r *registry) setEnds(cookie uint64, local, remote netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e, ok := r.entries[cookie]; ok {
		e.local, e.remote = local, remote
		r.entries[cookie] = e
	}
}

func (r *registry) find(sock socket) (entry, bool) {
	cookie := sock.cookie(unix.SO_COOKIE)
	r.mu.Lock()
	defer r.mu.Unlock()
	e, ok := r.entries[cookie]
	return e, ok
}

// remove forgets a socket that is being put to a new use, unless it is restricted.
func (r *registry) remove(sock socket) {
	cookie := sock.cookie(unix.SO_COOKIE)
	r.mu.Lock()
	defer r.mu.Unlock()
	if e, ok := r.entries[cookie]; ok && e.restriction == nil {
		e.onClose()
		delete(r.entries, cookie)
	}
}

func (r *registry) sweepRegularly() (stop func()) {
	stopped := make(chan struct{})
	go func() {
		for {
			select {
			case <-r.ticker.C:
				r.sweep()
			case stopped <- struct{}{}:
				return
			}
		}
	}()
	return func() { <-stopped }
}

// hurry is for when the program has gone, and the supervisor waits only for its sockets.
func (r *registry) hurry() { r.ticker.Reset(lastSweepInterval) }

func (r *registry) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.entries) == 0 {
		return
	}
	listing, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", r.epoll))
	if err != nil { // out of descriptors; the next sweep tries again
		return
	}
	open := map[uint64]bool{}
	for line := range strings.Lines(string(listing)) {
		// tfd: 7 events: 18 data: 2004 pos:0 ino:5c2e sdev:9
		if words := strings.Fields(line); len(words) > 5 && words[4] == "data:" {
			cookie, _ := strconv.ParseUint(words[5], 16, 64)
			open[cookie] = true
		}
	}
	for cookie, e := range r.entries {
		if !open[cookie] {
			e.onClose()
			delete(r.entries, cookie)
		}
	}
}
