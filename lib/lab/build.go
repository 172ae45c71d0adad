package lab

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Build compiles a command of the workspace, such as "rdmastor/iserd", and
// returns a path that runs it on both machines. In a lab with a guest it has
// the rdmacore provider; in others, only if the headers are installed.
func (l *Lab) Build(t testing.TB, pkg string) string {
	t.Helper()
	return l.build(t, path.Base(pkg), pkg, "build")
}

// BuildTest is like Build for the test binary of a package.
func (l *Lab) BuildTest(t testing.TB, pkg string) string {
	t.Helper()
	return l.build(t, path.Base(pkg)+".test", pkg, "test", "-c")
}

func (l *Lab) build(t testing.TB, name, pkg string, verb ...string) string {
	t.Helper()
	key := pkg + " " + name
	if program, ok := l.programs[key]; ok {
		return program
	}
	built := filepath.Join(l.TempDir(t), name)
	tags := "ceph"
	if _, err := os.Stat("/usr/include/rdma/rdma_cma.h"); err == nil {
		tags = "rdmacore,ceph"
	}
	goTool(t, nil, append(verb, "-tags", tags, "-o", built, pkg)...)
	// The guest does not cache Dir, so a program there would be slow to start.
	program := filepath.Join("/run/programs", strconv.Itoa(len(l.programs)), name)
	for _, m := range []*Machine{l.Host, l.Guest} {
		if m != nil {
			m.Run(t, `install -D "$1" "$2"`, built, program)
		}
	}
	l.programs[key] = program
	return program
}

func goTool(t testing.TB, env []string, args ...string) {
	t.Helper()
	// Git refuses to describe a clone of another user's, as under sudo.
	cmd := exec.Command("go", append([]string{args[0], "-buildvcs=false"}, args[1:]...)...)
	cmd.Env = append(os.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, out)
	}
}
