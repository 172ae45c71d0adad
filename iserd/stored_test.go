package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/machine"
)

// The fixtures were written in /srv, by a daemon that saw their boot_id.
const startInFixtureNamespace = `mount --bind "$0" /srv && mount --bind /srv/boot_id /proc/sys/kernel/random/boot_id && exec iserd --config /srv/config.json "$@"`

// Each release was killed with a deleted first target, a reservation without APTPL on a file and on a RAM disk,
// and two unsaved changes: a second ACL, and a resize of the file from 1 to 2 MiB.
func TestDataDirectoryOfEachReleaseOpens(t *testing.T) {
	if out, err := exec.Command("unshare", "--mount", "mount", "--bind", "/srv", "/srv").CombinedOutput(); err != nil {
		machine.Lacks(t, "needs root, for a mount namespace: %v: %s", err, out)
	}
	releases, _ := filepath.Glob("testdata/stored/*")
	expect(t, len(releases) > 0, "testdata/stored is empty")
	for _, release := range releases {
		t.Run(filepath.Base(release), func(t *testing.T) {
			directory := t.TempDir()
			must(t, os.CopyFS(directory, os.DirFS(release)))
			newFile(t, directory, "file.img", make([]byte, 2*mib))
			var s served
			start := func() {
				s = served{daemontest.Start(t, directory, exec.Command("unshare", "--mount", "sh", "-c", startInFixtureNamespace, directory)), t}
			}
			logIn := func(name string) host {
				url, err := initiator.ParseURL(fmt.Sprintf("iscsi://%v/iqn.2026-01.test.lab:disks/0", s.Addr))
				must(t, err)
				session, err := initiator.Dial(url, initiator.Options{InitiatorName: "iqn.2026-01.test.lab:" + name, ISID: [6]byte{0x80, 5: 1}, Timeout: patience})
				must(t, err)
				t.Cleanup(session.Close)
				return host{session, t}
			}

			start()
			holder, unsaved := logIn("a"), logIn("unsaved")
			const relativePortDesignator = "5194000400000002"
			expect(t, strings.Contains(holder.identity(0), relativePortDesignator), "the relative port ID is not 2")
			expect(t, holder.isToldOfLoss(1), "the RAM disk's loss was not reported")
			for lun := range 2 {
				must(t, holder.write(lun, 1))
				expect(t, isConflict(unsaved.write(lun, 2)), "a reservation was lost")
			}

			s.End(syscall.SIGKILL)
			must(t, os.RemoveAll(directory+"/data/served"))
			must(t, os.CopyFS(directory+"/data/served", os.DirFS(release+"/data/served")))
			newFile(t, directory, "boot_id", []byte("another-boot\n"))
			start()
			expect(t, s.State("stores/file/size") == fmt.Sprint(2*mib), "the disk has shrunk at a reboot")
		})
	}
}
