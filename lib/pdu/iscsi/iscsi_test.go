package iscsi

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func header(t testing.TB, spelled string) *Header {
	t.Helper()
	wire, err := hex.DecodeString(strings.ReplaceAll(spelled, " ", ""))
	if err != nil || len(wire) != HeaderLength {
		t.Fatalf("a fixture has %d bytes: %v", len(wire), err)
	}
	return (*Header)(wire)
}

type encoder[T any] interface {
	*T
	Encode(*Header)
}

func check[T comparable, P encoder[T]](t *testing.T, parse func(*Header) T, want T, spelled string) {
	t.Helper()
	wire := header(t, spelled)
	if got := parse(wire); got != want {
		t.Errorf("parsed %T%+v, want %+v", got, got, want)
	}
	got := (*Header)(slices.Repeat([]byte{0xee}, HeaderLength))
	if P(&want).Encode(got); *got != *wire {
		t.Errorf("encoded %T as\n%x, want\n%x", want, *got, *wire)
	}
}

// These are laid out as Linux 6.12 and tgt send them.
func TestAsPeersSend(t *testing.T) {
	isid := [6]byte{0x00, 0x02, 0x3d, 0, 0, 1}
	check(t, ParseLoginRequest, LoginRequest{Transit: true, CurrentStage: StageOperational, NextStage: StageFullFeature, DataLength: 453, ISID: isid},
		"43870000 000001c5 00023d00 00010000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000")
	check(t, ParseLoginResponse, LoginResponse{
		Transit: true, CurrentStage: StageOperational, NextStage: StageFullFeature, DataLength: 355, ISID: isid, TSIH: 256, Sequence: Sequence{MaxCmdSN: 1},
	}, "23870000 00000163 00023d00 00010100 00000000 00000000 00000000 00000000 00000001 00000000 00000000 00000000")
	check(t, ParseSCSICommand, SCSICommand{
		Final: true, Read: true, Attribute: AttributeSimple, TaskTag: 0x02000000, ExpectedLength: 66, CmdSN: 1, ExpStatSN: 2, CDB: [16]byte{0x12, 4: 66},
	}, "01c10000 00000000 00000000 00000000 02000000 00000042 00000001 00000002 12000000 42000000 00000000 00000000")
	check(t, ParseSCSICommand, SCSICommand{
		Final: true, Write: true, Attribute: AttributeSimple, LUN: 1 << 48, TaskTag: 0x44000000, ExpectedLength: 4096, CmdSN: 67, ExpStatSN: 68, CDB: [16]byte{0x2a, 8: 8},
	}, "01a10000 00000000 00010000 00000000 44000000 00001000 00000043 00000044 2a000000 00000000 08000000 00000000")
	check(t, ParseSCSIResponse, SCSIResponse{Underflow: true, Status: 2, DataLength: 20, TaskTag: 0x32000000, Sequence: Sequence{50, 50, 178}, Residual: 512},
		"21820002 00000014 00000000 00000000 32000000 00000000 00000032 00000032 000000b2 00000000 00000000 00000200")
	check(t, ParseNOPIn, NOPIn{TaskTag: NoTag, TransferTag: NoTag, Sequence: Sequence{68, 67, 195}},
		"20800000 00000000 00000000 00000000 ffffffff ffffffff 00000044 00000043 000000c3 00000000 00000000 00000000")
	check(t, ParseLogoutRequest, LogoutRequest{Immediate: true, TaskTag: 0x48000000, CmdSN: 71, ExpStatSN: 72},
		"46800000 00000000 00000000 00000000 48000000 00000000 00000047 00000048 00000000 00000000 00000000 00000000")
}

