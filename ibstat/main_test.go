package main

import (
	"bufio"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/rogpeppe/go-internal/testscript"

	"rdmastor/internal/cli"
	"rdmastor/internal/testkit/clitest"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"ibstat": main}) }

func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/script",
		RequireExplicitExec: true,
		Setup:               writeTree,
		Cmds:                map[string]func(*testscript.TestScript, bool, []string){"exits": clitest.Exits, "put": put},
	})
}

// writeTree makes sys/class from a listing of paths and values, and names its
// first adapter's first port $PORT.
func writeTree(env *testscript.Env) error {
	listing, err := os.ReadFile("testdata/tree.txt")
	for line := range strings.Lines(string(listing)) {
		name, value, _ := strings.Cut(line, " ")
		path := filepath.Join(env.WorkDir, "sys/class", name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(value), 0o644))
	}
	env.Setenv("PORT", "sys/class/infiniband/hca0/ports/1")
	return err
}

// put FILE VALUE replaces a file, reading Go's escapes in the value.
func put(ts *testscript.TestScript, _ bool, args []string) {
	value, err := strconv.Unquote(`"` + args[1] + `\n"`)
	ts.Check(err)
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), []byte(value), 0o644))
}

func TestLostOutputFails(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer full.Close()
	var stderr strings.Builder
	status := run([]string{"--json", "--sysfs", t.TempDir()}, full, &stderr)
	if status != exitPanic || !strings.Contains(stderr.String(), "no space left") {
		t.Errorf("status %d, stderr %q", status, &stderr)
	}
}

func TestManualHasEveryFlag(t *testing.T) {
	manual, err := os.ReadFile("../man/ibstat.8.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range flags() {
		if !strings.Contains(string(manual), "**--"+f.long+"**") {
			t.Errorf("the manual lacks --%s", f.long)
		}
	}
}

// FuzzValues checks that no content of one file hides a device or reaches the terminal raw.
func FuzzValues(f *testing.F) {
	files := []string{"node_type", "node_desc", "fw_ver", "node_guid", "ports/1/state", "ports/1/phys_state", "ports/1/rate", "ports/1/link_layer", "parent"}
	for i := range files {
		f.Add(uint8(i), "255: \x1b[2J\u009b\xff")
		f.Add(uint8(i), "2.5 Gb/sec (1X \a)")
	}
	f.Fuzz(func(t *testing.T, file uint8, content string) {
		class := fstest.MapFS{"a/ports/1/state": {Data: []byte("4")}, "b/node_type": {Data: []byte("1")}}
		class["a/"+files[int(file)%len(files)]] = &fstest.MapFile{Data: []byte(content)}
		for _, o := range []options{{all: true, port: -1}, {check: true, port: -1}, {json: true, port: -1}} {
			var out strings.Builder
			c := command{options: o, tree: tree{class, class}, out: bufio.NewWriter(&out), stderr: &out}
			err := errors.Join(c.run(), c.out.Flush())
			text := strings.NewReplacer("\n", " ", "\t", " ").Replace(out.String())
			if err != nil || text != cli.Printable(text) || !strings.Contains(text, "'b'") && !strings.Contains(text, " b: ") {
				t.Errorf("%+v gave %q, %v", o, text, err)
			}
		}
	})
}
