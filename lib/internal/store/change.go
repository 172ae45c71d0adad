package store

import (
	"fmt"
	"io"
	"math"
	"os"
	"sync/atomic"
	"syscall"
)

// What happens to a file or a device while it is served.

// notCut is a file's cutAt while it is whole.
const notCut = math.MaxInt64

// A lostData is a failure that no retry, and no other path, can get round.
type lostData struct{ error }

func (lostData) Is(target error) bool { return target == ErrDataLost }
func (l lostData) Unwrap() error      { return l.error }

func raise(value *atomic.Int64, to int64) (raised bool) {
	for old := value.Load(); old < to; old = value.Load() {
		if value.CompareAndSwap(old, to) {
			return true
		}
	}
	return false
}

// measure returns the present length, and notes if a regular file has been cut short.
func (f *file) measure() (length int64, err error) {
	known := f.length.Load()
	if f.isDevice {
		length, err = deviceSize(f.backing)
	} else if length, err = f.backing.Seek(0, io.SeekEnd); err == nil && length < known {
		f.cutAt.Store(min(length, f.cutAt.Load()))
	}
	raise(&f.length, length)
	return length, err
}

func (f *file) isCut() bool { return f.cutAt.Load() != notCut }

// isWhole must precede every write, since one past a cut would make the file long
// again, with zeros for what was lost.
func (f *file) isWhole() bool {
	if !f.isDevice {
		_, _ = f.measure() // the write will fail too
	}
	return !f.isCut()
}

func (f *file) cutShort() error {
	return lostData{fmt.Errorf("something has cut it short of its %d bytes, to %d", f.length.Load(), f.cutAt.Load())}
}

func (f *file) Lost() error {
	if f.isCut() {
		return fmt.Errorf("%q: %w; restore it, or give it its length back to accept the loss, and reload", f.backing.Name(), f.cutShort())
	}
	if lost := f.flusher.lost.Load(); lost != nil {
		return fmt.Errorf("%w; repair the disk, and reload", f.lostWrites(*lost))
	}
	return nil
}

func (f *file) lostWrites(cause error) error {
	return lostData{fmt.Errorf("a flush of %q failed, so writes may have been lost: %w", f.backing.Name(), cause)}
}

func (f *file) Reopen() error {
	if err := f.checkPath(); err != nil {
		return err
	}
	known := f.length.Load()
	if length, err := f.measure(); err != nil {
		return err
	} else if length >= known {
		f.cutAt.Store(notCut)
	}
	if f.flusher.lost.Load() != nil && f.flusher.forgive() == nil {
		f.dropCache()
	}
	return f.Lost()
}

// checkPath fails unless the store's path still leads to what is being served.
func (f *file) checkPath() error {
	served, err := f.backing.Stat()
	if err != nil {
		return err
	}
	switch named, err := os.Stat(f.backing.Name()); {
	case os.IsNotExist(err):
		return fmt.Errorf("%q has been removed or renamed; hosts go on using the file that it was", f.backing.Name())
	case err != nil:
		return err
	case os.SameFile(served, named), f.isDevice && served.Sys().(*syscall.Stat_t).Rdev == named.Sys().(*syscall.Stat_t).Rdev:
		return nil
	}
	return fmt.Errorf("%q has been replaced, and hosts go on using the old one; to serve the new one, reload once without its LUNs", f.backing.Name())
}

func (f *file) Length() int64 { return f.length.Load() }

// Grow leaves a file's length alone: what lies past it reads as zeros.
func (f *file) Grow(size int64) error {
	if f.isDevice || size == 0 {
		var err error
		if size, err = f.measure(); err != nil {
			return err
		}
	}
	if size -= size % int64(f.info.BlockSize); size < f.Size() {
		return fmt.Errorf("it has shrunk from %d to %d bytes", f.Size(), size)
	}
	raise(&f.size, size)
	return nil
}

func (f *file) FollowDevice() (grown bool) {
	if !f.isDevice {
		return false
	}
	length, err := f.measure()
	return err == nil && raise(&f.size, length-length%int64(f.info.BlockSize))
}
