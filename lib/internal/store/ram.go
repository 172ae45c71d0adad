package store

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// headroom is how many times its first size a RAM disk can grow to. Its mapping
	// must never move, since transports send straight from it.
	headroom = 8
	// maxRoomySize keeps the headroom from using up the address space.
	maxRoomySize = 128 << 30
)

// ErrNeedsRestart refuses a size that the store could have if it were opened anew.
var ErrNeedsRestart = errors.New("without a restart")

// A ram is a null store but for the pages that have been written. Those are in a memory
// file, which another process can inherit. Reading any other page of it would allocate that.
type ram struct {
	null
	file      *os.File
	fd        int
	data      []byte
	written   pageSet
	budget    *Budget
	inherited bool
}

func (r *ram) open(spec *Spec) (info Info, err error) {
	if info, err = r.fill(spec); err != nil {
		return Info{}, err
	}
	r.fd = int(r.file.Fd())
	if info.Size <= maxRoomySize {
		r.data, _ = mapMemory(r.fd, headroom*info.Size) // without the room, it just cannot grow
	}
	if r.data == nil {
		if r.data, err = mapMemory(r.fd, info.Size); err != nil {
			return Info{}, err
		}
	}
	r.written = newPageSet(int64(len(r.data)))
	if err = r.Grow(info.Size); err == nil {
		err = r.findWritten()
	}
	if err == nil {
		info.BackingID, err = identifyRAM(r.fd, spec)
	}
	if err != nil {
		return Info{}, errors.Join(err, unix.Munmap(r.data))
	}
	return info, nil
}

// fill gives r its file. One that is inherited never shrinks, since hosts may have data there.
func (r *ram) fill(spec *Spec) (Info, error) {
	if r.inherited = spec.Inherited.Data != 0; r.inherited {
		var (
			stat os.FileInfo
			err  error
		)
		if r.file, err = adoptFile(spec.Inherited.Data, "RAM disk"); err == nil {
			stat, err = r.file.Stat()
		}
		if err != nil {
			return Info{}, err
		}
		return newInfo(spec, max(spec.Size, stat.Size()), blockSize(spec))
	}
	fd, err := unix.MemfdCreate("rdmastor-"+spec.WWID, unix.MFD_CLOEXEC)
	if err != nil {
		return Info{}, os.NewSyscallError("memfd_create", err)
	}
	if r.file = os.NewFile(uintptr(fd), "RAM disk"); spec.Image != "" {
		return loadImage(spec, presentImageLimits(), r.file)
	}
	return newInfo(spec, spec.Size, blockSize(spec))
}

func (r *ram) findWritten() error {
	for end := int64(0); ; {
		start, err := r.file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err == nil {
			end, err = r.file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return err
		}
		r.budget.used.Add(r.written.add(pagesOf(start, end-start)))
	}
}

// pagesOf returns the first page that a range touches, and the one after its last.
func pagesOf(offset, length int64) (first, end int64) {
	return offset / pageSize, (offset + length + pageSize - 1) / pageSize
}

func (r *ram) Held() Held { return Held{Claim: r.claim.fd, Data: r.fd} }

func (r *ram) Grow(size int64) error {
	switch {
	case size <= r.Size():
		return nil
	case size > int64(len(r.data)):
		return fmt.Errorf("a RAM disk can grow only to %d bytes %w", len(r.data), ErrNeedsRestart)
	}
	if err := r.file.Truncate(size); err != nil {
		return fmt.Errorf("making room for %d bytes (see ulimit -f): %w", size, withoutPath(err))
	}
	return r.null.Grow(size)
}

func (r *ram) Close() error {
	if err := r.null.Close(); errors.Is(err, os.ErrClosed) {
		return err
	}
	r.budget.give(r.written.remove(pagesOf(0, r.Size())))
	return errors.Join(unix.Munmap(r.data), r.file.Close())
}

func (r *ram) CanView(offset int64, length int) bool {
	first, end := pagesOf(offset, int64(length))
	missing := r.written.missing(first, end)
	return missing == 0 || missing == end-first
}

func (r *ram) View(offset int64, length int) []byte {
	if first, end := pagesOf(offset, int64(length)); r.written.missing(first, end) == end-first {
		return r.null.View(offset, length)
	}
	end := offset + int64(length)
	return r.data[offset:end:end]
}

func (r *ram) Read(p []byte, offset int64) error {
	for len(p) > 0 {
		written, next := r.written.run(pagesOf(offset, int64(len(p))))
		run := p[:min(int64(len(p)), next*pageSize-offset)]
		if written {
			copy(run, r.data[offset:])
		} else {
			clear(run)
		}
		p, offset = p[len(run):], offset+int64(len(run))
	}
	return nil
}

func (r *ram) Write(p []byte, offset int64, _ bool) error {
	first, end := pagesOf(offset, int64(len(p)))
	if missing := r.written.missing(first, end); missing > 0 {
		if err := r.budget.take(missing); err != nil {
			return err
		}
		r.budget.give(missing - r.written.add(first, end)) // a neighbour may share a page
	}
	copy(r.data[offset:], p)
	return nil
}

// Discard frees the pages that lie wholly in the range, and zeroes the rest of it.
func (r *ram) Discard(offset, length int64) error {
	r.budget.give(r.written.remove((offset+pageSize-1)/pageSize, (offset+length)/pageSize))
	if length == 0 {
		return nil
	}
	return os.NewSyscallError("fallocate", punchHole(r.fd, offset, length))
}

func (r *ram) Extent(offset int64) (length int64, allocated bool, err error) {
	allocated, next := r.written.run(pagesOf(offset, r.Size()-offset))
	return min(r.Size(), next*pageSize) - offset, allocated, nil
}
