package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"rdmastor/internal/testkit/daemontest"
	wire "rdmastor/pdu/scsi"
)

func TestRAMDiskLivesAsLongAsItsObject(t *testing.T) {
	s := newSite(t).save().start("--ram-limit", "1M")
	s.addRAMDisk("kept")
	a := s.host("a")
	must(t, a.Do(transfer(wire.Write16, 0, 0, daemontest.Noise(1, mib))))
	a.fence(0, 0xa)
	expect(t, !strings.Contains(s.cli(tpgPath+"/luns delete 0", 0), "Warning"), "deleting a LUN drew a warning")

	s.addRAMDisk("second")
	wantSense(t, s.host("b").write(1, 2), wire.DataProtect) // The first disk still counts against --ram-limit.
	s.run("restart", 0)
	wantSense(t, s.host("b").write(1, 2), wire.DataProtect)
	s.cli(tpgPath+"/luns create /backstores/ramdisk/kept 0", 0)
	b := s.host("b")
	expect(t, b.holds(0, 1), "the RAM disk has lost its data")
	expect(t, isConflict(b.write(0, 2)), "the RAM disk has lost its reservation")

	s.cli(tpgPath+"/luns delete 0", 0)
	s.cli("/backstores/ramdisk delete kept", 0)
	must(t, s.host("b").write(1, 2))
}

func TestRAMDiskWithoutWWNKeepsDataAndIdentity(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""}).save().start()
	must(t, s.host("a").write(0, 1))
	identity := s.host("a").identity(0)
	s.host("a").fence(0, 0xa)
	s.cli(tpgPath+"/luns delete 0", 0)
	s.cli(tpgPath+"/luns create /backstores/ramdisk/r 0", 0)
	a := s.host("a")
	expect(t, a.holds(0, 1) && a.identity(0) == identity, "the RAM disk has changed")
	expect(t, isConflict(s.host("b").write(0, 2)), "the RAM disk has lost its reservation")
}

func TestUnmappedRAMDiskEndsOnlyWithItsObject(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""})
	const start, standingMistake = `{"storage_objects":[`, `{"storage_objects":[{"plugin":"pscsi","name":"tape"},`
	s.save(start, standingMistake).start()
	must(t, s.host("a").write(0, 1))
	s.pipe(tpgPath + "/luns delete 0\n")
	must(t, os.WriteFile(s.file(), []byte(strings.Replace(s.saved(), `"name": "r"`, `"name": "r"`+randomWWN(), 1)), 0o600))
	s.run("reload", 1, "cannot change while it has data")

	s.cli("/backstores/ramdisk delete r", 0, "is deleted, with its data")
	s.save(start, standingMistake).cli("restoreconfig clear_existing=true", 0)
	a := s.host("a")
	_, err := a.OpenDisk(0)
	must(t, err)
	expect(t, !a.holds(0, 1), "a new storage object has the data of a deleted one")
}

// simulateReboot drops the unsaved changes.
func (s *site) simulateReboot() {
	s.End(syscall.SIGTERM)
	must(s.t, os.RemoveAll(s.dir+"/data/running"))
	s.start()
}

func (s *site) expectSize(size int) {
	s.t.Helper()
	s.Eventually(fmt.Sprint("the store to have ", size, " bytes"), func() bool { return s.State("stores/f/size") == fmt.Sprint(size) })
}

func TestUnsavedResizeSurvivesReboot(t *testing.T) {
	path := t.TempDir() + "/f"
	s := newSite(t, fileObject(0, "f", path)).save().start()
	expect(t, !strings.Contains(s.cli("/backstores/fileio/f resize 4M", 0), "Warning"), "resize drew a warning")
	s.simulateReboot()
	s.expectSize(4 * mib)
	s.run("reload", 0, "keeps the 4194304 bytes")
	s.run("check --data-dir "+s.dir+"/data --config "+s.file(), 0, "4 MiB")
	s.cli("/backstores/fileio/f resize 2M", 1, "can only grow")
	s.expectSize(4 * mib)

	must(t, os.Truncate(path, 3*mib))
	s.simulateReboot()
	expect(t, strings.Contains(s.State("stores/f/error"), "but had 4194304"), "a truncated file is served")
	must(t, os.Truncate(path, mib)) // The length and the configured size now agree.
	s.simulateReboot()
	s.expectSize(mib)
}

func TestOlderConfigurationDoesNotShrinkSparseTail(t *testing.T) {
	path := t.TempDir() + "/f"
	s := newSite(t, fileObject(0, "f", path)).save().start()
	s.save(`"size":1048576`, `"size":4194304`).run("reload", 0)
	s.save().simulateReboot()
	s.expectSize(4 * mib)
	s.cli("/backstores/fileio delete f", 0)
	s.cli("/backstores/fileio create f "+path, 0, "with size 4194304")
}