// These follow the diagrams of RFC 7143 section 11, with a value of its own in each field.
func TestAsTheRFCDraws(t *testing.T) {
	const lun = 0x0102030405060708
	seq := Sequence{3, 4, 5}
	check(t, ParseSCSIResponse, SCSIResponse{Overflow: true, Response: 1, Status: 8, DataLength: MaxDataLength, TaskTag: 1, Sequence: seq, ExpDataSN: 6, Residual: 8},
		"21840108 00ffffff 00000000 00000000 00000001 00000000 00000003 00000004 00000005 00000006 00000000 00000008")
	check(t, ParseDataOut, DataOut{Final: true, DataLength: 9, LUN: lun, TaskTag: 1, TransferTag: 2, ExpStatSN: 4, DataSN: 6, Offset: 7},
		"05800000 00000009 01020304 05060708 00000001 00000002 00000000 00000004 00000000 00000006 00000007 00000000")
	check(t, ParseDataIn, DataIn{Final: true, Underflow: true, HasStatus: true, Status: 4, DataLength: 9, TaskTag: 1, TransferTag: NoTag, Sequence: seq, DataSN: 6, Offset: 7, Residual: 8},
		"25830004 00000009 00000000 00000000 00000001 ffffffff 00000003 00000004 00000005 00000006 00000007 00000008")
	check(t, ParseDataIn, DataIn{Acknowledge: true, Overflow: true, LUN: lun},
		"25440000 00000000 01020304 05060708 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000")
	check(t, ParseR2T, R2T{LUN: lun, TaskTag: 1, TransferTag: 2, Sequence: seq, R2TSN: 6, Offset: 7, Length: 8},
		"31800000 00000000 01020304 05060708 00000001 00000002 00000003 00000004 00000005 00000006 00000007 00000008")
	check(t, ParseLoginRequest, LoginRequest{Continue: true, VersionMax: 2, VersionMin: 1, TSIH: 9, TaskTag: 1, CID: 2, CmdSN: 3, ExpStatSN: 4},
		"43400201 00000000 00000000 00000009 00000001 00020000 00000003 00000004 00000000 00000000 00000000 00000000")
	check(t, ParseLoginResponse, LoginResponse{Continue: true, VersionMax: 2, VersionActive: 1, TaskTag: 1, Sequence: seq, Status: LoginTargetNotFound},
		"23400201 00000000 00000000 00000000 00000001 00000000 00000003 00000004 00000005 02030000 00000000 00000000")
	check(t, ParseTextRequest, TextRequest{Immediate: true, Final: true, DataLength: 9, LUN: lun, TaskTag: 1, TransferTag: 2, CmdSN: 3, ExpStatSN: 4},
		"44800000 00000009 01020304 05060708 00000001 00000002 00000003 00000004 00000000 00000000 00000000 00000000")
	check(t, ParseTextResponse, TextResponse{Continue: true, DataLength: 9, LUN: lun, TaskTag: 1, TransferTag: 2, Sequence: seq},
		"24400000 00000009 01020304 05060708 00000001 00000002 00000003 00000004 00000005 00000000 00000000 00000000")
	check(t, ParseNOPOut, NOPOut{Immediate: true, DataLength: 9, LUN: lun, TaskTag: 1, TransferTag: 2, CmdSN: 3, ExpStatSN: 4},
		"40800000 00000009 01020304 05060708 00000001 00000002 00000003 00000004 00000000 00000000 00000000 00000000")
	check(t, ParseLogoutRequest, LogoutRequest{Reason: LogoutCloseConnection, TaskTag: 1, CID: 2, CmdSN: 3, ExpStatSN: 4},
		"06810000 00000000 00000000 00000000 00000001 00020000 00000003 00000004 00000000 00000000 00000000 00000000")
	check(t, ParseLogoutResponse, LogoutResponse{Result: LogoutCleanupFailed, TaskTag: 1, Sequence: seq, Time2Wait: 6, Time2Retain: 7},
		"26800300 00000000 00000000 00000000 00000001 00000000 00000003 00000004 00000005 00000000 00060007 00000000")
	check(t, ParseTaskRequest, TaskRequest{Immediate: true, Function: TaskLUNReset, LUN: lun, TaskTag: 1, ReferencedTag: 2, CmdSN: 3, ExpStatSN: 4, RefCmdSN: 5, ExpDataSN: 6},
		"42850000 00000000 01020304 05060708 00000001 00000002 00000003 00000004 00000005 00000006 00000000 00000000")
	check(t, ParseTaskResponse, TaskResponse{Result: TaskRejected, TaskTag: 1, Sequence: seq},
		"2280ff00 00000000 00000000 00000000 00000001 00000000 00000003 00000004 00000005 00000000 00000000 00000000")
	check(t, ParseReject, Reject{Reason: RejectInvalidField, DataLength: 48, Sequence: seq, DataSN: 6},
		"3f800900 00000030 00000000 00000000 ffffffff 00000000 00000003 00000004 00000005 00000006 00000000 00000000")
	check(t, ParseAsyncMessage, AsyncMessage{DataLength: 9, LUN: lun, Sequence: seq, Event: AsyncDropConnection, VendorCode: 1, Parameter1: 6, Parameter2: 7, Parameter3: 8},
		"32800000 00000009 01020304 05060708 ffffffff 00000000 00000003 00000004 00000005 02010006 00070008 00000000")
}

