package device_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"rdmastor/verbs/device"
)

func tree(files map[string]string) fs.FS {
	class := fstest.MapFS{}
	for name, content := range files {
		class[name] = &fstest.MapFile{Data: []byte(content + "\n")}
	}
	return class
}

func TestInspect(t *testing.T) {
	class := tree(map[string]string{
		"a/node_type": "1: CA", "a/node_desc": "host a", "a/hca_type": "MT4099", "a/fw_ver": "2.4", "a/hw_rev": "0x1",
		"a/node_guid": "0000:0000:0000:0010", "a/sys_image_guid": "0000:0000:0000:0020",
		"a/ports/1/state": "\ufeff4: ACTIVE\r", "a/ports/1/phys_state": "5: LinkUp", "a/ports/1/rate": "2.5 Gb/sec (1X SDR)",
		"a/ports/1/lid": "0x1c", "a/ports/1/lid_mask_count": "2", "a/ports/1/sm_lid": "0x3", "a/ports/1/sm_sl": "6",
		"a/ports/1/cap_mask": "0xa751e848", "a/ports/1/gids/0": "fe80::11", "a/ports/1/link_layer": "InfiniBand",
		"a/ports/1/pkeys/0": "0xffff", "a/ports/1/pkeys/1": "0x8001",
		"a/ports/1/counters/symbol_error": "7", "a/ports/1/counters/link_downed": "N/A (no PMA)",
	})
	want := device.Status{
		Name: "a", NodeType: device.NodeCA, Description: "host a", Model: "MT4099", FirmwareVersion: "2.4", HardwareVersion: "0x1",
		NodeGUID: 0x10, SystemImageGUID: 0x20, Unreadable: map[string]error{},
		Ports: []device.PortStatus{{
			Port:          device.Port{Number: 1, State: device.PortActive, LinkLayer: "InfiniBand", GID: [16]byte{0xfe, 0x80, 15: 0x11}, PKey: 0xffff},
			PhysicalState: device.PhysicalLinkUp, Rate: device.Rate{Mbps: 2500, Lanes: 1, Speed: "SDR"},
			LID: 28, LMC: 2, SMLID: 3, SMSL: 6, CapabilityMask: 0xa751e848, Unreadable: map[string]error{},
		}},
	}
	if got, err := device.Inspect(class, "a"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
	if got, err := device.PKeys(class, "a", 1); err != nil || !reflect.DeepEqual(got, []uint16{0xffff, 0x8001}) {
		t.Errorf("PKeys: %x, %v", got, err)
	}
	if got := device.Counters(class, "a", 1); !reflect.DeepEqual(got, map[string]uint64{"symbol_error": 7}) {
		t.Errorf("Counters: %v", got)
	}
	if _, err := device.PKeys(class, "a", 2); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("PKeys of an absent port: %v", err)
	}
	if _, err := device.Inspect(class, "b"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("an absent device: %v", err)
	}
}

func TestUnreadableValues(t *testing.T) {
	for _, c := range []struct{ file, content, cause string }{
		{"rate", "fast", `"fast" is not a rate`},
		{"rate", "", `"" is not a rate`},
		{"rate", ". Gb/sec", `". Gb/sec" is not a rate`},
		{"lid", "0x100000000", `"0x100000000" is not a number of 32 bits`},
		{"gids/0", "fe80", `"fe80" is not a GID`},
		{"state", strings.Repeat("4", 5000), "longer than 4096 bytes"},
	} {
		s, err := device.Inspect(tree(map[string]string{"a/ports/1/" + c.file: c.content}), "a")
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(s.Ports[0].Unreadable[c.file]); got != c.cause {
			t.Errorf("%s: %s, want %s", c.file, got, c.cause)
		}
		if len(s.Unreadable) != 3 || !errors.Is(s.Unreadable["node_guid"], fs.ErrNotExist) {
			t.Errorf("want the node's type and two GUIDs missing: %v", s.Unreadable)
		}
	}
}

func TestPipesAndLoopsInASavedTree(t *testing.T) {
	class := t.TempDir()
	port, link := filepath.Join(class, "a/ports/1"), filepath.Join(class, "a/device/net/ib0")
	if err := errors.Join(os.MkdirAll(port, 0o755), os.MkdirAll(link, 0o755), syscall.Mkfifo(port+"/rate", 0o644),
		os.Symlink(".", link+"/upper_x"), os.Symlink(".", link+"/upper_y")); err != nil {
		t.Fatal(err)
	}
	s, err := device.Inspect(os.DirFS(class), "a")
	if err != nil {
		t.Fatal(err)
	}
	if p := s.Ports[0]; fmt.Sprint(p.Interfaces, p.Unreadable["rate"]) != "[ib0 x y] not a regular file" {
		t.Errorf("got %+v", p)
	}
}

// FuzzInspect checks that a value is either read, or zero with a cause.
func FuzzInspect(f *testing.F) {
	for _, seed := range []string{"4: ACTIVE", "0xffff", "2.5 Gb/sec (1X SDR)", "10 Gb/sec (-4X)", "0002:c903:0000:1678", "fe80::11", "\ufeff7\r", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		files := map[string]string{"a/node_guid": content}
		for _, name := range []string{"state", "rate", "lid", "gids/0", "pkeys/0", "counters/n"} {
			files["a/ports/1/"+name] = content
		}
		class := tree(files)
		s, err := device.Inspect(class, "a")
		if err != nil || len(s.Ports) != 1 {
			t.Fatalf("got %+v, %v", s, err)
		}
		p := s.Ports[0]
		for name, isZero := range map[string]bool{"state": p.State == 0, "rate": p.Rate == device.Rate{}, "lid": p.LID == 0, "gids/0": p.GID == [16]byte{}} {
			if p.Unreadable[name] != nil && !isZero {
				t.Errorf("%s is unreadable in %+v", name, p)
			}
		}
		if s.Unreadable["node_guid"] != nil && s.NodeGUID != 0 || p.Rate.Mbps < 0 || p.Rate.Lanes < 0 {
			t.Errorf("got %+v", s)
		}
		keys, err := device.PKeys(class, "a", 1)
		if (err != nil) != (p.Unreadable["pkeys/0"] != nil) || err == nil && (keys[0] != p.PKey || device.Counters(class, "a", 1)["n"] != uint64(p.PKey)) {
			t.Errorf("the keys are %x, %v for %+v", keys, err, p)
		}
	})
}
