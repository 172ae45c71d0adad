package store

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// mapMemory maps a memory file or, with a descriptor of -1, zeros. It costs nothing until it is used.
func mapMemory(fd int, size int64) ([]byte, error) {
	protection, flags := unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED
	if fd < 0 {
		protection, flags = unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS
	}
	if size > math.MaxInt {
		return nil, fmt.Errorf("%d bytes do not fit in this machine's address space", size)
	}
	m, err := unix.Mmap(fd, 0, int(size), protection, flags|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("reserving %d bytes of address space (see ulimit -v): %w", size, err)
	}
	// With huge pages a scattered write of 4 KiB would cost 2 MiB. A kernel that
	// refuses the advice has none.
	_ = unix.Madvise(m, unix.MADV_NOHUGEPAGE)
	_ = unix.Madvise(m, unix.MADV_DONTDUMP)
	return m, nil
}

// sharedZeros are what every view of a hole shows.
var sharedZeros = sync.OnceValues(func() ([]byte, error) { return mapMemory(-1, MaxView) })

// A null store drops writes and reads as zeros.
type null struct {
	zeros []byte // nil once it is closed
	size  atomic.Int64
	claim claim
}

func (n *null) Size() int64                     { return n.size.Load() }
func (*null) CanView(int64, int) bool           { return true }
func (n *null) View(_ int64, length int) []byte { return n.zeros[:length:length] }
func (*null) Write([]byte, int64, bool) error   { return nil }
func (*null) Discard(_, _ int64) error          { return nil }
func (*null) Flush() error                      { return nil }
func (n *null) Held() Held                      { return Held{Claim: n.claim.fd} }

func (n *null) Extent(offset int64) (int64, bool, error) { return n.Size() - offset, false, nil }

func (n *null) Grow(size int64) error {
	raise(&n.size, size)
	return nil
}

func (*null) Read(p []byte, _ int64) error {
	clear(p)
	return nil
}

func (n *null) Close() error {
	if n.zeros == nil {
		return os.ErrClosed
	}
	n.zeros = nil
	return n.claim.release()
}

func openMemory(spec *Spec, held claim) (Store, Info, error) {
	zeros, err := sharedZeros()
	if err != nil {
		return nil, Info{}, err
	}
	if spec.Kind == Null {
		info, err := checkMemory(spec)
		info.BackingID = NewUniqueBackingID("null") // All of them have the same contents.
		n := &null{zeros: zeros, claim: held}
		n.size.Store(info.Size)
		return n, info, err
	}
	r := &ram{null: null{zeros: zeros, claim: held}, budget: NewBudget(math.MaxInt64)}
	info, err := r.open(spec)
	if err != nil && r.file != nil {
		err = errors.Join(err, r.file.Close())
	}
	return r, info, err
}

// checkMemory reads an image through, but keeps none of it.
func checkMemory(spec *Spec) (Info, error) {
	if spec.Image != "" {
		return loadImage(spec, presentImageLimits(), nil)
	}
	info, err := newInfo(spec, spec.Size, blockSize(spec))
	if err != nil || spec.Kind == Null {
		return info, err
	}
	trial, err := mapMemory(-1, info.Size)
	if err != nil {
		return Info{}, err
	}
	return info, unix.Munmap(trial)
}
