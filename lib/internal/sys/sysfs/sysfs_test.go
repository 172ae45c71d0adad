package sysfs

import (
	"errors"
	"io/fs"
	"os"
	"testing"
)

func TestAttributes(t *testing.T) {
	dir, link := t.TempDir(), t.TempDir()+"/partition"
	if err := Write(dir, "name", "x"); !errors.Is(err, fs.ErrNotExist) || Read(dir, "name") != "" {
		t.Errorf("writing an absent attribute returned %v and left %q", err, Read(dir, "name"))
	}
	if err := errors.Join(
		os.WriteFile(dir+"/name", []byte("a longer value"), 0o600), Write(dir, "name", " a b \n"),
		os.Mkdir(dir+"/partition", 0o700), os.Symlink(dir+"/partition", link),
	); err != nil {
		t.Fatal(err)
	}
	if got := ReadExact(dir, "name"); got != " a b " {
		t.Errorf("ReadExact returned %q", got)
	}
	if got := Read(link, "..", "name"); got != "a b" {
		t.Errorf("Read through a link returned %q", got)
	}
}
