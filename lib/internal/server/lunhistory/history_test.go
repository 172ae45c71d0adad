package lunhistory

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/store"
)

var (
	oldDisk = Disk{"old", store.NewUniqueBackingID("1")}
	newDisk = Disk{"new", store.NewUniqueBackingID("2")}
)

func logIn(h *History, isKernel bool, ports string, disk Disk) (*Session, *Binding) {
	s := h.BeginSession(Nexus{Initiator{"host", "target", isKernel}, ports}, Route{"tpg", "host"}, func(Refusal) {})
	return s, mapDisk(s, disk)
}

func mapDisk(s *Session, disk Disk) *Binding {
	return s.BindLUNs([]Mapping{{Store: disk.WWID, Disk: disk}})[0]
}

// attach logs in, discovers LUN 0 and accesses it.
func attach(t *testing.T, h *History, isKernel bool, ports string, disk Disk) *Session {
	t.Helper()
	s, b := logIn(h, isKernel, ports, disk)
	if isKernel {
		b.RecordKernelScan()
	} else {
		b.RecordCapacityRead()
	}
	expectAccess(t, b, true)
	return s
}

func expectAccess(t *testing.T, b *Binding, expected bool) {
	t.Helper()
	if actual := b.AdmitAccess(); actual != expected {
		t.Fatalf("AdmitAccess returned %v, expected %v", actual, expected)
	}
}

// expectReconnect logs in, accesses LUN 0 without discovering it, and disconnects.
func expectReconnect(t *testing.T, h *History, isKernel bool, ports string, disk Disk, expected bool) {
	t.Helper()
	s, b := logIn(h, isKernel, ports, disk)
	defer s.End()
	expectAccess(t, b, expected)
}

func loadHistory(t *testing.T, path string) *History {
	h := New()
	h.Load(path, nil, func(err error) { t.Error(err) })
	return h
}

func TestHasSameContents(t *testing.T) {
	for _, c := range []struct {
		name     string
		a, b     Disk
		expected bool
	}{
		{"same backing with a new WWID", Disk{"1", store.BackingID{Exact: "e"}}, Disk{"2", store.BackingID{Exact: "e"}}, true},
		{"same WWID with a new backing", Disk{"1", store.BackingID{Stable: "a"}}, Disk{"1", store.BackingID{Stable: "b"}}, false},
		{"new device number after a reboot", Disk{"1", store.BackingID{Stable: "a", Exact: "x"}}, Disk{"1", store.BackingID{Stable: "a", Exact: "y"}}, true},
		{"snapshot with a new WWID", Disk{"1", store.BackingID{Stable: "a", Exact: "x"}}, Disk{"2", store.BackingID{Stable: "a", Exact: "y"}}, false},
		{"same WWID without backing IDs", Disk{WWID: "1"}, Disk{WWID: "1"}, true},
		{"new WWID without backing IDs", Disk{WWID: "1"}, Disk{WWID: "2"}, false},
	} {
		if actual := c.a.hasSameContents(c.b); actual != c.expected {
			t.Errorf("%s: hasSameContents returned %v", c.name, actual)
		}
	}
}

func TestScanOfOnePathLeavesOtherPathBlocked(t *testing.T) {
	h := New()
	first, second := attach(t, h, true, "1", oldDisk), attach(t, h, true, "2", oldDisk)
	scanned := mapDisk(first, newDisk)
	scanned.RecordKernelScan()
	expectAccess(t, scanned, true)
	expectAccess(t, mapDisk(second, newDisk), false)
	second.End()
	expectReconnect(t, h, true, "2", newDisk, false)
}

func TestKernelSessionIsRecordedAtLogin(t *testing.T) {
	h := New()
	s, _ := logIn(h, true, "1", oldDisk)
	s.End()
	expectReconnect(t, h, true, "1", newDisk, false)
}

