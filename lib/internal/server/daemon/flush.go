package daemon

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"rdmastor/internal/store"
	"rdmastor/internal/sys/threads"
)

// flushDisks flushes the disks concurrently, and names each that fails or exceeds timeout.
func flushDisks(disks []*disk, timeout time.Duration) error {
	var all sync.WaitGroup
	errs := make([]error, len(disks))
	for i, d := range disks {
		if _, isLocal := d.store.(store.Heritable); !isLocal {
			continue // A Ceph image has no cache in this process or this kernel.
		}
		all.Go(func() {
			if err := threads.Run(surveyPath(d.spec), timeout, func(context.Context) error { return d.flushUnlessClosed() }); err != nil {
				errs[i] = fmt.Errorf("store %q was not flushed: %w", d.spec.Name, err)
			}
		})
	}
	all.Wait()
	return errors.Join(errs...)
}

// flushUnlessClosed may run concurrently with a stop, which flushes the stores that it closes.
func (d *disk) flushUnlessClosed() error {
	d.refreshing.Lock()
	defer d.refreshing.Unlock()
	if d.closed {
		return nil
	}
	return d.store.Flush()
}
