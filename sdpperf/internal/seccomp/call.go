package seccomp

import (
	"errors"
	"io"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Restart is the kernel's ERESTARTSYS. It may answer only a call that is [Call.Signalled].
// The kernel then runs the signal's handler, and repeats the call or fails it with EINTR.
const Restart = unix.Errno(512)

// The kernel's struct seccomp_notif, seccomp_notif_resp and seccomp_notif_addfd.
type (
	notification struct {
		id     uint64
		thread uint32
		_      uint32
		number int32
		_      uint32
		_      uint64
		args   [6]uint64
	}
	response struct {
		id    uint64
		_     int64
		errno int32
		flags uint32
	}
	addition struct {
		id                           uint64
		flags, source, _, finalFlags uint32
	}
)

// A Listener is the descriptor that [Install] returned.
type Listener int

func (l Listener) ioctl(request uintptr, argument unsafe.Pointer) error {
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), request, uintptr(argument)); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// Next waits for a call. It returns io.EOF when no process has the filter any more.
func (l Listener) Next() (Call, error) {
	for {
		events := []unix.PollFd{{Fd: int32(l), Events: unix.POLLIN}}
		if _, err := unix.Poll(events, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return Call{}, err
		}
		if events[0].Revents&unix.POLLHUP != 0 {
			return Call{}, io.EOF
		}
		if events[0].Revents == unix.POLLERR { // a signal came while poll waited for a lock
			continue
		}
		var n notification
		// ENOENT means that a signal has withdrawn the call.
		if err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&n)); !errors.Is(err, unix.ENOENT) {
			return Call{Number: int(n.number), Args: n.args, listener: l, id: n.id, thread: int(n.thread)}, err
		}
	}
}

// A Call is a system call whose thread waits for an answer. Only a fatal signal ends that wait.
type Call struct {
	Number int
	Args   [6]uint64

	listener Listener
	id       uint64
	thread   int
}

// Waiting reports that the caller is alive and unanswered, and so that its ID has not been reused.
func (c Call) Waiting() bool {
	return c.listener.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id)) == nil
}

// Continue has the kernel carry out the call.
func (c Call) Continue() { c.respond(response{flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}) }

// Return ends the call with an error, or with success if errno is 0.
func (c Call) Return(errno unix.Errno) { c.respond(response{errno: -int32(errno)}) }

func (c Call) respond(r response) {
	r.id = c.id
	_ = c.listener.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r)) // fails only if the caller has gone
}

// ReturnDescriptor ends the call with a copy of fd. After an error the call is still unanswered.
func (c Call) ReturnDescriptor(fd int, closeOnExec bool) error {
	add := addition{id: c.id, flags: unix.SECCOMP_ADDFD_FLAG_SEND, source: uint32(fd)}
	if closeOnExec {
		add.finalFlags = unix.O_CLOEXEC
	}
	// A signal to this thread would withdraw the descriptor but not the answer, and the call would return 0.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	all.Val[0] = ^all.Val[0]
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &all, &before); err != nil {
		return err
	}
	err := c.listener.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&add))
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) // as above, which worked
	return err
}
