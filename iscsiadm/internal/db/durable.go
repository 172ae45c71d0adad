package db

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/durable"
)

// sweep removes what killed writers left staged. What it cannot remove does no harm.
func sweep(root string) {
	for _, dir := range []string{root, filepath.Join(root, discoveryDir)} {
		entries, _ := os.ReadDir(dir)
		for _, e := range entries {
			if strings.HasPrefix(e.Name(), durable.StagingPrefix) {
				_ = os.RemoveAll(filepath.Join(dir, e.Name()))
			}
		}
	}
}

// writeFile replaces path atomically and durably. open-iscsi takes any file
// under nodes/ or ifaces/ for a record, so files are staged in the root, which
// it never lists.
func (tx *Tx) writeFile(path string, data []byte) error {
	err := durable.WriteFileVia(tx.root, path, data)
	if errors.Is(err, syscall.EXDEV) || errors.Is(err, syscall.EROFS) {
		// The directory is mounted apart from the root, as in some containers.
		sweep(filepath.Dir(path))
		err = durable.WriteFile(path, data)
	}
	return err
}

// writeDir atomically makes dir, holding one file, in place of any file of that name.
// It is staged in send_targets/, where open-iscsi skips names that have no comma.
func writeDir(dir, name string, data []byte) error {
	parent := filepath.Dir(dir)
	staged := durable.StagingPath(parent)
	defer func() { _ = os.RemoveAll(staged) }() // else the next sweep takes it
	if err := durable.WriteFile(filepath.Join(staged, name), data); err != nil {
		return err
	}
	var flags uint
	if exists(dir) {
		flags = unix.RENAME_EXCHANGE
	}
	if err := unix.Renameat2(unix.AT_FDCWD, staged, unix.AT_FDCWD, dir, flags); err != nil {
		return &os.LinkError{Op: "rename", Old: staged, New: dir, Err: err}
	}
	return durable.SyncDir(parent)
}

// removeDir makes dir and its contents vanish at once.
func removeDir(dir string) error {
	if !exists(dir) {
		return nil
	}
	staged := durable.StagingPath(filepath.Dir(dir))
	if err := os.Rename(dir, staged); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(staged), durable.SyncDir(filepath.Dir(dir)))
}

// remove spares the sync where there is no such file.
func remove(path string) error {
	if !exists(path) {
		return nil
	}
	return durable.Remove(path)
}

func makeLink(target, link string) error {
	if err := durable.MkdirAll(filepath.Dir(link)); err != nil {
		return err
	}
	if err := os.Symlink(target, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return durable.SyncDir(filepath.Dir(link))
}
