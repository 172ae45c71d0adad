package store

import (
	"cmp"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/sysfs"
)

// A BackingID identifies what holds a store's bytes, whatever its path and WWID. A field is empty
// where the kernel offers no such ID. The IDs are saved, so their form must not change.
type BackingID struct {
	// Stable survives a reboot. If it differs, so does the backing.
	Stable string `json:"stable_id,omitempty"`
	// Exact differs for a clone or a snapshot too, but may change at a reboot. If it is equal, so is the backing.
	Exact string `json:"exact_id,omitempty"`
}

// IsDifferentFrom reports whether the IDs prove that the backings differ.
func (id BackingID) IsDifferentFrom(other BackingID) bool {
	return id.Stable != "" && other.Stable != "" && id.Stable != other.Stable
}

// IsSameAs reports whether the IDs show one backing, or a clone of it.
func (id BackingID) IsSameAs(other BackingID) bool {
	return id.Stable != "" && id.Stable == other.Stable || id.Exact != "" && id.Exact == other.Exact
}

// NewUniqueBackingID is for a backing with a name that no other ever has.
func NewUniqueBackingID(name string) BackingID { return BackingID{Stable: name, Exact: name} }

// IdentifyFile returns the ID of the regular file at path.
func IdentifyFile(path string) BackingID {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return BackingID{}
	}
	defer func() { _ = unix.Close(fd) }()
	return identifyOpenFile(fd)
}

// identifyOpenFile adds the birth time or the generation to the inode number, which filesystems reuse.
func identifyOpenFile(fd int) (id BackingID) {
	var (
		stat       unix.Statx_t
		filesystem unix.Statfs_t
	)
	if unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat) != nil || unix.Fstatfs(fd, &filesystem) != nil {
		return BackingID{}
	}
	var inode string
	if stat.Mask&unix.STATX_BTIME != 0 {
		inode = fmt.Sprintf("file:%d:%d.%09d", stat.Ino, stat.Btime.Sec, stat.Btime.Nsec)
	} else if handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH); err == nil {
		inode = fmt.Sprintf("handle:%x", handle.Bytes())
	} else {
		return BackingID{}
	}
	// FUSE, FAT and overlayfs may number their inodes anew at each mount.
	if isLocalFilesystem(&filesystem) && stat.Mask&unix.STATX_BTIME != 0 {
		id.Stable = inode
	}
	id.Exact = fmt.Sprintf("%s:%d:%d:%x", inode, stat.Dev_major, stat.Dev_minor, filesystem.Fsid.Val)
	return id
}

// identifyRAM relies on the kernel, which gives each memory file of a boot a new inode number. A read-only
// copy of an image has the same contents each time, so it is identified by the image's path and modification
// time. The memory file carries that time to the program that inherits it.
func identifyRAM(fd int, spec *Spec) (BackingID, error) {
	var stat unix.Stat_t
	if !spec.ReadOnly || spec.Image == "" {
		err := unix.Fstat(fd, &stat)
		return NewUniqueBackingID(fmt.Sprintf("ram:%s:%d", readBootID(), stat.Ino)), err
	}
	var err error
	if spec.Inherited.Data != 0 {
		err = unix.Fstat(fd, &stat)
	} else if err = unix.Stat(spec.Image, &stat); err == nil {
		err = unix.UtimesNano(fmt.Sprint("/proc/self/fd/", fd), []unix.Timespec{stat.Mtim, stat.Mtim})
	}
	return NewUniqueBackingID(fmt.Sprintf("image:%q:%d", spec.Image, stat.Mtim.Nano())), err
}

func readBootID() string { return sysfs.Read("/proc/sys/kernel/random/boot_id") }

// identifyDevice takes the sysfs directory of a whole disk, and the first sector of a partition or "".
func identifyDevice(directory, partitionStart string) (id BackingID) {
	read := func(name string) string { return strings.Join(strings.Fields(sysfs.Read(directory, name)), " ") }
	if path := sysfs.ReadExact(directory, "loop/backing_file"); path != "" {
		id, partitionStart = IdentifyFile(path), partitionStart+"+"+read("loop/offset")
		if id.Stable != "" {
			id.Stable = "loop:" + id.Stable + "@" + partitionStart
		}
	} else if name := cmp.Or(read("dm/uuid"), read("md/uuid"), read("wwid"), read("device/wwid")); name != "" {
		// The device number tells apart cheap disks that share a WWID.
		id = BackingID{Stable: "device:" + name + "@" + partitionStart, Exact: name + ":" + read("dev")}
		if strings.HasPrefix(name, "LVM-") {
			id.Exact = name // Its device number changes when it is activated again.
		}
	} else if sequence := read("diskseq"); sequence != "" { // since Linux 5.15
		id.Exact = readBootID() + ":" + sequence
	}
	if id.Exact != "" {
		id.Exact = "device:" + id.Exact + "@" + partitionStart
	}
	return id
}
