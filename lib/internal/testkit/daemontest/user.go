package daemontest

import (
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// RunAsUser calls function so that uid owns the sockets that it creates on the
// calling goroutine. It skips the test unless the process is root.
func RunAsUser(t testing.TB, uid int, function func()) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("acting as another user requires root")
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	Must(t, unix.Setfsuid(uid))
	defer func() { Must(t, unix.Setfsuid(0)) }()
	function()
}
