package umad

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"reflect"
	"strings"
	"testing"
	"testing/fstest"
)

func segment(tid byte, number uint32, flags byte, data string) []byte {
	b := make([]byte, saHeaderLength+len(data))
	b[1], b[15], b[rmppFlags] = classSA, tid, rmppActive|flags
	be.PutUint32(b[rmppSegment:], number)
	copy(b[saHeaderLength:], data)
	return b
}

func TestJoiner(t *testing.T) {
	var j joiner
	for i, step := range []struct {
		packet []byte
		want   string
	}{
		{segment(1, 0, 0, "unsplit"), "unsplit"},
		{segment(1, 1, rmppFirst|rmppLast, "single"), "single"},
		// Two tables at once.
		{segment(1, 1, rmppFirst, "a"), ""},
		{segment(2, 1, rmppFirst, "x"), ""},
		{segment(1, 2, 0, "b"), ""},
		{segment(2, 2, rmppLast, "y"), "xy"},
		{segment(1, 3, rmppLast, "c"), "abc"},
		// A gap, and no beginning.
		{segment(3, 1, rmppFirst, "a"), ""},
		{segment(3, 3, rmppLast, "c"), ""},
		{segment(4, 2, rmppLast, "b"), ""},
	} {
		got := j.add(step.packet)
		if (got == nil) != (step.want == "") || got != nil && string(got[saHeaderLength:]) != step.want {
			t.Errorf("step %d gave %q, want the data %q", i, got, step.want)
		}
	}
	if len(j.partial) != 0 {
		t.Errorf("%d tables are left", len(j.partial))
	}
}

func FuzzJoiner(f *testing.F) {
	f.Add(segment(1, 1, rmppFirst, "a"), segment(1, 2, rmppLast, "b"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		var j joiner
		j.add(bytes.Clone(first))
		if got := j.add(second); len(got) > len(first)+len(second) {
			t.Errorf("%d and %d bytes became %d", len(first), len(second), len(got))
		}
	})
}

func FuzzSimPacket(f *testing.F) {
	b := make([]byte, simHeaderLength+packetLength)
	b[30], b[simHeaderLength+1] = 1, classDM
	f.Add(b)
	f.Add(b[:simHeaderLength])
	f.Fuzz(func(t *testing.T, b []byte) {
		if p := parseSimPacket(b).packet; p != nil && (len(p) < headerLength || len(p) > packetLength || !bytes.HasPrefix(b[simHeaderLength:], p)) {
			t.Errorf("%x gave %x", b, p)
		}
	})
}

// FuzzSender checks that a response goes where its request came from.
func FuzzSender(f *testing.F) {
	f.Add(userHeader(0, Addr{LID: 9, QP: 77, SL: 1, PKeyIndex: 2, pathBits: 3}, 0))
	f.Add(userHeader(0, Addr{GID: [16]byte{0xfe, 0x80, 15: 1}, gidIndex: 4}, 0))
	f.Fuzz(func(t *testing.T, b []byte) {
		from := sender(append(bytes.Clone(b), make([]byte, userHeaderLength)...))
		to := sender(userHeader(0, from, 0))
		if from.QP = from.queuePair(); from.GID == [16]byte{} {
			from.gidIndex = 0
		}
		if to != from {
			t.Errorf("from %+v, to %+v", from, to)
		}
	})
}

func files(contents map[string]string) fstest.MapFS {
	tree := fstest.MapFS{}
	for name, text := range contents {
		tree[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return tree
}

func TestFindPath(t *testing.T) {
	class := files(map[string]string{
		"issm1/ibdev": "mlx5_1", "issm1/port": "2", "umad0/ibdev": "mlx5_10", "umad0/port": "2",
		"umad1/ibdev": "mlx5_1", "umad2/ibdev": "mlx5_1", "umad2/port": "2",
	})
	if got, err := findPath(class, "mlx5_1", 2); got != "/dev/infiniband/umad2" {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := findPath(class, "mlx5_1", 1); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a port without a device: %v", err)
	}
}

func TestReadPort(t *testing.T) {
	const dir = "mlx5_0/ports/2/"
	class := files(map[string]string{
		dir + "state": "4: ACTIVE", dir + "link_layer": "InfiniBand", dir + "lid": "0x1f", dir + "sm_lid": "0x2", dir + "sm_sl": "3",
		dir + "cap_mask": "0x00080002", dir + "gids/0": "fe80:0000:0000:0000:0000:0000:0000:0009",
		dir + "pkeys/0": "0xffff", dir + "pkeys/1": "0x8001",
	})
	want := Port{
		Device: "mlx5_0", Number: 2, InfiniBand: true, Active: true, LID: 31, SMLID: 2, SMSL: 3,
		GID: [16]byte{0xfe, 0x80, 15: 9}, PKeys: []uint16{0xffff, 0x8001}, Capabilities: 0x80002, QP: 1,
	}
	if got, err := readPort(class, "mlx5_0", 2); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, name := range []string{"sm_lid", "gids/0"} {
		partial := maps.Clone(class)
		delete(partial, dir+name)
		if _, err := readPort(partial, "mlx5_0", 2); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("without %s: %v", name, err)
		}
	}
}

func TestOpenSaysWhatIsWrong(t *testing.T) {
	t.Setenv("IBSIM_SOCKNAME", t.Name())
	for name, want := range map[string]string{
		"sim:":                           "1 to 31 bytes",
		"sim:" + strings.Repeat("n", 32): "1 to 31 bytes",
		"sim:node":                       "ibsim is not running",
		t.TempDir():                      "not a umad device",
		t.TempDir() + "/umad0":           "no such file",
	} {
		if _, err := Open(name, Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", name, err, want)
		}
	}
}
