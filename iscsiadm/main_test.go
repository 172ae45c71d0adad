package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

type outcome struct {
	status   int
	out, err string
}

func iscsiadm(in io.Reader, format string, args ...any) outcome {
	var out, err strings.Builder
	status := run(strings.Fields(fmt.Sprintf(format, args...)), stdio{in, &out, &err})
	return outcome{status, out.String(), err.String()}
}

func (o outcome) want(t *testing.T, status int, words string) outcome {
	t.Helper()
	if o.status != status || !strings.Contains(o.err, words) || (status == 0) != (o.err == "") {
		t.Errorf("exit status %d and %q, want %d and %q", o.status, o.err, status, words)
	}
	return o
}

func noise(seed byte, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func fileOf(t *testing.T, data []byte) *os.File {
	path := filepath.Join(t.TempDir(), "input")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

func commandOf(p targettest.PDU) (op scsi.Opcode, block int) {
	if p.Header.Opcode() != iscsi.OpSCSICommand {
		return scsi.TestUnitReady, 0
	}
	cdb := iscsi.ParseSCSICommand(&p.Header).CDB
	return scsi.Opcode(cdb[0]), int(cdb[4])<<8 | int(cdb[5])
}

// failing makes a disk of 4 KiB commands, on which op fails from a block onward.
func failing(op scsi.Opcode, from int) targettest.Config {
	return targettest.Config{Disk: noise(1, 1<<20), MaxBlocks: 8, Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
		if got, block := commandOf(p); got != op || block < from {
			return false
		}
		c.Fail(p, scsi.CheckCondition, scsi.Sense{Key: scsi.MediumError, Code: scsi.WriteError})
		return true
	}}
}

func TestAnyRangeIsExactAndSparesItsNeighbours(t *testing.T) {
	const size = 3 << 19
	for name, config := range map[string]targettest.Config{
		"tcp":                  {},
		"iser":                 {ISER: true},
		"4 KiB blocks, 3 each": {ISER: true, LinuxAddressing: true, BlockSize: 4096, MaxBlocks: 3},
		"520-byte blocks":      {BlockSize: 520},
	} {
		t.Run(name, func(t *testing.T) {
			config.Disk = noise(0, size-size%max(config.BlockSize, 512))
			target, want := targettest.Start(t, config), config.Disk
			for i, r := range [][2]int{
				{0, 0}, {7, 0}, {0, 1}, {1, 1}, {511, 2}, {700, 100}, {4096, 4096}, {4095, 12290},
				{12345, 1200001}, {len(want) - 1, 1}, {len(want), 0}, {0, len(want)},
			} {
				offset, data := r[0], noise(byte(i+1), r[1])
				copy(want[offset:], data)
				iscsiadm(iotest.HalfReader(bytes.NewReader(data)), "-m io -o write --offset %d %s", offset, target.URL()).want(t, 0, "")
				if history := target.History(); !bytes.Equal(target.Disk(), want) || history[len(history)-1] != scsi.SynchronizeCache10 {
					t.Fatalf("after writing %v the disk is wrong, or was not flushed", r)
				}
				if iscsiadm(nil, "-m io -o read --offset %d --length %d %s", offset, len(data), target.URL()).want(t, 0, "").out != string(data) {
					t.Fatalf("reading %v gave other bytes", r)
				}
			}
			if iscsiadm(nil, "-m io -o read --offset 1K %s", target.URL()).want(t, 0, "").out != string(want[1024:]) {
				t.Error("reading to the end gave other bytes")
			}
		})
	}
}

func TestInputOfTheWrongLength(t *testing.T) {
	input := noise(1, 5000)
	pipe := func() io.Reader { return bytes.NewReader(input) }
	for _, test := range []struct {
		in              io.Reader
		flags           string
		status, written int
		words           string
	}{
		{pipe(), "", 1, 4093, "the input is longer than the disk; wrote 4093 bytes from offset 3"},
		{fileOf(t, input), "", 1, 0, "it has 5000 bytes, and 4093 fit from offset 3; wrote 0 bytes"},
		{pipe(), "--length 1000", 0, 1000, ""},
		{fileOf(t, input), "--length 1000", 0, 1000, ""},
		{io.LimitReader(pipe(), 10), "--length 11", 1, 10, "shorter than --length; wrote 10 bytes"},
		{fileOf(t, input[:10]), "--length 11", 1, 0, "fewer than --length 11; wrote 0 bytes"},
		{pipe(), "--length 4094", 7, 0, "passes the end of the disk"},
		{io.MultiReader(io.LimitReader(pipe(), 10), iotest.ErrReader(errors.New("bad tape"))), "", 1, 10, "bad tape; wrote 10 bytes"},
	} {
		want := noise(2, 4096)
		target := targettest.Start(t, targettest.Config{Disk: want})
		iscsiadm(test.in, "-m io -o write --offset 3 %s %s", test.flags, target.URL()).want(t, test.status, test.words)
		if copy(want[3:], input[:test.written]); !bytes.Equal(target.Disk(), want) {
			t.Errorf("%q: the disk does not have exactly the first %d bytes", test.words, test.written)
		}
	}
}

func TestDiskErrors(t *testing.T) {
	target := targettest.Start(t, failing(scsi.Read10, 80))
	if got := iscsiadm(nil, "-m io -o read %s", target.URL()).want(t, 1, "reading 4096 bytes at offset 40960: "); got.out != string(target.Disk()[:40960]) {
		t.Errorf("the output is not the %d bytes before the failure", 40960)
	}
	iscsiadm(nil, "-m io -o bench --rw read --time 1m %s", target.URL()).want(t, 1, "at offset 40960")
	before := target.Disk()
	iscsiadm(strings.NewReader("x"), "-m io -o write --offset 50000 %s", target.URL()).want(t, 1, "to keep the rest of it")
	if !bytes.Equal(target.Disk(), before) {
		t.Error("a block that could not be read was overwritten")
	}
	input := noise(3, 1<<19)
	iscsiadm(bytes.NewReader(input), "-m io -o write %s", targettest.Start(t, failing(scsi.Write10, 80)).URL()).
		want(t, 1, "write error (0C/00); wrote 40960 bytes")
	iscsiadm(bytes.NewReader(input), "-m io -o write %s", targettest.Start(t, failing(scsi.SynchronizeCache10, 0)).URL()).
		want(t, 1, "flushing the disk's cache")
}

// A stalled stream is empty, and takes anything, but only once it is released.
type stalled chan struct{}

func (s stalled) Read([]byte) (int, error)    { <-s; return 0, io.EOF }
func (s stalled) Write(p []byte) (int, error) { <-s; return len(p), nil }

func TestPingsAreAnsweredWhileAStreamBlocks(t *testing.T) {
	for _, op := range []string{"read", "write"} {
		stream, pings := make(stalled), uint32(0)
		target := targettest.Start(t, targettest.Config{Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
			command, _ := commandOf(p)
			// The chain of pings outlasts every command that can run without the stream.
			if command == scsi.ServiceActionIn16 || p.Header.Opcode() == iscsi.OpNOPOut {
				if pings++; pings == 100 {
					close(stream)
				} else {
					c.Send(&iscsi.NOPIn{TaskTag: iscsi.NoTag, TransferTag: pings}, nil)
				}
			}
			return false
		}})
		var err strings.Builder
		if status := run([]string{"-m", "io", "-o", op, target.URL()}, stdio{stream, stream, &err}); status != 0 {
			t.Errorf("%s: exit status %d: %s", op, status, &err)
		}
	}
}

