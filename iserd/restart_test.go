package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

// install puts a program at the site's path, as a package manager would.
func (s *site) install(content []byte) {
	s.program = s.dir + "/iserd"
	// A shell writes it, since a child that this process forks meanwhile would hold it open.
	cmd := exec.Command("sh", "-c", `cat >"$0.new" && chmod +x "$0.new" && mv "$0.new" "$0"`, s.program)
	cmd.Stdin = strings.NewReader(string(content))
	must(s.t, cmd.Run())
}

func ownProgram(t *testing.T) []byte {
	content, err := os.ReadFile("/proc/self/exe")
	must(t, err)
	return content
}

func TestARestartKeepsWhatHostsRelyOn(t *testing.T) {
	path := t.TempDir() + "/disk"
	s := newSite(t, object{0, "ramdisk", "r", ""}, fileObject(1, "f", path), object{2, "ramdisk", "n", `,"nullio":true`})
	s.install(ownProgram(t))
	a := s.save().start().host("a")
	observe := func(h host) string {
		return fmt.Sprintln(h.identity(0), h.identity(1), h.identity(2), h.reservations(0), h.reservations(1), h.holds(0, 1), h.holds(1, 2), s.State("pid"))
	}
	must(t, a.write(0, 1))
	must(t, a.write(1, 2))
	a.fence(0, 0xa)
	a.fence(1, 0xa)
	want := observe(a)

	s.install(ownProgram(t))
	s.before = []string{"added"}
	s.save().run("restart", 0)
	running, _ := os.Readlink("/proc/" + s.State("pid") + "/exe")
	expect(t, running == s.program, "it runs "+running)
	a, b := s.host("a"), s.host("b")
	if got := observe(a); got != want {
		t.Errorf("before: %safter:  %s", want, got)
	}
	expect(t, isConflict(b.write(0, 9)) && isConflict(b.write(1, 9)), "the fenced host can write")
	expect(t, !b.isToldOfLoss(2) && !strings.Contains(s.Log(), "dropped"), "a loss is reported:\n"+s.Log())
	expect(t, exec.Command("flock", "--nonblock", path, "true").Run() != nil, "the file is not locked")
	s.run("status", 0, "session\t2\t", "iqn.2026-01.test:added")

	descriptors := s.Descriptors() - 2 // the sessions'
	s.run("restart", 0)
	s.Eventually("no descriptor to be left over", func() bool { return s.Descriptors() <= descriptors })
}

func TestARestartAnswersWhatItHasRunAndAsksForAReconnect(t *testing.T) {
	s := newSite(t, fileObject(0, "f", t.TempDir()+"/disk"))
	s.hosts = []string{"host"}
	r := logIn(t, s.save().start().Process, 1)
	const commands = 32
	for range commands {
		r.start(wire.SynchronizeCache16, 0, 0)
	}
	s.run("restart", 0)
	for range commands {
		expect(t, r.header().Opcode() == iscsi.OpSCSIResponse, "a command was not answered")
	}
	if last := iscsi.ParseAsyncMessage(r.header()); last.Event != iscsi.AsyncDropConnection || last.Parameter2 != 0 {
		t.Errorf("the last message is %+v", last)
	}
}

func TestARestartThatCannotWorkChangesNothing(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""})
	s.install(ownProgram(t))
	a := s.save().start().host("a")
	must(t, a.write(0, 1))
	s.save(`"size"`, `"sise"`).run("restart", 1, "nothing was changed", "size: is required")
	s.hosts = nil
	s.save()
	for program, cause := range map[string]string{
		"not a program": "exec format error",
		"#!/bin/sh\n":   "no answer",
		"#!/bin/sh\nsed 's/\"version\":1/\"version\":2/' | iserd \"$@\"\n": "the hand-over's version is 2",
		"#!/bin/sh\nsed 's/\"disks\":{\"/&other/' | iserd \"$@\"\n":        "would not serve the disk",
	} {
		s.install([]byte(program))
		s.run("restart", 1, "nothing was changed", cause)
	}
	must(t, os.Remove(s.program))
	s.run("restart", 1, "no such file")
	expect(t, a.holds(0, 1), "the data is lost")
}

