package store

import (
	"fmt"
	"math"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/cgroup"
	"rdmastor/internal/sys/sysfs"
)

// A Budget bounds what RAM disks hold together. Without one, a full machine
// would kill the process, and every disk with it.
type Budget struct {
	limit int64
	used  atomic.Int64 // in pages, like the other fields
	// retained is the part of used that is in RAM disks which are not open.
	retained atomic.Int64
}

// NewBudget allows limit bytes.
func NewBudget(limit int64) *Budget { return &Budget{limit: limit / pageSize} }

// DefaultRAMLimit leaves a quarter of the memory that is available now, within
// any limit of the process's control group, for everything else. held is what
// the process's RAM disks hold already.
func DefaultRAMLimit(held int64) int64 {
	return min(max(availableMemory(), availableMemory()+held), cgroup.Limit("memory", "memory.limit_in_bytes", "memory.max")) / 4 * 3
}

// availableMemory has no limit to report on a machine without /proc.
func availableMemory() int64 {
	for line := range strings.Lines(sysfs.Read("/proc/meminfo")) {
		var kib int64
		if _, err := fmt.Sscanf(line, "MemAvailable: %d kB", &kib); err == nil {
			return kib << 10
		}
	}
	return math.MaxInt64
}

// Cover charges s to the budget, if it is a RAM disk. It must not be in use yet.
// It fails if the disk's image does not fit. Data that was inherited always does.
func (b *Budget) Cover(s Store) error {
	r, ok := s.(*ram)
	if !ok {
		return nil
	}
	if loaded := r.budget.used.Load(); r.inherited {
		b.used.Add(loaded)
	} else if loaded > 0 && b.take(loaded) != nil {
		return fmt.Errorf("the image's %d MiB of data do not fit in what is left of the %d MiB that --ram-limit allows",
			loaded*pageSize>>20, b.limit*pageSize>>20)
	}
	r.budget = b
	return nil
}

// SetRetained charges the budget for the data of RAM disks that are kept but not open.
func (b *Budget) SetRetained(byteCount int64) {
	pages := byteCount / pageSize
	b.used.Add(pages - b.retained.Swap(pages))
}

func (b *Budget) take(pages int64) error {
	if b.used.Add(pages) <= b.limit {
		return nil
	}
	b.give(pages)
	return fmt.Errorf("the RAM disks hold all the %d MiB that --ram-limit allows: %w", b.limit*pageSize>>20, unix.ENOSPC)
}

func (b *Budget) give(pages int64) { b.used.Add(-pages) }
