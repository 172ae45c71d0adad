package reservation

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
)

func TestAFailedSaveDoesNotStopStatesThatNeedNone(t *testing.T) {
	dir := t.TempDir()
	if err := unix.Mount("tmpfs", dir, "tmpfs", unix.MS_RDONLY, ""); err != nil {
		machine.Lacks(t, "mounting needs root: %v", err)
	}
	defer func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }()
	f := &File{Path: filepath.Join(dir, "disk.json")}
	if _, err := os.Stat(f.Path); f.Save(&State{Persist: true}) == nil || err == nil {
		t.Fatal("a read-only filesystem took the file")
	}
	if err := f.Save(&State{}); err != nil {
		t.Error(err)
	}
}
