package divert

import (
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/seccomp"
)

// Linux does not tell the supervisor of a signal to a blocked accept. So it looks, less often as time passes.
const (
	firstSignalCheck = 2 * time.Millisecond
	lastSignalCheck  = 100 * time.Millisecond
)

// enqueue waits for room.
func (l *listener) enqueue(a arrival) {
	select {
	case <-l.ready:
		select {
		case l.places <- struct{}{}:
			l.offer(a, false)
			return
		case <-l.closed:
		}
	case <-l.closed:
	}
	a.reset()
}

// offer puts a client that has a place at the end of the queue, or back at its head.
func (l *listener) offer(a arrival, first bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.closed:
		a.reset()
		return
	default:
	}
	if first {
		l.waiting = slices.Insert(l.waiting, 0, a)
	} else {
		l.waiting = append(l.waiting, a)
	}
	_, _ = l.bell.Write([]byte{0}) // fails only if the program has closed, and then release follows
	l.wakeOne()
}

func (l *listener) wakeOne() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

// take returns the oldest client, and removes its byte from the program's socket.
func (l *listener) take(sock socket) (arrival, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if sock.shutDown() {
		return arrival{}, unix.EINVAL
	}
	if n, _, _ := unix.Recvfrom(int(sock), make([]byte, 1), unix.MSG_DONTWAIT); n != 1 || len(l.waiting) == 0 {
		return arrival{}, unix.EAGAIN
	}
	a := l.waiting[0]
	if l.waiting = l.waiting[1:]; len(l.waiting) > 0 {
		l.wakeOne()
	}
	return a, nil
}

// A wait says how an accept that found no client is to block.
type wait struct {
	listener *listener
	timeout  time.Duration // 0 for none
}

func (s *supervisor) accept(call seccomp.Call) error {
	began := time.Now()
	var w wait
	for pause := firstSignalCheck; ; pause = min(2*pause, lastSignalCheck) {
		var err error
		if w, err = s.tryAccept(call, w.listener); w.listener == nil {
			return err
		}
		signalled := call.Signalled()
		switch left := w.timeout - time.Since(began); {
		case w.timeout == 0 && signalled:
			return seccomp.Restart
		case w.timeout == 0:
		case signalled:
			return unix.EINTR // Linux never repeats a call that has a timeout
		case left <= 0:
			return unix.EAGAIN
		default:
			pause = min(pause, left)
		}
		select {
		case <-w.listener.arrived:
		case <-w.listener.closed:
			return unix.EINVAL
		case <-time.After(pause):
		}
	}
}

// tryAccept borrows the socket anew each time. A copy that was kept would hold the port after the program's death.
// If the call has waited at a listener, its descriptor must still be that one.
func (s *supervisor) tryAccept(call seccomp.Call, awaited *listener) (wait, error) {
	var flags int32
	if call.Number == unix.SYS_ACCEPT4 {
		flags = int32(call.Args[3])
	}
	sock, err := s.borrow(call)
	if awaited != nil && errors.Is(err, errUntouched) {
		return wait{}, unix.EBADF
	}
	if err != nil {
		return wait{}, err
	}
	giveBack := sync.OnceFunc(sock.close)
	defer giveBack()
	known, _ := s.sockets.find(sock)
	l := known.listener
	if awaited != nil && l != awaited {
		return wait{}, unix.EBADF
	}
	if l == nil || flags&^(unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC) != 0 {
		return wait{}, errUntouched
	}
	if err := s.checkListener(l, sock); err != nil {
		return wait{}, err
	}
	a, err := l.take(sock)
	switch {
	case errors.Is(err, unix.EAGAIN) && sock.blocking():
		return wait{l, sock.timeout(unix.SO_RCVTIMEO)}, nil
	case errors.Is(err, unix.EINVAL):
		l.close()
		return wait{}, err
	case err != nil:
		return wait{}, err
	}
	a.sock.inherit(sock)
	giveBack() // before the answer, after which the program may close the listener and bind its port again
	err = unix.SetNonblock(int(a.sock), flags&unix.SOCK_NONBLOCK != 0)
	if err == nil && call.Args[1] != 0 {
		err = writeAddress(call, l.family, a.remote)
	}
	if err == nil {
		err = call.ReturnDescriptor(int(a.sock), flags&unix.SOCK_CLOEXEC != 0)
	}
	if err != nil { // the caller has no room for a descriptor, or has gone: the client stays for the next
		l.offer(a, true)
		return wait{}, err
	}
	a.sock.close()
	<-l.places
	return wait{}, errAnswered
}
