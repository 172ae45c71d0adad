// Package store holds the bytes behind a LUN: in RAM, in a file, on a block
// device, or nowhere; package rbd adds Ceph. It knows nothing of SCSI or of the configuration file.
//
// [Check] says what a [Spec] would give, and changes nothing. [Open] makes the store.
// The caller of Open owns the store until Close, and owns every buffer: a call has
// finished with its buffer when it returns, and a [Request] when it is done.
// A file or device is locked against
// other processes meanwhile.
//
// # A write's way
//
// RAM is a mapped memory file, and a write is a copy into it. A buffered file gets pwrite, from a
// goroutine that can wait. With direct I/O, [Async.Start] adds the write to the
// connection's batch in package aio, and no goroutine waits for it.
//
// A durable write is followed by fdatasync, which concurrent callers share. One in a
// batch goes to its device with FUA instead. If fdatasync fails while acknowledged
// writes are in the page cache, every later flush fails too, until [Backed.Reopen].
//
// # Locks
//
// A store does not order overlapping calls; package scsi does. Its own locks are
// never held together, and none is held when a call returns.
package store

import "errors"

// ErrDataLost marks a failure that is not a passing outage: the data is gone.
var ErrDataLost = errors.New("data has been lost")

// A Store is safe for concurrent use. Its callers keep every range inside
// Size. Unless it is a [Memory], any call but Size may block for any time, so
// the SCSI core makes them from worker goroutines.
type Store interface {
	Size() int64
	// Read fills all of p.
	Read(p []byte, offset int64) error
	// Write stores all of p. If durable, p is on stable storage on return.
	Write(p []byte, offset int64, durable bool) error
	// Discard makes a range read as zeros, and frees what it can of it. With
	// [Info.DiscardLeavesData] it only frees.
	Discard(offset, length int64) error
	// Extent says whether the byte at offset takes room, and for how many bytes,
	// at least one, the same holds.
	Extent(offset int64) (length int64, allocated bool, err error)
	// Flush puts every write and discard that has returned on stable storage.
	Flush() error
	// Close flushes and releases the store. No other call may be under way.
	Close() error
}

// A Growable store can become larger while it is in use.
type Growable interface {
	Store
	// Grow raises Size to what a [Spec] with this size would give. It never lowers it.
	Grow(size int64) error
}

// A Backed store is a file or a device, which can change or fail while it is served.
type Backed interface {
	Growable
	// FollowDevice raises Size to that of a device that has grown. It does not block.
	FollowDevice() (grown bool)
	// Length is the most bytes that the file or device is known to have had.
	Length() int64
	// Lost says why data may have been lost, and what to do, or is nil. It does not block.
	Lost() error
	// Reopen makes a store whose fault has been repaired serve what the disk now holds.
	// It fails while Lost does, and if the store's path leads to something else by now.
	Reopen() error
}

// A FlushCounter tells only one flush of a failure, as Linux does. So a later Flush
// vouches for a write that was not durable only if the count has not changed since.
type FlushCounter interface{ FailedFlushes() uint64 }

// A Memory is a Store whose calls never block.
type Memory interface {
	Store
	// CanView reports false for a range whose View would take memory.
	CanView(offset int64, length int) bool
	// View returns the bytes themselves, to be read only, and only until Close.
	// A concurrent Write may show through. The length is at most [MaxView].
	View(offset int64, length int) []byte
}

// MaxView is the longest range that [Memory.View] returns.
const MaxView = 16 << 20

// A Cached store can serve some reads without blocking.
type Cached interface {
	Store
	// TryRead fills all of p from the page cache, or reports false at once.
	TryRead(p []byte, offset int64) bool
	// InMemory reports that the page cache is all there is, as on tmpfs. Then no
	// call blocks, any more than a [Memory]'s does.
	InMemory() bool
}