func TestRestoredDiskIsAdmittedAgain(t *testing.T) {
	s := attach(t, New(), true, "1", oldDisk)
	expectAccess(t, mapDisk(s, newDisk), false)
	expectAccess(t, mapDisk(s, oldDisk), true)
	if refusals := s.ListRefusals(); len(refusals) != 0 {
		t.Errorf("refusals remain: %v", refusals)
	}
}

func TestNewISIDInheritsLatestAccess(t *testing.T) {
	h := New()
	attach(t, h, false, "killed", oldDisk).End()
	attach(t, h, false, "fresh", newDisk).End()
	expectReconnect(t, h, false, "reconnected", newDisk, true)
	expectReconnect(t, h, false, "reconnected again", oldDisk, false)
}

func TestStaleProgramIsNotHiddenByFreshProgramOfSameName(t *testing.T) {
	h := New()
	stale := attach(t, h, false, "stale", oldDisk)
	mapDisk(stale, newDisk)
	attach(t, h, false, "fresh", newDisk)
	stale.End()
	expectReconnect(t, h, false, "reconnected", newDisk, false)
}

func TestExitedStaleProgramDoesNotBlockItsSuccessor(t *testing.T) {
	h := New()
	stale := attach(t, h, false, "killed", oldDisk)
	expectAccess(t, mapDisk(stale, newDisk), false)
	stale.End()
	attach(t, h, false, "fresh", newDisk).End()
	expectReconnect(t, h, false, "reconnected", newDisk, true)
}

func TestStaleProgramThatNeverReconnectsExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := New()
		stale := attach(t, h, false, "killed", oldDisk)
		mapDisk(stale, newDisk)
		attach(t, h, false, "fresh", newDisk).End()
		stale.End()
		time.Sleep(2 * reconnectTimeout)
		expectReconnect(t, h, false, "reconnected", newDisk, true)
	})
}

func TestScannedNexusRequiresScanAfterReconnect(t *testing.T) {
	h := New()
	s, b := logIn(h, false, "offload", oldDisk)
	b.RecordKernelScan()
	s.End()
	_, b = logIn(h, false, "offload", newDisk)
	b.RecordCapacityRead()
	expectAccess(t, b, false)
}

func TestStaleKernelSessionDoesNotBlockProgramOfSameName(t *testing.T) {
	h := New()
	expectAccess(t, mapDisk(attach(t, h, true, "kernel", oldDisk), newDisk), false)
	attach(t, h, false, "fresh", newDisk).End()
	expectReconnect(t, h, false, "reconnected", newDisk, true)
}

func TestCapacityReadDoesNotUnblockUsedSession(t *testing.T) {
	b := mapDisk(attach(t, New(), false, "1", oldDisk), newDisk)
	b.RecordCapacityRead()
	expectAccess(t, b, false)
}

func TestUnblockCoversOnlyMatchingRecords(t *testing.T) {
	for _, mapsToDisk := range []bool{false, true} {
		h := New()
		attach(t, h, true, "1", oldDisk).End()
		h.Unblock(newDisk, func(route Route, lun uint16) bool { return mapsToDisk && route == Route{"tpg", "host"} && lun == 0 })
		expectReconnect(t, h, true, "1", newDisk, mapsToDisk)
	}
}

func TestListRetiredLUNs(t *testing.T) {
	h := New()
	s := attach(t, h, false, "1", oldDisk)
	s.BindLUNs([]Mapping{{LUN: 1, Disk: newDisk}})
	s.BindLUNs(nil) // LUN 1 was never used.
	if actual, expected := h.ListRetiredLUNs(), []RetiredLUN{{"tpg", 0, "old"}}; !slices.Equal(actual, expected) {
		t.Errorf("retired LUNs are %v, expected %v", actual, expected)
	}
	s.End()
	if actual := h.ListRetiredLUNs(); len(actual) != 0 {
		t.Errorf("retired LUNs without a session: %v", actual)
	}
}

