package control

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

type echoDaemon struct{ Daemon }

func (echoDaemon) Login(node *db.Record, _ LoginOptions) (int, error) { return node.Port(), nil }
func (echoDaemon) Logout(sid int) error                               { return exit.Errorf(exit.Busy, "%d is busy", sid) }

func listen(t *testing.T) (*net.UnixListener, *Client) {
	t.Helper()
	client := &Client{socket: filepath.Join(t.TempDir(), "s"), owner: uint32(os.Geteuid())}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: client.socket})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener, client
}

func serveAs(t *testing.T, owner int) *Client {
	t.Helper()
	listener, client := listen(t)
	server := Server{Daemon: echoDaemon{}, Log: slog.New(slog.DiscardHandler), owner: uint32(owner)}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { server.Serve(ctx, listener); close(done) }()
	t.Cleanup(func() { cancel(); <-done })
	return client
}

func TestResultsAndFailuresCross(t *testing.T) {
	client, node := serveAs(t, os.Geteuid()), db.New(db.Node)
	if err := node.Set(db.KeyPort, "860"); err != nil {
		t.Fatal(err)
	}
	if sid, err := client.Login(node, LoginOptions{}); sid != 860 || err != nil {
		t.Errorf("login: %d, %v", sid, err)
	}
	if err := client.Logout(4); exit.CodeOf(err) != exit.Busy || err.Error() != "4 is busy" {
		t.Errorf("logout: %v", err)
	}
}

func TestBothEndsCheckTheOwner(t *testing.T) {
	client := serveAs(t, os.Geteuid()+1)
	if err := client.Logout(1); exit.CodeOf(err) != exit.Access {
		t.Errorf("as another user: %v", err)
	}
	client.owner++
	if err := client.Logout(1); exit.CodeOf(err) != exit.DaemonUnreachable {
		t.Errorf("to another user's socket: %v", err)
	}
}

func TestBadRequests(t *testing.T) {
	client := serveAs(t, os.Geteuid())
	for text, want := range map[string]string{
		`{"version":2,"sid":"new"}`:         "version 1 of the control protocol, not 2",
		`{"version":1,"operation":"login"}`: "incomplete",
		`{`:                                 "malformed",
		strings.Repeat(" ", 2*maxRequest):   "longer than",
	} {
		answer, err := client.exchange(append(make([]byte, preambleSize), text...), false)
		if err != nil || answer.Code != exit.BadRequest || !strings.Contains(answer.Cause, want) {
			t.Errorf("%.40q: %+v, %v; want %q", text, answer, err, want)
		}
	}
}

// open-iscsi's daemon hangs up on a request shorter than its own.
func TestOpenISCSIDaemonIsNamed(t *testing.T) {
	listener, client := listen(t)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	if err := client.Stop(); !errors.Is(err, ErrForeignDaemon) {
		t.Errorf("got %v", err)
	}
}
