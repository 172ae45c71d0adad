//go:build rdmacore

package rdmacore

// #include <infiniband/verbs.h>
import "C"

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const presenceInterval = time.Second

// watchDevice sees to it that the removal of the endpoint's device, if it has
// one, and its other events are noticed for as long as librdmacm keeps it open.
//
// The connection manager's event is not enough. It reaches only identifiers
// that are bound to the device, and on rxe and siw it comes only after every
// process has closed the device. The sysfs entry goes before that wait.
//
// A failure is not reported: the device's next endpoint tries again.
func (ep *endpoint) watchDevice() {
	d := ep.device
	if d == nil || !d.setWatched(true) {
		return
	}
	var anchor *endpoint
	if d.entry != nil {
		anchor = ep.anchor()
	}
	if anchor == nil {
		d.setWatched(false)
		return
	}

	var check func()
	check = func() {
		if d.vanished() {
			d.markRemoved()
			anchor.close()
			return
		}
		d.readEvents()
		time.AfterFunc(presenceInterval, check)
	}
	time.AfterFunc(presenceInterval, check)
}

// vanished reports whether the device's sysfs entry is gone, or another's.
func (d *device) vanished() bool {
	current, err := os.Stat(d.path)
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(current, d.entry)
}

// anchor returns another endpoint on the same device, or nil. It keeps
// librdmacm from freeing the device's context while nothing else uses it.
func (ep *endpoint) anchor() *endpoint {
	addr := anyPort(ep.localAddr())
	anchor, err := newEndpoint(addr, nil)
	if err != nil {
		return nil
	}
	if anchor.bind(addr) != nil || anchor.device != ep.device {
		anchor.close()
		return nil
	}
	return anchor
}

func (d *device) setWatched(watched bool) (changed bool) {
	devices.Lock()
	defer devices.Unlock()
	changed, d.watched = d.watched != watched, watched
	return changed
}

// disconnectContext lets the kernel finish removing the device. Drivers that
// cannot revoke a context wait until it is closed, and librdmacm never closes
// that of its last device. It still owns the descriptors, so they are pointed
// at a file on which every command fails.
func (d *device) disconnectContext() {
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return // The removal then finishes when the process exits.
	}
	defer unix.Close(null)
	_ = unix.Dup3(null, int(d.context.async_fd), unix.O_CLOEXEC)
	_ = unix.Dup3(null, int(d.context.cmd_fd), unix.O_CLOEXEC)
}
