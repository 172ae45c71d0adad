package store

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/testkit/machine"
)

func openDirect(t *testing.T, spec Spec) Store {
	t.Helper()
	spec.Direct = true
	s, info := open(t, named(spec))
	var stat unix.Statx_t
	must(t, unix.Statx(unix.AT_FDCWD, spec.Path, 0, unix.STATX_DIOALIGN, &stat))
	if spec.Kind == File && stat.Dio_offset_align != 512 {
		machine.Lacks(t, "%s has no direct I/O in blocks of 512", spec.Path)
	}
	if !info.Direct {
		t.Fatal("it uses the page cache")
	}
	return s
}

func TestNoDirectIOOnTmpfs(t *testing.T) {
	dir, err := os.MkdirTemp("/dev/shm", "")
	if err != nil {
		machine.Lacks(t, "no tmpfs to write to: %v", err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	if _, info := open(t, named(Spec{Kind: File, Path: dir + "/new", Size: diskSize, Direct: true})); info.Direct {
		t.Error("it claims direct I/O")
	}
}

func TestWhereDirectIOIsUsed(t *testing.T) {
	for _, c := range []struct {
		device, disk int
		asked, want  bool
	}{
		{512, 512, true, true}, {512, 4096, true, true}, {4096, 4096, true, true},
		{4096, 512, true, false}, {512, 512, false, false},
	} {
		s, info := open(t, named(Spec{Kind: Block, Path: newLoop(t, uint32(c.device), 0).path, BlockSize: c.disk, Direct: c.asked}))
		flags, err := unix.FcntlInt(uintptr(s.(*file).fd), unix.F_GETFL, 0)
		must(t, err)
		if info.Direct != c.want || (flags&unix.O_DIRECT != 0) != c.want {
			t.Errorf("%+v: direct is %v, and the flags are %#o", c, info.Direct, flags)
		}
	}
}

func TestDirectIOSeesTheMediumItself(t *testing.T) {
	l := newLoop(t, 512, 0)
	s := openDirect(t, Spec{Kind: Block, Path: l.path, WriteBack: true})
	want, got := randomBytes(4096), make([]byte, 4096)
	must(t, s.Write(want, 8192, false))
	_, err := l.medium.ReadAt(got, 8192)
	must(t, err)
	if !bytes.Equal(got, want) {
		t.Error("the medium lacks the write")
	}
	want = randomBytes(4096)
	_, err = l.medium.WriteAt(want, 8192)
	must(t, err)
	wantBytes(t, s, 8192, want)

	_, err = unix.FcntlInt(l.medium.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE)
	must(t, err)
	if err := s.Write(want, 0, false); !errors.Is(err, unix.EIO) {
		t.Errorf("a write that the medium refused returned %v", err)
	}
	must(t, s.Flush()) // nothing that was acknowledged is lost
}

// The file's content is in the page cache and dirty, and ends within a block.
func TestDirectIOAgreesWithOtherPrograms(t *testing.T) {
	want := append(randomBytes(5000), make([]byte, diskSize-5000)...)
	path := scratchFile(t, "disk", want[:5000])
	s := openDirect(t, Spec{Kind: File, Path: path, Size: diskSize, WriteBack: true})
	wantBytes(t, s, 4096, want[4096:8192])
	wantBytes(t, s, 4900, want[4900:5000])
	copy(want[512:], randomBytes(512))
	must(t, s.Write(want[512:1024], 512, false))
	got, err := os.ReadFile(path)
	must(t, err)
	if !bytes.Equal(got, want[:5000]) {
		t.Error("the file differs from the disk")
	}
	must(t, os.Truncate(path, 1000))
	wantError(t, s.Read(make([]byte, 4096), 0), "cut it short")
}

// Sectors share a page and a filesystem's block, which a discard zeroes through the page cache.
func TestNeighbouringSectorsKeepTheirOwnData(t *testing.T) {
	eachKind(t, func(t *testing.T, s Store) {
		const sector = 512
		var writers sync.WaitGroup
		for offset := int64(0); offset < 16*sector; offset += sector {
			writers.Go(func() {
				for round := range 30 {
					want, got := make([]byte, sector), make([]byte, sector)
					var err error
					if (int64(round)+offset/sector)%5 == 0 {
						err = s.Discard(offset, sector)
					} else {
						want = randomBytes(sector)
						err = s.Write(want, offset, false)
					}
					if err = errors.Join(err, s.Read(got, offset)); err != nil || !bytes.Equal(got, want) {
						t.Errorf("round %d at %d: the sector differs, or %v", round, offset, err)
						return
					}
				}
			})
		}
		writers.Wait()
		must(t, s.Flush())
	})
}
