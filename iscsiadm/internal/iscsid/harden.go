package iscsid

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// When memory runs short the kernel writes pages out, perhaps to a disk whose
// session is down. The daemon must then run without waiting for that disk.

// becomeFlusher keeps the kernel from doing I/O to find memory for this thread
// and those that descend from it. The goroutine stays on the thread.
func becomeFlusher() error {
	runtime.LockOSThread()
	return unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0)
}

func isFlusher() bool {
	on, err := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0)
	return err == nil && on == 1
}

// harden takes each precaution that is allowed, and warns of the others.
func harden(log *slog.Logger) {
	const risk = "; recovery may stall when memory is short"
	if !isFlusher() {
		log.Warn("cannot become an I/O flusher (it needs Linux 5.6 and CAP_SYS_RESOURCE)" + risk)
	}
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0); err != nil {
		log.Warn("cannot opt out of the OOM killer"+risk, "cause", err)
	}
	if err := lockMemory(); err != nil {
		log.Warn("cannot lock memory"+risk, "cause", err)
	}
}

// lockMemory pins the program's files now, and other pages as they are first used.
func lockMemory() error {
	unlimited := unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	if unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unlimited) != nil && !hasCapability(unix.CAP_IPC_LOCK) {
		return errors.New("it is limited, and the daemon would crash at the limit")
	}
	if err := unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT); err != nil {
		return err
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err != nil || access[0] != 'r' || !strings.Contains(line, " /") {
			continue
		}
		if _, _, errno := unix.Syscall(unix.SYS_MLOCK, start, end-start, 0); errno != 0 {
			return errno
		}
	}
	return nil
}

func hasCapability(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
