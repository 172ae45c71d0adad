package seccomp

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// status returns a field of the calling thread's /proc/TID/status.
func (c Call) status(field string) (string, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.thread))
	_, rest, _ := strings.Cut(string(text), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value, err
}

// Signalled reports that a signal, or a stop, waits for the call to end. A caller sleeps
// interruptibly, in state S, until one comes; then the kernel moves it to a killable sleep, state D.
func (c Call) Signalled() bool {
	state, _ := c.status("State")
	return strings.HasPrefix(state, "D")
}

// Program returns the caller's argv[0] without its directory.
func (c Call) Program() string {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", c.thread)) // a caller that has gone needs no name
	name, _, _ := strings.Cut(string(line), "\x00")
	return name[strings.LastIndexByte(name, '/')+1:]
}

// Descriptor copies the descriptor that is the call's first argument. The copy must be closed.
func (c Call) Descriptor() (int, error) { return c.copyDescriptor(int32(c.Args[0])) }

func (c Call) copyDescriptor(fd int32) (int, error) {
	group, err := c.status("Tgid")
	if err != nil {
		return -1, err
	}
	pid, err := strconv.Atoi(group)
	if err != nil {
		return -1, err
	}
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(process)
	if !c.Waiting() {
		return -1, unix.ESRCH
	}
	return unix.PidfdGetfd(process, int(fd), 0)
}

// Read fills p from the caller's memory.
func (c Call) Read(address uint64, p []byte) error {
	return c.transfer(unix.ProcessVMReadv, address, p)
}

// Write copies p to the caller's memory.
func (c Call) Write(address uint64, p []byte) error {
	return c.transfer(unix.ProcessVMWritev, address, p)
}

func (c Call) transfer(move func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), address uint64, p []byte) error {
	if len(p) == 0 {
		return nil
	}
	if !c.Waiting() {
		return unix.ESRCH
	}
	local := unix.Iovec{Base: &p[0]}
	local.SetLen(len(p))
	n, err := move(c.thread, []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(address), Len: len(p)}}, 0)
	if err == nil && n < len(p) {
		return unix.EFAULT
	}
	return err
}
