package store

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestDiscardMakesRealHoles(t *testing.T) {
	const size, unit = 1 << 20, 64 << 10
	for name, spec := range map[string]Spec{
		"ram":  {Kind: RAM, Size: size},
		"file": {Kind: File, Size: size, Path: scratchFile(t, "disk", nil)},
	} {
		s, _ := open(t, named(spec))
		want := randomBytes(size)
		must(t, s.Write(want, 0, true))
		must(t, s.Discard(unit-512, unit+1024))
		clear(want[unit-512:][:unit+1024])
		wantBytes(t, s, 0, want)
		for _, run := range []struct {
			offset, length int64
			allocated      bool
		}{{512, unit - 512, true}, {unit, unit, false}, {2 * unit, size - 2*unit, true}} {
			if length, allocated, err := s.Extent(run.offset); err != nil || length != run.length || allocated != run.allocated {
				t.Errorf("%s: at %d, %d bytes, allocated %v, %v; want %+v", name, run.offset, length, allocated, err, run)
			}
		}
		must(t, s.(Growable).Grow(2*size))
		must(t, s.Write(want[:512], 2*size-512, false))
		wantBytes(t, s, size, append(make([]byte, size-512), want[:512]...))
	}
}

func TestRAMDisksShareALimit(t *testing.T) {
	const limit = 1 << 20
	budget, data := NewBudget(limit), randomBytes(limit/2)
	a, _ := open(t, named(Spec{Kind: RAM, Size: 4 * limit}))
	b, _ := open(t, named(Spec{Kind: RAM, Size: 4 * limit}))
	must(t, errors.Join(budget.Cover(a), budget.Cover(b)))
	must(t, errors.Join(a.Write(data, 0, false), b.Write(data, 0, false), a.Write(data, 0, false)))
	if err := a.Write(make([]byte, limit), 0, false); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("past the limit: %v", err)
	}
	wantBytes(t, a, 0, data)
	must(t, errors.Join(b.Discard(0, limit), a.Write(data, limit, false)))
}

func TestAnImageCountsAgainstTheLimit(t *testing.T) {
	spec := Spec{Kind: RAM, Image: scratchFile(t, "image", randomBytes(2<<20))}
	budget := NewBudget(3 << 20)
	a, _ := open(t, named(spec))
	b, _ := open(t, named(spec))
	must(t, budget.Cover(a))
	wantError(t, budget.Cover(b), "2 MiB of data do not fit")
	must(t, errors.Join(a.Close(), budget.Cover(b)))
}

func TestAFileDoesNotGrowSmaller(t *testing.T) {
	s, _ := open(t, named(Spec{Kind: File, Path: scratchFile(t, "disk", make([]byte, 4096))}))
	wantError(t, s.(Growable).Grow(512), "shrunk from 4096 to 512")
}
