package store

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// named gives a spec a WWID that no other test, or run of the tests, has.
func named(spec Spec) *Spec {
	spec.WWID = fmt.Sprintf("%x", randomBytes(16))
	return &spec
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b)
	return b
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open also holds Check to the same answer.
func open(t testing.TB, spec *Spec) (Store, Info) {
	t.Helper()
	checked, err := Check(spec)
	must(t, err)
	s, info, err := Open(spec)
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	if checked.BackingID == (BackingID{}) { // The backing did not exist yet.
		checked.BackingID = info.BackingID
	}
	if checked != info || s.Size() != info.Size {
		t.Fatalf("Check says %+v, Open says %+v, Size says %d", checked, info, s.Size())
	}
	return s, info
}

func scratchFile(t testing.TB, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, content, 0o600))
	return path
}

func wantBytes(t testing.TB, s Store, offset int64, want []byte) {
	t.Helper()
	got := bytes.Repeat([]byte{0xee}, len(want))
	must(t, s.Read(got, offset))
	if !bytes.Equal(got, want) {
		t.Fatalf("the %d bytes at %d differ", len(want), offset)
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

func wantRefusal(t testing.TB, spec *Spec, text string) {
	t.Helper()
	_, err := Check(spec)
	wantError(t, err, text)
	_, _, err = Open(spec)
	wantError(t, err, text)
}
