package statetree

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fakeDaemon stands behind a tree.
type fakeDaemon struct {
	t       *testing.T
	dir     string
	level   DebugLevel
	changed chan struct{}
	tree    *Tree

	mu       sync.Mutex
	snapshot Snapshot
	log      bytes.Buffer
}

func newFake(t *testing.T) *fakeDaemon {
	return &fakeDaemon{t: t, dir: filepath.Join(t.TempDir(), "run"), changed: make(chan struct{}, 1), snapshot: sample()}
}

func sample() Snapshot {
	return Snapshot{
		State:   Running,
		Portals: []string{"127.0.0.1:3260", "[::1]:3260"},
		Targets: []string{"iqn.t"},
		Stores: []Store{
			{Name: "disk0", Size: 4096, WWID: "36001405aa", State: StoreReady, Stat: Counts{1, 2, 3, 4, 5, 6, 7, 8}},
			{Name: "disk1", WWID: "36001405bb", State: StoreFailed, Error: "it is missing"},
		},
		Sessions: []Session{
			{ID: 2, Initiator: "iqn.a", Target: "iqn.t", Transport: "tcp", Peer: "127.0.0.1:1"},
			{ID: 10, Initiator: "iqn.b", Target: "iqn.t", Transport: "iser", Provider: "iwarp", Peer: "127.0.0.1:2", Stat: Counts{Reads: 9}},
		},
		Reports: []Report{{Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Peer: "127.0.0.1:3", Stage: "login", Count: 2, Cause: "no ACL"}},
	}
}

func (d *fakeDaemon) options() Options {
	return Options{
		Dir: d.dir, Daemon: "testd", Level: &d.level, Changed: d.changed,
		Log: slog.New(slog.NewTextHandler(d, &slog.HandlerOptions{Level: &d.level})),
		Snapshot: func() Snapshot {
			d.mu.Lock()
			defer d.mu.Unlock()
			s := d.snapshot
			s.Stores, s.Sessions = slices.Clone(s.Stores), slices.Clone(s.Sessions)
			return s
		},
		Disconnect: func(_ context.Context, id uint64) error {
			d.mu.Lock()
			defer d.mu.Unlock()
			i := slices.IndexFunc(d.snapshot.Sessions, func(s Session) bool { return s.ID == id })
			if i < 0 {
				return errors.New("no such session")
			}
			d.snapshot.Sessions = slices.Delete(d.snapshot.Sessions, i, i+1)
			return nil
		},
	}
}

func (d *fakeDaemon) start() *fakeDaemon {
	d.t.Helper()
	var err error
	d.tree, err = Open(d.options())
	must(d.t, err)
	d.t.Cleanup(d.stop)
	return d
}

func (d *fakeDaemon) stop() {
	if d.tree != nil {
		must(d.t, d.tree.Close())
		d.tree = nil
	}
}

// die leaves the files behind and the locks free, as SIGKILL does.
func (d *fakeDaemon) die() {
	d.tree.stop()
	for _, source := range d.tree.sources {
		must(d.t, source.Close())
	}
	d.tree.loops.Wait()
	must(d.t, errors.Join(d.tree.claim.pid.Close(), d.tree.claim.lock.Close(), d.tree.claim.root.Close()))
	d.tree = nil
}

func (d *fakeDaemon) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.Write(p)
}

func (d *fakeDaemon) change(edit func(*Snapshot)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit(&d.snapshot)
}

func (d *fakeDaemon) path(name string) string { return filepath.Join(d.dir, name) }

func (d *fakeDaemon) content(name string) string {
	content, _ := os.ReadFile(d.path(name))
	return string(content)
}

func (d *fakeDaemon) put(name, content string) {
	d.t.Helper()
	must(d.t, os.MkdirAll(filepath.Dir(d.path(name)), 0o755))
	must(d.t, os.WriteFile(d.path(name), []byte(content), 0o644))
}

func (d *fakeDaemon) await(name, want string) {
	d.t.Helper()
	eventually(d.t, name+" to hold "+want, func() bool { return strings.Contains(d.content(name), want) })
}

func (d *fakeDaemon) awaitLog(want string) {
	d.t.Helper()
	eventually(d.t, "the log to say "+want, func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return strings.Contains(d.log.String(), want)
	})
}

