package main

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/machine"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

func TestNoMistakeInAReloadLosesARAMDisk(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""}).save().start()
	a := s.host("a")
	must(t, a.write(0, 1))
	for _, mistake := range [][3]string{
		{`"name":"r"`, `"name":"r","comment":"x"`, "storage_objects[0].comment"},
		{`"name":"r"`, `"name":"r","attributes":{"pi_prot_type":1}`, "pi_prot_type"},
		{`"name":"r"`, `"name":"r","wwn":"1"`, "its wwn or model cannot change"},
		{`ramdisk`, `ramdsk`, "ramdsk"},
		{`"size":1048576`, `"size":"1M"`, "storage_objects[0].size"},
		{`"targets"`, `"tragets"`, "tragets"},
		{`"iscsi"`, `"icsci"`, "icsci"},
		{`"tpgs"`, `"tpg"`, "targets[0].tpg:"},
		{`"mapped_luns"`, `"maped_luns"`, "maped_luns"},
	} {
		s.save(mistake[0], mistake[1]).run("reload", 1, "nothing was changed", mistake[2])
		expect(t, a.holds(0, 1), mistake[1]+" has lost the data")
	}

	s.objects = append(s.objects, fileObject(1, "r", t.TempDir()+"/disk"))
	s.save().run("reload", 0)
	expect(t, a.holds(0, 1), "an object of the same name has emptied the RAM disk")
}

func TestAReloadTellsItsCaller(t *testing.T) {
	path := newFile(t, t.TempDir(), "disk", make([]byte, mib))
	s := newSite(t, object{0, "ramdisk", "r", ""}, fileObject(1, "f", path)).save().start()
	a := s.host("a")
	must(t, a.write(0, 1))
	must(t, os.Truncate(path, 2*mib))
	unborn := t.TempDir() + "/new"
	s.objects[0], s.hosts = fileObject(0, "other", unborn), []string{"a"}
	s.save(`"tpg_lun":1`, `"tpg_lun":1,"write_protect":true`)
	warnings := []string{`the RAM disk "r" is deleted, with its data`, "has 2097152 bytes, and hosts get only the first 1048576"}
	const port = " at " + targetName + ",t,0x0001"
	changes := []string{
		"add store fileio/other: " + unborn, "remove store ramdisk/r", "remove access for iqn.2026-01.test:b" + port,
		"change LUN 1 for iqn.2026-01.test:a" + port + ": fileio/f, read-only; was fileio/f\n",
	}
	s.run("reload --dry-run", 0, append(warnings, changes...)...)
	_, err := os.Stat(unborn)
	expect(t, a.holds(0, 1) && a.write(1, 1) == nil && err != nil, "a dry run has changed something")

	out := s.run("reload", 0, warnings...)
	expect(t, !strings.Contains(out, "add store"), "a script got the list of changes")
	expect(t, a.write(1, 1) != nil, "the LUN is still writable")
}

func TestLUNReusedInTwoStepsIsBlocked(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "stays", ""}, object{1, "ramdisk", "first", ""}).save().start()
	a := s.host("a")
	s.objects = s.objects[:1]
	s.save().run("reload", 0)
	s.objects = append(s.objects, object{1, "ramdisk", "second", ""})
	s.save().run("reload", 0)
	a.expectBlocked(1)
	must(t, a.write(0, 1))
}

func TestAStalledStoreHoldsUpNoCommand(t *testing.T) {
	filesystem := storetest.NewFilesystem(t)
	s := newSite(t, fileObject(0, "f", newFile(t, filesystem.Dir, "disk", make([]byte, mib))), object{1, "ramdisk", "r", ""}).save().start()
	thaw := filesystem.Freeze(t)
	defer thaw()
	a := s.host("a")
	a.Submit(transfer(wire.Write16, 0, 0, daemontest.Noise(1, 4096)))
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = a.Wait()
	}()
	s.awaitStore("f", "stalled")
	s.run("restart", 1, `nothing was changed: the store "f" is stalled`)
	s.run("trace on", 0)
	b := s.host("b")
	s.run("disconnect 1", 0)
	<-ended
	s.run("disconnect 1", 1, "there is no session 1")

	s.hosts = []string{"a"}
	s.save().run("reload", 0, `"f" keeps its size and state`)
	expect(t, b.write(1, 1) != nil, "a revoked host goes on writing")
	s.objects = s.objects[1:]
	s.save().run("reload", 1, "a removed store is still busy")
	s.run("reload", 0)
}

func TestAStateDirectoryThatIsDeletedComesBack(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""}).save().start()
	for _, part := range []string{"", "/control", "/stores", "/pid"} {
		must(t, os.Rename(s.StateDir+part, t.TempDir()+"/gone"))
		s.Eventually("the tree to be whole", func() bool {
			_, err := os.Stat(s.StateDir + "/control")
			return err == nil && s.State("pid") != "" && s.State("stores/r/state") == "ready"
		})
		s.run("status", 0, "state\trunning", "store\tr")
		s.run("reload", 0)
	}
}

func TestAFullStateDirectoryStopsNoReload(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""})
	run := s.dir + "/run"
	must(t, os.Mkdir(run, 0o755))
	if err := unix.Mount("none", run, "tmpfs", 0, "size=1m,mode=755"); err != nil {
		machine.Lacks(t, "mounting needs root: %v", err)
	}
	t.Cleanup(func() { _ = unix.Unmount(run, unix.MNT_DETACH) })
	a := s.save().start().host("a")
	expect(t, os.WriteFile(run+"/filler", make([]byte, mib), 0o600) != nil, "the filesystem is not full")
	s.hosts = []string{"b"}
	s.save().run("reload", 0)
	expect(t, a.write(0, 1) != nil, "a revoked host goes on writing")
}
