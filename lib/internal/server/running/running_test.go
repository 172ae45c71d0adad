package running

import (
	"os"
	"path/filepath"
	"testing"
)

func newPlace(t *testing.T) Place {
	file := FileFor(t.TempDir(), "key", "boot")
	return Place{Saved: t.TempDir() + "/saved.json", Running: file, Fallback: file.FallbackIn(t.TempDir())}
}

func expectLatest(t *testing.T, files []File, expected string) {
	t.Helper()
	latest, err := ReadLatest(files)
	if err != nil || latest == nil || string(latest.Text) != expected {
		t.Fatalf("ReadLatest returned %+v, %v; expected the text %q", latest, err, expected)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestARunningFileWithoutASequenceIsReadAndSuperseded(t *testing.T) {
	place := newPlace(t)
	place.Running.CreateLock()
	must(t, os.WriteFile(string(place.Running), []byte(`{"version":1,"base":"00"}`+"\nold"), 0o600))
	expectLatest(t, place.Files(), "old")
	must(t, place.Fallback.write(Config{Sequence: 1, Text: []byte("new")}))
	expectLatest(t, place.Files(), "new")
}

func TestCommitGivesBothDaemonsAFallback(t *testing.T) {
	place, followerDir := newPlace(t), t.TempDir()
	place.Running = FileFor(os.DevNull, "key", "boot")
	must(t, place.Commit(Config{Sequence: 1, Follower: followerDir, Text: []byte("revoked")}))
	expectLatest(t, place.Files(), "revoked")
	expectLatest(t, []File{place.Running.FallbackIn(followerDir), place.Running}, "revoked")
}

func TestAFallbackOfAnotherUserIsIgnored(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("chown needs root")
	}
	place := newPlace(t)
	must(t, place.Commit(Config{Sequence: 1, Text: []byte("own")}))
	must(t, place.Fallback.write(Config{Sequence: 2, Text: []byte("foreign")}))
	must(t, os.Chown(string(place.Fallback), 65534, -1))
	expectLatest(t, place.Files(), "own")
}

func TestSendProposalCreatesRunningDirectory(t *testing.T) {
	file := FileFor(t.TempDir(), "key", "boot")
	turn := Turn{Daemons: []Daemon{{Name: "iserd", StateDir: t.TempDir()}}, places: []Place{{Running: file}}}
	_, sendErr := turn.sendProposal(0, Apply, Config{}) // No daemon runs, so the step after the write fails.
	if info, err := os.Stat(filepath.Dir(string(file))); err != nil || info.Mode() != os.ModeDir|0o700 {
		t.Errorf("Stat returned %v, %v after the error %q; expected a directory of mode 0700", info, err, sendErr)
	}
}
