package statetree

import (
	"context"
	"path/filepath"
	"strings"
	"testing"
)

func FuzzControlLine(f *testing.F) {
	for _, seed := range []string{"reload", "\ufeffTrace ON token=a-1\r", "disconnect 7", "disconnect -1 token=../x", "token=a", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		words, token, err := parseCommand(line)
		if err != nil {
			return
		}
		if token != "" && (filepath.Base(token) != token || token[0] == '.') {
			t.Errorf("the reply would go to %q", token)
		}
		calls := 0
		tree := Tree{options: Options{
			Reload:            func(context.Context, bool) ([]Remark, error) { calls++; return nil, nil },
			Restart:           func(context.Context, string) ([]Remark, error) { calls++; return nil, nil },
			ClearReservations: func(context.Context, string) error { calls++; return nil },
			Trace:             func(context.Context, bool) error { calls++; return nil },
			Disconnect:        func(context.Context, uint64) error { calls++; return nil },
		}}
		if _, err := tree.execute(t.Context(), words, token); (err == nil) != (calls == 1) || calls > 1 {
			t.Errorf("%d calls, and the error %v", calls, err)
		}
	})
}

// FuzzStateFiles holds that what status reads of a file is safe to print, and is
// what the daemon would write for it.
func FuzzStateFiles(f *testing.F) {
	f.Add(formatCounts(Counts{Commands: 7}) + "later 1\n")
	f.Add("2026-01-02T03:04:05Z\t192.0.2.1:1\tlogin\t2\tcause\x1b[2J")
	f.Add(Channel{Number: 1, Peer: "[::1]:1", Credits: 128}.columns())
	f.Fuzz(func(t *testing.T, text string) {
		if counts, err := parseCounts(text); err == nil {
			if again, err := parseCounts(formatCounts(counts)); err != nil || again != counts {
				t.Errorf("%+v is read back as %+v, %v", counts, again, err)
			}
		}
		if r, err := parseReport(text); err == nil && strings.ContainsAny(r.Peer+r.Stage+r.Cause, "\n\r\x1b") {
			t.Errorf("the report is %#v", r)
		}
		if channel, err := parseChannel(text); err == nil {
			if again, err := parseChannel(channel.columns()); err != nil || again != channel {
				t.Errorf("%#v is read back as %#v, %v", channel, again, err)
			}
		}
	})
}
