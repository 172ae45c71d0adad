package store

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"rdmastor/internal/testkit/storetest"
)

func TestWhatAFileKeepsThroughAPowerCut(t *testing.T) {
	const size = 4096
	filesystem := storetest.NewFilesystem(t)
	s, _ := open(t, named(Spec{Kind: File, Path: filepath.Join(filesystem.Dir, "disk"), Size: size, WriteBack: true}))
	wantLeft := func(after string, want []byte) {
		t.Helper()
		got, err := os.ReadFile(filepath.Join(filesystem.AfterPowerCut(t), "disk"))
		if err != nil || !bytes.Equal(got, want) {
			t.Errorf("a power cut after %s left %d other bytes (%v)", after, len(got), err)
		}
	}
	wantLeft("creating the file", make([]byte, size))

	first, second := bytes.Repeat([]byte{1}, size), bytes.Repeat([]byte{2}, size)
	must(t, s.Write(first, 0, true))
	wantLeft("a durable write", first)

	must(t, s.Write(second, 0, false))
	must(t, s.Flush())
	wantLeft("a flush", second)

	must(t, s.Discard(0, size))
	must(t, s.Close())
	wantLeft("a discard and Close", make([]byte, size))
}
