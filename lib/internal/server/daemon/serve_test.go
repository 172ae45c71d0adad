package daemon

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/internal/store"
)

func newService(t *testing.T, open Opener) *service {
	t.Setenv("NOTIFY_SOCKET", "")
	return &service{
		program: Program{Tool: cli.Tool{Name: "testd"}, Stdout: io.Discard, Stderr: io.Discard},
		config:  &config.Config{Stores: []*config.Store{{Name: "disk0"}}},
		dir:     filepath.Join(t.TempDir(), "run"),
		open:    open,
		ram:     store.NewBudget(0),
		start:   func(*config.Config, *session.Host) (Server, error) { return fakeServer(func() {}), nil },
	}
}

func TestSystemdHearsOfReadinessAfterTheTreeShowsIt(t *testing.T) {
	s := newService(t, new(fakeStore).open)
	// An empty name has the kernel pick a free abstract one.
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Net: "unixgram"})
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", systemd.LocalAddr().String())
	expect := func(want string) {
		t.Helper()
		buffer := make([]byte, 64)
		_ = systemd.SetReadDeadline(time.Now().Add(30 * time.Second))
		if n, err := systemd.Read(buffer); err != nil || string(buffer[:n]) != want {
			t.Errorf("systemd heard %q, %v; want %q", buffer[:max(n, 0)], err, want)
		}
	}

	ctx, terminate := context.WithCancel(t.Context())
	status := make(chan int)
	go func() { status <- s.run(ctx, &handover{}) }()
	expect("READY=1")
	if state, err := os.ReadFile(filepath.Join(s.dir, "state")); string(state) != "running\n" {
		t.Errorf("state is %q, %v", state, err)
	}
	terminate()
	expect("STOPPING=1")
	if got := <-status; got != 0 {
		t.Errorf("exit status %d", got)
	}
}

func TestASignalEndsAStartThatHangs(t *testing.T) {
	ctx, terminate := context.WithCancel(t.Context())
	s := newService(t, func(*store.Spec) (store.Store, store.Info, error) {
		terminate()
		<-t.Context().Done()
		return nil, store.Info{}, errors.New("too late")
	})
	if status := s.run(ctx, &handover{}); status != 0 || s.server != nil {
		t.Errorf("exit status %d, server %v", status, s.server)
	}
}