func TestOutputThatFails(t *testing.T) {
	var err strings.Builder
	target := targettest.Start(t, targettest.Config{MaxBlocks: 8})
	status := run([]string{"-m", "io", "-o", "read", target.URL()}, stdio{nil, fileOf(t, nil), &err})
	outcome{status: status, err: err.String()}.want(t, 1, "writing the output")
}

func TestTerminalsAreRefused(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		t.Skip("no pseudo-terminal:", err)
	}
	defer terminal.Close()
	target := targettest.Start(t, targettest.Config{})
	for _, op := range []string{"read", "write"} {
		var err strings.Builder
		status := run([]string{"-m", "io", "-o", op, "--length", "0", target.URL()}, stdio{terminal, terminal, &err})
		outcome{status: status, err: err.String()}.want(t, 7, "a terminal")
	}
}

func TestInfo(t *testing.T) {
	target := targettest.Start(t, targettest.Config{
		ISER: true, MaxBlocks: 128, SendTargets: []byte("TargetName=iqn.a\x00TargetAddress=192.0.2.1:3260,1\x00TargetName=iqn.b\n\x00"),
	})
	want := `Target:          iqn.2026-01.test:mock
Portal:          ` + target.Addr + `
Transport:       iSER (iwarp, CRC on)
LUN:             0
Vendor:          TEST
Product:         Mock disk
Revision:        1.0
Serial:          serial\x1b[2J
WWID:            ` + targettest.WWID + `
Size:            1 MiB (1048576 bytes)
Block size:      512 B
Max transfer:    64 KiB
Access:          read-write
`
	if got := iscsiadm(nil, "-m io -o info --crc %s", target.URL()).want(t, 0, "").out; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	got := iscsiadm(nil, "-m io -o info --json %s", target.URL()).want(t, 0, "").out
	for _, field := range []string{`"version": 1`, `"transport": "iser"`, `"size": 1048576`, `"wwid": "` + targettest.WWID, `"InitialR2T": "Yes"`} {
		if !strings.Contains(got, field) || !json.Valid([]byte(got)) {
			t.Errorf("no %s in %s", field, got)
		}
	}
	if got := iscsiadm(nil, "-m io -o info %s", target.Portal()).want(t, 0, "").out; got != "192.0.2.1:3260,1 iqn.a\n"+target.Addr+" iqn.b\\n\n" {
		t.Errorf("the list is %q", got)
	}
}

