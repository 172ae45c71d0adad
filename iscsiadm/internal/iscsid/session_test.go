package iscsid

import (
	"strings"
	"testing"
	"time"

	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
	"rdmastor/pdu/iscsi"
)

const (
	firstAttempt = "connect:192.0.2.1 create bind login "
	nextAttempt  = "connect:192.0.2.1 bind login "
)

func (f *fake) mustLogin(t *testing.T) {
	t.Helper()
	if sid, err := f.login(testSettings(), control.LoginOptions{}); sid != testSID || err != nil {
		t.Fatalf("login: session %d, %v", sid, err)
	}
	f.expect(t, firstAttempt+"start scan")
}

func TestFirstLogin(t *testing.T) {
	const outOfResources iscsi.LoginStatus = 0x0302
	for _, c := range []struct {
		answer iscsi.LoginStatus
		code   exit.Code
		calls  string
	}{
		{iscsi.LoginAuthenticationFailed, exit.NotAuthorized, "hangup hold stop destroy"},
		{0x0203, exit.LoginFatal, "hangup hold stop destroy"},
		{outOfResources, exit.OK, "hangup hold " + nextAttempt + "start scan"},
		{iscsi.LoginMovedTemporarily, exit.OK, "hangup hold connect:192.0.2.9 bind login start scan"},
	} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.answers = []iscsi.LoginStatus{c.answer}
			if _, err := f.login(testSettings(), control.LoginOptions{}); exit.CodeOf(err) != c.code {
				t.Errorf("after %v: %v, want status %d", c.answer, err, c.code)
			}
			f.expect(t, firstAttempt+c.calls)
			if want := [6]byte{0, 2, 0x3d, 1, 2, 3}; f.isids[0] != want {
				t.Errorf("ISID %x, want %x", f.isids[0], want)
			}
		})
	}
}

func TestUnreachableTarget(t *testing.T) {
	for retries, want := range map[int]time.Duration{0: 30 * time.Second, 4: 126 * time.Second} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.silent = true
			config, start := testSettings(), time.Now()
			config.loginRetries = retries
			_, err := f.login(config, control.LoginOptions{})
			if exit.CodeOf(err) != exit.ConnectTimeout || !strings.Contains(err.Error(), "a likely cause") || time.Since(start) != want {
				t.Errorf("%d retries: %v after %v, want a timeout with its cause after %v", retries, err, time.Since(start), want)
			}
		})
	}
}

func TestSecondLoginWaitsForTheFirst(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.answers = []iscsi.LoginStatus{0x0301}
		if _, err := f.login(testSettings(), control.LoginOptions{NoWait: true}); err != nil {
			t.Fatal(err)
		}
		if _, err := f.login(testSettings(), control.LoginOptions{}); exit.CodeOf(err) != exit.SessionExists {
			t.Errorf("got %v, want status 15", err)
		}
		f.expect(t, firstAttempt+"hangup hold "+nextAttempt+"start scan")
	})
}

func TestRecoveryReturnsToTheHomePortal(t *testing.T) {
	for moved, home := range map[iscsi.LoginStatus]string{iscsi.LoginMovedTemporarily: "192.0.2.1", iscsi.LoginMovedPermanently: "192.0.2.9"} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.mustLogin(t)
			f.with(func() { f.answers = []iscsi.LoginStatus{moved, iscsi.LoginAuthenticationFailed} })
			f.raise(netlink.Event{Kind: netlink.ConnectionFailed, Failure: 1020})
			time.Sleep(time.Minute)
			f.expect(t, "hangup hold "+nextAttempt+"hangup hold connect:192.0.2.9 bind login hangup hold connect:"+home+" bind login start")
		})
	}
}

func TestEvents(t *testing.T) {
	async := func(event iscsi.AsyncEvent, data string) netlink.Event {
		e := netlink.Event{Kind: netlink.ReceivedPDU, Data: []byte(data)}
		(&iscsi.AsyncMessage{Event: event}).Encode(&e.Header)
		return e
	}
	const recovery = "hangup hold " + nextAttempt + "start"
	for _, c := range []struct {
		event netlink.Event
		calls string
	}{
		{async(iscsi.AsyncLogout, ""), "logout " + recovery},
		{async(iscsi.AsyncNegotiate, ""), recovery},
		{async(iscsi.AsyncSCSI, "\x00\x12\x70\x00\x06\x00\x00\x00\x00\x0a\x00\x00\x00\x00\x3f\x0e\x00\x00\x00\x00"), "scan"},
		{async(iscsi.AsyncSCSI, "\x00"), ""},
		{netlink.Event{Kind: netlink.ConnectionFailed, Failure: netlink.HostRemoved}, "hangup stop destroy"},
	} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.mustLogin(t)
			f.raise(c.event)
			time.Sleep(time.Minute)
			f.expect(t, c.calls)
		})
	}
}

