package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
)

// newInitCommand returns a command whose process becomes "sdpperf run ARGS" as PID 1 of a new PID namespace.
func newInitCommand(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	newCommand := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, "unshare", append([]string{"--mount-proc", "sdpperf", "run"}, args...)...)
		cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID,
			Setsid:      true,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		return cmd
	}
	if output, err := newCommand("--help").CombinedOutput(); err != nil && os.Getenv("CI") != "true" {
		t.Skipf("cannot create a PID namespace: %v: %s", err, output)
	}
	return newCommand(args...)
}

// startInitWithUndeliveredData returns once a program under PID 1 has written payload to conn's peer and exited with status 7.
func startInitWithUndeliveredData(t *testing.T) (cmd *exec.Cmd, conn link.Conn, payload []byte) {
	t.Helper()
	listener, err := link.Listen(link.ListenConfig{
		Addr: netip.MustParseAddrPort("127.0.0.1:0"), SDP: true, Options: link.Options{RDMA: rdma.IWARP}, Log: slog.Default(),
	})
	if err != nil {
		t.Fatal(err)
	}
	var server sync.WaitGroup
	t.Cleanup(server.Wait)
	conns := make(chan link.Conn, 1)
	server.Go(func() { listener.Serve(t.Context(), func(conn link.Conn) { conns <- conn }) })

	rules := filepath.Join(t.TempDir(), "rules")
	if err := os.WriteFile(rules, []byte("use sdp client * *:*\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	// The payload exceeds the peer's receive buffers. The background process holds the socket until it is killed.
	payload = bytes.Repeat([]byte("0123456789"), 130_000)
	cmd = newInitCommand(t, "--rules", rules, "--", "bash", "-c",
		fmt.Sprintf("exec 3>/dev/tcp/127.0.0.1/%d; sleep 600 & cat >&3; exit 7", listener.Addr().Port()))
	cmd.Stdin, cmd.Stderr = bytes.NewReader(payload), os.Stderr
	stdout, err := cmd.StdoutPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, stdout) // returns once the program has exited
	select {
	case conn = <-conns:
		t.Cleanup(conn.Abort)
	case <-time.After(10 * time.Second):
		t.Fatal("the program did not connect")
	}
	return cmd, conn, payload
}

func TestRunAsInitAbortsDeliveryOnSignal(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT} {
		t.Run(signal.String(), func(t *testing.T) {
			cmd, conn, payload := startInitWithUndeliveredData(t)
			go func() { // The first signal may precede the reaping of the program.
				for cmd.Process.Signal(signal) == nil {
					time.Sleep(50 * time.Millisecond)
				}
			}()
			defer time.AfterFunc(10*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
			if err, expected := cmd.Wait(), 128+int(signal); cmd.ProcessState.ExitCode() != expected {
				t.Errorf("got %v, expected exit status %d", err, expected)
			}
			if received, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("read %d of %d bytes, %v; expected ECONNRESET", len(received), len(payload), err)
			}
		})
	}
}

func TestRunAsInitDeliversDataAfterExit(t *testing.T) {
	cmd, conn, payload := startInitWithUndeliveredData(t)
	if received, err := io.ReadAll(conn); err != nil || !bytes.Equal(received, payload) {
		t.Errorf("read %d of %d bytes, %v", len(received), len(payload), err)
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("got %v, expected exit status 7", err)
	}
}

func TestRunAsInitForwardsSignals(t *testing.T) {
	for _, c := range []struct {
		script         string
		signal         syscall.Signal
		expectedStatus int
	}{
		{"trap 'exit 9' USR1; echo ready; sleep 600 & wait", syscall.SIGUSR1, 9},
		{"trap 'exit 0' INT; echo ready; sleep 600 & wait", syscall.SIGINT, 0},
		{"echo ready; exec sleep 600", syscall.SIGTERM, 143},
	} {
		cmd := newInitCommand(t, "--", "sh", "-c", c.script)
		stdout, err := cmd.StdoutPipe()
		if err = errors.Join(err, cmd.Start()); err != nil {
			t.Fatal(err)
		}
		_, err = bufio.NewReader(stdout).ReadString('\n')
		if err = errors.Join(err, cmd.Process.Signal(c.signal), cmd.Wait()); cmd.ProcessState.ExitCode() != c.expectedStatus {
			t.Errorf("after %v: got %v, expected exit status %d", c.signal, err, c.expectedStatus)
		}
	}
}

func TestRunAsInitReapsOrphans(t *testing.T) {
	// timeout waits only for its own child, so it would leave the orphan a zombie if it were PID 1.
	const script = `orphan=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$orphan ]; do sleep 0.05; done`
	if output, err := newInitCommand(t, "--", "timeout", "10", "sh", "-c", script).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, output)
	}
}

func TestRunAsInitPassesInheritedDescriptors(t *testing.T) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	cmd := newInitCommand(t, "--", "sh", "-c", `[ $LISTEN_PID = $$ ] && echo activated >&3`)
	cmd.ExtraFiles, cmd.Env = []*os.File{writer}, append(cmd.Env, "LISTEN_PID=1")
	err = errors.Join(cmd.Run(), writer.Close())
	if output, _ := io.ReadAll(reader); err != nil || string(output) != "activated\n" {
		t.Errorf("descriptor 3 received %q, %v", output, err)
	}
}

func TestRunAsInitReportsAnExecFailure(t *testing.T) {
	program := filepath.Join(t.TempDir(), "program")
	if err := os.WriteFile(program, []byte("no executable format"), 0o700); err != nil {
		t.Fatal(err)
	}
	cmd := newInitCommand(t, "--", program)
	if output, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != exitCannotRun || !strings.Contains(string(output), "exec format error") {
		t.Errorf("got %v, %q; expected exit status %d and the cause", err, output, exitCannotRun)
	}
}
