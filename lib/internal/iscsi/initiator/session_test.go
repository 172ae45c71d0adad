package initiator

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
	"rdmastor/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testName = "iqn.2026-01.test:initiator"

func dial(t testing.TB, url string, depth int) (*Session, error) {
	t.Helper()
	u, err := ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	s, err := Dial(u, Options{InitiatorName: testName, Depth: depth, Timeout: time.Minute})
	if err == nil {
		t.Cleanup(s.Close)
	}
	return s, err
}

func open(t testing.TB, config targettest.Config, depth int) (*Disk, *targettest.Target) {
	t.Helper()
	target := targettest.Start(t, config)
	s, err := dial(t, target.URL(), depth)
	if err != nil {
		t.Fatal(err)
	}
	disk, err := s.OpenDisk(0)
	if err != nil {
		t.Fatal(err)
	}
	return disk, target
}

func noise(seed byte, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// on intercepts the commands with one operation code.
func on(op scsi.Opcode, handle func(*targettest.Conn, targettest.PDU)) func(*targettest.Conn, targettest.PDU) bool {
	return func(c *targettest.Conn, p targettest.PDU) bool {
		if p.Header.Opcode() != iscsi.OpSCSICommand || iscsi.ParseSCSICommand(&p.Header).CDB[0] != byte(op) {
			return false
		}
		handle(c, p)
		return true
	}
}

func read(d *Disk, length int) error {
	var c Command
	d.PrepareRead(&c, make([]byte, length), 0)
	return d.Do(&c)
}

func write(d *Disk, length int) error {
	var c Command
	d.PrepareWrite(&c, make([]byte, length), 0)
	return d.Do(&c)
}

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got error %v, want %v with %q", err, kind, words)
	}
}

func bothTransports(t *testing.T, test func(t *testing.T, iser bool)) {
	t.Run("tcp", func(t *testing.T) { test(t, false) })
	t.Run("iser", func(t *testing.T) { test(t, true) })
}

func runAll(t *testing.T, d *Disk, commands []Command) {
	t.Helper()
	for i := range commands {
		d.Submit(&commands[i])
	}
	for left := len(commands); left > 0; {
		finished, err := d.Wait()
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range finished {
			if left--; c.Err != nil || c.Transferred != len(c.Data) {
				t.Fatalf("a command moved %d of %d bytes: %v", c.Transferred, len(c.Data), c.Err)
			}
		}
	}
}

