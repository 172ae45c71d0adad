package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

const mib = 1 << 20

// eachCaching runs a test with direct I/O and with the page cache.
func eachCaching(t *testing.T, test func(t *testing.T, flag string)) {
	t.Parallel()
	for _, flag := range []string{"--page-cache=false", "--page-cache"} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			test(t, flag)
		})
	}
}

// newDevice returns a loop device of 1 MiB, and its medium.
func newDevice(t *testing.T) (device, medium *os.File) {
	medium, err := os.OpenFile(newFile(t, storetest.NewFilesystem(t).Dir, "medium", make([]byte, mib)), os.O_RDWR, 0)
	must(t, err)
	t.Cleanup(func() { _ = medium.Close() })
	return storetest.NewLoop(t, medium, 512, 0), medium
}

// refuseWrites makes a file immutable, which fails even writes through an open descriptor.
func refuseWrites(t *testing.T, file *os.File, refuse bool) {
	const immutable = 0x10
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	must(t, err)
	if flags &^= immutable; refuse {
		flags |= immutable
	}
	must(t, unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags)))
}

func TestADeviceThatGrowsIsFollowed(t *testing.T) {
	t.Parallel()
	device, medium := newDevice(t)
	s := serveDisks(t, device.Name())
	r := logIn(t, s.Process, 1)
	must(t, medium.Truncate(2*mib))
	must(t, unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_CAPACITY, 0))
	s.Eventually("the new size", func() bool { return s.State("stores/disk0/size") == fmt.Sprint(2*mib) })
	s.Eventually("the host to be told", func() bool {
		r.start(wire.Read16, 0, 0)
		data := r.data(r.header())
		sense, _ := wire.ParseSense(data[min(2, len(data)):])
		return sense.Code == wire.CapacityChanged
	})
	must(t, s.dial(false, 1).Do(transfer(wire.Write16, 0, 2*mib-512, make([]byte, 512))))
}

func TestAnOutageOfADirectDiskPasses(t *testing.T) {
	t.Parallel()
	device, medium := newDevice(t)
	s := serveDisks(t, device.Name())
	session, write := s.dial(false, 1), transfer(wire.Write16, 0, 0, make([]byte, 4096))
	refuseWrites(t, medium, true)
	wantSense(t, session.Do(write), wire.NotReady)
	refuseWrites(t, medium, false)
	must(t, session.Do(write))
	must(t, session.Do(flush()))
}

func TestLostWritesFailTheStoreUntilAReload(t *testing.T) {
	t.Parallel()
	device, medium := newDevice(t)
	s := serveDisks(t, device.Name(), "--page-cache")
	session, data := s.dial(false, 1), daemontest.Noise(1, 4096)
	refuseWrites(t, medium, true)
	must(t, session.Do(transfer(wire.Write16, 0, 0, data)))
	wantSense(t, session.Do(flush()), wire.MediumError)
	refuseWrites(t, medium, false)
	wantSense(t, session.Do(flush()), wire.MediumError)
	s.awaitStore("disk0", "failed")
	s.awaitLog("writes may have been lost")

	s.reload("")
	s.awaitStore("disk0", "ready")
	must(t, session.Do(flush()))
	if must(t, session.Do(transfer(wire.Read16, 0, 0, data))); !bytes.Equal(data, make([]byte, 4096)) {
		t.Error("the host reads what never reached the disk")
	}
}

func TestAnOutageOfAWriteThroughDiskLosesNothing(t *testing.T) {
	t.Parallel()
	device, medium := newDevice(t)
	session, data := serveDisks(t, "--config", configFor(t, device.Name())).dial(false, 1), daemontest.Noise(1, 4096)
	writeSame := transfer(wire.WriteSame16, 0, 0, data)
	writeSame.Data, writeSame.Write = data[:512], true
	refuseWrites(t, medium, true)
	wantSense(t, session.Do(writeSame), wire.NotReady)
	refuseWrites(t, medium, false)
	must(t, session.Do(flush()))
	if must(t, session.Do(transfer(wire.Read16, 0, 0, data))); !bytes.Equal(data, make([]byte, 4096)) {
		t.Error("the host reads what never reached the disk")
	}
}

func TestAWriteInABatchIsNeverLate(t *testing.T) {
	t.Parallel()
	filesystem := storetest.NewFilesystem(t)
	medium, err := os.OpenFile(newFile(t, filesystem.Dir, "medium", make([]byte, mib)), os.O_RDWR, 0)
	must(t, err)
	t.Cleanup(func() { _ = medium.Close() })
	s := serveDisks(t, storetest.NewLoop(t, medium, 512, 0).Name())
	thaw := filesystem.Freeze(t)
	defer thaw()
	old := s.dial(false, 1)
	old.Submit(transfer(wire.Write16, 0, 0, daemontest.Noise(1, 4096)))
	var waiting sync.WaitGroup
	waiting.Go(func() { _, _ = old.Wait() })
	s.awaitStore("disk0", "stalled")
	must(t, os.WriteFile(s.StateDir+"/control", []byte("disconnect 1\n"), 0))
	s.Eventually("the session to end", func() bool { return s.Metric("sessions") == 0 })
	waiting.Wait()

	r := logIn(t, s.Process, 1)
	r.start(wire.Read16, 0, 512)
	if status := wire.Status(iscsi.ParseSCSIResponse(r.header()).Status); status != wire.Busy {
		t.Errorf("while the old write may still land, a command gets %v", status)
	}
}

