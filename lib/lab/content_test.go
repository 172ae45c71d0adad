package lab_test

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// noise returns bytes in which no block equals another, so that a misplaced one shows.
func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // it never fails
	return data
}

func checkSame(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("%s has %d bytes, want %d", what, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	found := got[at:min(at+16, len(got))]
	t.Fatalf("%s differs from byte %d: it has %x, which belongs at %d (-1: nowhere)", what, at, found, bytes.Index(want, found))
}
