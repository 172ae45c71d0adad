package storetest

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
)

// NewLoop returns a loop device over medium, which lasts until the test ends. It needs root.
func NewLoop(t testing.TB, medium *os.File, blockSize, flags uint32) *os.File {
	t.Helper()
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		machine.Lacks(t, "loop devices need root: %v", err)
	}
	defer control.Close()
	setup := unix.LoopConfig{Fd: uint32(medium.Fd()), Size: blockSize, Info: unix.LoopInfo64{Flags: flags | unix.LO_FLAGS_AUTOCLEAR}}
	// Another process may take a free device first.
	for range 100 {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			t.Fatal(err)
		}
		device, err := os.OpenFile(fmt.Sprintf("/dev/loop%d", number), os.O_RDWR, 0)
		if err != nil {
			machine.Lacks(t, "no usable loop device: %v", err)
		}
		if err = unix.IoctlLoopConfigure(int(device.Fd()), &setup); err == nil {
			t.Cleanup(func() { _ = device.Close() })
			return device
		}
		if _ = device.Close(); !errors.Is(err, unix.EBUSY) {
			t.Fatal(err)
		}
	}
	t.Fatal("every loop device was busy")
	return nil
}
