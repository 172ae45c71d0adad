package store

import (
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/aio"
)

// An alignment is what direct I/O asks of buffers' addresses, and of offsets and lengths.
type alignment struct{ memory, disk int }

// directAlignment reports false for a store that is to use the page cache. It
// uses one way only, since a cached page could undo a direct write to part of it.
//
// Filesystems that do not state an alignment (statx(2), Linux 6.1) are those on
// which O_DIRECT is only a hint, or fails later, or spoils checksums.
func directAlignment(spec *Spec, backing *os.File, blockSize int) (alignment, bool) {
	var stat unix.Statx_t
	fd := int(backing.Fd())
	if !spec.Direct || unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE|unix.STATX_DIOALIGN, &stat) != nil {
		return alignment{}, false
	}
	var a alignment
	if stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		logical, _ := unix.IoctlGetUint32(fd, unix.BLKSSZGET)
		a = alignment{int(max(logical, stat.Dio_mem_align)), int(logical)}
	} else if stat.Mask&unix.STATX_DIOALIGN != 0 {
		a = alignment{int(stat.Dio_mem_align), int(stat.Dio_offset_align)}
	}
	// The guard on block ranges would not cover the rest of a larger unit.
	return a, a.memory > 0 && a.disk > 0 && blockSize%a.disk == 0
}

// wouldBeDirect asks about a file that is yet to be made, by way of one that has no name.
func wouldBeDirect(spec *Spec, blockSize int) bool {
	if !spec.Direct {
		return false
	}
	probe, err := os.OpenFile(parent(spec.Path), os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return false
	}
	defer probe.Close()
	_, direct := directAlignment(spec, probe, blockSize)
	return direct
}

// A direct reads and writes past the page cache. What is not aligned goes through a copy.
type direct struct {
	file *aio.File
	alignment
}

func newDirect(fd int, volume uint64, a alignment) (*direct, error) {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags|unix.O_DIRECT)
	}
	if err != nil {
		return nil, fmt.Errorf("turning on direct I/O: %w", err)
	}
	return &direct{aio.New(fd, volume), a}, nil
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

func (d *direct) fits(p []byte, offset int64) bool {
	return address(p)%uintptr(d.memory) == 0 && len(p)%d.disk == 0 && offset%int64(d.disk) == 0
}

// cover returns aligned room for the units that a range touches, and where in it the range starts.
func (d *direct) cover(length int, offset int64) (room []byte, head int) {
	head = int(offset % int64(d.disk))
	size := (head + length + d.disk - 1) / d.disk * d.disk
	room = make([]byte, size+d.memory)
	return room[-address(room)%uintptr(d.memory):][:size], head
}

func (d *direct) ReadAt(p []byte, offset int64) (int, error) {
	if d.fits(p, offset) {
		return d.read(p, offset)
	}
	room, head := d.cover(len(p), offset)
	n, err := d.read(room, offset-int64(head))
	if n = copy(p, room[head:max(head, n)]); n == len(p) {
		err = nil
	}
	return n, err
}

func (d *direct) read(p []byte, offset int64) (done int, err error) {
	for done < len(p) {
		n, err := d.file.Pread(p[done:], offset+int64(done))
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return done, err
		case n == 0 || n%d.disk != 0:
			return done + n, io.EOF
		default:
			done += n
		}
	}
	return done, nil
}

func (d *direct) WriteAt(p []byte, offset int64) (int, error) {
	rest := p
	if !d.fits(p, offset) {
		room, head := d.cover(len(p), offset)
		if offset -= int64(head); len(room) > len(p) {
			n, err := d.read(room, offset)
			if err != nil && !errors.Is(err, io.EOF) {
				return 0, err
			}
			clear(room[n:])
		}
		copy(room[head:], p)
		rest = room
	}
	for len(rest) > 0 {
		n, err := d.file.Pwrite(rest, offset)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, err
		case n == 0:
			return 0, io.ErrShortWrite
		default:
			rest, offset = rest[n:], offset+int64(n)
		}
	}
	return len(p), nil
}
