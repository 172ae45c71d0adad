package targetcli

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/running"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/threads"
)

// A line holds the lock that a revocation needs, so each of its filesystem calls has a timeout.
const (
	// readTimeout is for a call that only reads, and writeTimeout for one that writes and syncs.
	readTimeout, writeTimeout = running.FileTimeout, 10 * time.Second
	// repeatTimeout replaces readTimeout in a listing, once one of its stores has timed out.
	repeatTimeout = 100 * time.Millisecond
)

func isTimeout(err error) bool {
	_, timedOut := errors.AsType[*threads.TimeoutError](err)
	return timedOut
}

// statPath is os.Stat with a timeout.
func statPath(path string) (fs.FileInfo, error) {
	return threads.Call(path, readTimeout, func(context.Context) (fs.FileInfo, error) { return os.Stat(path) })
}

// A measurement describes a file or a block device.
type measurement struct {
	size     int64
	readOnly bool
}

// measure looks at a file or a block device.
func measure(path string, timeout time.Duration) (size int64, readOnly bool, err error) {
	m, err := threads.Call(path, timeout, func(context.Context) (measurement, error) {
		file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return measurement{}, err
		}
		defer file.Close()
		flag, _ := unix.IoctlGetUint32(int(file.Fd()), unix.BLKROGET) // A file has none.
		size, err := file.Seek(0, io.SeekEnd)
		return measurement{size, flag != 0}, err
	})
	return m.size, m.readOnly, err
}

// isClaimed is also true for a device that cannot be opened in time.
func isClaimed(device string) bool {
	err := threads.Run(device, readTimeout, func(context.Context) error {
		file, err := os.OpenFile(device, os.O_RDONLY|os.O_EXCL|unix.O_NONBLOCK, 0)
		if err == nil {
			_ = file.Close()
		}
		return err
	})
	return errors.Is(err, unix.EBUSY) || isTimeout(err)
}

// inspectFile returns the size of the disk in a regular file, which is never less than hosts have had.
// Unless isRaw is set, it returns an error for an image of another format.
func inspectFile(dataDir, path string, isRaw bool) (int64, error) {
	return threads.Call(path, readTimeout, func(context.Context) (int64, error) {
		// The daemon reports a file that it cannot open, once that has a LUN.
		info, _ := store.Check(&store.Spec{Kind: store.File, Path: path, ReadOnly: true})
		if isRaw {
			info.Format = ""
		}
		return daemon.FindServedSize(dataDir, path, info), daemon.CheckImageFormat(dataDir, path, info)
	})
}

// userOf returns the storage object that has a file or a device. It skips
// those whose filesystems are unresponsive, which that of info is not.
func (c *call) userOf(info fs.FileInfo) *value {
	var survey threads.Survey
	stores := c.doc.Items(storesKey)
	infos, calls := make([]fs.FileInfo, len(stores)), make([]<-chan struct{}, len(stores))
	for i, store := range stores {
		if path := store.Get("dev").Text(); path != "" {
			calls[i] = survey.Go(path, func() { infos[i], _ = os.Stat(path) })
		}
	}
	survey.Wait(readTimeout)
	for i, store := range stores {
		if threads.Returned(calls[i]) && os.SameFile(info, infos[i]) {
			return store
		}
	}
	return nil
}

// absolute expands a tilde, since no shell has seen the line.
func absolute(path string) (string, error) {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		home, err := os.UserHomeDir()
		return filepath.Join(home, rest), err
	} else if filepath.IsAbs(path) {
		return path, nil
	}
	return threads.Call(".", readTimeout, func(context.Context) (string, error) { return filepath.Abs(path) })
}

// A fileRequest interrupts a line that needs a new file. Allocating one can take
// any time, so that is done without the lock, and the line then runs again.
type fileRequest struct {
	path   string
	size   int64
	sparse bool
}

func (r *fileRequest) Error() string { return "Could not open " + r.path }

func (r *fileRequest) createFile() error {
	file, err := os.OpenFile(r.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return refuse(err.Error(), "Could not open %s", r.path)
	}
	if err = file.Truncate(r.size); err == nil && !r.sparse {
		err = unix.Fallocate(int(file.Fd()), 0, 0, r.size)
	}
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		_ = os.Remove(r.path)
		return refuse(err.Error(), "Could not expand file to %d bytes", r.size)
	}
	return nil
}
