package statetree

import (
	"cmp"
	"io/fs"
	"os"
)

// An Inheritance lets the process's next program go on with a tree, so that no reader
// finds the daemon stopped and no command in the FIFO is lost.
type Inheritance struct {
	// These are descriptors, or 0 if there is no tree.
	Lock    int `json:"lock"`
	PID     int `json:"pid"`
	Control int `json:"control"`

	Created bool     `json:"created"`
	Replies []string `json:"replies"`
	// QueuedLines are commands that have been read and have had no effect. The next program executes them.
	QueuedLines []string `json:"queued_lines,omitempty"`
	// PartialLine is the start of a command whose rest is still in the FIFO.
	PartialLine []byte `json:"partial_line,omitempty"`
	// Unanswered are the tokens of commands that a hand-over lists without their lines.
	Unanswered []string `json:"unanswered,omitempty"`
}

// Bequeath keeps the tree as it is until unlock is called. Commands must be suspended: see [Tree.Suspend].
func (t *Tree) Bequeath() (inheritance Inheritance, unlock func()) {
	t.mu.Lock()
	inheritance = Inheritance{Replies: t.replies, PartialLine: t.partialLine}
	for _, c := range t.commands {
		if c.deferred {
			inheritance.QueuedLines = append(inheritance.QueuedLines, c.line)
		}
	}
	if t.claim != nil {
		inheritance.Lock, inheritance.PID, inheritance.Control = descriptor(t.claim.lock), descriptor(t.claim.pid), descriptor(t.control)
		inheritance.Created = t.claim.created
	}
	return inheritance, t.mu.Unlock
}

// descriptor is Fd, but never makes a file block.
func descriptor(f *os.File) (number int) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { number = int(fd) })
	}
	return number
}

// inherit returns the control FIFO, or nil if the directory is not the one that was bequeathed.
func (c *claim) inherit(from Inheritance) (*os.File, error) {
	if from.Lock == 0 {
		return nil, nil
	}
	lock, pid, control := os.NewFile(uintptr(from.Lock), lockFile), os.NewFile(uintptr(from.PID), pidFile), os.NewFile(uintptr(from.Control), controlFile)
	if !c.isNamed(lockFile, lock) {
		return nil, cmp.Or(lock.Close(), pid.Close(), control.Close())
	}
	c.lock, c.pid, c.marked, c.created = lock, pid, true, from.Created
	for parent, files := range entryFiles() {
		entries, _ := c.list(parent) // A tree that lacks it will be put back.
		for _, e := range entries {
			if e.Type() == fs.ModeDir {
				_ = c.removeDir(parent+"/"+e.Name(), files)
			}
		}
		_ = c.root.MkdirAll(parent, 0o755)
	}
	return control, nil
}
