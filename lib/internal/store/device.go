package store

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/sysfs"
)

// deviceInfo asks an open block device about itself.
func deviceInfo(spec *Spec, device *os.File) (Info, error) {
	size, err := deviceSize(device)
	if err != nil {
		return Info{}, err
	}
	logical, err := unix.IoctlGetUint32(int(device.Fd()), unix.BLKSSZGET)
	if err != nil {
		return Info{}, fmt.Errorf("reading the block size: %w", err)
	}
	readOnly, err := unix.IoctlGetUint32(int(device.Fd()), unix.BLKROGET)
	if err != nil {
		return Info{}, fmt.Errorf("reading the read-only flag: %w", err)
	}
	info, err := newInfo(spec, size, cmp.Or(spec.BlockSize, int(logical)))
	if err != nil {
		return Info{}, err
	}
	info.ReadOnly = info.ReadOnly || readOnly != 0
	// After a restart, spec.Path may resolve to another device than the inherited descriptor.
	describeDevice(sysfsDir(fmt.Sprint("/proc/self/fd/", device.Fd())), spec.Kind, &info)
	return info, nil
}

// describeDevice reads Documentation/ABI/stable/sysfs-block's files.
func describeDevice(dir string, kind Kind, info *Info) {
	disk := dir
	if sysfs.Read(dir, "partition") != "" { // which has no queue of its own
		disk += "/.."
	}
	queue := func(name string) string { return sysfs.Read(disk + "/queue/" + name) }
	number := func(text string) int {
		n, _ := strconv.Atoi(text)
		return max(n, 0) // a misaligned stack has -1
	}
	info.BackingID = identifyDevice(disk, sysfs.Read(dir, "start"))
	info.NonRotational = queue("rotational") == "0"
	info.Geometry = Geometry{
		PhysicalBlock: number(queue("physical_block_size")), AlignmentOffset: number(sysfs.Read(dir, "alignment_offset")),
		MinimumIO: number(queue("minimum_io_size")), OptimalIO: number(queue("optimal_io_size")),
		DiscardGranularity: number(queue("discard_granularity")), DiscardAlignment: number(sysfs.Read(dir, "discard_alignment")),
	}
	if kind == Block {
		info.WriteBack = queue("write_cache") != "write through"
	}
	info.Thick = queue("discard_max_bytes") == "0"
	// A device may be able to zero and to discard, and yet allocate what it zeroes.
	// Linux 6.17 says which do not. Before it, only loop devices and SCSI disks tell.
	zeroingFrees := number(queue("write_zeroes_unmap_max_bytes")) > 0 || sysfs.Read(disk+"/loop/offset") != ""
	if disks, _ := os.ReadDir(disk + "/device/scsi_disk"); len(disks) == 1 {
		zeroingFrees = strings.HasSuffix(sysfs.Read(disk+"/device/scsi_disk/"+disks[0].Name()+"/zeroing_mode"), "_unmap")
	}
	info.DiscardLeavesData = !info.Thick && (!zeroingFrees || queue("write_zeroes_max_bytes") == "0")
}

// deviceSize takes none of the locks that a hung device may hold, as lseek would.
func deviceSize(device *os.File) (size int64, err error) {
	raw, err := device.SyscallConn()
	if err != nil {
		return 0, err
	}
	closed := raw.Control(func(fd uintptr) {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, unix.BLKGETSIZE64, uintptr(unsafe.Pointer(&size))); errno != 0 {
			err = errno
		}
	})
	return size, cmp.Or(closed, err)
}

// deviceNumber returns MAJOR:MINOR, which is 0:0 for anything but a device.
func deviceNumber(path string) string {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
}

func sysfsDir(path string) string { return "/sys/dev/block/" + deviceNumber(path) }

// deviceBusy explains a refused O_EXCL. The kernel shows only some holders.
func deviceBusy(path string) error {
	number := deviceNumber(path)
	for line := range strings.Lines(sysfs.Read("/proc/self/mountinfo")) {
		if fields := strings.Fields(line); len(fields) > 4 && fields[2] == number {
			return fmt.Errorf("%w: mounted on %q", ErrInUse, fields[4])
		}
	}
	if holders, _ := os.ReadDir(sysfsDir(path) + "/holders"); len(holders) > 0 {
		return fmt.Errorf("%w: part of %s", ErrInUse, holders[0].Name())
	}
	return fmt.Errorf("%w: it or a partition is mounted, used for swap, or held by another target or program", ErrInUse)
}
