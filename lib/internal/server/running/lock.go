package running

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"rdmastor/internal/sys/threads"
)

func (f File) lockPath() string { return f.stem() + "-lock" }

// CreateLock creates the callers' lock file if the data directory allows that. The daemon
// does it, because a caller that writes to a frozen filesystem cannot exit.
func (f File) CreateLock() {
	_ = threads.Run(f.lockPath(), FileTimeout, func(context.Context) error { // Callers also lock the control FIFOs.
		if _, err := os.Lstat(f.lockPath()); !errors.Is(err, fs.ErrNotExist) {
			return err
		} else if err := os.MkdirAll(filepath.Dir(string(f)), 0o700); err != nil {
			return err
		}
		return os.WriteFile(f.lockPath(), nil, 0o600)
	})
}

// acquireLocks excludes other callers. The lock file covers those that use other daemons of the
// same configuration. The control FIFOs cover a data directory that cannot provide that file.
func (t *Turn) acquireLocks() error {
	path := t.places[0].Running.lockPath()
	if lock, err := threads.Call(path, FileTimeout, func(context.Context) (*os.File, error) { return os.OpenFile(path, os.O_RDWR, 0) }); err == nil {
		t.locks = append(t.locks, lock)
	}
	var previous fs.FileInfo
	for _, d := range t.Daemons {
		fifo, err := os.OpenFile(filepath.Join(d.StateDir, "control"), os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		if info, _ := fifo.Stat(); os.SameFile(info, previous) {
			_ = fifo.Close() // Both options name one directory, and a second lock would wait for the first.
		} else {
			t.locks, previous = append(t.locks, fifo), info
		}
	}
	for _, lock := range t.locks {
		if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
			return os.NewSyscallError("flock", err)
		}
	}
	return nil
}

// End lets the next caller in.
func (t *Turn) End() {
	for _, lock := range t.locks {
		_ = lock.Close()
	}
}
