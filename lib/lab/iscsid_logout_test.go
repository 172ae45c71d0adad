package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestIscsidRefusesLogoutOfMountedDisk(t *testing.T) {
	l := rxeLab(t)
	disk := lioDisk(t, l, lab.TCP)
	initiator := l.Initiator(t, lab.Ours)
	session := initiator.Login(t, lab.TCP, disk.Target)
	mountPoint := l.Guest.TempDir(t)
	l.Guest.Run(t, `mkfs.ext4 -q "$1"; mount "$1" "$2"`, session.Disk(t, 0), mountPoint)
	t.Cleanup(func() { l.Guest.Run(t, `umount "$1"; dmesg --clear`, mountPoint) })

	const statusBusy = 28
	if result := initiator.Guest.Try(t, "iscsiadm -m node -u"); result.Status != statusBusy || !strings.Contains(result.Stderr, "mounted on "+mountPoint) {
		t.Fatalf("expected status %d and the mount point, got %v", statusBusy, result)
	}
	initiator.Guest.Run(t, "echo 'iscsid.safe_logout = No' >>/etc/iscsi/iscsid.conf; iscsiadm -m node -u")
}