// files lists everything under the directory but directories.
func (d *fakeDaemon) files() (names []string) {
	must(d.t, fs.WalkDir(os.DirFS(d.dir), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			names = append(names, name)
		}
		return err
	}))
	return names
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestFilesAndStatus(t *testing.T) {
	d := newFake(t).start()
	for name, want := range map[string]string{
		"format": "rdmastor-state 1\n", "daemon": "testd\n", "state": "running\n", "debug_level": "0\n",
		"portals":           "127.0.0.1:3260\n[::1]:3260\n",
		"last_errors":       "2026-01-02T03:04:05Z\t127.0.0.1:3\tlogin\t2\tno ACL\n",
		"stores/disk0/size": "4096\n", "stores/disk0/wwid": "36001405aa\n", "stores/disk1/state": "failed\n",
		"stores/disk0/stat":    "commands 1\nreads 2\nwrites 3\nread_bytes 4\nwrite_bytes 5\nerrors 6\naborts 7\nio_errors 8\n",
		"sessions/10/provider": "iwarp\n", "sessions/2/initiator": "iqn.a\n",
	} {
		if got := d.content(name); got != want {
			t.Errorf("%s holds %q, want %q", name, got, want)
		}
	}
	for _, want := range []string{
		"# TYPE testd_sessions gauge\ntestd_sessions 2\n",
		`testd_store_ready{store="disk1"} 0`,
		`testd_store_write_bytes_total{store="disk0"} 5`,
		`testd_session_reads_total{session="10",initiator="iqn.b",target="iqn.t",transport="iser"} 9`,
	} {
		d.await("metrics.prom", want)
	}
	status, err := Read(d.dir, "testd")
	must(t, err)
	if status.PID != os.Getpid() || !reflect.DeepEqual(status.Snapshot, sample()) {
		t.Errorf("read %+v", status)
	}
	if _, err := Read(d.dir, "otherd"); err == nil || !strings.Contains(err.Error(), "in use by testd") {
		t.Errorf("reading as another daemon: %v", err)
	}
	d.stop()
	if _, err := os.Stat(d.dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory is left: %v", err)
	}
	if status, err := Read(d.dir, "testd"); err != nil || status.State != Stopped {
		t.Errorf("after Close: %+v, %v", status, err)
	}
}

func TestOnlyChangesAreRewritten(t *testing.T) {
	d := newFake(t).start()
	// Open files pin their inodes, so a replaced file cannot look the same.
	before := map[string]fs.FileInfo{}
	for _, name := range slices.DeleteFunc(d.files(), func(name string) bool { return name == controlFile }) {
		f, err := os.Open(d.path(name))
		must(t, err)
		t.Cleanup(func() { must(t, f.Close()) })
		before[name], err = f.Stat()
		must(t, err)
	}
	d.change(func(s *Snapshot) { s.Stores[0].Stat.Reads = 77 })
	d.await("metrics.prom", "} 77\n") // by the clock, with no nudge
	d.tree.Refresh()
	for name, old := range before {
		now, err := os.Stat(d.path(name))
		must(t, err)
		if want := name == "metrics.prom" || name == "stores/disk0/stat"; os.SameFile(old, now) == want {
			t.Errorf("%s: replaced is %v, want %v", name, !want, want)
		}
	}
}

func TestRefreshRecoversFromAFailure(t *testing.T) {
	d := newFake(t).start()
	d.put(stagedFile+"/obstacle", "")
	d.change(func(s *Snapshot) { s.State = Stopping })
	d.changed <- struct{}{}
	d.awaitLog("the state tree is out of date")
	must(t, os.Remove(d.path(stagedFile+"/obstacle")))
	must(t, os.Remove(d.path(stagedFile)))
	d.await("state", "stopping")
}

func TestNamesStayText(t *testing.T) {
	const odd = "../a/\n\t\x1b[2J\"\\\xff"
	const shown = `../a/\n\t\x1b[2J"\\xff`
	d := newFake(t)
	long := strings.Repeat("x", 5000)
	names := []string{odd, "", ".", "..", "a/b", "a%2Fb", long + "1", long + "2"}
	d.snapshot.Stores = nil
	for _, name := range names {
		d.snapshot.Stores = append(d.snapshot.Stores, Store{Name: name, Error: odd})
	}
	d.snapshot.Sessions = []Session{{ID: 1, Initiator: odd, Target: odd, Peer: odd}}
	d.snapshot.Reports = []Report{{Peer: odd, Stage: odd, Cause: odd}}
	d.start()

	status, err := Read(d.dir, "testd")
	must(t, err)
	if len(status.Stores) != len(names) || status.Sessions[0].Initiator != shown || status.Reports[0].Cause != shown {
		t.Errorf("read %+v", status)
	}
	d.await("metrics.prom", `initiator="../a/\\n\\t\\x1b[2J\"\\\\xff"`)
	for _, name := range d.files() {
		if name != controlFile && strings.Contains(name+d.content(name), "\x1b") {
			t.Errorf("%q holds an escape", name)
		}
	}
}

func TestPrinting(t *testing.T) {
	status := Status{Daemon: "testd", Dir: "/run/testd", PID: 7, Snapshot: sample()}
	var lines, table strings.Builder
	must(t, errors.Join(status.WriteLines(&lines), status.WriteTable(&table)))
	want := `state|running
pid|7
portal|127.0.0.1:3260
portal|[::1]:3260
target|iqn.t
store|disk0|ready|4096|36001405aa|-
store|disk1|failed|0|36001405bb|it is missing
session|2|iqn.a|iqn.t|tcp|-|127.0.0.1:1
session|10|iqn.b|iqn.t|iser|iwarp|127.0.0.1:2
error|2026-01-02T03:04:05Z|127.0.0.1:3|login|2|no ACL
`
	if got := strings.ReplaceAll(lines.String(), "\t", "|"); got != want {
		t.Errorf("lines:\n%s", got)
	}
	want = `
STORE  SIZE   WWID        READ  WRITTEN  ERRORS  STATE
disk0  4 KiB  36001405aa  4 B   5 B      6       ready
disk1  0 B    36001405bb  0 B   0 B      0       failed: it is missing
`
	if !strings.Contains(table.String(), want) {
		t.Errorf("table:\n%s", &table)
	}
}
