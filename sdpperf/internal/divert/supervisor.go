package divert

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/logging"
	"rdmastor/sdpperf/internal/seccomp"
)

// errUntouched is a handler's way to leave a call to the kernel, and errAnswered to say that it has answered.
var (
	errUntouched = errors.New("left to the kernel")
	errAnswered  = errors.New("answered")
)

type supervisor struct {
	Settings
	log     *logging.Logger
	network uint64 // the cookie of this network namespace
	sockets *registry
	// work counts calls, listeners and connections.
	work sync.WaitGroup
	// abortDelivery ends delivery, which resets every connection.
	delivery      context.Context //nolint:containedctx // It is the lifetime of all connections.
	abortDelivery context.CancelCauseFunc
	// abort is set once abortDelivery has reset a connection.
	abort atomic.Pointer[abortError]
	// listening is held throughout a listen or a setsockopt, which several processes may call on one socket.
	listening sync.Mutex

	mu        sync.Mutex
	listeners map[*listener]struct{}
	// silentUntil holds the servers that are not asked for SDP, since they did not answer.
	silentUntil map[netip.AddrPort]time.Time
}

func newSupervisor(settings Settings) (*supervisor, error) {
	own, err := newSocket(unix.AF_INET)
	if err != nil {
		return nil, err
	}
	defer own.close()
	sockets, err := newRegistry()
	if err != nil {
		return nil, err
	}
	delivery, abortDelivery := context.WithCancelCause(context.Background())
	return &supervisor{
		delivery: delivery, abortDelivery: abortDelivery,
		Settings: settings, log: logging.New(os.Stderr, slog.LevelWarn), network: own.cookie(unix.SO_NETNS_COOKIE), sockets: sockets,
		listeners: map[*listener]struct{}{}, silentUntil: map[netip.AddrPort]time.Time{},
	}, nil
}

func (s *supervisor) serve(calls seccomp.Listener) error {
	defer s.log.Close(time.Second)
	defer s.sockets.sweepRegularly()()
	for {
		call, err := calls.Next()
		if errors.Is(err, io.EOF) {
			s.sockets.hurry()
			s.work.Wait()
			return nil
		}
		if err != nil {
			return fmt.Errorf("receiving the program's calls: %w", err)
		}
		s.work.Go(func() {
			switch err := s.handle(call); {
			case err == nil:
				call.Return(0)
			case errors.Is(err, errUntouched):
				call.Continue()
			case !errors.Is(err, errAnswered):
				call.Return(errnoOf(err, unix.EIO))
			}
		})
	}
}

func errnoOf(err error, otherwise unix.Errno) unix.Errno {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return otherwise
}

// handle returns what the call is to return.
func (s *supervisor) handle(call seccomp.Call) error {
	switch call.Number {
	case unix.SYS_ACCEPT, unix.SYS_ACCEPT4:
		return s.accept(call)
	case unix.SYS_BIND:
		s.closeAbandonedListeners()
		return errUntouched
	}
	sock, err := s.borrow(call)
	if err != nil {
		return err
	}
	defer sock.close()
	switch call.Number {
	case unix.SYS_CONNECT:
		return s.connect(call, sock)
	case unix.SYS_LISTEN:
		return s.listen(call, sock)
	case unix.SYS_SETSOCKOPT:
		return s.setsockopt(call, sock)
	}
	return s.describe(call, sock)
}

// borrow copies the call's socket if that is TCP, in this network namespace.
func (s *supervisor) borrow(call seccomp.Call) (socket, error) {
	fd, err := call.Descriptor()
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM):
		s.log.Warn("the supervisor cannot serve a call", "cause", err)
		return -1, err
	case errors.Is(err, unix.EPERM) && call.Waiting():
		s.log.Warn("the supervisor cannot carry a process's connections; "+accessHint, "program", call.Program())
		return -1, errUntouched
	case err != nil: // a bad descriptor, or a caller that has gone
		return -1, errUntouched
	}
	if sock := socket(fd); sock.isTCP() && sock.cookie(unix.SO_NETNS_COOKIE) == s.network {
		return sock, nil
	}
	socket(fd).close()
	return -1, errUntouched
}

// describe answers getsockname, getpeername and the question whether a socket listens.
func (s *supervisor) describe(call seccomp.Call, sock socket) error {
	known, ok := s.sockets.find(sock)
	switch {
	case !ok, !known.local.IsValid():
		return errUntouched
	case call.Number == unix.SYS_GETSOCKNAME:
		return writeAddress(call, sock.family(), known.local)
	case call.Number == unix.SYS_GETSOCKOPT && known.listener != nil:
		return writeSized(call, call.Args[3], call.Args[4], binary.NativeEndian.AppendUint32(nil, 1))
	case call.Number == unix.SYS_GETSOCKOPT:
		return errUntouched
	case known.listener != nil:
		return unix.ENOTCONN
	}
	if _, err := unix.Getpeername(int(sock)); err != nil {
		return err
	}
	return writeAddress(call, sock.family(), known.remote)
}

// report says, on request, which way a connection went.
func (s *supervisor) report(program, format string, args ...any) {
	if s.Verbose {
		fmt.Fprintf(s.log, "sdpperf: %s\n", cli.Printable(program+": "+fmt.Sprintf(format, args...)))
	}
}
