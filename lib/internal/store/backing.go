package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/durable"
	"rdmastor/internal/sys/sysfs"
)

// errToCreate means that the backing file is missing and may be created.
var errToCreate = errors.New("does not exist yet")

func openFile(spec *Spec, held claim) (Store, Info, error) {
	var (
		backing *os.File
		info    Info
		err     error
	)
	if spec.Inherited.Data != 0 {
		backing, info, err = adoptBacking(spec)
	} else {
		backing, info, err = openBacking(spec, true)
	}
	if errors.Is(err, errToCreate) {
		backing, info, err = createBacking(spec)
	}
	if err != nil {
		return nil, Info{}, err
	}
	align := chooseDirect(spec, backing, &info)
	f := newFile(backing, info, held)
	f.flusher.cached.Store(spec.Inherited.Data != 0 && info.WriteBack && !info.Direct)
	if info.Direct {
		if f.direct, err = newDirect(f.fd, info.Volume, align); err != nil {
			return nil, Info{}, errors.Join(err, backing.Close())
		}
		f.noCachedReads.Store(true)
		f.data, f.direct.file.MayWrite = f.direct, f.isWhole
	}
	return f, info, nil
}

// chooseDirect decides between direct I/O and the page cache, which is a write cache too.
func chooseDirect(spec *Spec, backing *os.File, info *Info) (align alignment) {
	align, info.Direct = directAlignment(spec, backing, info.BlockSize)
	info.WriteBack = info.WriteBack || spec.WriteBack && !info.Direct
	return align
}

func checkFile(spec *Spec) (Info, error) {
	backing, info, err := openBacking(spec, false)
	if errors.Is(err, errToCreate) {
		info, err = checkCreatable(spec)
		info.Direct = err == nil && wouldBeDirect(spec, info.BlockSize)
		return info, err
	}
	if err != nil {
		return Info{}, err
	}
	chooseDirect(spec, backing, &info)
	return info, backing.Close()
}

// openBacking opens what exists. Unless it is to serve, it takes no lock and
// only asks whether it could write, since closing a device that was open for
// writing makes udev probe it.
func openBacking(spec *Spec, serve bool) (*os.File, Info, error) {
	stat, err := os.Stat(spec.Path)
	if errors.Is(err, fs.ErrNotExist) && mayCreate(spec) {
		return nil, Info{}, errToCreate
	}
	if err != nil {
		return nil, Info{}, err
	}
	device := stat.Mode().Type() == fs.ModeDevice
	switch {
	case spec.Kind == Block && !device:
		return nil, Info{}, errors.New("is not a block device")
	case !device && !stat.Mode().IsRegular():
		return nil, Info{}, errors.New("is neither a regular file nor a block device")
	}
	readOnly := spec.ReadOnly || device && sysfs.Read(sysfsDir(spec.Path), "ro") == "1"
	var denied error
	if !readOnly {
		denied = unix.Faccessat(unix.AT_FDCWD, spec.Path, unix.W_OK, unix.AT_EACCESS)
	}
	flags, onReadOnlyFilesystem := os.O_RDONLY, errors.Is(denied, unix.EROFS)
	switch {
	case readOnly || onReadOnlyFilesystem:
	case serve:
		flags = os.O_RDWR
	case denied != nil:
		return nil, Info{}, denied
	}
	if serve && device {
		flags |= os.O_EXCL
	}
	backing, err := os.OpenFile(spec.Path, flags, 0)
	if device && errors.Is(err, unix.EBUSY) {
		return nil, Info{}, deviceBusy(spec.Path)
	}
	if err != nil {
		return nil, Info{}, err
	}
	return describeBacking(spec, backing, readOnly || onReadOnlyFilesystem, serve)
}

