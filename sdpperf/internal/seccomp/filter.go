// Package seccomp lets one process answer another's socket calls, by Linux's
// user notification; see seccomp_unotify(2).
package seccomp

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrOldKernel means that Linux lacks SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV. Without it a
// signal could end a call while its answer was being written into the caller's memory.
var ErrOldKernel = errors.New("sdpperf run needs Linux 5.19 or later, with seccomp filters; on this kernel use sdpperf relay")

var architectures = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

// Offsets in struct seccomp_data. An argument's low half comes first on these architectures.
const (
	numberOffset = 0
	archOffset   = 4
	arg1Offset   = 24
	arg2Offset   = 32
)

// A condition wants a word of struct seccomp_data to have a value.
type condition struct{ offset, value uint32 }

// when returns instructions that end with action if every condition holds.
func when(action uint32, conditions ...condition) (code []unix.SockFilter) {
	for i, c := range conditions {
		rest := 2*(len(conditions)-i) - 1
		code = append(code,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: c.offset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: c.value, Jf: uint8(rest)})
	}
	return append(code, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action})
}

func socketFilter(arch uint32) (code []unix.SockFilter) {
	add := func(action, number uint32, more ...condition) {
		code = append(code, when(action, append([]condition{{numberOffset, number}, {archOffset, arch}}, more...)...)...)
	}
	for _, number := range []uint32{
		unix.SYS_BIND, unix.SYS_CONNECT, unix.SYS_LISTEN, unix.SYS_ACCEPT, unix.SYS_ACCEPT4, unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME,
	} {
		add(unix.SECCOMP_RET_USER_NOTIF, number)
	}
	add(unix.SECCOMP_RET_USER_NOTIF, unix.SYS_GETSOCKOPT, condition{arg1Offset, unix.SOL_SOCKET}, condition{arg2Offset, unix.SO_ACCEPTCONN})
	for _, r := range getRestrictions() {
		add(unix.SECCOMP_RET_USER_NOTIF, unix.SYS_SETSOCKOPT, condition{arg1Offset, r.level}, condition{arg2Offset, r.name})
	}
	// Go listens with Multipath TCP where it can. Refused, as on a kernel without it, programs use TCP.
	add(unix.SECCOMP_RET_ERRNO|uint32(unix.EPROTONOSUPPORT), unix.SYS_SOCKET, condition{arg2Offset, unix.IPPROTO_MPTCP})
	return append(code, when(unix.SECCOMP_RET_ALLOW)...)
}

// Install filters the calling thread, which must be locked to its goroutine, and all that it
// executes or forks. It returns the descriptor for a [Listener]. Reads and writes are not filtered.
func Install() (int, error) {
	arch, known := architectures[runtime.GOARCH]
	if !known {
		return -1, fmt.Errorf("sdpperf run works on amd64 and arm64, not on %s", runtime.GOARCH)
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return -1, fmt.Errorf("setting no_new_privs: %w", err)
	}
	code := socketFilter(arch)
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	// The filter is no sandbox, so it need not slow the program with a sandbox's defences.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	switch errno {
	case 0:
		return int(fd), nil
	case unix.EINVAL, unix.ENOSYS:
		return -1, ErrOldKernel
	case unix.EBUSY:
		return -1, errors.New("another supervisor, such as an outer sdpperf run, already answers this process's system calls")
	}
	return -1, fmt.Errorf("installing a seccomp filter: %w", errno)
}
