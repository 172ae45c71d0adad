package store

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

type readWriterAt interface {
	io.ReaderAt
	io.WriterAt
}

// A file is a regular file or a block device.
type file struct {
	backing  *os.File
	direct   *direct      // nil with the page cache
	data     readWriterAt // one of those two
	fd       int
	isDevice bool
	info     Info
	size     atomic.Int64
	claim    claim
	// length is the most that the file is known to have had, and cutAt the least since.
	length, cutAt atomic.Int64
	// noCachedReads is set for direct I/O, and once the filesystem has refused RWF_NOWAIT.
	noCachedReads atomic.Bool
	flusher       flusher
}

func newFile(backing *os.File, info Info, held claim) *file {
	f := &file{backing: backing, data: backing, fd: int(backing.Fd()), info: info, claim: held}
	if stat, err := backing.Stat(); err == nil {
		f.isDevice = stat.Mode().Type() == os.ModeDevice
	}
	f.cutAt.Store(notCut)
	_, _ = f.measure() // files and block devices always have a length
	f.size.Store(info.Size)
	f.flusher.sync = func() error { return unix.Fdatasync(f.fd) }
	return f
}

func (f *file) Size() int64 { return f.size.Load() }

func (f *file) Read(p []byte, offset int64) error {
	length := f.length.Load()
	n, err := f.data.ReadAt(p, offset)
	// A file may be shorter than its disk, but one that has shrunk has lost data.
	if errors.Is(err, io.EOF) && offset+int64(n) >= length {
		clear(p[n:])
		err = nil
	} else if errors.Is(err, io.EOF) {
		_, _ = f.measure()
		err = fmt.Errorf("it ends before its %d bytes", length)
	}
	if offset < length && offset+int64(len(p)) > f.cutAt.Load() {
		err = f.cutShort()
	}
	return f.failed("reading", len(p), offset, err)
}

func (f *file) InMemory() bool { return f.info.OnTmpfs }

func (f *file) TryRead(p []byte, offset int64) bool {
	if f.noCachedReads.Load() || f.isCut() {
		return false
	}
	n, err := unix.Preadv2(f.fd, [][]byte{p}, offset, unix.RWF_NOWAIT)
	if err != nil && (errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL)) {
		f.noCachedReads.Store(true)
	}
	return err == nil && n == len(p)
}

// Write flushes rather than use RWF_DSYNC. Linux reports a failed writeback
// once, to whichever sync on the descriptor looks first, so syncs must take
// turns; and with RWF_DSYNC a full disk, which loses nothing, could not be told
// from a failed writeback.
func (f *file) Write(p []byte, offset int64, durable bool) error {
	failures, end := f.flusher.failures.Load(), offset+int64(len(p))
	err := f.mayChange(end)
	if err == nil {
		_, err = f.data.WriteAt(p, offset)
	}
	if err != nil {
		return f.failed("writing", len(p), offset, err)
	}
	if raise(&f.length, end); durable {
		if err := f.Flush(); err != nil {
			return err
		}
	}
	return f.failed("writing", len(p), offset, f.vouch(failures, durable))
}

// mayChange vets a write or a discard that reaches to end.
func (f *file) mayChange(end int64) error {
	switch {
	case f.info.ReadOnly:
		return unix.EROFS
	case !f.isWhole() && end > f.cutAt.Load():
		return f.cutShort()
	}
	return nil
}

// vouch has nothing to do after direct I/O, which the disk has answered for itself.
func (f *file) vouch(failures uint64, flushed bool) error {
	if f.direct != nil {
		return nil
	}
	// Without write-back, the caller flushes before it acknowledges anything.
	return f.flusher.vouch(failures, flushed || !f.info.WriteBack)
}

func (f *file) Flush() error {
	if f.info.ReadOnly || f.info.OnTmpfs {
		return nil
	}
	switch err := f.flusher.flush(); {
	case err == nil:
		return nil
	case f.flusher.lost.Load() != nil:
		return f.lostWrites(err)
	default:
		f.dropCache()
		return fmt.Errorf("a flush of %q failed: %w", f.backing.Name(), err)
	}
}

func (f *file) FailedFlushes() uint64 { return f.flusher.failures.Load() }

// dropCache forgets the clean pages, among which is what a failed flush never wrote.
func (f *file) dropCache() { _ = unix.Fadvise(f.fd, 0, 0, unix.FADV_DONTNEED) }

func (f *file) Close() error {
	if f.fd < 0 {
		return os.ErrClosed
	}
	err := errors.Join(f.Flush(), f.backing.Close(), f.claim.release())
	f.fd = -1
	return err
}

func (f *file) failed(action string, length int, offset int64, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %d bytes at %d of %q: %w", action, length, offset, f.backing.Name(), withoutPath(err))
}
