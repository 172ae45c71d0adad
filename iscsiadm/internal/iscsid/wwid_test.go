package iscsid

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/netlink"
)

const (
	oldSerial, newSerial byte = 1, 2
	// reloginCalls are the calls of a recovery up to the WWID query.
	reloginCalls = "hangup hold " + nextAttempt
)

func buildPage83(serial byte) []byte {
	return []byte{0, 0x83, 0, 12, 1, 3, 0, 8, 0x50, 0, 0, 0, 0, 0, 0, serial}
}

func (f *fake) getDeviceDirectory() string {
	return filepath.Join(string(f.root), fmt.Sprintf("class/iscsi_session/session%d/device/target0:0:0/0:0:0:1", testSID))
}

// writeDevice creates the device of LUN 1, or changes its page 83h as a rescan does.
func (f *fake) writeDevice(t *testing.T, serial byte) {
	t.Helper()
	directory := f.getDeviceDirectory()
	err := os.MkdirAll(directory, 0o700)
	for name, content := range map[string][]byte{"state": []byte("running\n"), "vpd_pg83": buildPage83(serial), "rescan": nil, "queue_depth": nil} {
		err = errors.Join(err, os.WriteFile(filepath.Join(directory, name), content, 0o600))
	}
	if err != nil {
		t.Fatal(err)
	}
}

// serveDisk sets the disk that the target has at LUN 1.
func (f *fake) serveDisk(serial byte) {
	f.with(func() { f.targetIDs = map[uint16]initiator.DeviceID{1: initiator.ParseDeviceID(buildPage83(serial))} })
}

func (f *fake) failConnection() {
	f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
	time.Sleep(5 * time.Second)
}

func runWithDevice(t *testing.T, name string, test func(*testing.T, *fake)) {
	t.Run(name, func(t *testing.T) {
		inBubble(t, func(t *testing.T, f *fake) {
			f.duringScan = func() { f.writeDevice(t, oldSerial) }
			f.serveDisk(oldSerial)
			f.mustLogin(t)
			test(t, f)
		})
	})
}

func TestReloginKeepsDevice(t *testing.T) {
	runWithDevice(t, "unchanged disk", func(t *testing.T, f *fake) {
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp start")
	})
	runWithDevice(t, "absent LUN", func(t *testing.T, f *fake) {
		f.with(func() { f.targetIDs = nil })
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp start")
	})
	runWithDevice(t, "failed query", func(t *testing.T, f *fake) {
		f.with(func() { f.queryErr = errors.New("refused") })
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp query:iser start")
	})
	runWithDevice(t, "device deleted and scanned again", func(t *testing.T, f *fake) {
		if err := os.Rename(f.getDeviceDirectory(), filepath.Join(t.TempDir(), "deleted")); err != nil {
			t.Fatal(err)
		}
		f.writeDevice(t, newSerial)
		f.serveDisk(newSerial)
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp start")
	})
}

