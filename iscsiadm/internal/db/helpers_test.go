package db

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	testTarget  = "iqn.2026-01.test:disk"
	testAddress = "192.0.2.1"
	testNode    = "nodes/" + testTarget + "/192.0.2.1,3260,1/default"
	keyUsername = "node.session.auth.username"
	keyPassword = "node.session.auth.password"
)

// must panics on an error, which fails the test and shows the line.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func plant(tb testing.TB, path, content string) string {
	tb.Helper()
	check(tb, os.MkdirAll(filepath.Dir(path), 0o700))
	check(tb, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func contents(path ...string) string { return string(must(os.ReadFile(filepath.Join(path...)))) }

func testConfig() *Config { return must(ReadConfig("testdata/iscsid.conf")) }

func newNode(target string, tpgt int, iface string) *Record {
	return must(testConfig().NewNode(target, testAddress, 3260, tpgt, builtinIface(iface)))
}

func add(tb testing.TB, s *Store, node, from *Record) {
	tb.Helper()
	check(tb, s.Change(func(tx *Tx) error { return tx.AddNode(node, from, true) }))
}

func shown(r *Record, secrets bool) string {
	var b strings.Builder
	_ = r.Print(&b, secrets)
	return b.String()
}

// files lists all but the directories under the root, with where links point.
func files(tb testing.TB, s *Store) []string {
	tb.Helper()
	var found []string
	check(tb, filepath.WalkDir(s.root, func(path string, e fs.DirEntry, err error) error {
		if err != nil || e.IsDir() {
			return err
		}
		if to, err := os.Readlink(path); err == nil {
			path += " -> " + to
		}
		found = append(found, strings.ReplaceAll(path, s.root+"/", ""))
		return nil
	}))
	return found
}

func wantFiles(tb testing.TB, s *Store, want ...string) {
	tb.Helper()
	if got := files(tb, s); !slices.Equal(got, want) {
		tb.Fatalf("the database holds\n%q, want\n%q", got, want)
	}
}

func wantText(tb testing.TB, what, got, want string) {
	tb.Helper()
	gotLines, wantLines := strings.Split(got+"\n(end)", "\n"), strings.Split(want+"\n(end)", "\n")
	for i := range min(len(gotLines), len(wantLines)) {
		if gotLines[i] != wantLines[i] {
			tb.Errorf("%s, line %d: got %q, want %q", what, i+1, gotLines[i], wantLines[i])
			return
		}
	}
}
