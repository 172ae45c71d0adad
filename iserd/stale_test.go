package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// The CLI creates only ACLs whose names have a domain.
const staleHostName = "iqn.2026-01.test.lab:stale"

// logInAs logs in with a random ISID if isid is zero.
func (s served) logInAs(isid [6]byte) host {
	s.t.Helper()
	session, err := initiator.Dial(
		initiator.URL{Portal: initiator.Portal{Host: s.Addr.Addr().String(), Port: s.Addr.Port()}, Target: staleTargetName},
		initiator.Options{InitiatorName: staleHostName, ISID: isid, Timeout: patience})
	must(s.t, err)
	s.t.Cleanup(session.Close)
	return host{session, s.t}
}

// logInAsLinux logs in with the ISID that open-iscsi gives its first session.
func (s served) logInAsLinux() host { return s.logInAs([6]byte{0x00, 0x02, 0x3d, 5: 1}) }

// scanDevice sends the commands with which Linux creates a device.
func (h host) scanDevice(lun int) {
	for _, cdb := range daemontest.KernelScan {
		h.ask(lun, cdb)
	}
}

func (h host) expectBlocked(lun int) {
	h.t.Helper()
	err := h.write(lun, 9)
	if failed, ok := errors.AsType[*initiator.StatusError](err); !ok || failed.Sense.Code != wire.LUNNotSupported {
		h.t.Fatalf("a write to LUN %d returned %v, expected %v", lun, err, wire.LUNNotSupported)
	}
}

const (
	staleTargetName = "iqn.2026-01.test.lab:reuse"
	staleTPG        = "/iscsi/" + staleTargetName + "/tpg1"
	createTarget    = "/iscsi create " + staleTargetName + "\n" + staleTPG + "/acls create " + staleHostName + "\n"
)

// newSiteWithLUN serves a storage object named old as LUN 0. $DIR in its create line is the site's directory.
func newSiteWithLUN(t *testing.T, plugin, arguments string) *site {
	s := newSite(t).save().start()
	s.pipe(fmt.Sprintf("%s/backstores/%s create old %s\n%s/luns create /backstores/%[2]s/old\n",
		createTarget, plugin, strings.ReplaceAll(arguments, "$DIR", s.dir), staleTPG), "Created LUN 0->0")
	return s
}

// replaceLUN puts a new, empty file named new at LUN 0.
func (s *site) replaceLUN() {
	s.pipe(fmt.Sprintf("/backstores/fileio delete old\n/backstores/fileio create new %s/new 1M\n%s/luns create /backstores/fileio/new 0\n", s.dir, staleTPG),
		"Created LUN 0->0")
}

func TestStaleHostIsBlockedUntilItScans(t *testing.T) {
	for name, c := range map[string]struct {
		plugin, arguments string
		change            func(*site)
	}{
		"LUN reused": {"fileio", "$DIR/old 1M", (*site).replaceLUN},
		"LUN reused before a restart": {"fileio", "$DIR/old 1M", func(s *site) {
			s.replaceLUN()
			s.run("restart", 0)
		}},
		"LUN reused after a crash": {"fileio", "$DIR/old 1M", func(s *site) {
			s.End(syscall.SIGKILL)
			s.start().replaceLUN()
		}},
		"target created again": {"fileio", "$DIR/old 1M", func(s *site) {
			s.pipe("/iscsi delete " + staleTargetName + "\n" + createTarget)
			s.replaceLUN()
		}},
		"file replaced under its WWID": {"fileio", "$DIR/old 1M", func(s *site) {
			s.End(syscall.SIGTERM)
			must(s.t, os.Rename(newFile(s.t, s.dir, "new", make([]byte, mib)), s.dir+"/old"))
			s.start()
		}},
		"RAM disk emptied": {"ramdisk", "1M", func(s *site) {
			s.End(syscall.SIGTERM)
			s.start()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSiteWithLUN(t, c.plugin, c.arguments)
			linux, program := s.logInAsLinux(), s.logInAs([6]byte{})
			linux.scanDevice(0)
			must(t, linux.write(0, 1))
			must(t, program.write(0, 1))
			program.Close()
			c.change(s)

			linux = s.logInAsLinux()
			_, err := linux.OpenDisk(0) // as a rescan does, this reads the capacity and the VPD pages
			must(t, err)
			linux.expectBlocked(0)
			s.awaitLog("a host still has another disk")
			s.Eventually("status to show the host", func() bool { return strings.Contains(s.run("status", 0), "\t"+staleHostName+"\t0\t") })
			expect(t, s.Metric("blocked_luns") == 1, "the metric blocked_luns is not 1")
			status := s.run("status --json", 0)
			for _, key := range []string{`"blocked": [`, `"lun": 0`, `"store": "`, `"known_wwid": "36001405`} {
				expect(t, strings.Contains(status, key), "status --json lacks "+key)
			}
			s.logInAs([6]byte{}).expectBlocked(0)

			fresh := s.logInAs([6]byte{})
			disk, err := fresh.OpenDisk(0)
			must(t, err)
			data := make([]byte, 4096)
			must(t, disk.Do(transfer(wire.Read16, 0, 0, data)))
			expect(t, strings.Trim(string(data), "\x00") == "", "a stale host has written to the new disk")
			linux.expectBlocked(0)
			linux.scanDevice(0)
			must(t, linux.write(0, 2))
		})
	}
}

