package statetree

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestControl(t *testing.T) {
	d := newFake(t).start()
	if info, err := os.Stat(d.path("control")); err != nil || info.Mode() != fs.ModeNamedPipe|0o600 {
		t.Fatalf("control: %v, %v", info, err)
	}
	for i, c := range []struct{ line, want string }{
		{"disconnect 2 token=%s\n", "ok\n"},
		{"disconnect 2 token=%s\n", "error: no such session\n"},
		{"\ufeff\r\n  DISCONNECT\t10 token=%s\r\n", "ok\n"},
		{"disconnect x token=%s", "error: \"x\" is not a session ID\n"},
		{"disconnect token=%s\n", "error: disconnect takes one session ID\n"},
		{"reboot token=%s\n", "error: unknown command \"reboot\": want reload, restart, disconnect ID, clear-reservations STORE, unblock STORE, trace on or trace off\n"},
		{"token=%s\n", "error: unknown command \"\": want reload, restart, disconnect ID, clear-reservations STORE, unblock STORE, trace on or trace off\n"},
	} {
		token := fmt.Sprint("t", i)
		d.put("control", fmt.Sprintf(c.line, token))
		d.await("replies/"+token, c.want)
	}
	if _, err := os.Stat(d.path("sessions/10")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the reply came before its effect: %v", err)
	}
}

func TestBadLinesAreNotObeyed(t *testing.T) {
	d := newFake(t).start()
	d.put("control", "disconnect 2 token=../state\n")
	d.awaitLog("is not a token")
	d.put("control", "disconnect 2"+strings.Repeat(" ", 100_000)+"disconnect 2\n")
	d.awaitLog("longer than 512 bytes")
	d.put("control", "disconnect 2 token=still-there\n")
	d.await("replies/still-there", "ok\n")
}

func TestRepliesAreBounded(t *testing.T) {
	d := newFake(t).start()
	for i := range maxReplies + 10 {
		d.put("control", fmt.Sprintf("nothing token=%d\n", i))
	}
	d.await(fmt.Sprint("replies/", maxReplies+9), "error")
	if replies, err := os.ReadDir(d.path("replies")); err != nil || len(replies) != maxReplies {
		t.Errorf("%d replies, %v", len(replies), err)
	}
}

func TestDebugLevel(t *testing.T) {
	d := newFake(t).start()
	d.put("debug_level", "\ufeff2\r\n")
	eventually(t, "level 2", func() bool { return d.level.Level() == slog.LevelDebug })

	d.put("edited", "1")
	must(t, os.Rename(d.path("edited"), d.path("debug_level")))
	eventually(t, "level 1", func() bool { return d.level.Level() == slog.LevelInfo })

	for _, wrong := range []string{"loud", "3", "-1", ""} {
		d.put("debug_level", wrong)
		d.awaitLog(`\"` + wrong + `\" is not a debug level`)
		if got := d.content("debug_level"); got != "1\n" || d.level.Level() != slog.LevelInfo {
			t.Errorf("after %q the file says %q and the level is %v", wrong, got, d.level.Level())
		}
	}
}

func TestSendReadsReplyFileIfPipeFails(t *testing.T) {
	d := newFake(t).start()
	// The first disconnect succeeds and the second fails.
	for _, expected := range []error{nil, ErrRemarksLost} {
		d.mu.Lock() // blocks the command until the pipe is removed
		result := make(chan error, 1)
		go func() {
			_, err := Send(d.dir, "disconnect 2", 5*time.Second)
			result <- err
		}()
		var pipes []string
		for len(pipes) == 0 && len(result) == 0 {
			time.Sleep(50 * time.Millisecond)
			pipes, _ = filepath.Glob(d.path("replies/*" + pipeSuffix))
		}
		time.Sleep(50 * time.Millisecond) // Send opens the pipe after it has created it.
		for _, pipe := range pipes {
			if err := os.Remove(pipe); err != nil {
				t.Error(err)
			}
		}
		d.mu.Unlock()
		if err := <-result; !errors.Is(err, expected) || err != nil && !strings.Contains(err.Error(), "no such session") {
			t.Errorf("Send returned %v, expected %v", err, expected)
		}
	}
}
