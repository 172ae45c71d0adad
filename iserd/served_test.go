package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// A served is a daemon on real files and devices.
type served struct {
	*daemontest.Process
	t *testing.T
}

func serveDisks(t *testing.T, args ...string) served {
	if !slices.Contains(args, "--config") {
		args = append(args, "--name", targetName)
	}
	return served{daemontest.Start(t, t.TempDir(), exec.Command("iserd", args...)), t}
}

func (s served) dial(iser bool, depth int) *initiator.Session {
	s.t.Helper()
	session, err := initiator.Dial(
		initiator.URL{ISER: iser, Portal: initiator.Portal{Host: s.Addr.Addr().String(), Port: s.Addr.Port()}, Target: targetName},
		initiator.Options{InitiatorName: hostName, Depth: depth, RDMA: rdma.IWARP, Timeout: 4 * patience})
	must(s.t, err)
	s.t.Cleanup(session.Close)
	return session
}

// reload must succeed if complaint is empty, and otherwise fail with it.
func (s served) reload(complaint string) {
	s.t.Helper()
	out, err := exec.Command("iserd", "reload", "--state-dir", s.StateDir).CombinedOutput()
	if (err == nil) != (complaint == "") || !strings.Contains(string(out), complaint) {
		s.t.Fatalf("reload: %v, %s; want %q", err, out, complaint)
	}
}

func (s served) awaitStore(name, state string) {
	s.t.Helper()
	s.Eventually(name+" to be "+state, func() bool { return s.State("stores/"+name+"/state") == state })
}

func (s served) awaitLog(text string) {
	s.t.Helper()
	s.Eventually("the log to say "+text, func() bool { return strings.Contains(s.Log(), text) })
}

func transfer(opcode wire.Opcode, lun, offset int, data []byte) *initiator.Command {
	return &initiator.Command{LUN: uint16(lun), CDB: daemontest.BlockCDB(opcode, offset, len(data)), Data: data, Write: opcode == wire.Write16}
}

func flush() *initiator.Command { return transfer(wire.SynchronizeCache16, 0, 0, nil) }

func wantSense(t *testing.T, err error, key wire.SenseKey) {
	t.Helper()
	if failed, ok := errors.AsType[*initiator.StatusError](err); !ok || failed.Sense.Key != key {
		t.Fatalf("got %v, want %v", err, key)
	}
}

// ownDir gives files in a test's filesystem WWIDs of their own. Those derive from
// the path, in which the mount has no name.
func ownDir(t *testing.T, filesystem *storetest.Filesystem) string {
	dir, err := os.MkdirTemp(filesystem.Dir, "")
	must(t, err)
	return dir
}

func newFile(t *testing.T, dir, name string, content []byte) string {
	path := filepath.Join(dir, name)
	must(t, os.WriteFile(path, content, 0o600))
	return path
}

// configFor serves fileio objects of 1 MiB, named f0, f1 and so on, to anyone.
func configFor(t *testing.T, paths ...string) string {
	var stores, luns []string
	for i, path := range paths {
		stores = append(stores, fmt.Sprintf(`{"plugin": "fileio", "name": "f%d", "dev": %q, "size": 1048576}`, i, path))
		luns = append(luns, fmt.Sprintf(`{"index": %d, "storage_object": "/backstores/fileio/f%[1]d"}`, i))
	}
	return newFile(t, t.TempDir(), "config.json", fmt.Appendf(nil, `{"storage_objects": [%s], "targets": [{"fabric": "iscsi", "wwn": %q,
		"tpgs": [{"attributes": {"authentication": 0, "generate_node_acls": 1, "demo_mode_write_protect": 0}, "luns": [%s]}]}]}`,
		strings.Join(stores, ","), targetName, strings.Join(luns, ",")))
}
