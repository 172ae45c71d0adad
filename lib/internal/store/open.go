package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
)

// DefaultBlockSize is that of a store whose spec and device state none.
const DefaultBlockSize = 512

// A Kind says where a store keeps its bytes.
type Kind string

// The kinds of store.
const (
	RAM   Kind = "ram"
	Null  Kind = "null"
	File  Kind = "file" // a regular file, or a block device used as one
	Block Kind = "block"
	RBD   Kind = "rbd" // a Ceph image, which package rbd opens
)

// A Spec says what to open.
type Spec struct {
	Kind  Kind
	Path  string // absolute; File and Block only
	Image string // what a RAM store holds at first, if not zeros
	// Size is in bytes. Zero means the size of the image or of the file, which
	// must then exist. A block device always has its own size.
	Size      int64
	BlockSize int // zero means the block device's own, or else the default
	ReadOnly  bool
	// WriteBack lets a write be acknowledged before it is stable. A Block store also
	// has that if its device has a write cache, and with direct I/O only then.
	WriteBack bool
	Direct    bool   // past the page cache, where that is possible
	WWID      string // names the disk, which one process serves at a time
	// Inherited are the descriptors of the same store in an earlier program. They stay the caller's.
	Inherited Held
}

// Info is what a store turns out to be, given its spec and what lies behind it.
type Info struct {
	Size          int64 // a positive multiple of BlockSize
	IsDevice      bool
	Length        int64 // of a regular file
	BlockSize     int
	ReadOnly      bool // by its spec, or because the device or the filesystem is
	NonRotational bool // by the device's own account
	// WriteBack is set if a write that is not durable may be lost until the next Flush.
	WriteBack bool
	// Direct is set if I/O goes past the page cache.
	Direct bool
	// Thick is set for a device or a filesystem that cannot free blocks.
	Thick bool
	// DiscardLeavesData is set for a device that can, but not so that they read as
	// zeros. Writing zeros there would fill a thin volume instead of emptying it.
	DiscardLeavesData bool
	Geometry
	// Volume is the number of the device, or of the file's filesystem.
	Volume                        uint64
	OnTmpfs, OnReadOnlyFilesystem bool
	// Format is qemu-img's name for a file that looks like an image which is not raw.
	Format string
	// BackingID is empty from [Check] for a store that does not exist yet.
	BackingID BackingID
	// Serial is set by a store that has a name of its own, the same on every machine.
	Serial string
}

// SerialOf spells a serial number as a UUID, as targetcli does.
func SerialOf(b [16]byte) string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// Geometry is in bytes. Zero is unknown.
type Geometry struct {
	PhysicalBlock, AlignmentOffset       int
	MinimumIO, OptimalIO                 int
	DiscardGranularity, DiscardAlignment int
}

// Open makes this process the only one that serves a storage object, and
// returns it. A refusal on that ground wraps [ErrInUse]. A missing file whose
// spec has a size is created; to create nothing when another spec is wrong,
// [Check] them all first. Errors do not repeat the store's name.
func Open(spec *Spec) (Store, Info, error) {
	claim, err := claimWWID(spec)
	if err != nil {
		return nil, Info{}, err
	}
	var (
		s    Store
		info Info
	)
	if spec.Kind == RAM || spec.Kind == Null {
		s, info, err = openMemory(spec, claim)
	} else {
		s, info, err = openFile(spec, claim)
	}
	if err != nil {
		return nil, Info{}, errors.Join(aboutSource(spec, err), claim.release())
	}
	return s, info, nil
}

// Check reports what [Open] would, but creates and changes nothing. It takes no
// lock and does not mind who holds one, so it can run beside a daemon.
func Check(spec *Spec) (Info, error) {
	check := checkFile
	if spec.Kind == RAM || spec.Kind == Null {
		check = checkMemory
	}
	info, err := check(spec)
	if err != nil {
		return Info{}, aboutSource(spec, err)
	}
	return info, nil
}

// aboutSource names the file that an error is about, quoted and only once.
func aboutSource(spec *Spec, err error) error {
	path := cmp.Or(spec.Path, spec.Image)
	if path == "" {
		return err
	}
	return fmt.Errorf("%q: %w", path, withoutPath(err))
}

func withoutPath(err error) error {
	if pathErr, ok := err.(*fs.PathError); ok { //nolint:errorlint // a wrapped one has context to keep
		return pathErr.Err
	}
	return err
}

func blockSize(spec *Spec) int { return cmp.Or(spec.BlockSize, DefaultBlockSize) }

// newInfo leaves out a last block that is not whole.
func newInfo(spec *Spec, size int64, blockSize int) (Info, error) {
	if size < int64(blockSize) {
		return Info{}, fmt.Errorf("has %d bytes, less than one block of %d", size, blockSize)
	}
	return Info{
		Size: size - size%int64(blockSize), BlockSize: blockSize,
		ReadOnly: spec.ReadOnly, WriteBack: spec.WriteBack,
	}, nil
}
