package daemontest

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/server/gate"
	"rdmastor/internal/testkit/storetest"
)

const memoryCap = 1 << 30

// A Limit is one that a peer can go past.
type Limit struct {
	Name string
	// Args follow the disks: LUNs 0 to 7, each a null disk of 32 MiB.
	Args []string
	// Approach goes up to the limit. exceed goes past it, checks that it is
	// refused, and returns what the peer is told.
	Approach func(t *testing.T, p *Process) (exceed func() (told string))
	// Cause must be in that, or in last_errors.
	Cause string
}

// capped runs a daemon under RLIMIT_DATA, which counts private memory whether it
// is touched or not. Its limits are those that it would choose in such a cgroup.
func capped(ctx context.Context, binary string, args ...string) *exec.Cmd {
	script := "ulimit -d " + strconv.Itoa(memoryCap>>10) + ` && exec "$@"`
	return exec.CommandContext(ctx, "sh", slices.Concat([]string{"-c", script, "sh", binary, "--ram-limit=768M", "--buffer-limit=128M"}, args)...)
}

// CheckLimits takes the program being tested past the limits, and past those
// that both daemons have. It logs how long each refusal took.
func CheckLimits(t *testing.T, limits ...Limit) {
	binary := Build(t)
	for _, limit := range append(limits, anonymousLimit()) {
		t.Run(limit.Name, func(t *testing.T) {
			p := Start(t, t.TempDir(), capped(context.Background(), binary, append(slices.Repeat([]string{"null:32M"}, 8), limit.Args...)...))
			exceed := limit.Approach(t, p)
			began := time.Now()
			told := exceed()
			took := time.Since(began)
			p.Eventually("the cause "+strconv.Quote(limit.Cause)+" beside "+strconv.Quote(told), func() bool {
				return strings.Contains(told, limit.Cause) || strings.Contains(p.State("last_errors"), limit.Cause)
			})
			logRefusal(t, took, p.Memory("VmHWM"))
			if status := p.End(syscall.SIGTERM); status != 0 {
				t.Errorf("exit status %d; the log ends\n%s", status, p.Log())
			}
		})
	}
	checkFileLimits(t, binary)
}

func logRefusal(t *testing.T, took time.Duration, peak int64) {
	t.Helper()
	t.Logf("refused in %v, with at most %d MiB resident", took.Round(10*time.Microsecond), peak>>20)
	if peak >= memoryCap {
		t.Error("that is past the cap")
	}
}

// Connect opens a socket to the daemon from 127.0.0.host, until the test ends.
func (p *Process) Connect(host byte) *net.TCPConn {
	tcp, err := net.DialTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, host)}, net.TCPAddrFromAddrPort(p.Addr))
	Must(p.t, err)
	p.t.Cleanup(func() { _ = tcp.Close() })
	Must(p.t, tcp.SetDeadline(time.Now().Add(storetest.Patience)))
	return tcp
}

func anonymousLimit() Limit {
	return Limit{Name: "unauthenticated connections", Cause: "have not logged in", Approach: func(t *testing.T, p *Process) func() string {
		for range gate.DefaultAnonymous {
			p.Connect(1)
		}
		return func() string {
			if _, err := p.Connect(1).Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
				t.Errorf("one more connection: %v", err)
			}
			return ""
		}
	}}
}

func checkFileLimits(t *testing.T, binary string) {
	for _, limit := range []struct {
		name, flag string
		content    []byte
		length     int64 // if it goes on as a hole
		cause      string
	}{
		{name: "configuration size", flag: "--config=", content: []byte("{}"), length: 4 << 30, cause: "larger than 16 MiB"},
		{name: "configuration nesting", flag: "--config=", content: []byte(strings.Repeat("[", 5000) + strings.Repeat("]", 5000)), cause: "nested more than 32 deep"},
		{name: "configuration lists", flag: "--config=", content: []byte("[" + strings.Repeat("0,", 8<<20-2) + "0]"), cause: "more than 16384 items"},
		{name: "image size", flag: "ram:", content: storetest.Bomb(1, 64<<30), cause: "the image is longer than"},
	} {
		t.Run(limit.name, func(t *testing.T) {
			dir := t.TempDir()
			file := filepath.Join(dir, "input")
			Must(t, os.WriteFile(file, limit.content, 0o600))
			Must(t, os.Truncate(file, max(limit.length, int64(len(limit.content)))))
			ctx, cancel := context.WithTimeout(t.Context(), storetest.Patience)
			defer cancel()
			cmd, began := capped(ctx, binary, append(ownFlags(dir), limit.flag+file)...), time.Now()
			out, err := cmd.CombinedOutput()
			if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), limit.cause) {
				t.Fatalf("%v: %s", err, out)
			}
			// Linux counts what this process held when it started that one.
			logRefusal(t, time.Since(began), int64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)<<10) //nolint:unconvert // It has 32 bits on some machines.
		})
	}
}
