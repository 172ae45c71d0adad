package store

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/sysfs"
)

// ErrInUse means that a storage object has another user. Two targets with
// private copies of one disk, or private reservations, would corrupt a host
// that takes them for two paths.
var ErrInUse = errors.New("in use")

// A claim is a socket that listens on an abstract name (unix(7)). That needs no
// directory and no privilege, ends with its process however that ends, and
// tells who holds it. It is seen throughout one network namespace.
type claim struct{ fd int }

// claimName must be the same in every version of every daemon.
func claimName(wwid string) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@rdmastor/wwid/" + wwid}
}

// IsServed reports whether some process may have a store open under a WWID.
func IsServed(wwid string) bool {
	c, err := claimWWID(&Spec{WWID: wwid})
	return err != nil || c.release() != nil
}

func claimWWID(spec *Spec) (claim, error) {
	if spec.Inherited.Claim != 0 {
		fd, err := adopt(spec.Inherited.Claim)
		return claim{fd}, err
	}
	wwid, addr := spec.WWID, claimName(spec.WWID)
	fd, err := claimSocket()
	if err != nil {
		return claim{}, fmt.Errorf("locking WWID %s: %w", wwid, err)
	}
	if err = unix.Bind(fd, addr); err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err == nil {
		return claim{fd}, nil
	}
	_ = unix.Close(fd)
	if errors.Is(err, unix.EADDRINUSE) {
		return claim{}, fmt.Errorf("WWID %s is %w by %s; a disk is served by one process at a time",
			wwid, ErrInUse, describeProcess(listenerPID(addr)))
	}
	return claim{}, fmt.Errorf("locking WWID %s: %w", wwid, err)
}

func (c claim) release() error { return unix.Close(c.fd) }

func claimSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
}

// listenerPID works although the listener never accepts. It returns 0 if it cannot tell.
func listenerPID(addr *unix.SockaddrUnix) int {
	fd, err := claimSocket()
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	if unix.Connect(fd, addr) != nil {
		return 0
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(peer.Pid)
}

func describeProcess(pid int) string {
	if pid <= 0 {
		return "another process"
	}
	if name := sysfs.Read(fmt.Sprintf("/proc/%d/comm", pid)); name != "" {
		return fmt.Sprintf("process %d (%q)", pid, name)
	}
	return fmt.Sprintf("process %d", pid)
}

// lockFile is exclusive even for a reader, whose host would not expect the disk to change.
func lockFile(fd int) error {
	err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EBADF) { // NFS gives a reader only a shared lock (flock(2))
		err = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB)
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("%w: locked by %s", ErrInUse, describeProcess(flockPID(fd)))
	}
	if err != nil {
		return fmt.Errorf("locking: %w", err)
	}
	return nil
}

// flockPID reads proc_locks(5). It returns 0 if it cannot tell.
func flockPID(fd int) int {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil {
		return 0
	}
	inode := fmt.Sprintf("%02x:%02x:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev), stat.Ino)
	for line := range strings.Lines(sysfs.Read("/proc/locks")) {
		// 1: FLOCK ADVISORY WRITE 1234 fe:00:5678 0 EOF
		if fields := strings.Fields(line); len(fields) > 5 && fields[1] == "FLOCK" && fields[5] == inode {
			pid, _ := strconv.Atoi(fields[4])
			return pid
		}
	}
	return 0
}
