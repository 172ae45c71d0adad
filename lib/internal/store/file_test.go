package store

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
	"rdmastor/internal/testkit/storetest"
)

func TestMissingFileIsCreatedByOpenOnly(t *testing.T) {
	spec := named(Spec{Kind: File, Path: filepath.Join(t.TempDir(), "disk"), Size: 1 << 30})
	_, err := Check(spec)
	must(t, err)
	if _, err := os.Stat(spec.Path); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("after Check: %v", err)
	}
	open(t, spec)
	stat, err := os.Stat(spec.Path)
	must(t, err)
	if used := stat.Sys().(*syscall.Stat_t).Blocks * 512; stat.Size() != 1<<30 || stat.Mode() != 0o600 || used > 1<<20 {
		t.Errorf("size %d, mode %v, %d bytes allocated", stat.Size(), stat.Mode(), used)
	}
}

func TestFileKeepsItsLength(t *testing.T) {
	content := randomBytes(5000)
	for size, want := range map[int64]int64{0: 4608, 1024: 1024, 8200: 8192} {
		path := scratchFile(t, "disk", content)
		s, info := open(t, named(Spec{Kind: File, Path: path, Size: size}))
		if info.Size != want {
			t.Fatalf("size %d serves %d bytes, want %d", size, info.Size, want)
		}
		wantBytes(t, s, 0, slices.Concat(content, make([]byte, 4096))[:want])
		must(t, s.Close())
		if after, _ := os.ReadFile(path); !bytes.Equal(after, content) {
			t.Errorf("size %d changed the file", size)
		}
	}
}

