package db

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// The lock has two parts. Among our own processes it is flock on the file
// "lock", which dies with its holder. open-iscsi knows only the name
// "lock.write", which it makes as a hard link; the holder of the flock takes
// that name too, as a symbolic link, so that a leftover of ours is known at
// sight.

const (
	lockTimeout  = 30 * time.Second // as long as open-iscsi waits
	pollInterval = 2 * time.Millisecond

	// open-iscsi's link names no owner, so only its age can show that it is
	// stale. staleAfter is within the 3 s that the least patient callers allow;
	// staleAfterBusy applies while an iscsiadm other than ours is running.
	staleAfter     = 2 * time.Second
	staleAfterBusy = 15 * time.Second
)

type lock struct {
	file     *os.File
	claim    string // the path of lock.write
	janitor  *exec.Cmd
	lifeline io.Closer // the janitor's stdin
}

func acquire(dir string) (*lock, error) {
	// Others share the parent, so it does not get the lock directory's mode.
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	file, err := flock(filepath.Join(dir, "lock"), lockTimeout)
	if err != nil {
		return nil, err
	}
	l := &lock{file: file, claim: filepath.Join(dir, "lock.write")}
	l.startJanitor()
	if err := l.excludeOpenISCSI(); err != nil {
		l.release()
		return nil, err
	}
	return l, nil
}

// flock waits in the kernel's queue rather than polling, so no caller starves.
func flock(path string, timeout time.Duration) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	result, abandoned := make(chan error), make(chan struct{})
	go func() {
		var err error = syscall.EINTR
		for errors.Is(err, syscall.EINTR) {
			err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
		}
		select {
		case result <- err:
		case <-abandoned:
			_ = file.Close()
		}
	}()
	select {
	case err := <-result:
		if err != nil {
			return nil, errors.Join(fmt.Errorf("flock %s: %w", path, err), file.Close())
		}
		return file, nil
	case <-time.After(timeout):
		close(abandoned)
		return nil, fmt.Errorf("other processes have held %s for %v", path, timeout)
	}
}

// startJanitor starts a shell that removes our lock.write if we are killed,
// which would otherwise stall open-iscsi. It shares the flock, so it cannot
// remove a successor's. Where there is no shell, our next command cleans up.
func (l *lock) startJanitor() {
	cmd := exec.Command("/bin/sh", "-c", `read -r _; [ -L "$1" ] && exec rm -f -- "$1"`, "iscsi-unlock", l.claim)
	cmd.Env = []string{"PATH=/usr/bin:/bin"}
	cmd.ExtraFiles = []*os.File{l.file}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // outlives a kill of our process group
	if lifeline, err := cmd.StdinPipe(); err == nil && cmd.Start() == nil {
		l.janitor, l.lifeline = cmd, lifeline
	}
}

func (l *lock) excludeOpenISCSI() error {
	var linked, firstSeen time.Time
	for start := time.Now(); time.Since(start) < lockTimeout; time.Sleep(pollInterval) {
		if err := os.Symlink("lock", l.claim); !errors.Is(err, fs.ErrExist) {
			return err
		}
		var st syscall.Stat_t
		if syscall.Lstat(l.claim, &st) != nil {
			continue
		}
		if st.Mode&syscall.S_IFMT == syscall.S_IFLNK {
			return nil
		}
		// Each link and unlink moves the ctime. firstSeen covers a clock set back.
		if ctime := time.Unix(st.Ctim.Unix()); !ctime.Equal(linked) {
			linked, firstSeen = ctime, time.Now()
		}
		age := max(time.Since(linked), time.Since(firstSeen))
		if age < staleAfter {
			continue
		}
		if age < staleAfterBusy && otherISCSIAdmRuns() {
			time.Sleep(50 * pollInterval) // walking /proc is not cheap
			continue
		}
		if syscall.Lstat(l.claim, &st) == nil && time.Unix(st.Ctim.Unix()).Equal(linked) {
			if err := os.Remove(l.claim); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return fmt.Errorf("open-iscsi has kept %s busy for %v", l.claim, lockTimeout)
}

// otherISCSIAdmRuns reports whether a visible process is an iscsiadm other than this program.
func otherISCSIAdmRuns() bool {
	self, err := os.Stat("/proc/self/exe")
	if err != nil {
		return false
	}
	names, _ := filepath.Glob("/proc/[0-9]*/comm")
	for _, path := range names {
		if name, _ := os.ReadFile(path); string(name) == "iscsiadm\n" {
			if exe, err := os.Stat(filepath.Join(filepath.Dir(path), "exe")); err == nil && !os.SameFile(self, exe) {
				return true
			}
		}
	}
	return false
}

// release cannot fail in a way that matters: the next holder adopts what is left.
func (l *lock) release() {
	if _, err := os.Readlink(l.claim); err == nil {
		_ = os.Remove(l.claim)
	}
	if l.janitor != nil {
		_ = l.lifeline.Close()
		_ = l.janitor.Wait()
	}
	_ = l.file.Close()
}