func TestReloginRemovesReplacedDevice(t *testing.T) {
	runWithDevice(t, "before the connection starts", func(t *testing.T, f *fake) {
		f.serveDisk(newSerial)
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp remove:1 start")
	})
	runWithDevice(t, "after a rescan", func(t *testing.T, f *fake) {
		f.serveDisk(newSerial)
		f.writeDevice(t, newSerial)
		time.Sleep(time.Minute)
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp remove:1 start")
	})
	runWithDevice(t, "after a rescan and a restart", func(t *testing.T, f *fake) {
		f.exit()
		f.wait()
		f.serveDisk(newSerial)
		f.writeDevice(t, newSerial)
		f.live.TargetName, f.live.Host.Transport, f.live.Connection.State = testTarget, transportISER, "failed"
		f.live.Connection.PersistentAddress, f.live.Connection.PersistentPort = "192.0.2.1", 3260
		next := newDaemon(t.Context(), f, f.log)
		next.kernel, next.stateDirectory = f, f.stateDirectory
		f.daemon = next
		if err := f.adoptAll(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		f.expect(t, "hold "+nextAttempt+"query:tcp remove:1 start")
	})
	runWithDevice(t, "after a failed query", func(t *testing.T, f *fake) {
		f.with(func() { f.queryErr = errors.New("refused") })
		f.writeDevice(t, newSerial)
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp query:iser start remove:1")
	})
	runWithDevice(t, "after a failed removal", func(t *testing.T, f *fake) {
		f.serveDisk(newSerial)
		f.with(func() { f.removalErr = errors.New("busy") })
		f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
		time.Sleep(2500 * time.Millisecond)
		f.expect(t, reloginCalls+"query:tcp remove:1 hangup hold")
		f.with(func() { f.removalErr, f.targetIDs = nil, nil })
		time.Sleep(time.Minute)
		f.expect(t, nextAttempt+"query:tcp remove:1 start")
	})
}

func TestFlappingTargetIsStillQueried(t *testing.T) {
	runWithDevice(t, "failed starts", func(t *testing.T, f *fake) {
		f.with(func() { f.startErrors = slices.Repeat([]error{syscall.EINVAL}, maxWWIDQueries) })
		f.failConnection()
		time.Sleep(time.Minute)
		f.expect(t, strings.Repeat(reloginCalls+"query:tcp start ", maxWWIDQueries)+reloginCalls+"query:tcp start")
	})
	runWithDevice(t, "failed queries", func(t *testing.T, f *fake) {
		f.with(func() { f.queryErr, f.queryDropsConnection = errors.New("refused"), true })
		f.failConnection()
		time.Sleep(time.Minute)
		f.with(func() {
			if queryCount, startCount := countCalls(f.calls, "query:tcp"), countCalls(f.calls[slices.Index(f.calls, "hangup"):], "start"); queryCount != startCount {
				t.Errorf("got %d queries for %d starts, expected one for each", queryCount, startCount)
			}
			f.queryErr, f.queryDropsConnection = nil, false
		})
	})
}

func countCalls(calls []string, name string) int {
	return len(slices.DeleteFunc(slices.Clone(calls), func(call string) bool { return call != name }))
}

func TestRecoveryWithSingleSessionTarget(t *testing.T) {
	runWithDevice(t, "the connection fails before it starts", func(t *testing.T, f *fake) {
		f.with(func() { f.startErrors = slices.Repeat([]error{syscall.ENOTCONN}, maxWWIDQueries) })
		f.failConnection()
		time.Sleep(time.Minute)
		f.expect(t, strings.Repeat(reloginCalls+"query:tcp start ", maxWWIDQueries)+reloginCalls+"start")
	})
	runWithDevice(t, "the connection also fails without a query", func(t *testing.T, f *fake) {
		f.with(func() { f.startErrors = slices.Repeat([]error{syscall.ENOTCONN}, maxWWIDQueries+1) })
		f.failConnection()
		time.Sleep(time.Minute)
		f.expect(t, strings.Repeat(reloginCalls+"query:tcp start ", maxWWIDQueries)+reloginCalls+"start "+reloginCalls+"query:tcp start")
	})
	runWithDevice(t, "the query drops the connection", func(t *testing.T, f *fake) {
		f.with(func() { f.queryDropsConnection = true })
		f.failConnection()
		time.Sleep(time.Minute)
		f.expect(t, strings.Repeat(reloginCalls+"query:tcp start ", maxWWIDQueries)+reloginCalls+"start")
		f.with(func() { f.queryDropsConnection = false })
		f.failConnection()
		f.expect(t, reloginCalls+"query:tcp start")
	})
}

func TestReadWWIDFileRejectsInvalidContent(t *testing.T) {
	path := filepath.Join(t.TempDir(), "session1.json")
	for _, content := range []string{"", `{"version":1}`, `{"version":2,"devices":{"1":{"id":["naa.61"]}}}`} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if entries, err := readWWIDFile(path); len(entries) > 0 || err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%q: got %v, %v; expected an error that names the file", content, entries, err)
		}
	}
}