// describeBacking locks a file that is to be served, and closes one that cannot be.
func describeBacking(spec *Spec, backing *os.File, readOnly, serve bool) (_ *os.File, info Info, err error) {
	fd := int(backing.Fd())
	stat, err := backing.Stat()
	switch {
	case err != nil:
	case stat.Mode().Type() == fs.ModeDevice:
		info, err = deviceInfo(spec, backing)
		info.IsDevice, info.Volume = true, stat.Sys().(*syscall.Stat_t).Rdev
	default:
		if info, err = newInfo(spec, cmp.Or(spec.Size, stat.Size()), blockSize(spec)); err == nil && serve {
			err = lockFile(fd)
		}
		if err != nil {
			break
		}
		info.Length, info.OnReadOnlyFilesystem, info.Format = stat.Size(), readOnly && !spec.ReadOnly, imageFormat(backing)
		if spec.Direct { // A cached page would keep direct writes to it out of batches.
			_ = unix.Fadvise(fd, 0, 1<<20, unix.FADV_DONTNEED)
		}
		describeFilesystem(fd, &info)
		info.BackingID = identifyOpenFile(fd)
	}
	if err != nil {
		_ = backing.Close()
		return nil, Info{}, err
	}
	info.ReadOnly = info.ReadOnly || readOnly
	return backing, info, nil
}

// mayCreate is false where the path more likely names a disk that is absent
// than a new one: under /dev, or through a link that leads nowhere.
func mayCreate(spec *Spec) bool {
	if _, err := os.Lstat(spec.Path); err == nil {
		return false
	}
	path := filepath.Clean(spec.Path)
	inDev := strings.HasPrefix(path, "/dev/") && !strings.HasPrefix(path, "/dev/shm/")
	return spec.Kind == File && spec.Size > 0 && !spec.ReadOnly && !inDev
}

// parent does not clean the path, which would misread ".." after a link.
func parent(path string) string {
	dir, _ := filepath.Split(path)
	return cmp.Or(dir, ".")
}

func checkCreatable(spec *Spec) (Info, error) {
	if err := unix.Faccessat(unix.AT_FDCWD, parent(spec.Path), unix.W_OK|unix.X_OK, unix.AT_EACCESS); err != nil {
		return Info{}, fmt.Errorf("does not exist and cannot be created: %w", err)
	}
	info, err := newInfo(spec, spec.Size, blockSize(spec))
	info.Length = spec.Size
	if dir, err := os.OpenFile(parent(spec.Path), unix.O_PATH, 0); err == nil {
		defer dir.Close()
		describeFilesystem(int(dir.Fd()), &info)
	}
	return info, err
}

// describeFilesystem tries to make a hole, past the end of the file if that is open
// for writing, unless the filesystem is known to have them. A frozen one would block.
func describeFilesystem(fd int, info *Info) {
	var (
		stat       unix.Stat_t
		filesystem unix.Statfs_t
	)
	if unix.Fstat(fd, &stat) != nil || unix.Fstatfs(fd, &filesystem) != nil {
		return
	}
	info.Volume, info.OnTmpfs = stat.Dev, filesystem.Type == unix.TMPFS_MAGIC
	if !isLocalFilesystem(&filesystem) {
		info.Thick = errors.Is(punchHole(fd, stat.Size, 1), unix.EOPNOTSUPP)
	}
}

// isLocalFilesystem is true for those that are known to have holes, and inode numbers that never change.
func isLocalFilesystem(filesystem *unix.Statfs_t) bool {
	const zfsMagic = 0x2fc12fc1
	switch uint32(filesystem.Type) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC, zfsMagic:
		return true
	}
	return false
}

// createBacking leaves no file behind if it fails.
func createBacking(spec *Spec) (*os.File, Info, error) {
	info, err := checkCreatable(spec)
	if err != nil {
		return nil, Info{}, err
	}
	backing, err := os.OpenFile(spec.Path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, Info{}, err
	}
	if err = lockFile(int(backing.Fd())); err == nil {
		err = establish(backing, spec.Size)
	}
	if err != nil {
		if !errors.Is(err, ErrInUse) { // else it is another process's disk by now
			_ = os.Remove(spec.Path)
		}
		_ = backing.Close()
		return nil, Info{}, fmt.Errorf("creating it with %d bytes: %w", spec.Size, withoutPath(err))
	}
	describeFilesystem(int(backing.Fd()), &info)
	info.BackingID = identifyOpenFile(int(backing.Fd()))
	return backing, info, nil
}

// establish makes a new file's size and name stable, or a power cut could take
// flushed writes away with the file.
func establish(backing *os.File, size int64) error {
	if err := backing.Truncate(size); err != nil {
		return err
	}
	if err := backing.Sync(); err != nil {
		return err
	}
	return durable.SyncDir(parent(backing.Name()))
}