func TestDataLandsWhereItShould(t *testing.T) {
	// Around the mock's segment length, first burst and longest burst.
	sizes := []int{512, 3584, 4096, 4608, 8192, 16384, 16896, 65536, 82432, 1 << 20, 512, 4096}
	for name, config := range map[string]targettest.Config{
		"immediate and unsolicited": {},
		"immediate only":            {Answers: map[string]string{"InitialR2T": "Yes"}},
		"unsolicited only":          {Answers: map[string]string{"ImmediateData": "No"}},
		"solicited only":            {Answers: map[string]string{"ImmediateData": "No", "InitialR2T": "Yes"}},
		"short first burst":         {Answers: map[string]string{"FirstBurstLength": "1024"}},
		"window of one":             {Window: 1},
		"iser, the RFC's rule":      {ISER: true},
		"iser, Linux's rule":        {ISER: true, LinuxAddressing: true},
		"iser, no immediate data":   {ISER: true, Answers: map[string]string{"ImmediateData": "No"}},
		"iser, short first burst":   {ISER: true, Answers: map[string]string{"FirstBurstLength": "1024"}},
		"iser, window of two":       {ISER: true, Window: 2},
	} {
		t.Run(name, func(t *testing.T) {
			config.Disk = noise(1, 2<<20)
			d, target := open(t, config, 8)
			want, got := slices.Clone(config.Disk), slices.Clone(config.Disk)
			writes, reads := make([]Command, len(sizes)), make([]Command, len(sizes))
			offset := 512
			for i, size := range sizes {
				copy(want[offset:], noise(byte(i+2), size))
				d.PrepareWrite(&writes[i], want[offset:][:size], int64(offset))
				d.PrepareRead(&reads[i], got[offset:][:size], int64(offset))
				offset += size + 512
			}
			runAll(t, d, writes)
			if !bytes.Equal(target.Disk(), want) {
				t.Error("the target's disk differs from what was written")
			}
			runAll(t, d, reads)
			if !bytes.Equal(got, want) {
				t.Error("what was read differs from the target's disk")
			}
			if err := d.Logout(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestISERWritesAreWhollyImmediateOrWhollySolicited(t *testing.T) {
	d, _ := open(t, targettest.Config{ISER: true, Intercept: on(scsi.Write10, func(c *targettest.Conn, p targettest.PDU) {
		if c.Key("InitialR2T") != "Yes" || c.Key("TaggedBufferForSolicitedDataOnly") != "No" {
			t.Error("the login did not rule out unsolicited Data-Out and declare the address rule")
		}
		length := int(iscsi.ParseSCSICommand(&p.Header).ExpectedLength)
		if fits := length <= 4096; p.Control.WriteValid == fits || fits && len(p.Data) != length || !fits && len(p.Data) != 0 {
			t.Errorf("a write of %d bytes has %d immediate ones and %+v", length, len(p.Data), p.Control)
		}
		c.Execute(p)
	})}, 1)
	for _, length := range []int{512, 4096, 4608, 65536} {
		if err := write(d, length); err != nil {
			t.Fatal(err)
		}
	}
}

func TestISERTargetReachesOnlyTheCommandsBuffer(t *testing.T) {
	const length = 8192
	var previous targettest.PDU
	for name, test := range map[string]struct {
		op     scsi.Opcode
		misuse func(*targettest.Conn, targettest.PDU) error
	}{
		"a finished read's key": {scsi.Read10, func(c *targettest.Conn, _ targettest.PDU) error {
			return c.RDMA(verbs.OpWrite, previous.Control.ReadSTag, previous.Control.ReadAddr, make([]byte, 8))
		}},
		"a finished write's key": {scsi.Write10, func(c *targettest.Conn, _ targettest.PDU) error {
			return c.RDMA(verbs.OpRead, previous.Control.WriteSTag, previous.Control.WriteAddr, make([]byte, 8))
		}},
		"fetching from a read's buffer": {scsi.Read10, func(c *targettest.Conn, p targettest.PDU) error {
			return c.RDMA(verbs.OpRead, p.Control.ReadSTag, p.Control.ReadAddr, make([]byte, 8))
		}},
		"storing into a write's buffer": {scsi.Write10, func(c *targettest.Conn, p targettest.PDU) error {
			return c.RDMA(verbs.OpWrite, p.Control.WriteSTag, p.Control.WriteAddr, make([]byte, 8))
		}},
		"fetching past the end": {scsi.Write10, func(c *targettest.Conn, p targettest.PDU) error {
			return c.RDMA(verbs.OpRead, p.Control.WriteSTag, p.Control.WriteAddr, make([]byte, length+1))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			first := true
			d, _ := open(t, targettest.Config{ISER: true, Intercept: on(test.op, func(c *targettest.Conn, p targettest.PDU) {
				if first || test.misuse(c, p) == nil {
					first, previous = false, p
					c.Execute(p)
				}
			})}, 1)
			run := map[scsi.Opcode]func(*Disk, int) error{scsi.Read10: read, scsi.Write10: write}[test.op]
			if err := run(d, length); err != nil {
				t.Fatal(err)
			}
			wantError(t, run(d, length), ErrLost, "")
		})
	}
}

func TestWrongLengthFailsOnlyItsCommand(t *testing.T) {
	bothTransports(t, func(t *testing.T, iser bool) {
		d, _ := open(t, targettest.Config{ISER: iser, Intercept: on(scsi.Read10, func(c *targettest.Conn, p targettest.PDU) {
			c.Succeed(p, make([]byte, 1024))
		})}, 1)
		wantError(t, read(d, 2048), nil, "moved only 1024 of 2048 bytes")
		wantError(t, read(d, 512), nil, "512 bytes more")
		if err := read(d, 1024); err != nil {
			t.Fatal(err)
		}
	})
}

func TestSuccessWithoutTheDataIsAnError(t *testing.T) {
	good := func(c *targettest.Conn, p targettest.PDU) { c.Fail(p, scsi.Good, scsi.Sense{}) }
	d, _ := open(t, targettest.Config{Intercept: on(scsi.Read10, good)}, 1)
	wantError(t, read(d, 512), nil, "moved only 0 of 512 bytes")
	d, _ = open(t, targettest.Config{Intercept: on(scsi.Write10, good)}, 1)
	wantError(t, write(d, 65536), nil, "moved only 16384 of 65536 bytes")
}

func TestRetries(t *testing.T) {
	reset := scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOnOrReset}
	for _, test := range []struct {
		status          scsi.Status
		sense           scsi.Sense
		refusals, tries int32
		words           string
	}{
		{scsi.CheckCondition, reset, 3, 4, ""},
		{scsi.CheckCondition, reset, 1000, maxAttentions + 1, "power on or reset"},
		{scsi.Busy, scsi.Sense{}, 3, 4, ""},
		{scsi.TaskSetFull, scsi.Sense{}, 3, 4, ""},
		{scsi.CheckCondition, scsi.Sense{Key: scsi.MediumError, Code: scsi.WriteError}, 1, 1, "write error"},
		{scsi.ReservationConflict, scsi.Sense{}, 1, 1, scsi.ReservationConflict.String()},
	} {
		t.Run(fmt.Sprint(test.status, test.refusals), func(t *testing.T) {
			bothTransports(t, func(t *testing.T, iser bool) {
				var tries atomic.Int32
				d, _ := open(t, targettest.Config{ISER: iser, Intercept: on(scsi.Write10, func(c *targettest.Conn, p targettest.PDU) {
					if tries.Add(1) <= test.refusals {
						c.Fail(p, test.status, test.sense)
					} else {
						c.Execute(p)
					}
				})}, 1)
				if err := write(d, 32768); test.words != "" {
					wantError(t, err, nil, test.words)
				} else if err != nil {
					t.Error(err)
				}
				if tries.Load() != test.tries {
					t.Errorf("%d tries, want %d", tries.Load(), test.tries)
				}
			})
		})
	}
}

func TestEndlessBusyEnds(t *testing.T) {
	d, _ := open(t, targettest.Config{Intercept: on(scsi.Read10, func(c *targettest.Conn, p targettest.PDU) {
		c.Fail(p, scsi.Busy, scsi.Sense{})
	})}, 1)
	d.options.Timeout = 200 * time.Millisecond
	// On a loaded machine the last answer may itself come too late.
	if err := read(d, 512); !errors.Is(err, ErrTimeout) {
		wantError(t, err, nil, scsi.Busy.String())
	}
}

func TestPingsAreAnsweredAndDoNotPutOffTheTimeout(t *testing.T) {
	bothTransports(t, func(t *testing.T, iser bool) {
		var held targettest.PDU
		answers, patience := 0, 3
		d, _ := open(t, targettest.Config{ISER: iser, Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
			if p.Header.Opcode() == iscsi.OpNOPOut {
				if got := iscsi.ParseNOPOut(&p.Header); !got.Immediate || got.TaskTag != iscsi.NoTag || got.TransferTag != 9 || got.LUN != 7 {
					t.Errorf("the answer to a ping is %+v", got)
				}
				if answers++; answers == patience {
					c.Execute(held)
					return true
				}
			} else if !on(scsi.Read10, func(*targettest.Conn, targettest.PDU) { held = p })(c, p) {
				return false
			}
			c.Send(&iscsi.NOPIn{LUN: 7, TaskTag: iscsi.NoTag, TransferTag: 9}, nil)
			return true
		}}, 1)
		if err := read(d, 512); err != nil {
			t.Fatal(err)
		}
		d.options.Timeout = 50 * time.Millisecond
		wantError(t, read(d, 512), ErrTimeout, "did not finish a command within 50ms")
	})
}

func TestClosedWindowTimesOut(t *testing.T) {
	d, _ := open(t, targettest.Config{}, 1)
	d.state.MaxCmdSN, d.options.Timeout = d.state.CmdSN-1, 20*time.Millisecond
	wantError(t, read(d, 512), ErrTimeout, "no room")
}

func TestBrokenTargetEndsTheSession(t *testing.T) {
	type pdu = targettest.Encoder
	for name, test := range map[string]struct {
		op     scsi.Opcode
		answer func(tag uint32) pdu
		data   int
		words  string
	}{
		"data with a gap":   {scsi.Read10, func(tag uint32) pdu { return &iscsi.DataIn{TaskTag: tag, Offset: 4, DataLength: 4} }, 4, "for offset 4"},
		"too much data":     {scsi.Read10, func(tag uint32) pdu { return &iscsi.DataIn{TaskTag: tag, DataLength: 1 << 20} }, 0, "1048576 bytes"},
		"data for a write":  {scsi.Write10, func(tag uint32) pdu { return &iscsi.DataIn{TaskTag: tag, DataLength: 4} }, 4, "for a write"},
		"R2T for a read":    {scsi.Read10, func(tag uint32) pdu { return &iscsi.R2T{TaskTag: tag, Length: 512} }, 0, "for a read"},
		"R2T past the end":  {scsi.Write10, func(tag uint32) pdu { return &iscsi.R2T{TaskTag: tag, Offset: 512, Length: 1} }, 0, "asked for 1 bytes"},
		"an earlier tag":    {scsi.Read10, func(tag uint32) pdu { return &iscsi.SCSIResponse{TaskTag: tag - 1<<slotBits} }, 0, "not in flight"},
		"an unasked answer": {scsi.Read10, func(tag uint32) pdu { return &iscsi.TextResponse{TaskTag: tag} }, 0, "unexpected Text Response"},
		"a reject":          {scsi.Read10, func(uint32) pdu { return &iscsi.Reject{Reason: iscsi.RejectInvalidField} }, 0, "invalid PDU field"},
	} {
		t.Run(name, func(t *testing.T) {
			d, _ := open(t, targettest.Config{Intercept: on(test.op, func(c *targettest.Conn, p targettest.PDU) {
				c.Send(test.answer(p.Header.TaskTag()), make([]byte, test.data))
			})}, 1)
			run := map[scsi.Opcode]func(*Disk, int) error{scsi.Read10: read, scsi.Write10: write}[test.op]
			wantError(t, run(d, 512), nil, test.words)
			wantError(t, d.Sync(), nil, test.words)
		})
	}
}

func TestHangUpIsExplained(t *testing.T) {
	d, _ := open(t, targettest.Config{Intercept: on(scsi.Read10, func(c *targettest.Conn, _ targettest.PDU) {
		c.Send(&iscsi.AsyncMessage{Event: iscsi.AsyncDropSession}, nil)
		c.Close()
	})}, 1)
	wantError(t, read(d, 512), ErrLost, "dropping all connections")
}

func TestSendTargetsJoinsItsParts(t *testing.T) {
	var text []byte
	var want []Target
	for i := range 500 {
		want = append(want, Target{fmt.Sprint("iqn.2026-01.test:", i), []string{"192.0.2.1:3260,1", "[2001:db8::1]:3260,2"}})
		text = fmt.Appendf(text, "TargetName=%s\x00TargetAddress=%s\x00TargetAddress=%s\x00", want[i].Name, want[i].Addresses[0], want[i].Addresses[1])
	}
	bothTransports(t, func(t *testing.T, iser bool) {
		u, err := ParseURL(targettest.Start(t, targettest.Config{ISER: iser, SendTargets: text}).Portal())
		if err != nil {
			t.Fatal(err)
		}
		got, _, err := Discover(u, Options{InitiatorName: testName})
		if err != nil || fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("got %d targets and error %v, want the %d sent", len(got), err, len(want))
		}
	})
}
