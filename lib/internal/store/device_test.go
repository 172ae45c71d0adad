package store

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/sysfs"
	"rdmastor/internal/testkit/machine"
	"rdmastor/internal/testkit/storetest"
)

// A loop is a block device whose medium is a memfd, which a test can read,
// shrink or break behind the device's page cache.
type loop struct {
	path           string
	device, medium *os.File
}

func newLoop(t *testing.T, blockSize, flags uint32) loop {
	t.Helper()
	fd, err := unix.MemfdCreate("medium", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	must(t, err)
	medium := os.NewFile(uintptr(fd), "medium")
	t.Cleanup(func() { _ = medium.Close() })
	must(t, medium.Truncate(diskSize))
	device := storetest.NewLoop(t, medium, blockSize, flags)
	return loop{device.Name(), device, medium}
}

func TestDeviceDescribesItself(t *testing.T) {
	l := newLoop(t, 4096, unix.LO_FLAGS_READ_ONLY)
	nonRotational := sysfs.Read("/sys/block/"+l.path[len("/dev/"):]+"/queue/rotational") == "0"
	for _, kind := range []Kind{Block, File} {
		s, info := open(t, named(Spec{Kind: kind, Path: l.path, Size: 8192}))
		want := Info{Size: diskSize, IsDevice: true, BlockSize: 4096, ReadOnly: true, NonRotational: nonRotational, Geometry: info.Geometry, Volume: info.Volume}
		if info != want || info.PhysicalBlock != 4096 || info.Volume == 0 {
			t.Errorf("%s: got %+v, want %+v", kind, info, want)
		}
		if err := s.Write(make([]byte, 4096), 0, false); !errors.Is(err, unix.EROFS) {
			t.Errorf("%s: a write returned %v", kind, err)
		}
		must(t, s.Close())
	}
}

func TestDeviceIsExclusive(t *testing.T) {
	path := newLoop(t, 512, 0).path
	first, _ := open(t, named(Spec{Kind: Block, Path: path}))
	second := named(Spec{Kind: File, Path: path})
	if _, _, err := Open(second); !errors.Is(err, ErrInUse) {
		t.Fatalf("a second Open returned %v", err)
	}
	_, err := Check(second)
	must(t, err)
	must(t, first.Close())
	open(t, second)
}

func TestStableWritesReachTheMedium(t *testing.T) {
	l := newLoop(t, 512, 0)
	s, _ := open(t, named(Spec{Kind: Block, Path: l.path, WriteBack: true}))
	for _, durable := range []bool{true, false} {
		want, got := randomBytes(4096), make([]byte, 4096)
		must(t, s.Write(want, 8192, durable))
		if !durable {
			must(t, s.Flush())
		}
		_, err := l.medium.ReadAt(got, 8192)
		must(t, err)
		if !bytes.Equal(got, want) {
			t.Errorf("durable %v: the medium lacks the write", durable)
		}
	}
}

func TestLostWritebackFailsEveryLaterFlush(t *testing.T) {
	l := newLoop(t, 512, 0)
	s, _ := open(t, named(Spec{Kind: Block, Path: l.path, WriteBack: true}))
	_, err := unix.FcntlInt(l.medium.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE)
	must(t, err)
	must(t, s.Write(randomBytes(4096), 0, false))
	wantError(t, s.Flush(), "writes may have been lost")
	wantError(t, s.Flush(), "writes may have been lost")
}

func TestShrunkenDevice(t *testing.T) {
	l := newLoop(t, 512, 0)
	s, _ := open(t, named(Spec{Kind: Block, Path: l.path}))
	must(t, l.medium.Truncate(diskSize/2))
	must(t, unix.IoctlSetInt(int(l.device.Fd()), unix.LOOP_SET_CAPACITY, 0))
	p := make([]byte, 8192)
	wantError(t, s.Read(p, diskSize/2-4096), "reading 8192 bytes")
	if err := s.Write(p, diskSize/2-4096, true); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a write that half fits returned %v", err)
	}
	// A refused write loses nothing that was acknowledged.
	must(t, s.Write(p, 0, true))
}

// A range that is not whole blocks of the device has to be zeroed by writing.
func TestDiscardZeroesTheNewPartOfAGrownDevice(t *testing.T) {
	l := newLoop(t, 4096, 0)
	s, _ := open(t, named(Spec{Kind: Block, Path: l.path, BlockSize: 512}))
	if s.(Backed).FollowDevice() {
		t.Error("it has grown by itself")
	}
	want := randomBytes(diskSize)
	_, err := l.medium.WriteAt(want, diskSize)
	must(t, errors.Join(err, unix.IoctlSetInt(int(l.device.Fd()), unix.LOOP_SET_CAPACITY, 0)))
	must(t, s.(Growable).Grow(2*diskSize))
	must(t, s.Discard(diskSize+512, 512))
	clear(want[512:1024])
	wantBytes(t, s, diskSize, want)
}

func TestADeviceThatCannotZeroIsOnlyTrimmed(t *testing.T) {
	l := newLoop(t, 512, 0)
	s, info := open(t, named(Spec{Kind: Block, Path: l.path}))
	if info.Thick {
		machine.Lacks(t, "this kernel's loop devices cannot discard")
	}
	s.(*file).info.DiscardLeavesData = true
	want := randomBytes(3 * int(pageSize))
	must(t, s.Write(want, 0, true))
	must(t, s.Discard(pageSize-100, pageSize+200))
	if hole, err := l.medium.Seek(0, unix.SEEK_HOLE); hole != pageSize {
		t.Errorf("the medium's first hole is at %d, %v", hole, err)
	}
	clear(want[pageSize:][:pageSize])
	wantBytes(t, s, 0, want)
}

func TestWhatSysfsSaysOfADevice(t *testing.T) {
	const thin = "queue/discard_max_bytes=4096 queue/write_zeroes_max_bytes=4096 "
	for files, want := range map[string]Info{
		"queue/discard_max_bytes=0 queue/write_cache=write_through": {Thick: true},
		thin: {WriteBack: true, DiscardLeavesData: true},
		thin + "device/scsi_disk/0:0:0:0/zeroing_mode=writesame queue/write_zeroes_unmap_max_bytes=4096": {WriteBack: true, DiscardLeavesData: true},
		thin + "device/scsi_disk/0:0:0:0/zeroing_mode=writesame_16_unmap":                                {WriteBack: true},
		thin + "queue/write_zeroes_unmap_max_bytes=4096":                                                 {WriteBack: true},
		"partition=1 alignment_offset=3584 discard_alignment=1024 ../queue/discard_max_bytes=0 ../queue/physical_block_size=4096 " +
			"../queue/minimum_io_size=8192 ../queue/optimal_io_size=65536 ../queue/discard_granularity=2048": {
			WriteBack: true, Thick: true, Geometry: Geometry{4096, 3584, 8192, 65536, 2048, 1024},
		},
	} {
		dir := t.TempDir() + "/disk"
		for file := range strings.FieldsSeq(files) {
			name, text, _ := strings.Cut(file, "=")
			must(t, errors.Join(os.MkdirAll(filepath.Dir(dir+"/"+name), 0o700), os.WriteFile(dir+"/"+name, []byte(strings.Replace(text, "write_t", "write t", 1)), 0o600)))
		}
		var got Info
		if describeDevice(dir, Block, &got); got != want {
			t.Errorf("%s:\n got %+v\nwant %+v", files, got, want)
		}
	}
}
