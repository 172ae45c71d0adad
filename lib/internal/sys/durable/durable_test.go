package durable

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEntries(t *testing.T, dir string, want int) {
	t.Helper()
	if entries, err := os.ReadDir(dir); err != nil || len(entries) != want {
		t.Errorf("%s holds %v (%v), want %d entries", dir, entries, err, want)
	}
}

func TestWriteReplaceRemove(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a", "b")
	path := filepath.Join(dir, "file")
	must(t, Remove(path))
	for _, want := range []string{"the first", "second"} {
		must(t, WriteFile(path, []byte(want)))
		if got, err := os.ReadFile(path); string(got) != want {
			t.Errorf("read %q (%v), want %q", got, err, want)
		}
	}
	for name, want := range map[string]fs.FileMode{filepath.Dir(dir): 0o700, dir: 0o700, path: 0o600} {
		info, err := os.Stat(name)
		must(t, err)
		if got := info.Mode().Perm(); got != want {
			t.Errorf("%s has mode %v, want %v", name, got, want)
		}
	}
	must(t, Remove(path))
	must(t, Remove(path))
	wantEntries(t, dir, 0)
}

func TestFailureLeavesNothingStaged(t *testing.T) {
	staging, dir := t.TempDir(), t.TempDir()
	must(t, WriteFile(dir+"/full/file", nil))
	for what, err := range map[string]error{
		"replacing a directory":        WriteFileVia(staging, dir+"/full", nil),
		"staging in an absent place":   WriteFileVia(staging+"/absent", dir+"/new", nil),
		"writing beneath a plain file": WriteFile(dir+"/full/file/new", nil),
		"removing a full directory":    Remove(dir + "/full"),
	} {
		if err == nil {
			t.Errorf("%s succeeded", what)
		}
	}
	wantEntries(t, staging, 0)
	wantEntries(t, dir, 1)
}
