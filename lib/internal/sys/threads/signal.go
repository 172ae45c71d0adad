package threads

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A signalAction has room for the kernel's struct sigaction on every architecture. Zero is SIG_DFL.
type signalAction [8]uint64

func swapSignalAction(signal syscall.Signal, action *signalAction) (previous *signalAction) {
	maskSize := uintptr(8)
	if strings.HasPrefix(runtime.GOARCH, "mips") {
		maskSize = 16
	}
	previous = new(signalAction)
	// It fails only for an invalid signal or pointer.
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(previous)), maskSize, 0, 0)
	return previous
}

// RemoveSignalHandlers gives signals their default action until restore is called, and waits
// until no thread is inside a handler, or for timeout.
//
// An exec kills the other threads, and with them a signal whose handler has not finished.
// Package signal cannot prevent that: the runtime's handler stays installed after signal.Reset.
func RemoveSignalHandlers(timeout time.Duration, signals ...syscall.Signal) (restore func()) {
	handlers := map[syscall.Signal]*signalAction{}
	for _, signal := range signals {
		handlers[signal] = swapSignalAction(signal, new(signalAction))
	}
	waitForOtherThreadsToSleep(time.Now().Add(timeout))
	return func() {
		for signal, handler := range handlers {
			swapSignalAction(signal, handler)
		}
	}
}

// waitForOtherThreadsToSleep returns once each has been seen asleep, which a signal handler never is.
func waitForOtherThreadsToSleep(deadline time.Time) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	tasks, _ := os.ReadDir("/proc/self/task") // Without /proc, no thread can be observed.
	for _, task := range tasks {
		for task.Name() != strconv.Itoa(unix.Gettid()) && isThreadActive(task.Name()) && time.Now().Before(deadline) {
			time.Sleep(100 * time.Microsecond)
		}
	}
}

func isThreadActive(threadID string) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/self/task/%s/status", threadID))
	return err == nil && !bytes.Contains(status, []byte("\nState:\tS"))
}
