package initiator

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"rdmastor/internal/testkit/targettest"
)

func TestLentMemoryMovesTheRightBytes(t *testing.T) {
	const size = 16 << 10
	disk, target := open(t, targettest.Config{ISER: true}, 1)
	do := func(prepare func(*Command, []byte, int64), data []byte, offset int64, wantLent bool) {
		t.Helper()
		var c Command
		if prepare(&c, data, offset); disk.Do(&c) != nil {
			t.Fatal(c.Err)
		}
		if lent := c.exposed.RemoteKey == 0; lent != wantLent {
			t.Errorf("the command used the loan: %t, want %t", lent, wantLent)
		}
		if !bytes.Equal(target.Disk()[offset:][:size], data) {
			t.Errorf("the disk and the buffer differ after a command at %d", offset)
		}
	}
	memory, other := make([]byte, 3*size), make([]byte, 3*size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(memory)

	reclaim, err := disk.Lend(memory, true)
	if err != nil {
		t.Fatal(err)
	}
	do(disk.PrepareWrite, memory[size:][:size], 0, true)
	do(disk.PrepareWrite, other[size:][:size], size, false)
	do(disk.PrepareRead, memory[:size], size, false)
	reclaim()
	do(disk.PrepareWrite, memory[size:][:size], size, false)

	if reclaim, err = disk.Lend(memory, false); err != nil {
		t.Fatal(err)
	}
	defer reclaim()
	do(disk.PrepareRead, memory[2*size:], 0, true)
}
