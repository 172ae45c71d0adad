// Package ceph is the few calls of librados and librbd that a gateway needs. It loads the
// libraries when first asked to, so a program that serves no image runs without them. The
// headers are needed only to build with the tag ceph.
//
// Ceph's threads never call Go. They write to a pipe, which one goroutine reads. Data
// crosses in memory of C's, so that a caller can give up a request which Ceph still has.
//
// Every call but [Image.Start] may block for any time. After a Close, calls fail.
package ceph

import (
	"errors"
	"fmt"
)

// ErrClosed is the error of a call on something that has been closed, or is being closed.
var ErrClosed = errors.New("the Ceph client has been closed")

// An Op is what a [Request] does.
type Op int

// The operations, numbered as in ceph.c.
const (
	Read Op = iota
	Write
	// Zero frees what it can of Length bytes, and writes zeros to the rest.
	Zero
	// CompareAndWrite takes Data in two halves, of at most [MaxCompare] bytes each.
	CompareAndWrite
	Flush
)

// MaxCompare is the most that Ceph 16 compares and writes.
const MaxCompare = 512

// A Request is one operation on an image.
type Request struct {
	Op             Op
	Offset, Length int64
	Data           []byte
	// Done is called once, from any goroutine, and must not block.
	Done func(error)
}

// A Mismatch is the failure of a CompareAndWrite, at this byte of the data.
type Mismatch int

func (m Mismatch) Error() string { return fmt.Sprintf("the data differs at byte %d", int(m)) }

// Features of an image.
const (
	ExclusiveLock = 1 << 2
	ObjectMap     = 1 << 3
	FastDiff      = 1 << 4
	Journaling    = 1 << 6
)

// ReplicaReadPolicy is an option of Ceph 20. [Connect] skips it if the loaded library has no such option.
const ReplicaReadPolicy = "rados_replica_read_policy"

// Access says whose client of which cluster. Empty fields have Ceph's defaults.
type Access struct{ User, ConfigFile string }

// ImageInfo is what an image says of itself.
type ImageInfo struct {
	ID         string
	Size       int64
	ObjectSize int
	Features   uint64
	// DataPoolID is the pool of the data objects, which can differ from that of the header.
	DataPoolID int64
}

// A Pair is a key of an object's omap, and its value.
type Pair struct {
	Key   string
	Value []byte
}