func TestEvictionKeepsLoggedInAndRecentRecords(t *testing.T) {
	h := New()
	attach(t, h, true, "evicted", oldDisk).End()
	loggedIn, recent := attach(t, h, true, "logged in", oldDisk), attach(t, h, true, "recent", oldDisk)
	for i := range MaxRecords + evictionBatch {
		if i == MaxRecords/2 {
			recent.End()
		}
		s := h.BeginSession(Nexus{Initiator: Initiator{Name: fmt.Sprint(i)}}, Route{}, nil)
		mapDisk(s, oldDisk).AdmitAccess()
		s.End()
	}
	if count := len(h.ListRecords()); count < MaxRecords || count >= MaxRecords+evictionBatch {
		t.Errorf("%d records remain, with MaxRecords %d", count, MaxRecords)
	}
	for ports, expected := range map[string]bool{"evicted": false, loggedIn.nexus.Ports: true, recent.nexus.Ports: true} {
		if isKept := h.byNexus[Nexus{loggedIn.nexus.Initiator, ports}] != nil; isKept != expected {
			t.Errorf("record %q: kept is %v, expected %v", ports, isKept, expected)
		}
	}
}

// waitUntilWritten is needed where a loaded machine could exceed flushTimeout.
func waitUntilWritten(h *History) {
	for isWriting := true; isWriting; {
		h.mu.Lock()
		isWriting = h.isWriting
		h.unlockAndFlush()
	}
}

func TestJournalIsCompactedAndReloaded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "hosts", "journal")
	h := loadHistory(t, path)
	attach(t, h, true, "kept", oldDisk).End()
	for i := range compactionSlack {
		s := attach(t, h, false, fmt.Sprint(i), oldDisk)
		s.DeleteRecords()
		s.End()
	}
	waitUntilWritten(h)
	text, err := os.ReadFile(path)
	if lineCount := strings.Count(string(text), "\n"); err != nil || lineCount > compactionSlack+16 {
		t.Fatalf("the journal has %d lines: %v", lineCount, err)
	}
	if err := os.WriteFile(path, append(text, `{"initiator":"trunc`...), 0o600); err != nil {
		t.Fatal(err)
	}
	h = loadHistory(t, path)
	defer waitUntilWritten(h)
	expectReconnect(t, h, true, "kept", newDisk, false)
	expectReconnect(t, h, false, "logged out", newDisk, true)
}

func TestDeletedJournalIsRewritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	h := loadHistory(t, path)
	attach(t, h, true, "1", oldDisk)
	waitUntilWritten(h)
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	attach(t, h, true, "2", oldDisk)
	waitUntilWritten(h)
	if count := len(loadHistory(t, path).ListRecords()); count != 2 {
		t.Errorf("the journal has %d records, expected 2", count)
	}
}

func TestLoadReportsUnreadableJournal(t *testing.T) {
	const entry = `{"initiator":"host","target":"target","kernel":true,"ports":"1","tpg":"tpg","acl":"host","lun":0,` +
		`"disk":{"wwid":"old","stable_id":"1","exact_id":"1"},"sequence":1}` + "\n"
	for _, c := range []struct {
		text, expectedError string
		isAdmitted          bool
	}{
		{"{\"version\":1}\n\x00\x00\n" + entry, "line 2", false},
		{"{\"version\":2}\n" + entry, "its version is 2", true},
	} {
		path := filepath.Join(t.TempDir(), "journal")
		if err := os.WriteFile(path, []byte(c.text), 0o600); err != nil {
			t.Fatal(err)
		}
		var reported error
		h := New()
		h.Load(path, nil, func(err error) { reported = err })
		if reported == nil || !strings.Contains(reported.Error(), c.expectedError) {
			t.Errorf("Load reported %v, expected %q", reported, c.expectedError)
		}
		expectReconnect(t, h, true, "1", newDisk, c.isAdmitted)
		waitUntilWritten(h)
		if text, _ := os.ReadFile(path); c.isAdmitted && string(text) != c.text {
			t.Errorf("a journal of a later version was replaced by %q", text)
		}
	}
}
