package daemon

import (
	"fmt"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

func TestCheckNamesThinProvisioningThatADeviceLacks(t *testing.T) {
	spec := &config.Store{Origin: "o", Features: config.Features{Unmap: true, WriteSameUnmap: true}}
	for info, want := range map[store.Info]string{
		{}:                        "[]",
		{DiscardLeavesData: true}: "[o.attributes.emulate_tpws]",
		{Thick: true}:             "[o.attributes.emulate_tpu o.attributes.emulate_tpws]",
	} {
		var paths []string
		for _, problem := range unmetWishes(&config.Config{File: "f"}, spec, info) {
			paths = append(paths, problem.Path)
		}
		if fmt.Sprint(paths) != want {
			t.Errorf("%+v: got %v, want %s", info, paths, want)
		}
	}
}

func TestCheckNamesDirectIOThatAFileLacks(t *testing.T) {
	cfg, spec := &config.Config{File: "f"}, &config.Store{Origin: "o", Kind: store.File, Direct: true}
	if problems := unmetWishes(cfg, spec, store.Info{}); len(problems) != 1 || problems[0].Path != "o.aio" {
		t.Errorf("without direct I/O: %v", problems)
	}
	if problems := unmetWishes(cfg, spec, store.Info{Direct: true}); len(problems) != 0 {
		t.Errorf("with it: %v", problems)
	}
}
