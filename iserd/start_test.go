package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
)

func TestAStartLeavesOutOnlyWhatIsWrong(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "good", ""}, object{1, "ramdisk", "bad", `,"nullio":"perhaps"`})
	s.save().start("--debug-level", "1")
	must(t, s.host("a").write(0, 1))
	s.awaitLog(`storage_objects[1].nullio: "perhaps" is not true, false, 1 or 0; the storage object is left out`)
	s.awaitLog(fmt.Sprintf("portals=[%v]", s.Addr))
	s.run("status", 0, "\tconfiguration\t1\tstorage_objects[1].nullio")
	s.run("check --config "+s.file(), 1, "nullio")

	// The mistake does not stand in the way of other edits.
	s.hosts = []string{"b"}
	s.save().run("reload", 0, "error: storage_objects[1].nullio")
	_, err := s.tryHost("a")
	expect(t, err != nil, "a host was not revoked")

	s.objects[1].more = `,"attributes":{"emulate_tas":0}`
	s.save().run("check --config "+s.file(), 0, "warning: ")
	s.run("check --strict --config "+s.file(), 1, "warning: ")
}

func TestAPortalThatCannotBeOpenedCostsOnlyItself(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""})
	var listeners [2]net.Listener
	var portals []string
	for i := range listeners {
		var err error
		listeners[i], err = net.Listen("tcp", fmt.Sprintf("127.15.0.%d:0", 1+i))
		must(t, err)
		defer listeners[i].Close()
		portals = append(portals, fmt.Sprintf(`{"ip_address":"127.15.0.%d","port":%d}`, 1+i, listeners[i].Addr().(*net.TCPAddr).Port))
	}
	s.save(`"luns"`, `"portals":[`+strings.Join(portals, ",")+`],"luns"`)
	s.Process = &daemontest.Process{StateDir: s.dir + "/run"}
	flags := " --config " + s.file() + " --data-dir " + s.dir
	s.run("serve"+flags, 1, "address already in use")

	must(t, listeners[0].Close())
	daemon := exec.Command("iserd", strings.Fields("--state-dir "+s.StateDir+flags)...)
	must(t, daemon.Start())
	defer func() { _, _ = daemon.Process.Kill(), daemon.Wait() }()
	for began := time.Now(); s.State("state") != "running"; time.Sleep(10 * time.Millisecond) {
		expect(t, time.Since(began) < patience, "it has not started")
	}
	s.run("status", 0, "portal\t"+listeners[0].Addr().String(), "\tportal\t1\tcannot open the portal: listen tcp4 "+listeners[1].Addr().String())
	s.run("reload", 0, "address already in use")
	must(t, listeners[1].Close())
	s.run("reload", 0)
	s.run("status", 0, "portal\t"+listeners[1].Addr().String())
}

func TestAHungFileHoldsUpNeitherTheStartNorAnyCommand(t *testing.T) {
	hung := storetest.Unanswering(t)
	s := newSite(t, object{0, "ramdisk", "good", ""}, fileObject(1, "named", hung+"/a"), object{2, "fileio", "unnamed", `,"dev":"` + hung + `/b"`})
	s.save().start()
	must(t, s.host("a").write(0, 1))
	s.run("status", 0, "named\tstalled", "unnamed\tfailed")
	s.awaitLog(`"named" is not served yet`)
	s.run("check --config "+s.file(), 1, "does not answer")

	s.hosts = []string{"b"}
	s.save().run("reload", 0, "does not answer")
	s.Eventually("the revoked host to go", func() bool { return s.Metric("sessions") == 0 })
	s.run("restart", 1, "nothing was changed", "does not answer")
	expect(t, s.End(syscall.SIGTERM) == 0, "it did not stop cleanly")
}

func TestAStoreThatOpensLateIsServedThen(t *testing.T) {
	filesystem := storetest.NewFilesystem(t)
	s := newSite(t, object{0, "ramdisk", "good", ""}, fileObject(1, "late", filesystem.Dir+"/new"))
	thaw := filesystem.Freeze(t)
	defer thaw()
	a := s.save().start().host("a")
	s.run("reload", 0, `"late" is not served yet`)
	time.AfterFunc(300*time.Millisecond, thaw)
	must(t, a.write(1, 1)) // The initiator retries BUSY until the store has opened.
	s.awaitStore("late", "ready")
}

func TestAFileThatWasCutWhileStoppedIsNotServed(t *testing.T) {
	path := t.TempDir() + "/disk"
	s := newSite(t, fileObject(0, "f", path)).save().start()
	s.End(syscall.SIGTERM)
	must(t, os.Truncate(path, 4096))
	s.start().run("status", 0, "f\tfailed", "had 1048576 when it was last served")
	must(t, os.Truncate(path, mib))
	s.run("reload", 0)
	s.awaitStore("f", "ready")
}
