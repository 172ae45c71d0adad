package iscsid

import (
	"testing"
	"time"

	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
)

// withoutStateFile is a session as Linux 5.6 shows it, whether its connection works or not.
func withoutStateFile() *sysfs.Session {
	return &sysfs.Session{
		ID: testSID, TargetName: testTarget, State: "LOGGED_IN", MaxBurstLength: 512, Host: sysfs.Host{Transport: "iser"},
		Connection: sysfs.Connection{PersistentAddress: "192.0.2.1", PersistentPort: 3260},
	}
}

func TestAdoptionWithoutAStateFile(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.live = withoutStateFile()
		if err := f.adoptAll(); err != nil {
			t.Fatal(err)
		}
		// A logout that started the daemon must still flush the disks.
		if err := f.Logout(testSID); err != nil {
			t.Error(err)
		}
		f.expect(t, "hold "+nextAttempt+"start unbind logout hangup stop destroy")
	})
}

func TestAdoptionWithoutAStateFileOrATarget(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.live, f.silent = withoutStateFile(), true
		start := time.Now()
		if err := f.adoptAll(); err != nil || time.Since(start) != maxSilence {
			t.Errorf("%v after %v", err, time.Since(start))
		}
		time.Sleep(time.Minute)
		f.with(func() { f.silent = false })
		time.Sleep(time.Minute)
		if state, err := f.State(testSID); err != nil || state.Connection != loggedIn || len(f.isids) != 1 {
			t.Errorf("%+v after %d logins, %v", state, len(f.isids), err)
		}
	})
}

func TestAdoptionOfADownConnection(t *testing.T) {
	for targetState, calls := range map[string]string{"": "hold " + nextAttempt + "start", "SCANNED": "stop destroy"} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.live, f.targetState = withoutStateFile(), targetState
			f.live.Connection.State = "down"
			if err := f.adoptAll(); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Minute)
			f.expect(t, calls)
		})
	}
}

func TestOverflowWithoutAStateFile(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.mustLogin(t)
		f.with(func() { f.live = withoutStateFile() })
		f.raise(netlink.Event{Kind: netlink.Overflow})
		time.Sleep(time.Minute)
		f.expect(t, "hangup hold "+nextAttempt+"start scan")
	})
}

func TestOnlyTCPLingers(t *testing.T) {
	for _, c := range []struct {
		transport      string
		lingers, renew bool
	}{{"tcp", true, true}, {"tcp", false, false}, {"iser", true, false}} {
		d := daemon{machine: &fake{lingers: c.lingers}}
		reason := d.reasonToRenew(sysfs.Session{Host: sysfs.Host{Transport: c.transport}, Connection: sysfs.Connection{State: "up"}})
		if (reason != "") != c.renew {
			t.Errorf("%+v: %q", c, reason)
		}
	}
	for release, want := range map[string]bool{
		"4.18.0-553.el8_10.x86_64": false, "5.4.0-216-generic": false, "5.13.19": false, "5.14.0-70.el9": true, "6.1.0": true, "": false,
	} {
		if isAtLeast(release, 5, 14) != want {
			t.Errorf("%q: want %v", release, want)
		}
	}
}

func TestZeroTimeoutsAreTheBuiltInOnes(t *testing.T) {
	record := db.New(db.Node)
	for _, key := range []string{"login_timeout", "logout_timeout"} {
		if err := record.Set("node.conn[0].timeo."+key, "0"); err != nil {
			t.Fatal(err)
		}
	}
	if s, _ := nodeSettings(record); s.loginTimeout != 30*time.Second || s.logoutTimeout != 15*time.Second {
		t.Errorf("login %v, logout %v", s.loginTimeout, s.logoutTimeout)
	}
}
