package storetest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
)

// A Filesystem is an ext4 on a loop device of its own, which shows what was
// really synced. It needs root.
type Filesystem struct {
	// Dir is the top directory. The name is good while this process lives.
	Dir   string
	top   *os.File
	image string
}

// NewFilesystem returns an empty one, which lasts until the test ends.
func NewFilesystem(t testing.TB) *Filesystem { return NewFilesystemOf(t, "4M") }

// NewFilesystemOf is NewFilesystem with a size as mkfs takes it.
func NewFilesystemOf(t testing.TB, size string) *Filesystem {
	t.Helper()
	image := filepath.Join(t.TempDir(), "image")
	if out, err := exec.Command("mkfs.ext4", "-q", "-b", "1024", "-O", "has_journal", image, size).CombinedOutput(); err != nil {
		machine.Lacks(t, "mkfs.ext4, from e2fsprogs: %v: %s", err, out)
	}
	return mount(t, image)
}

// AfterPowerCut returns a directory with what a power cut now would leave: a
// copy of the device, without what is only in memory. f itself goes on.
func (f *Filesystem) AfterPowerCut(t testing.TB) string {
	t.Helper()
	image := filepath.Join(t.TempDir(), "image")
	data, err := os.ReadFile(f.image)
	if err == nil {
		err = os.WriteFile(image, data, 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	return mount(t, image).Dir
}

// Freeze blocks every write until thaw is called or the test ends. A process of its
// own does the thawing, so that happens even if the test is killed.
func (f *Filesystem) Freeze(t testing.TB) (thaw func()) {
	t.Helper()
	thawer := exec.Command("sh", "-c", "read -r _; exec fsfreeze --unfreeze /proc/self/fd/3")
	thawer.ExtraFiles, thawer.SysProcAttr = []*os.File{f.top}, &unix.SysProcAttr{Setsid: true}
	lifeline, err := thawer.StdinPipe()
	if err == nil {
		err = thawer.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	thaw = sync.OnceFunc(func() {
		if err := errors.Join(lifeline.Close(), thawer.Wait()); err != nil {
			t.Error("thawing:", err)
		}
	})
	t.Cleanup(thaw)
	if out, err := exec.Command("fsfreeze", "--freeze", f.Dir).CombinedOutput(); err != nil {
		t.Fatalf("fsfreeze: %v: %s", err, out)
	}
	return thaw
}

// Mount returns an empty filesystem of a kind that needs no device, such as ramfs.
func Mount(t testing.TB, kind string) *Filesystem {
	t.Helper()
	return mountWith(t, "-t", kind, "none")
}

// ReadOnly returns another view of dir, on a read-only mount.
func ReadOnly(t testing.TB, dir string) *Filesystem {
	t.Helper()
	return mountWith(t, "-o", "bind,ro", dir)
}

func mount(t testing.TB, image string) *Filesystem {
	t.Helper()
	// These options keep ext4 from writing what nobody has synced.
	f := mountWith(t, "-t", "ext4", "-o", "loop,commit=600,noauto_da_alloc", image)
	f.image = image
	return f
}

// mountWith leaves the filesystem held by a descriptor alone, so that not even a
// killed test leaves a mount or a loop device behind.
func mountWith(t testing.TB, args ...string) *Filesystem {
	t.Helper()
	point := t.TempDir()
	if out, err := exec.Command("mount", append(args, point)...).CombinedOutput(); err != nil {
		machine.Lacks(t, "mounting needs root: %v: %s", err, out)
	}
	top, err := os.Open(point)
	if err := unix.Unmount(point, unix.MNT_DETACH); err != nil {
		t.Fatal(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = top.Close() })
	return &Filesystem{Dir: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), top.Fd()), top: top}
}

// Unanswering mounts a FUSE filesystem that has no server, so that even stat hangs there.
func Unanswering(t testing.TB) (dir string) {
	t.Helper()
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if dir = t.TempDir(); err == nil {
		err = unix.Mount("unanswering", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device.Fd()))
	}
	if err != nil {
		machine.Lacks(t, "mounting FUSE needs root: %v", err)
	}
	t.Cleanup(func() {
		_ = device.Close() // which fails the calls that hang
		_ = unix.Unmount(dir, unix.MNT_DETACH)
	})
	return dir
}