func TestSameBackingIsNotBlocked(t *testing.T) {
	for _, plugin := range []string{"fileio", "block", "ramdisk"} {
		t.Run(plugin, func(t *testing.T) {
			arguments := map[string]string{"fileio": "$DIR/old 1M", "ramdisk": "1M"}[plugin]
			if plugin == "block" {
				medium, err := os.OpenFile(newFile(t, t.TempDir(), "medium", make([]byte, mib)), os.O_RDWR, 0)
				must(t, err)
				defer medium.Close()
				arguments = storetest.NewLoop(t, medium, 512, 0).Name()
			}
			s := newSiteWithLUN(t, plugin, arguments)
			must(t, s.logInAsLinux().write(0, 1))
			if plugin == "ramdisk" {
				s.cli(staleTPG+"/luns delete 0", 0)
			} else { // The new object has a new WWID.
				s.pipe(fmt.Sprintf("/backstores/%s delete old\n/backstores/%[1]s create old %s\n", plugin, strings.ReplaceAll(arguments, "$DIR", s.dir)))
			}
			s.cli(staleTPG+"/luns create /backstores/"+plugin+"/old 0", 0)
			expect(t, s.logInAsLinux().holds(0, 1), "the data differs")
			s.run("restart", 0)
			expect(t, s.logInAsLinux().holds(0, 1), "the data differs after a restart")
		})
	}
}

func TestReadOnlyRAMImageIsNotBlockedAfterStop(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	image := newFile(t, directory, "image", daemontest.Noise(1, 4096))
	start := func() served {
		return served{daemontest.Start(t, directory, exec.Command("iserd", "--read-only", "--name", staleTargetName, "ram:"+image)), t}
	}
	for range 2 {
		s := start()
		expect(t, s.logInAsLinux().holds(0, 1), "the data differs")
		s.End(syscall.SIGTERM)
	}
}

func TestUnblockAdmitsHostsOfOneStore(t *testing.T) {
	s := newSiteWithLUN(t, "fileio", "$DIR/old 1M")
	s.pipe("/backstores/ramdisk create other 1M\n" + staleTPG + "/luns create /backstores/ramdisk/other 1\n")
	secondISID := [6]byte{0x00, 0x02, 0x3d, 5: 2}
	for _, h := range []host{s.logInAsLinux(), s.logInAs(secondISID)} {
		must(t, errors.Join(h.write(0, 1), h.write(1, 1)))
	}
	s.End(syscall.SIGTERM)
	s.start().replaceLUN()
	loggedIn := s.logInAsLinux()
	loggedIn.expectBlocked(0)

	s.run("unblock absent", 1, `no store named "absent"`)
	s.run("unblock new", 0)
	must(t, loggedIn.write(0, 2))
	loggedIn.expectBlocked(1)
	s.End(syscall.SIGKILL)
	must(t, s.start().logInAs(secondISID).write(0, 3))
}

func TestLogoutDeletesRecords(t *testing.T) {
	s := newSiteWithLUN(t, "fileio", "$DIR/old 1M")
	program := s.logInAs([6]byte{})
	must(t, program.write(0, 1))
	must(t, program.Logout())
	s.replaceLUN()
	must(t, s.logInAs([6]byte{}).write(0, 2))
}

func TestLUNsCreateSkipsNumbersOfLoggedInHosts(t *testing.T) {
	s := newSiteWithLUN(t, "fileio", "$DIR/old 1M")
	linux := s.logInAsLinux()
	must(t, linux.write(0, 1))
	s.pipe("/backstores/ramdisk create a 1M\n/backstores/ramdisk create b 1M\n/backstores/ramdisk create c 1M\n")
	s.cli(staleTPG+"/luns delete 0", 0)
	s.cli(staleTPG+"/luns create /backstores/fileio/old", 0, "Created LUN 0.")
	s.cli("/backstores/fileio delete old", 0)
	s.cli(staleTPG+"/luns create /backstores/ramdisk/a", 0, "Created LUN 1.", "Created LUN 1->1 mapping")
	s.cli(staleTPG+"/acls/"+staleHostName+" create 7 /backstores/ramdisk/b", 0, "Created LUN 2.")
	must(t, linux.Logout())
	s.Eventually("the session to end", func() bool { return s.Metric("sessions") == 0 })
	s.cli(staleTPG+"/luns create /backstores/ramdisk/c", 0, "Created LUN 0.")
}
