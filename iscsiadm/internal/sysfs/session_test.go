package sysfs

import (
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyAMissingConnectionIsGone(t *testing.T) {
	root := Root(t.TempDir())
	unreadable := root.connectionDir(1)
	if err := os.MkdirAll(filepath.Dir(unreadable), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(unreadable, unreadable); err != nil {
		t.Fatal(err)
	}
	if !root.HasConnection(1) {
		t.Error("a connection that cannot be looked at counts as gone")
	}
	if root.HasConnection(2) {
		t.Error("a missing connection counts as present")
	}
}