func TestAFileThatWasCutShortNeverReadsAsZeros(t *testing.T) {
	eachCaching(t, func(t *testing.T, caching string) {
		content := daemontest.Noise(1, mib)
		path := newFile(t, t.TempDir(), "disk", content)
		s := serveDisks(t, path, caching)
		session, block := s.dial(false, 1), make([]byte, 4096)
		must(t, os.Truncate(path, 4096))
		wantSense(t, session.Do(transfer(wire.Write16, 0, mib-4096, block)), wire.MediumError)
		wantSense(t, session.Do(transfer(wire.Read16, 0, mib/2, block)), wire.MediumError)
		must(t, session.Do(transfer(wire.Read16, 0, 0, block)))
		lbaStatus := transfer(wire.ServiceActionIn16, 0, mib/2, make([]byte, 512))
		lbaStatus.CDB[1], lbaStatus.CDB[13], lbaStatus.Data = 0x12, 24, lbaStatus.Data[:24]
		if must(t, session.Do(lbaStatus)); lbaStatus.Data[20] != 0 {
			t.Error("the lost blocks pass for a hole")
		}
		s.awaitStore("disk0", "failed")
		s.reload("cut it short")

		must(t, os.WriteFile(path, content, 0o600))
		s.reload("")
		if must(t, session.Do(transfer(wire.Read16, 0, mib/2, block))); !bytes.Equal(block, content[mib/2:][:4096]) {
			t.Error("the restored file is not served")
		}
	})
}

func TestAReloadNamesAFileThatWasReplaced(t *testing.T) {
	dir := t.TempDir()
	path := newFile(t, dir, "disk", make([]byte, mib))
	s := serveDisks(t, path)
	must(t, os.Rename(newFile(t, dir, "new", make([]byte, 2*mib)), path))
	s.reload("has been replaced")
	s.Eventually("status to say so", func() bool { return strings.Contains(s.State("stores/disk0/error"), "has been replaced") })
	if size := s.State("stores/disk0/size"); size != fmt.Sprint(mib) {
		t.Errorf("it has taken the size %s", size)
	}
}

func TestAMissingFileIsMadeAgainOnlyOnTmpfs(t *testing.T) {
	lasting, passing := ownDir(t, storetest.NewFilesystem(t))+"/disk", ownDir(t, storetest.Mount(t, "tmpfs"))+"/disk"
	dir, config := t.TempDir(), configFor(t, lasting, passing)
	start := func() served { return served{daemontest.Start(t, dir, exec.Command("iserd", "--config", config)), t} }
	s := start()
	s.awaitLog("created an empty file")
	s.End(syscall.SIGTERM)
	must(t, os.Remove(lasting))
	must(t, os.Remove(passing))

	const complaint = "has been served before"
	if out, _ := exec.Command("iserd", "check", "--config", config, "--data-dir", dir+"/data").CombinedOutput(); !strings.Contains(string(out), complaint) {
		t.Errorf("check says\n%s", out)
	}
	s = start()
	s.awaitStore("f0", "failed")
	s.awaitStore("f1", "ready")
	remedy := regexp.MustCompile(complaint + `.* remove "(.*)" to start afresh`).FindStringSubmatch(s.State("stores/f0/error"))
	if _, err := os.Stat(lasting); remedy == nil || err == nil {
		t.Fatalf("the file was made, or the error is %q", s.State("stores/f0/error"))
	}
	must(t, os.Remove(remedy[1]))
	s.reload("")
	s.awaitStore("f0", "ready")
}

func TestReadOnlyDisksAndTheirBlockSize(t *testing.T) {
	dir, name := t.TempDir(), rand.Text()
	path := newFile(t, dir, name, make([]byte, mib))
	for warning, args := range map[string][]string{
		"":                                   {path, "--read-only"},
		"read-only, since its filesystem is": {storetest.ReadOnly(t, dir).Dir + "/" + name},
	} {
		s := serveDisks(t, append(args, "--block-size", "4096")...)
		session := s.dial(false, 1)
		disk, err := session.OpenDisk(0)
		if must(t, err); disk.BlockSize != 4096 {
			t.Errorf("%v: the blocks have %d bytes", args, disk.BlockSize)
		}
		write := transfer(wire.Write16, 0, 0, make([]byte, 8*4096))
		wantSense(t, session.Do(write), wire.DataProtect)
		s.awaitLog(warning)
		s.End(syscall.SIGTERM)
	}
}

func TestStoresLeaveDescriptorsForLogins(t *testing.T) {
	var paths []string
	for dir := t.TempDir(); len(paths) < 80; {
		paths = append(paths, newFile(t, dir, fmt.Sprint(len(paths)), nil))
	}
	s := served{daemontest.Start(t, t.TempDir(), exec.Command("prlimit", "--nofile=128", "iserd", "--config", configFor(t, paths...))), t}
	for range 8 {
		must(t, s.dial(false, 1).Do(flush()))
	}
	if cause := s.State("stores/f79/error"); !strings.Contains(cause, "LimitNOFILE") {
		t.Errorf("the last store's error is %q", cause)
	}
}
