// Package aio reads and writes files opened with O_DIRECT through Linux's native
// asynchronous I/O (io_submit(2)).
//
// A connection's loop adds requests to its [Batch], submits them together, and takes
// their results from the ring that the kernel has mapped, with no system call. While
// the loop sleeps, one goroutine for each ring does that for it.
//
// io_submit itself can block, as on a frozen filesystem. Then another goroutine takes
// over the loop, and that volume is left out of batches until the call has returned.
// What is left out goes through [File.Pread] and [File.Pwrite], which block.
//
// io_uring is often forbidden, and finishes a request on the thread that
// submitted it, which Go may meanwhile have sent into a hung disk.
package aio

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/threads"
)

// A File is safe for concurrent use.
type File struct {
	// MayWrite, if set, is asked just before a batch's writes go to the kernel. It may block.
	MayWrite func() bool

	fd          int
	ring        *ring  // for blocking calls; nil without AIO
	flags       uint64 // for a batch
	volume      *volume
	threads     *threads.Share
	unbatchable atomic.Bool // the flags have been refused
}

// New does not take over fd, which must outlast every request. Files with the same
// volume, a filesystem's or a device's number, are likely to block together.
func New(fd int, volume uint64) *File {
	f := &File{fd: fd, ring: nextRing(), volume: volumeOf(volume), threads: threads.Process().NewShare(volume)}
	// On a block device RWF_NOWAIT would reach the driver, and some versions of md's
	// RAID 1 and 10 then report a write as done although a mirror refused it.
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG {
		f.flags = noWait
	}
	return f
}

// An Op is a kind of transfer.
type Op uint8

// WriteThrough is a write with RWF_DSYNC.
const (
	Read Op = iota
	Write
	WriteThrough
)

// An Owner hears the end of its request, on any goroutine, and must not block. The
// kernel is done with the buffer. Without an error, done says whether all of it was
// moved; if not, a blocking call must do the transfer, and will say what is wrong.
type Owner interface{ Completed(done bool, err error) }

// A Request is one transfer. It may be used again once it has completed.
type Request struct {
	block controlBlock // first, so that the kernel takes a Request's address for it
	data  []byte       // keeps the memory alive, and off a goroutine's stack
	file  *File
	batch *Batch // nil for a blocking call
	owner Owner
}

func (r *Request) prepare(f *File, op Op, p []byte, offset int64, owner Owner) {
	r.data, r.file, r.owner = p, f, owner
	r.block = controlBlock{
		op: opWrite, fd: uint32(f.fd), offset: offset, address: uint64(uintptr(unsafe.Pointer(&p[0]))), length: uint64(len(p)),
	}
	switch op {
	case Read:
		r.block.op = opRead
	case WriteThrough:
		r.block.keyAndFlags = dataSync
	}
}

// complete takes a count of bytes, or a negated errno.
func (r *Request) complete(result int64) {
	var err error
	switch errno := unix.Errno(max(-result, 0)); errno {
	case 0, unix.EAGAIN, unix.EINTR, unix.EINVAL:
	case unix.EOPNOTSUPP:
		r.file.unbatchable.Store(true)
	default:
		err = errno
	}
	if r.batch != nil {
		r.batch.inFlight.Add(-1)
	}
	done := result == int64(len(r.data))
	r.data, r.file, r.batch = nil, nil, nil
	r.owner.Completed(done, err)
}

// A call is a request whose goroutine waits for it.
type call struct {
	Request
	done      bool
	err       error
	completed chan struct{}
}

func (c *call) Completed(done bool, err error) {
	c.done, c.err = done, err
	c.completed <- struct{}{}
}

var calls = sync.Pool{New: func() any { return &call{completed: make(chan struct{}, 1)} }}

// Pread is pread(2), and may read less than all of p.
func (f *File) Pread(p []byte, offset int64) (int, error) {
	if done, err := f.await(Read, p, offset); err != nil {
		return 0, err
	} else if done {
		return len(p), nil
	}
	return unix.Pread(f.fd, p, offset)
}

// Pwrite is pwrite(2), and may write less than all of p.
func (f *File) Pwrite(p []byte, offset int64) (int, error) {
	if done, err := f.await(Write, p, offset); err != nil {
		return 0, err
	} else if done {
		return len(p), nil
	}
	return unix.Pwrite(f.fd, p, offset)
}

// await tries AIO, because the plain call would keep the inode's lock until the
// disk has answered, and a write that fills a hole has that lock to itself.
func (f *File) await(op Op, p []byte, offset int64) (done bool, err error) {
	if f.ring == nil || len(p) == 0 {
		return false, nil
	}
	c := calls.Get().(*call)
	defer calls.Put(c)
	c.prepare(f, op, p, offset, c)
	f.ring.submit([]*Request{&c.Request})
	f.ring.addSleeper()
	<-c.completed
	f.ring.sleepers.Add(-1)
	return c.done, c.err
}
