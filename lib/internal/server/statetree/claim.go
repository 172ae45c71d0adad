package statetree

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// A claim is one daemon's hold on a state directory.
//
// Any user can lock a file that they can read, so daemons exclude each other
// through a private file. The public lock on pid only shows that one lives,
// and is taken on a new file each time.
type claim struct {
	dir
	path      string
	created   bool
	lock, pid *os.File
	// marked is set once the format file is there, and so the names are ours.
	marked bool
}

// claimDir also returns the control FIFO.
func claimDir(path, daemon string, inherited Inheritance) (*claim, *os.File, error) {
	c := &claim{path: filepath.Clean(path)}
	if err := c.open(); err != nil {
		return nil, nil, err
	}
	control, err := c.inherit(inherited)
	if err == nil && control == nil {
		if err = c.take(daemon); err == nil {
			control, err = c.makeControl()
		}
	}
	if err != nil {
		_ = c.release() // The first cause is the one to tell.
		return nil, nil, err
	}
	return c, control, nil
}

// isWhole reports whether the path still leads to this tree, with all its top files.
func (c *claim) isWhole() bool {
	held, err := c.root.Stat(".")
	if named, _ := os.Stat(c.path); err != nil || !os.SameFile(held, named) || !c.isNamed(lockFile, c.lock) || !c.isNamed(pidFile, c.pid) {
		return false
	}
	return !slices.ContainsFunc(append(topFiles(), formatFile, storesDir, sessionsDir, portsDir, repliesDir), func(name string) bool {
		return name != debugLevelFile && !c.anyExists(name) // An editor may remove that for a moment.
	})
}

func (c *claim) isNamed(name string, f *os.File) bool {
	held, err := f.Stat()
	named, _ := c.root.Stat(name)
	return err == nil && os.SameFile(held, named)
}

func (c *claim) open() error {
	info, err := os.Lstat(c.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if err := os.MkdirAll(c.path, 0o755); err != nil {
			return err
		}
		c.created = true
	case err != nil:
		return err
	case info.Mode()&fs.ModeSymlink != 0 && owner(info) != 0 && owner(info) != os.Geteuid():
		return fmt.Errorf("it is a symbolic link that belongs to user %d", owner(info))
	}
	c.root, err = os.OpenRoot(c.path)
	return err
}

func owner(info fs.FileInfo) int {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return int(stat.Uid)
	}
	return -1
}

func (c *claim) take(daemon string) error {
	info, err := c.root.Stat(".")
	switch {
	case err != nil:
		return err
	case owner(info) != os.Geteuid():
		return fmt.Errorf("it belongs to user %d, not to user %d", owner(info), os.Geteuid())
	case info.Mode()&0o022 != 0:
		return fmt.Errorf("other users can write to it (mode %04o), so they could replace its files", info.Mode().Perm())
	}
	if err := c.excludeOthers(); err != nil {
		return err
	}
	if err := c.mark(); err != nil {
		return err
	}
	if err := c.clear(); err != nil {
		return err
	}
	for _, name := range []string{storesDir, sessionsDir, portsDir, repliesDir} {
		if err := c.root.MkdirAll(name, 0o755); err != nil {
			return err
		}
	}
	return c.write(daemonFile, daemon+"\n")
}

func (c *claim) excludeOthers() error {
	for {
		lock, err := c.root.OpenFile(lockFile, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
			_ = lock.Close()
			if errors.Is(err, unix.EWOULDBLOCK) {
				return c.inUse()
			}
			return fmt.Errorf("lock %s: %w", lockFile, err)
		}
		// A daemon on its way out may have deleted the file that was opened.
		if c.isNamed(lockFile, lock) {
			c.lock = lock
			return nil
		}
		if err := lock.Close(); err != nil {
			return err
		}
	}
}

func (c *claim) inUse() error {
	daemon, daemonErr := c.readValue(daemonFile)
	pid, pidErr := c.readValue(pidFile)
	if daemonErr != nil || pidErr != nil {
		return errors.New("it is in use by a daemon that is just starting or stopping")
	}
	return fmt.Errorf("it is in use by %s, already running with pid %s", daemon, pid)
}

// mark makes sure that the names a tree uses are ours to replace and delete.
func (c *claim) mark() error {
	err := c.checkFormat()
	if !errors.Is(err, fs.ErrNotExist) {
		c.marked = err == nil
		return err
	}
	for _, name := range append(topFiles(), formatFile, storesDir, sessionsDir, portsDir, repliesDir) {
		if _, err := c.root.Lstat(name); err == nil {
			return fmt.Errorf("it holds a %q that is not part of a state tree and would be replaced", name)
		}
	}
	c.marked = true
	return c.write(formatFile, formatLine+"\n")
}

func (d dir) checkFormat() error {
	format, err := d.readValue(formatFile)
	if err == nil && format != formatLine {
		return fmt.Errorf("its %s file says %.40q, and this release knows only %q", formatFile, format, formatLine)
	}
	return err
}

// announce publishes the pid. The file is locked before others can open it.
func (c *claim) announce() (err error) {
	if c.pid != nil { // It was inherited.
		return nil
	}
	if c.pid, err = c.root.OpenFile(stagedFile, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	if err := unix.Flock(int(c.pid.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return fmt.Errorf("lock %s: %w", pidFile, err)
	}
	if _, err := fmt.Fprintln(c.pid, os.Getpid()); err != nil {
		return err
	}
	if err := c.pid.Chmod(0o644); err != nil {
		return err
	}
	return c.root.Rename(stagedFile, pidFile)
}

// release deletes the tree, and the directory too if it was made for it.
func (c *claim) release() error {
	var errs []error
	// After a deletion, another daemon may have moved in.
	ours := c.lock != nil && (c.isNamed(lockFile, c.lock) || !c.anyExists(lockFile))
	if c.marked && ours {
		errs = append(errs, c.clear())
		// While a directory of ours remains, the mark lets the next daemon in.
		if !c.anyExists(storesDir, sessionsDir, portsDir, repliesDir) && errs[0] == nil {
			errs = append(errs, c.remove(formatFile))
		}
	}
	if c.pid != nil {
		errs = append(errs, c.pid.Close())
	}
	if ours {
		errs = append(errs, c.remove(lockFile))
	}
	if c.lock != nil {
		if errs = append(errs, c.lock.Close()); c.created {
			_ = unix.Rmdir(c.path) // It stays if someone has put a file in it.
		}
	}
	return errors.Join(append(errs, c.root.Close())...)
}

func (c *claim) anyExists(names ...string) bool {
	for _, name := range names {
		if _, err := c.root.Lstat(name); err == nil {
			return true
		}
	}
	return false
}