func TestAProgramThatGoesAfterItsTrialCostsOnlyAReconnect(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""})
	s.install(ownProgram(t))
	must(t, s.save().start().host("a").write(0, 1))
	s.install([]byte("#!/bin/sh\nchmod -x " + s.program + "\nexec iserd \"$@\"\n"))
	s.run("restart", 1, "not restarted", "permission denied")
	s.run("status", 0, "state\trunning")
	expect(t, s.host("a").holds(0, 1), "the data is lost")
	s.run("reload", 0)
}

func TestReservationsLastUntilARebootOrARemoval(t *testing.T) {
	s := newSite(t, fileObject(0, "f", t.TempDir()+"/disk")).save().start()
	fence := func() { s.host("a").fence(0, 0xabc) }
	isFenced := func() bool { return isConflict(s.host("b").write(0, 1)) }
	fence()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		s.End(signal)
		expect(t, !s.start().host("b").isToldOfLoss(0) && isFenced(), fmt.Sprint("the fence has not outlasted ", signal))
	}
	s.run("status", 0, "reservation\tf\t0xabc\twrite-exclusive\tiqn.2026-01.test:a,i,0x800000000001\t"+targetName+",t,0x0001\treboot\n")
	s.run("clear-reservations g", 1, `no store named "g"`)
	s.run("clear-reservations f", 0)
	s.End(syscall.SIGKILL)
	s.start()
	expect(t, !isFenced(), "the fence has outlasted clearing")

	objects := s.objects
	for _, apply := range []func(){func() { s.run("reload", 0) }, func() { s.End(syscall.SIGTERM); s.start() }} {
		fence()
		for _, s.objects = range [][]object{nil, objects} {
			s.save()
			apply()
		}
		expect(t, !isFenced(), "the fence has outlasted a removal")
	}

	fence()
	s.End(syscall.SIGKILL)
	files, _ := filepath.Glob(s.dir + "/data/volatile/*")
	text, err := os.ReadFile(files[0])
	must(t, err)
	must(t, os.WriteFile(files[0], regexp.MustCompile(`"boot_id": "`).ReplaceAll(text, []byte("${0}earlier")), 0o600))
	expect(t, s.start().host("a").isToldOfLoss(0), "the holder is not told that a reboot has dropped its reservation")
	expect(t, !s.host("a").isToldOfLoss(0) && !isFenced(), "it is told twice, or the fence has outlasted a reboot")
}

func TestHostsAreToldOfWhatIsLost(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "used", randomWWN()}, object{1, "ramdisk", "empty", randomWWN()}).save().start()
	must(t, s.host("a").Do(&initiator.Command{LUN: 1, CDB: [16]byte{byte(wire.Reserve6)}}))
	s.Eventually("status to show it", func() bool { return strings.Contains(s.State("stores/empty/reservations"), "reserve-6") })
	s.run("restart", 0)
	a := s.host("a")
	expect(t, a.isToldOfLoss(1) && !a.isToldOfLoss(0), "the holder of a RESERVE(6) is not told that it has ended")

	must(t, a.write(0, 1))
	s.End(syscall.SIGTERM)
	log := s.Log()
	expect(t, strings.Count(log, "a RAM disk's data is lost") == 1 && strings.Contains(log, "store=used"), "the exit is silent:\n"+log)
	s.start().run("restart", 0)
	s.End(syscall.SIGKILL)
	a = s.start().host("a")
	expect(t, a.isToldOfLoss(0) && !a.isToldOfLoss(1), "a host is not told that its RAM disk has been emptied")
}

