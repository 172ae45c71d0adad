package batchio

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls cannot block, so they skip the scheduler's bookkeeping, which
// would hand the processor to another thread during every long copy.

const maxVectors = 1024 // UIO_MAXIOV

func iovec(p []byte) unix.Iovec {
	v := unix.Iovec{Base: &p[0]}
	v.SetLen(len(p))
	return v
}

func receive(fd uintptr, vector []unix.Iovec) (int, unix.Errno) {
	return transfer(unix.SYS_RECVMSG, fd, vector, 0)
}

func send(fd uintptr, vector []unix.Iovec, endsRecord bool) (int, unix.Errno) {
	flags := uintptr(unix.MSG_NOSIGNAL)
	if endsRecord {
		flags |= unix.MSG_EOR
	}
	return transfer(unix.SYS_SENDMSG, fd, vector, flags)
}

func transfer(call, fd uintptr, vector []unix.Iovec, flags uintptr) (int, unix.Errno) {
	message := unix.Msghdr{Iov: &vector[0]}
	message.SetIovlen(len(vector))
	for {
		n, _, errno := unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(&message)), flags|unix.MSG_DONTWAIT)
		if errno == 0 {
			return int(n), 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}
