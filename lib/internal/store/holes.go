package store

import (
	"bytes"
	"cmp"
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

func (f *file) Discard(offset, length int64) error {
	failures := f.flusher.failures.Load()
	err := f.mayChange(offset + length)
	switch {
	case err != nil:
	case f.info.DiscardLeavesData:
		err = f.trim(offset, length)
	default:
		start, end := f.wholeGranules(offset, offset+length)
		if err := cmp.Or(f.zero(offset, start-offset), f.zero(end, offset+length-end)); err != nil || start == end {
			return err
		}
		if err = punchHole(f.fd, start, end-start); errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL) {
			return f.zero(start, end-start)
		}
	}
	return f.failed("discarding", int(length), offset, cmp.Or(err, f.vouch(failures, false)))
}

// wholeGranules narrows a range to what a device can free. Asked to zero part of a
// granule by unmapping it, some answer GOOD and keep the data, as scsi_debug does.
func (f *file) wholeGranules(start, end int64) (int64, int64) {
	granule, first := max(1, int64(f.info.DiscardGranularity)), int64(f.info.DiscardAlignment)
	start = min(end, start+((first-start)%granule+granule)%granule)
	return start, end - (end-start)%granule
}

func punchHole(fd int, offset, length int64) error {
	for {
		if err := unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// zero stands in for a hole that cannot be made. It writes only over pages that
// hold data, since zeros elsewhere would take room.
func (f *file) zero(offset, length int64) error {
	room, zeros := make([]byte, min(length, 1<<20)), make([]byte, pageSize)
	for end := offset + length; offset < end; {
		piece := room[:min(int64(len(room)), end-offset)]
		if err := f.Read(piece, offset); err != nil {
			return err
		}
		for len(piece) > 0 {
			n := min(int64(len(piece)), pageSize-offset%pageSize)
			if !bytes.Equal(piece[:n], zeros[:n]) {
				if err := f.Write(zeros[:n], offset, false); err != nil {
					return err
				}
			}
			piece, offset = piece[n:], offset+n
		}
	}
	return nil
}

// trim tells a device that its whole blocks in a range are no longer needed.
func (f *file) trim(offset, length int64) error {
	logical, err := unix.IoctlGetUint32(f.fd, unix.BLKSSZGET)
	if err != nil {
		return err
	}
	block := int64(logical)
	start, end := (offset+block-1)/block*block, (offset+length)/block*block
	if start >= end {
		return nil
	}
	span := [2]int64{start, end - start}
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f.fd), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span))); errno {
		case unix.EINTR:
		case 0, unix.EOPNOTSUPP: // the data may stay in any case
			return nil
		default:
			return errno
		}
	}
}

// Extent calls all of a block device allocated, since Linux cannot tell.
func (f *file) Extent(offset int64) (length int64, allocated bool, err error) {
	rest := f.Size() - offset
	if !f.isWhole() { // What was lost must not pass for a hole.
		return rest, true, nil
	}
	data, err := unix.Seek(f.fd, offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO):
		return rest, false, nil
	case errors.Is(err, unix.EINVAL):
		return rest, true, nil
	case err != nil:
		return 0, false, f.failed("seeking", 0, offset, err)
	case data > offset:
		return min(rest, data-offset), false, nil
	}
	hole, err := unix.Seek(f.fd, offset, unix.SEEK_HOLE)
	return max(1, min(rest, hole-offset)), true, f.failed("seeking", 0, offset, err)
}