func TestARestartGrowsARAMDiskPastItsRoomAndTellsTheHosts(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "small", ""}, object{1, "ramdisk", "large", ""}).save().start()
	must(t, s.host("a").write(1, 1))
	s.save(`"small","size":1048576`, `"small","size":2097152`, `"large","size":1048576`, `"large","size":16777216`).run("restart", 0)
	a := s.host("a")
	expect(t, a.attention(0) == wire.CapacityChanged, "a unit attention has not outlasted the restart")
	expect(t, a.holds(1, 1) && s.State("stores/large/size") == "16777216", "the disk has not grown, or has lost its data")
}

// startWithStoredRAM does as systemd does after a crash.
func (s *site) startWithStoredRAM(wwid string) {
	memory, err := unix.MemfdCreate("stored", unix.MFD_CLOEXEC)
	must(s.t, err)
	stored := os.NewFile(uintptr(memory), "stored")
	defer stored.Close()
	_, err = stored.Write(daemontest.Noise(1, 4096))
	must(s.t, err)
	cmd := exec.Command("sh", "-c", `LISTEN_PID=$$ exec iserd "$@"`, "sh", "--config", s.file())
	cmd.ExtraFiles, cmd.Env = []*os.File{stored}, append(os.Environ(), "LISTEN_FDS=1", "LISTEN_FDNAMES=ram1,ram-"+wwid+",")
	s.Process = daemontest.Start(s.t, s.dir, cmd)
}

func TestARAMDiskThatSystemdKeptOutlastsMistakes(t *testing.T) {
	wwn := randomWWN()
	s := newSite(t, object{0, "ramdisk", "r", wwn})
	s.save(`"targets"`, `targets`)
	var corrected sync.WaitGroup
	defer corrected.Wait()
	corrected.Go(func() {
		for began := time.Now(); time.Since(began) < patience; time.Sleep(10 * time.Millisecond) {
			if log, _ := os.ReadFile(s.dir + "/log"); strings.Contains(string(log), "waiting for that to be corrected") {
				break
			}
		}
		s.save(`"size"`, `"stray":1,"size"`)
	})
	s.startWithStoredRAM("36001405" + strings.Split(wwn, `"`)[3] + "0")
	s.run("restart", 0, "stray")
	s.save().run("reload", 0)
	expect(t, s.host("a").holds(0, 1), "the data is lost")
}

func TestAnAbsentFilesystemDropsNoFence(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Mkdir(dir+"/mounted", 0o700))
	must(t, os.Symlink(newFile(t, dir+"/mounted", "disk", make([]byte, mib)), dir+"/link"))
	s := newSite(t, object{0, "fileio", "f", `,"dev":"` + dir + `/link"`}).save().start()
	s.host("a").fence(0, 1)
	s.End(syscall.SIGKILL)
	must(t, os.Rename(dir+"/mounted", dir+"/away"))
	s.start()
	must(t, os.Rename(dir+"/away", dir+"/mounted"))
	s.run("reload", 0)
	expect(t, isConflict(s.host("b").write(0, 1)), "the fenced host can write")

	volatile, _ := filepath.Glob(s.dir + "/data/volatile/*")
	must(t, os.WriteFile(volatile[0], []byte("damaged"), 0o600))
	s.run("restart", 0)
	expect(t, isConflict(s.host("b").write(0, 1)), "a restart has not kept the fence")
	s.objects = nil
	s.save().run("reload --dry-run", 0, "is deleted, with its reservations")
}

func TestAReleasesDataDirectoryOpens(t *testing.T) {
	wwid := daemontest.Noise(byte(os.Getpid()), 12)
	s := newSite(t, object{0, "ramdisk", "r", fmt.Sprintf(`,"wwn":"%x"`, wwid)})
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	must(t, err)
	must(t, os.MkdirAll(s.dir+"/data/volatile", 0o700))
	const version1 = `{"version": 1, "boot_id": %q, "type": 1, "generation": 7, "registrations": [{"key": "10", "initiator": "iqn.2026-01.test:a",
		"isid": "800000000001", "port": "` + targetName + `,t,0x0001", "relative_port": 1, "protocol": 5, "holder": true}]}`
	path := newFile(t, s.dir+"/data/volatile", fmt.Sprintf("36001405%x0.json", wwid), fmt.Appendf(nil, version1, strings.TrimSpace(string(boot))))
	s.save().start()
	expect(t, s.host("a").write(0, 1) == nil && isConflict(s.host("b").write(0, 1)), "the reservation was not restored")
	s.End(syscall.SIGKILL)
	must(t, os.WriteFile(path, []byte(`{"version": 2}`), 0o600))
	s.start().run("status", 0, "r\tfailed", "its version is 2")
}

