package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// Without --allow, iserd asks sock_diag who owns the peer's socket. This omits ib_iser
// and ib_srp, because rdma_resolve_addr fails for a loopback address on siw.
func TestKernelInitiatorOnLoopbackWithoutAllow(t *testing.T) {
	l := rxeLab(t)
	path, contents := l.Guest.TempDir(t)+"/disk", noise(31, 64*kib)
	l.Guest.WriteFile(t, path, contents)

	t.Run("iscsi_tcp", func(t *testing.T) {
		l.Guest.StartDaemon(t, "iserd", "--name", targetName, path)
		session := l.OpenISCSI(t).Login(t, lab.TCP, lab.Target{Portal: "127.0.0.1:3260", Name: targetName})
		checkSame(t, "the disk", l.Guest.ReadFile(t, session.Disk(t, 0)), contents)
	})
	t.Run("another user", func(t *testing.T) {
		iserd := l.Guest.StartDaemon(t, "iserd", "--name", targetName, path)
		result := l.Guest.Try(t, `setpriv --reuid 65534 iscsi-inq "iscsi://127.0.0.1/$1/0"`, targetName)
		if result.Status == 0 || !strings.Contains(result.Stdout+result.Stderr, "Authorization failure") {
			t.Errorf("got %v, expected an authorization failure", result)
		}
		iserd.WaitOutput(t, "uid 65534")
	})
}