func TestOverflowFindsALostFailure(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.mustLogin(t)
		f.with(func() { f.live.Connection.State = "failed" })
		f.raise(netlink.Event{Kind: netlink.Overflow})
		f.expect(t, "hangup hold")
	})
}

func TestLogout(t *testing.T) {
	for name, c := range map[string]struct {
		silent, broken bool
		flush, took    time.Duration
		calls          string
	}{
		"healthy":     {calls: "unbind logout hangup stop destroy"},
		"slow flush":  {flush: time.Minute, took: time.Minute, calls: "unbind logout hangup stop destroy"},
		"target gone": {silent: true, took: 5 * time.Second, calls: "unbind hangup stop destroy"},
		"in recovery": {silent: true, broken: true, calls: "hangup hold connect:192.0.2.1 hangup stop destroy"},
	} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.mustLogin(t)
			f.with(func() { f.silent, f.flushTime = c.silent, c.flush })
			if c.broken {
				f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
				time.Sleep(10 * time.Second)
			}
			start := time.Now()
			if err := f.Logout(testSID); err != nil || time.Since(start) != c.took {
				t.Errorf("%s: %v after %v, want success after %v", name, err, time.Since(start), c.took)
			}
			f.expect(t, c.calls)
			if err := f.Logout(testSID); exit.CodeOf(err) != exit.SessionNotFound {
				t.Errorf("%s: a second logout gave %v", name, err)
			}
		})
	}
}

func TestAdoption(t *testing.T) {
	for _, c := range []struct {
		target, state string
		tpgt, burst   int
		calls         string
	}{
		{testTarget, "up", 1, 512, ""},
		{testTarget, "failed", 1, 512, "hold " + nextAttempt + "start"},
		{testTarget, "failed", -1, 512, "hold " + nextAttempt + "start"},
		{testTarget, "bound", 1, 512, "hold " + nextAttempt + "start"},
		{testTarget, "bound", 0, 0, "stop destroy"}, // as the kernel makes it
		{"", "up", 1, 512, "stop destroy"},
	} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.live = &sysfs.Session{
				ID: testSID, TargetName: c.target, TPGT: c.tpgt, MaxBurstLength: c.burst, Host: sysfs.Host{Transport: "iser"},
				Connection: sysfs.Connection{State: c.state, PersistentAddress: "192.0.2.1", PersistentPort: 3260},
			}
			if err := f.adoptAll(); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Minute)
			f.exit() // It must leave the session alone.
			f.expect(t, c.calls)
		})
	}
}

func TestLogoutDuringTheScanFailsTheLogin(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		f.flushTime = time.Second
		f.duringScan = func() { f.lookup(testSID).cancel(errLogout) }
		if _, err := f.login(testSettings(), control.LoginOptions{}); exit.CodeOf(err) != exit.Login {
			t.Errorf("got %v, want status 5", err)
		}
	})
}

func TestReopenMax(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fake) {
		config := testSettings()
		config.reopenMax = 2
		if _, err := f.login(config, control.LoginOptions{}); err != nil {
			t.Fatal(err)
		}
		f.expect(t, firstAttempt+"start scan")
		f.with(func() { f.silent = true })
		f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
		time.Sleep(time.Hour)
		f.expect(t, "hangup hold "+strings.Repeat("connect:192.0.2.1 hangup ", 3)+"stop destroy")
	})
}

func TestAdoptionKeepsTheNetworkCard(t *testing.T) {
	const mac = "02:00:00:00:00:01"
	for live, want := range map[sysfs.Host][2]string{
		{Netdev: "eth1"}:                          {"eth1", ""},
		{Netdev: "default", HWAddress: mac}:       {"", mac},
		{Netdev: "default", HWAddress: "default"}: {"recorded", ""},
	} {
		s := settings{netdev: "recorded"}
		s.keepLive(sysfs.Session{Host: live})
		if got := [2]string{s.netdev, s.hardwareAddress}; got != want {
			t.Errorf("%+v: bound to %q, want %q", live, got, want)
		}
	}
}