func TestUnusablePaths(t *testing.T) {
	dir := t.TempDir()
	must(t, unix.Mkfifo(dir+"/fifo", 0o600))
	must(t, os.Symlink(dir+"/unplugged", dir+"/link"))
	for _, test := range []struct {
		spec Spec
		want string
	}{
		{Spec{Kind: File, Path: dir, Size: 512}, "neither a regular file"},
		{Spec{Kind: File, Path: dir + "/fifo", Size: 512}, "neither a regular file"},
		{Spec{Kind: File, Path: dir + "/link", Size: 512}, "no such file"},
		{Spec{Kind: File, Path: dir + "/no/disk", Size: 512}, "cannot be created"},
		{Spec{Kind: File, Path: dir + "/unsized"}, "no such file"},
		{Spec{Kind: File, Path: dir + "/tiny", Size: 511}, "less than one block"},
		{Spec{Kind: Block, Path: dir + "/absent", Size: 512}, "no such file"},
		{Spec{Kind: Block, Path: scratchFile(t, "disk", make([]byte, 512))}, "not a block device"},
	} {
		wantRefusal(t, named(test.spec), test.want)
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 2 {
		t.Errorf("the directory now holds %v", entries)
	}
	if mayCreate(&Spec{Kind: File, Path: "/dev/absent-disk", Size: 512}) {
		t.Error("an absent device would be replaced by a file")
	}
}

func TestTryRead(t *testing.T) {
	content := randomBytes(8192)
	s, _ := open(t, named(Spec{Kind: File, Path: scratchFile(t, "disk", content), Size: diskSize}))
	f, p := s.(*file), make([]byte, 8192)
	if f.TryRead(p, 4096) {
		t.Error("a short read passed for a whole one")
	}
	if f.noCachedReads.Load() {
		machine.Lacks(t, "the temporary directory's filesystem lacks RWF_NOWAIT")
	}
	// Memory pressure may evict the pages between the two reads, but not every time.
	for range 100 {
		wantBytes(t, s, 0, content)
		if f.TryRead(p, 0) && bytes.Equal(p, content) {
			return
		}
	}
	t.Error("cached bytes were never served")
}

func TestTryReadSwitchesItselfOff(t *testing.T) {
	backing, err := os.Open("/proc/self/comm") // procfs lacks RWF_NOWAIT
	must(t, err)
	defer backing.Close()
	f := newFile(backing, Info{}, claim{})
	if f.TryRead(make([]byte, 1), 0) || !f.noCachedReads.Load() {
		t.Error("TryRead is still on")
	}
}

// spyOnSyncs replaces a file's fdatasync.
func spyOnSyncs(t *testing.T, writeBack bool, sync func() error) Store {
	s, _ := open(t, named(Spec{Kind: File, Path: scratchFile(t, "disk", nil), Size: diskSize, WriteBack: writeBack}))
	s.(*file).flusher.sync = sync
	return s
}

func TestWhatSyncs(t *testing.T) {
	for _, test := range []struct {
		writeBack, durable bool
		want               int
	}{{true, false, 0}, {true, true, 1}, {false, false, 0}, {false, true, 1}} {
		syncs := 0
		s := spyOnSyncs(t, test.writeBack, func() error { syncs++; return nil })
		must(t, s.Write(make([]byte, 512), 0, test.durable))
		if syncs != test.want {
			t.Errorf("%+v: %d syncs", test, syncs)
		}
		must(t, s.Close())
		if syncs != test.want+1 {
			t.Errorf("%+v: Close did not flush", test)
		}
	}
}

func TestFailedFlushIsRemembered(t *testing.T) {
	results := []error{unix.EINTR, nil, unix.ENOSPC, nil, nil, nil}
	s := spyOnSyncs(t, true, func() error {
		err := results[0]
		results = results[1:]
		return err
	})
	must(t, s.Flush())
	must(t, s.Write(make([]byte, 512), 0, false))
	for i, err := range []error{s.Flush(), s.Flush(), s.Write(make([]byte, 512), 0, true), s.Close()} {
		if !errors.Is(err, unix.ENOSPC) {
			t.Errorf("call %d returned %v", i, err)
		}
	}
}

func TestAFailedFlushIsForgottenIfNothingWasLost(t *testing.T) {
	for name, spec := range map[string]Spec{"direct I/O": {Direct: true, WriteBack: true}, "write-through": {}} {
		spec.Kind, spec.Path, spec.Size = File, scratchFile(t, "disk", nil), diskSize
		s, info := open(t, named(spec))
		if info.Direct != spec.Direct {
			machine.Lacks(t, "no direct I/O here")
		}
		outage := error(nil)
		s.(*file).flusher.sync = func() error { return outage }
		must(t, s.Write(make([]byte, 512), 0, !spec.WriteBack))
		outage = unix.EIO
		if err := s.Write(make([]byte, 512), 0, true); !errors.Is(err, unix.EIO) || errors.Is(err, ErrDataLost) {
			t.Errorf("%s: in the outage a write returned %v", name, err)
		}
		outage = nil
		must(t, errors.Join(s.Flush(), s.(Backed).Lost()))
	}
}

func TestAWriteFailsIfAnotherSyncMayHaveTakenItsError(t *testing.T) {
	s := spyOnSyncs(t, false, func() error { return nil })
	f := s.(*file)
	f.data = syncFailsMeanwhile{f.data, f}
	if err := s.Write(make([]byte, 512), 0, true); !errors.Is(err, errFlushFailedMeanwhile) {
		t.Errorf("it returned %v", err)
	}
}

type syncFailsMeanwhile struct {
	readWriterAt
	file *file
}

func (s syncFailsMeanwhile) WriteAt(p []byte, offset int64) (int, error) {
	working := s.file.flusher.sync
	s.file.flusher.sync = func() error { return unix.EIO }
	_ = s.file.Flush()
	s.file.flusher.sync = working
	return s.readWriterAt.WriteAt(p, offset)
}

func TestImageFormats(t *testing.T) {
	for head, want := range map[string]string{
		"QFI\xfb\x00\x00\x00\x03": "qcow2", "vhdxfile": "vhdx", "KDMV": "vmdk", strings.Repeat(" ", 64) + "\x7f\x10\xda\xbe": "vdi", "QFI": "",
	} {
		path := scratchFile(t, "disk", append([]byte(head), make([]byte, 512)...))
		for _, spec := range []Spec{{Kind: File, Path: path}, {Kind: RAM, Image: path}} {
			if _, info := open(t, named(spec)); info.Format != want {
				t.Errorf("%q in a %s store is taken for %q", head, spec.Kind, info.Format)
			}
		}
	}
}

func TestAFilesystemWithoutHolesIsThickAndIsNotFilled(t *testing.T) {
	path := storetest.Mount(t, "ramfs").Dir + "/disk"
	s, info, err := Open(named(Spec{Kind: File, Path: path, Size: diskSize}))
	must(t, err)
	defer s.Close()
	if !info.Thick {
		t.Error("it promises thin provisioning")
	}
	f, writes := s.(*file), 0
	must(t, s.Write(randomBytes(512), 8192, false))
	f.data = countedWrites{f.data, &writes}
	must(t, s.Discard(0, diskSize))
	if wantBytes(t, s, 0, make([]byte, diskSize)); writes != 1 {
		t.Errorf("discarding one page of data took %d writes", writes)
	}
}

type countedWrites struct {
	readWriterAt
	count *int
}

func (c countedWrites) WriteAt(p []byte, offset int64) (int, error) {
	*c.count++
	return c.readWriterAt.WriteAt(p, offset)
}

func TestSharedSyncCoversEveryCaller(t *testing.T) {
	var written, stable atomic.Int64
	f := flusher{sync: func() error {
		seen := written.Load()
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil) // lets writes arrive during a sync
		stable.Store(seen)
		return nil
	}}
	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			for range 100 {
				write := written.Add(1)
				if err := f.flush(); err != nil || stable.Load() < write {
					t.Errorf("write %d is not stable after its flush (%v)", write, err)
					return
				}
			}
		})
	}
	writers.Wait()
}

func TestAFileCutShortIsAnErrorNotZeros(t *testing.T) {
	path := scratchFile(t, "disk", randomBytes(4096))
	s, _ := open(t, named(Spec{Kind: File, Path: path, Size: 1 << 20}))
	must(t, s.Write(randomBytes(4096), 8192, false))
	must(t, os.Truncate(path, 512))
	for _, offset := range []int64{0, 8192} {
		wantError(t, s.Read(make([]byte, 4096), offset), "cut it short of its 12288 bytes")
	}
	wantBytes(t, s, 12288, make([]byte, 4096))
}