// A LUN that no edit touches keeps its data, identity, port ID and reservations. A kill
// empties a RAM disk, and gives one without a wwn a new identity.
func TestRandomEditsReloadsRestartsAndKills(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { liveThrough(newSite(t), rand.New(rand.NewPCG(seed, 15)), 60) })
	}
}

func liveThrough(s *site, random *rand.Rand, steps int) {
	type known struct {
		seed                   byte
		identity, reservations string
	}
	t, luns := s.t, map[int]*known{}
	s.save().start()
	for step := range steps {
		switch random.IntN(6) {
		case 0:
			s.before = slices.Insert(s.before, 0, fmt.Sprint("t", step))
		case 1:
			random.Shuffle(len(s.objects), func(i, j int) { s.objects[i], s.objects[j] = s.objects[j], s.objects[i] })
			s.before = s.before[:len(s.before)/2]
		case 2:
			if len(s.objects) > 2 {
				delete(luns, s.objects[0].lun)
				s.objects = s.objects[1:]
			}
		default:
			// Two plugins may have an object of the same name.
			name := fmt.Sprint("d", step/4)
			added := []object{fileObject(step, name, fmt.Sprint(s.dir, "/", step)), {step, "ramdisk", name, randomWWN()}, {step, "ramdisk", name, ""}}[random.IntN(3)]
			if len(s.objects) < 8 && !slices.ContainsFunc(s.objects, func(o object) bool { return o.plugin == added.plugin && o.name == name }) {
				s.objects = append(s.objects, added)
			}
		}
		action := []string{"reload", "restart", "kill", "mistake"}[random.IntN(4)]
		switch s.save(); action {
		case "kill":
			s.End(syscall.SIGKILL)
			s.start()
		case "mistake":
			s.run("reload", 0)
			if len(s.objects) > 0 {
				s.save(`"size"`, `"stray":1,"size"`).run([]string{"reload", "restart"}[random.IntN(2)], 1)
			}
		default:
			s.run(action, 0)
		}
		a, b := s.host("a"), s.host("b")
		for _, o := range s.objects {
			if action == "kill" && o.plugin == "ramdisk" { // It is another disk now, which hosts must discover.
				_, errA := a.OpenDisk(uint16(o.lun))
				_, errB := b.OpenDisk(uint16(o.lun))
				must(t, errors.Join(errA, errB))
			}
			if action == "kill" && o.more == "" {
				delete(luns, o.lun)
			}
			k := luns[o.lun]
			if k == nil {
				a.fence(o.lun, uint64(1+step))
				k = &known{identity: a.identity(o.lun), reservations: a.reservations(o.lun)}
				luns[o.lun] = k
			} else if lost := action == "kill" && o.plugin == "ramdisk"; a.holds(o.lun, k.seed) == lost {
				t.Fatalf("after the %s of step %d, %+v has the wrong data", action, step, o)
			}
			if now := (known{k.seed, a.identity(o.lun), a.reservations(o.lun)}); now != *k || !isConflict(b.write(o.lun, 0)) {
				t.Fatalf("after the %s of step %d, %+v is unfenced, or is\n%+v and was\n%+v", action, step, o, now, *k)
			}
			k.seed = byte(1 + step)
			must(t, a.write(o.lun, k.seed))
		}
		a.Close()
		b.Close()
	}
}
