package kernel

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Lock claims a port until the result is closed. The file's name and the kind
// of lock are those of rdma-core's srp_daemon, so that each excludes the other.
func Lock(dir string, port Port) (io.Closer, error) {
	path := filepath.Join(dir, fmt.Sprintf("srp_daemon_%s_%d", port.Device, port.Number))
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR|unix.O_NOFOLLOW, 0o644)
	if err != nil {
		return nil, fmt.Errorf("locking %s: %w (-o scans once, without a lock)", port, err)
	}
	// This kind conflicts with lockf's, and also with itself within a process.
	err = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if err == nil {
		return file, nil
	}
	file.Close()
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return nil, fmt.Errorf("another srp_daemon runs on %s: it holds %s", port, path)
	}
	return nil, fmt.Errorf("locking %s: %w", path, err)
}
