package statetree

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// A dir confines file operations to the state directory, wherever its path
// leads later. Writes share the staging names, so they must not overlap.
type dir struct{ root *os.Root }

// read returns the start of a regular file, enough for any that the tree holds.
func (d dir) read(name string) (string, error) {
	const limit = 1 << 20
	f, err := d.openRegular(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, limit))
	return string(content), err
}

// openRegular does not wait on a FIFO found in a file's place.
func (d dir) openRegular(name string) (*os.File, error) {
	f, err := d.root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fmt.Errorf("%s is not a regular file", name), err, f.Close())
	}
	return f, nil
}

func (d dir) readValue(name string) (string, error) {
	content, err := d.read(name)
	return oneLine(strings.TrimSuffix(content, "\n")), err
}

func (d dir) list(name string) ([]fs.DirEntry, error) { return fs.ReadDir(d.root.FS(), name) }

// write replaces a file atomically. It does not sync: the tree means nothing
// after a reboot.
func (d dir) write(name, content string) error { return d.writeBytes(name, []byte(content)) }

func (d dir) writeBytes(name string, content []byte) error {
	if err := d.root.WriteFile(stagedFile, content, 0o644); err != nil {
		return err
	}
	return d.root.Rename(stagedFile, name)
}

// writeDir makes a directory appear with all its files at once.
func (d dir) writeDir(name string, files []file) error {
	if err := d.root.MkdirAll(stagedDir, 0o755); err != nil {
		return err
	}
	for _, f := range files {
		if err := d.root.WriteFile(path.Join(stagedDir, f.name), []byte(f.content), 0o644); err != nil {
			return errors.Join(err, d.root.RemoveAll(stagedDir))
		}
	}
	err := d.root.Rename(stagedDir, name)
	if err == nil {
		return nil
	}
	if errors.Is(err, fs.ErrExist) {
		// Someone's own file has kept the directory since an earlier run.
		err = d.update(name, nil, files)
	}
	return errors.Join(err, d.root.RemoveAll(stagedDir))
}

// update rewrites the files that differ from old, which may be nil.
func (d dir) update(name string, old, files []file) error {
	for i, f := range files {
		if old != nil && old[i] == f {
			continue
		}
		if err := d.write(path.Join(name, f.name), f.content); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes a file or an empty directory. A directory that holds someone
// else's files stays, which is no error.
func (d dir) remove(name string) error {
	err := d.root.Remove(name)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTEMPTY) {
		return nil
	}
	return err
}

// removeDir deletes the named files, then their directory if that empties it.
func (d dir) removeDir(name string, files []file) error {
	for _, f := range files {
		if err := d.remove(path.Join(name, f.name)); err != nil {
			return err
		}
	}
	return d.remove(name)
}

// clear deletes what a daemon has published, by name, and nothing else.
func (d dir) clear() error {
	errs := []error{
		d.remove(stagedFile),
		d.root.RemoveAll(stagedDir),
	}
	for _, name := range topFiles() {
		errs = append(errs, d.remove(name))
	}
	for parent, files := range entryFiles() {
		errs = append(errs, d.clearEntries(parent, files))
	}
	return errors.Join(append(errs, d.clearReplies())...)
}

func entryFiles() map[string][]file {
	return map[string][]file{storesDir: Store{}.files(), sessionsDir: Session{}.files(), portsDir: Port{}.files()}
}

func (d dir) clearEntries(parent string, files []file) error {
	return d.clearDir(parent, func(name string, e fs.DirEntry) error {
		if !e.IsDir() {
			return nil
		}
		return d.removeDir(name, files)
	})
}

func (d dir) clearReplies() error {
	return d.clearDir(repliesDir, func(name string, e fs.DirEntry) error {
		content, err := d.read(name)
		isPipe := e.Type() == fs.ModeNamedPipe && strings.HasSuffix(name, pipeSuffix)
		if isPipe || err == nil && e.Type().IsRegular() && isToken(e.Name()) && isReply(content) {
			return d.remove(name)
		}
		return nil
	})
}

func (d dir) clearDir(parent string, clearOne func(name string, e fs.DirEntry) error) error {
	info, err := d.root.Lstat(parent)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return fmt.Errorf("%s is not a directory", parent)
	}
	entries, err := d.list(parent)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if err := clearOne(path.Join(parent, e.Name()), e); err != nil {
			return err
		}
	}
	return d.remove(parent)
}
