package store

import (
	"bytes"
	"errors"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"
)

const diskSize = 1 << 20

// eachKind runs a test on an empty disk of every kind that keeps data.
func eachKind(t *testing.T, test func(*testing.T, Store)) {
	specs := map[string]func(*testing.T) Spec{
		"ram": func(*testing.T) Spec { return Spec{Kind: RAM, Size: diskSize} },
		"new file": func(t *testing.T) Spec {
			return Spec{Kind: File, Path: filepath.Join(t.TempDir(), "disk"), Size: diskSize}
		},
		"short file": func(t *testing.T) Spec {
			return Spec{Kind: File, Path: scratchFile(t, "disk", nil), Size: diskSize, WriteBack: true}
		},
		"block": func(t *testing.T) Spec {
			return Spec{Kind: Block, Path: newLoop(t, 512, 0).path, WriteBack: true}
		},
	}
	for name, spec := range specs {
		t.Run(name, func(t *testing.T) {
			s, _ := open(t, named(spec(t)))
			test(t, s)
		})
		if name != "ram" {
			t.Run(name+", direct", func(t *testing.T) { test(t, openDirect(t, spec(t))) })
		}
	}
}

func TestBehavesAsAnArrayOfBytes(t *testing.T) {
	eachKind(t, func(t *testing.T, s Store) {
		random, model := mathrand.New(mathrand.NewPCG(1, 2)), make([]byte, diskSize)
		for i := range 200 {
			offset := random.Int64N(diskSize)
			span := model[offset:min(offset+1+random.Int64N(20000), diskSize)]
			if i%2 == 0 {
				copy(span, randomBytes(len(span)))
				must(t, s.Write(span, offset, i%50 == 0))
			}
			wantBytes(t, s, offset, span)
		}
		must(t, s.Flush())
		wantBytes(t, s, 0, model)
		must(t, s.Close())
		if err := s.Close(); !errors.Is(err, os.ErrClosed) {
			t.Errorf("a second Close returned %v", err)
		}
	})
}

func TestCallsDoNotAllocate(t *testing.T) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector empties pools at random")
	}
	eachKind(t, func(t *testing.T, s Store) {
		p := make([]byte, 4096)
		cached, _ := s.(Cached)
		allocs := testing.AllocsPerRun(5, func() {
			must(t, s.Write(p, 4096, true))
			must(t, s.Read(p, diskSize-4096))
			must(t, s.Flush())
			if cached != nil {
				cached.TryRead(p, 4096)
			}
		})
		if allocs != 0 {
			t.Errorf("%v allocations", allocs)
		}
	})
}

func TestNullDropsWrites(t *testing.T) {
	s, _ := open(t, named(Spec{Kind: Null, Size: 1 << 60}))
	must(t, s.Write(randomBytes(512), 1<<59, true))
	wantBytes(t, s, 1<<59, make([]byte, 512))
	if !bytes.Equal(s.(Memory).View(1<<59, MaxView), make([]byte, MaxView)) {
		t.Error("the longest view is not all zeros")
	}
}
