package statetree

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const maxDebugLevel = 2

// A DebugLevel says how much is logged: at 0 warnings and errors, at 1 events
// such as logins too, at 2 everything. It is a [slog.Leveler], safe for
// concurrent use, and starts at 0.
type DebugLevel struct{ number atomic.Int32 }

// Level returns the least severe level that is logged.
func (l *DebugLevel) Level() slog.Level {
	return [maxDebugLevel + 1]slog.Level{slog.LevelWarn, slog.LevelInfo, slog.LevelDebug}[l.number.Load()]
}

// Set changes the level, or leaves it and says why not.
func (l *DebugLevel) Set(text string) error {
	text = strings.TrimSpace(strings.TrimPrefix(text, "\ufeff"))
	number, err := strconv.ParseUint(text, 10, 8)
	if err != nil || number > maxDebugLevel {
		return fmt.Errorf("%.40q is not a debug level: want 0, 1 or 2", text)
	}
	l.number.Store(int32(number))
	return nil
}

func (l *DebugLevel) String() string { return strconv.Itoa(int(l.number.Load())) }

func (t *Tree) showDebugLevelLocked() error {
	return t.claim.write(debugLevelFile, t.options.Level.String()+"\n")
}

// loadDebugLevel obeys the file, or puts back the level in force. A shell
// empties a file before writing it, as some editors remove it, so that counts
// as a mistake only once overdue. It reports whether it is waiting for a value.
func (t *Tree) loadDebugLevel(overdue bool) (waiting bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.claim == nil {
		return false
	}
	level := t.options.Level
	before := level.String()
	text, err := t.claim.read(debugLevelFile)
	if text == "" && (err == nil || errors.Is(err, fs.ErrNotExist)) && !overdue {
		return true
	}
	if err == nil {
		err = level.Set(text)
	}
	if err != nil {
		err = errors.Join(err, t.showDebugLevelLocked())
		t.options.Log.Warn("debug_level is unchanged", "debug_level", before, "cause", err)
	} else if level.String() != before {
		t.options.Log.Info("debug_level changed", "debug_level", level.String())
	}
	return false
}

// watchDebugLevelLocked signals writes to debug_level, in
// place or by rename. Without inotify the file is still read every second.
func (t *Tree) watchDebugLevelLocked() {
	events, err := watchDir(t.claim.path)
	if err != nil {
		t.options.Log.Warn("writes to debug_level will take up to a second", "cause", err)
		return
	}
	t.sources = append(t.sources, events)
	t.loops.Go(func() {
		buffer := make([]byte, 4096)
		for {
			n, err := events.Read(buffer)
			if err != nil {
				return
			}
			// Events carry the file's name, and a false match costs one read.
			if bytes.Contains(buffer[:n], []byte(debugLevelFile)) {
				select {
				case t.levelWritten <- struct{}{}:
				default:
				}
			}
		}
	})
}

func watchDir(path string) (*os.File, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	if _, err := unix.InotifyAddWatch(fd, path, unix.IN_CLOSE_WRITE|unix.IN_MOVED_TO); err != nil {
		return nil, errors.Join(os.NewSyscallError("inotify_add_watch", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "inotify"), nil
}