func TestAccessors(t *testing.T) {
	h := header(t, "c1800000 02010203 00000000 00000000 00000001 00000002 00000003 00000004 00000005 00000000 00000000 00000000")
	got := fmt.Sprint(h.Opcode(), h.Immediate(), h.Final(), h.AHSLength(), h.DataLength(), h.TaskTag(), h.CmdSN(), Opcode(0x1c))
	if want := "SCSI Command true true 8 66051 1 3 opcode 0x1c"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := []int{Padding(0), Padding(1), Padding(3), Padding(4)}; !slices.Equal(got, []int{0, 3, 1, 0}) {
		t.Errorf("padding is %v", got)
	}
}

func TestBeforeWraps(t *testing.T) {
	for _, pair := range [][2]uint32{{0, 1}, {0xffffffff, 0}, {0xfffffff0, 0x7fffffef}} {
		if a, b := pair[0], pair[1]; !Before(a, b) || Before(b, a) || Before(a, a) {
			t.Errorf("%#x should precede %#x, and nothing else", a, b)
		}
	}
}

func TestCodecsDoNotAllocate(t *testing.T) {
	if n := testing.AllocsPerRun(10, func() {
		var h Header
		command, data := ParseSCSICommand(&h), ParseDataIn(&h)
		command.Encode(&h)
		data.Encode(&h)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func stable[T comparable, P encoder[T]](t *testing.T, parse func(*Header) T, h Header) {
	first := parse(&h)
	if P(&first).Encode(&h); parse(&h) != first {
		t.Errorf("%T%+v became %+v", first, first, parse(&h))
	}
}

func FuzzHeaders(f *testing.F) {
	f.Add(slices.Repeat([]byte{0xff}, HeaderLength))
	f.Add([]byte("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuv"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var h Header
		copy(h[:], wire)
		stable(t, ParseSCSICommand, h)
		stable(t, ParseSCSIResponse, h)
		stable(t, ParseDataOut, h)
		stable(t, ParseDataIn, h)
		stable(t, ParseR2T, h)
		stable(t, ParseLoginRequest, h)
		stable(t, ParseLoginResponse, h)
		stable(t, ParseTextRequest, h)
		stable(t, ParseTextResponse, h)
		stable(t, ParseNOPOut, h)
		stable(t, ParseNOPIn, h)
		stable(t, ParseLogoutRequest, h)
		stable(t, ParseLogoutResponse, h)
		stable(t, ParseTaskRequest, h)
		stable(t, ParseTaskResponse, h)
		stable(t, ParseReject, h)
		stable(t, ParseAsyncMessage, h)
	})
}