func TestBenchCountsWhatTheTargetSaw(t *testing.T) {
	for _, rw := range []string{"read", "randread", "write", "randwrite"} {
		before := noise(1, 1<<20)
		target := targettest.Start(t, targettest.Config{Disk: before})
		out := iscsiadm(nil, "-m io -o bench --rw %s --bs 8k --depth 4 --time 20ms --offset 64K --length 100K --destroy-data --json %s",
			rw, target.URL()).want(t, 0, "").out
		var r benchReport
		if err := json.Unmarshal([]byte(out), &r); err != nil {
			t.Fatal(err)
		}
		seen := len(slices.DeleteFunc(target.History(), func(op scsi.Opcode) bool { return op != scsi.Read10 && op != scsi.Write10 }))
		if l := r.Latency; r.IOs != int64(seen) || r.Seconds < 0.02 || r.MiBPerS != r.IOPS/128 || l.Min <= 0 || l.P50 < l.Min || l.Max < l.P99 {
			t.Errorf("the target saw %d commands, and the report is %s", seen, out)
		}
		after := target.Disk()
		if bytes.Equal(after, before) == strings.HasSuffix(rw, "write") {
			t.Errorf("%s: the disk changed, or did not, against expectation", rw)
		}
		if copy(after[64<<10:160<<10], before[64<<10:]); !bytes.Equal(after, before) {
			t.Errorf("%s wrote outside its range", rw)
		}
	}
}

func TestMistakes(t *testing.T) {
	target := targettest.Start(t, targettest.Config{MaxBlocks: 128})
	for args, words := range map[string]string{
		"":                                        "iscsiadm --help",
		"-m io URL":                               "needs -o",
		"-m io -o info":                           "needs a URL",
		"-m io -o info --bogus URL":               "--bogus",
		"-m io -o read " + target.Portal():        "needs /IQN/LUN",
		"-m io -o read --json URL":                "--json does not apply to -o read",
		"-m io -o read --offset 2M URL":           "past the end",
		"-m io -o read --offset=-1 URL":           "--offset",
		"-m io -o info --timeout 0 URL":           "not a positive time",
		"-m io -o info --initiator-name=\x01 URL": "control character",
		"-m io -o bench --rw randwrite URL":       "add --destroy-data",
		"-m io -o bench --rw write URL":           "add --destroy-data",
		"-m io -o bench --depth 1025 URL":         "from 1 to 1024",
		"-m io -o bench --bs 0 URL":               "must be positive",
		"-m io -o bench --bs 1000 URL":            "block size, 512",
		"-m io -o bench --bs 128K URL":            "more than the 64 KiB",
		"-m io -o bench --length 512 URL":         "more than the 512 bytes",
	} {
		iscsiadm(nil, "%s", strings.ReplaceAll(args, "URL", target.URL())).want(t, 7, words)
	}
	if slices.Contains(target.History(), scsi.Write10) {
		t.Error("a refused command wrote to the disk")
	}
}

func TestExitStatuses(t *testing.T) {
	for status, want := range map[iscsi.LoginStatus]int{
		iscsi.LoginNotAuthorized: 24, iscsi.LoginAuthenticationFailed: 24, iscsi.LoginTargetNotFound: 19, iscsi.LoginOutOfResources: 5,
	} {
		target := targettest.Start(t, targettest.Config{Intercept: func(c *targettest.Conn, _ targettest.PDU) bool {
			c.Send(&iscsi.LoginResponse{Status: status}, nil)
			c.Close()
			return true
		}})
		iscsiadm(nil, "-m io -o info %s", target.URL()).want(t, want, status.String())
	}
	for op, want := range map[iscsi.Opcode]int{iscsi.OpLoginRequest: 5, iscsi.OpSCSICommand: 4, iscsi.OpLogoutRequest: 10} {
		target := targettest.Start(t, targettest.Config{Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
			if p.Header.Opcode() == op {
				c.Close()
			}
			return p.Header.Opcode() == op
		}})
		iscsiadm(nil, "-m io -o info %s", target.URL()).want(t, want, "the target closed it")
	}
	target := targettest.Start(t, targettest.Config{})
	iscsiadm(nil, "-m io -o info %s", target.Portal()).want(t, 21, "no target")
	iscsiadm(nil, "-m io -o info %s1", target.URL()).want(t, 21, "no such LUN")

	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	iscsiadm(nil, "-m io -o info --timeout 50ms iser://%v", silent.Addr()).want(t, 8, "timed out after 50ms")
	iscsiadm(nil, "-m io -o info --timeout 1 iscsi://%v", silent.Addr()).want(t, 11, "no Login Response within 1s")
}