// runOnDisks runs serve or check on DISK arguments. serve must not be able to start.
func (s *site) runOnDisks(command string, status int, disk string, texts ...string) {
	s.t.Helper()
	s.finish(exec.CommandContext(s.t.Context(), "timeout", "20", "iserd", command, disk,
		"--listen", "127.0.0.1:0", "--data-dir", s.dir+"/data", "--state-dir", s.dir+"/run"), status, texts...)
}

func (s *site) serveAndStop(disk string) {
	s.t.Helper()
	daemontest.Start(s.t, s.dir, exec.Command("iserd", disk)).End(syscall.SIGTERM)
}

func TestTruncatedDiskArgumentIsRefused(t *testing.T) {
	s := newSite(t)
	path := newFile(t, s.dir, "disk", make([]byte, 2*mib))
	s.serveAndStop(path)
	must(t, os.Truncate(path, mib))
	s.runOnDisks("serve", 1, path, "but had 2097152")
	must(t, os.Rename(newFile(t, s.dir, "other", make([]byte, mib)), path))
	s.serveAndStop(path)
}

var qcow2Header = append([]byte("QFI\xfb\x00\x00\x00\x03"), make([]byte, mib-8)...)

func TestImageFormatIsRefusedAsDiskArgument(t *testing.T) {
	s := newSite(t)
	image := newFile(t, s.dir, "image", qcow2Header)
	for _, command := range []string{"check", "serve"} {
		s.runOnDisks(command, 1, image, "is a qcow2 image", "raw:"+image, "qemu-storage-daemon")
		s.runOnDisks(command, 1, "ram:"+image, "is a qcow2 image", "ram:raw:"+image)
	}
	s.runOnDisks("check", 0, "ram:raw:"+image)
	s.serveAndStop("raw:" + image)

	written := newFile(t, s.dir, "written", make([]byte, mib))
	s.serveAndStop(written)
	must(t, os.WriteFile(written, qcow2Header, 0o600)) // as a host may
	s.serveAndStop(written)
	must(t, os.Rename(newFile(t, s.dir, "other", qcow2Header), written))
	s.runOnDisks("serve", 1, written, "is a qcow2 image")
}

func TestImageFormatIsRefusedByFileioCreate(t *testing.T) {
	configured := newFile(t, t.TempDir(), "configured", qcow2Header)
	s := newSite(t, fileObject(0, "f", configured)).save().start()
	s.awaitStore("f", "ready")
	s.awaitLog("qemu-img convert -O raw")
	s.cli("/backstores/fileio delete f", 0)
	s.cli("/backstores/fileio create again "+configured, 0)

	image := newFile(t, s.dir, "image", qcow2Header)
	s.cli("/backstores/fileio create image "+image, 1, "is a qcow2 image", "qemu-storage-daemon")
	s.cli(tpgPath+"/luns create "+image, 1, "is a qcow2 image")
	s.cli("/backstores/fileio create image raw:"+image, 0, "Created fileio image with size 1048576")
	s.cli(tpgPath+"/luns create raw:"+newFile(t, s.dir, "second", qcow2Header), 0, "Created LUN")
}

func TestCheckFailsIfDiskIsLeftOut(t *testing.T) {
	s := newSite(t, fileObject(0, "f", newFile(t, t.TempDir(), "f", make([]byte, mib))))
	const luns = `"tpgs":[{"luns":[{"index":0,"storage_object":"/backstores/fileio/f"}]}]},`
	for _, c := range []struct {
		from, to, expectedText string
		status                 int
	}{
		{"", "", "store f", 0},
		{`"dev":"`, `"dev":"/absent`, "error: storage_objects[0]: \"f\" is not served", 1},
		{"fileio", "pscsi", "error: storage_objects[0].plugin", 1},
		{`"size"`, `"attributes":{"pi_prot_type":1},"size"`, "error: storage_objects[0].attributes.pi_prot_type", 1},
		{`"size"`, `"readnly":true,"size"`, "error: storage_objects[0].readnly", 1},
		{`"index":0,"storage_object"`, `"index":20000,"storage_object"`, "error: targets[0].tpgs[0].luns[0].index", 1},
		{`"targets":[`, `"targets":[{"fabric":"vhost","wwn":"naa.5001405000000001",` + luns, "error: targets[0].fabric", 1},
		{`"targets":[`, `"targets":[{"fabric":"srpt","wwn":"ib.fe800000000000000000000000000001",` + luns, "warning: targets[0].fabric", 0},
	} {
		s.save(c.from, c.to)
		s.finish(exec.Command("iserd", "check", "--data-dir", s.dir+"/data", "--config", s.file()), c.status, c.expectedText)
	}
}
