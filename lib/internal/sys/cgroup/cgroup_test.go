package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestControlGroupsOfBothVersionsLimitMemory(t *testing.T) {
	root := t.TempDir()
	for file, text := range map[string]string{
		"a/memory.max": "3000\n", "a/b/memory.max": "max\n", "memory/c/memory.limit_in_bytes": "2000\n",
	} {
		path := filepath.Join(root, file)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	for memberships, want := range map[string]int64{"0::/a/b": 3000, "5:cpu:/a\n4:memory:/c/d\n0::/": 2000} {
		if got := lowest(memberships, root, "memory", "memory.limit_in_bytes", "memory.max"); got != want {
			t.Errorf("%q gives %d, want %d", memberships, got, want)
		}
	}
}
