package statetree

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
)

func (d *fakeDaemon) expectRefusal(want string) {
	d.t.Helper()
	before := d.files()
	tree, err := Open(d.options())
	if err == nil {
		must(d.t, tree.Close())
	}
	if err == nil || !strings.Contains(err.Error(), want) {
		d.t.Errorf("Open: %v; want %q", err, want)
	}
	if after := d.files(); !slices.Equal(before, after) {
		d.t.Errorf("files were %q, and are %q", before, after)
	}
}

func TestSecondDaemonNamesTheFirst(t *testing.T) {
	d := newFake(t).start()
	d.expectRefusal(fmt.Sprintf("in use by testd, already running with pid %d", os.Getpid()))
}

func TestStaleFilesGoAndOthersStay(t *testing.T) {
	d := newFake(t).start()
	d.put("control", "disconnect 99 token=old\n")
	d.await("replies/old", "error")
	d.die()
	if status, err := Read(d.dir, "testd"); err != nil || status.State != Stopped || len(status.Sessions) != 0 {
		t.Errorf("a dead daemon reads as %+v, %v", status, err)
	}
	theirs := []string{"notes", "replies/notes", "sessions/2/notes", "stores/disk1/notes", "stores/notes"}
	for _, name := range theirs {
		d.put(name, "mine")
	}
	// A reader's lock on the stale pid must not keep the next daemon out.
	pid, err := os.Open(d.path("pid"))
	must(t, err)
	defer pid.Close()
	must(t, unix.Flock(int(pid.Fd()), unix.LOCK_SH))

	d.snapshot.Stores, d.snapshot.Sessions = d.snapshot.Stores[:1], d.snapshot.Sessions[:1]
	d.start()
	for _, name := range []string{"sessions/10", "stores/disk1/state", "replies/old"} {
		if _, err := os.Stat(d.path(name)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("stale %s: %v", name, err)
		}
	}
	if status, err := Read(d.dir, "testd"); err != nil || len(status.Stores) != 1 || len(status.Sessions) != 1 {
		t.Errorf("read %+v, %v", status, err)
	}
	d.stop()
	if got, want := d.files(), append([]string{"format"}, theirs...); !slices.Equal(got, want) {
		t.Errorf("left %q, want %q", got, want)
	}
}

func TestSomeoneElsesFilesAreRefused(t *testing.T) {
	for name, want := range map[string]string{
		"state":          `holds a "state"`,
		"pid":            `holds a "pid"`,
		"sessions/1/foo": `holds a "sessions"`,
		"format":         `knows only "rdmastor-state 1"`,
	} {
		d := newFake(t)
		d.put(name, "rdmastor-state 2\n")
		d.expectRefusal(want)
	}
}

func TestOpenDirectoriesAreRefused(t *testing.T) {
	for _, mode := range []fs.FileMode{0o775, 0o757, 0o777 | fs.ModeSticky} {
		d := newFake(t)
		must(t, os.Mkdir(d.dir, 0o755))
		must(t, os.Chmod(d.dir, mode))
		d.expectRefusal("other users can write to it")
	}
}

func TestAnotherUsersDirectoryOrLinkIsRefused(t *testing.T) {
	if os.Geteuid() != 0 {
		machine.Lacks(t, "only root can give a file away")
	}
	d := newFake(t)
	must(t, os.Mkdir(d.dir, 0o755))
	must(t, os.Chown(d.dir, 12345, 12345))
	d.expectRefusal("belongs to user 12345")

	d = newFake(t)
	must(t, os.Symlink(t.TempDir(), d.dir))
	must(t, os.Lchown(d.dir, 12345, 12345))
	d.expectRefusal("symbolic link that belongs to user 12345")
}
