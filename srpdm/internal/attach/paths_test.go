package attach

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/srpdm/internal/login"
)

func TestLossesAndRecoveriesAreLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		defer r.client.Close()
		logins, err := login.Read("lines", strings.NewReader(lines(1)))
		if err != nil {
			t.Fatal(err)
		}
		if err := r.kernel.AddTarget(r.Port, logins[0]); err != nil {
			t.Fatal(err)
		}
		dir := filepath.Join(string(r.kernel.Sysfs), "class/srp_remote_ports/port-0:1")
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go Given{Options: r.Options, Logins: logins}.followPaths(ctx)
		time.Sleep(time.Second)
		for _, step := range [][2]string{
			{"running", ""},
			{"blocked", "host0: lost the connection to 00000000000000ab; I/O waits"},
			{"fail-fast", "host0: the connection to 00000000000000ab is down; I/O now fails (see --fast-io-fail-tmo)"},
			{"running", "host0: recovered the connection to 00000000000000ab after 20s"},
			{"lost", "host0: the disks of 00000000000000ab have been removed"},
			{"", ""},
		} {
			if err := os.WriteFile(dir+"/state", []byte(step[0]), 0o644); err != nil {
				t.Fatal(err)
			}
			time.Sleep(10 * time.Second)
			if got := strings.TrimSpace(strings.TrimPrefix(r.take(&r.stderr), "srpdm:")); !strings.EqualFold(got, step[1]) {
				t.Errorf("%s: logged %q, want %q", step[0], got, step[1])
			}
		}
	})
}
