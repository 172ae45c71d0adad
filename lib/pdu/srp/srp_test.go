package srp_test

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"rdmastor/pdu/srp"
)

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		panic(err)
	}
	return b
}

// check compares a value with its bytes both ways, and cuts them short everywhere.
func check[T any](t *testing.T, text string, want T, parse func([]byte) (T, error), appendTo func(*T, []byte) []byte) {
	t.Helper()
	wire := unhex(text)
	if got, err := parse(wire); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("parsed %+v, %v\nwant   %+v", got, err, want)
	}
	if got := appendTo(&want, []byte{0xee}); !bytes.Equal(got[1:], wire) {
		t.Errorf("encoded %x\nwant    %x", got[1:], wire)
	}
	for n := range len(wire) {
		if _, err := parse(wire[:n:n]); err == nil {
			t.Errorf("%T parsed from %d of its %d bytes", want, n, len(wire))
		}
	}
}

const ports = "0102030405060708090a0b0c0d0e0f10 1112131415161718191a1b1c1d1e1f20"

func TestLogin(t *testing.T) {
	request := srp.LoginRequest{
		Tag: 7, MaxIU: 8260, Formats: srp.DirectBuffers | srp.IndirectBuffers, AddChannel: true, Immediate: true, ImmediateOffset: 68,
		Initiator: srp.PortID(unhex(ports)), Target: srp.PortID(unhex(ports)[16:]),
	}
	for layout, text := range map[srp.Layout]string{
		srp.LayoutIB:     "00 00000000000000 0000000000000007 00002044 00000000 0006 81 00 0044 0000" + ports,
		srp.LayoutRDMACM: "0000000000000007 0006 81 00 00002044" + ports + "0044 000000000000",
	} {
		check(t, text, request,
			func(b []byte) (srp.LoginRequest, error) { return srp.ParseLoginRequest(b, layout) },
			func(r *srp.LoginRequest, b []byte) []byte { return r.Append(b, layout) })
	}
	check(t, "c0 000000 00000080 0000000000000007 00002044 00000100 0006 82"+strings.Repeat("00", 25),
		srp.LoginResponse{Tag: 7, Credits: 128, MaxInitiatorIU: 8260, MaxTargetIU: 256, Formats: 6, Others: srp.OtherChannelsKept, Immediate: true},
		srp.ParseLoginResponse, (*srp.LoginResponse).Append)
	check(t, "c2 000000 00010003 0000000000000007 0000000000000000 0006 000000000000",
		srp.LoginReject{Tag: 7, Reason: srp.RejectWrongTarget, Formats: 6}, srp.ParseLoginReject, (*srp.LoginReject).Append)
}

const descriptor = "0000000000001000 00000042 00000200"

func command(formats, buffers string) string {
	return "02 00000000" + formats + "0000000000000007 00000000 0001000000000000 00 02 0000 2a" + strings.Repeat("00", 15) + buffers
}

func parseCommand(b []byte) (c srp.Command, err error) {
	err = c.Parse(b, 68)
	return c, err
}

var commands = []struct {
	text    string
	out, in srp.Buffer
}{
	{text: command("00 00 00", "")},
	{text: command("01 00 00", descriptor), in: srp.Buffer{Format: srp.FormatDirect, Length: 512, Inline: unhex(descriptor)}},
	{text: command("20 01 00", "0000000000002000 00000043 00000030 00000600"+descriptor), out: srp.Buffer{
		Format: srp.FormatIndirect, Length: 1536, Inline: unhex(descriptor), Table: srp.Descriptor{Addr: 0x2000, Key: 0x43, Len: 48},
	}},
	{text: command("30 00 00", "00000002"+strings.Repeat("00", 16)+"abcd"), out: srp.Buffer{Format: srp.FormatImmediate, Length: 2, Data: unhex("abcd")}},
}

func TestCommands(t *testing.T) {
	for _, test := range commands {
		want := srp.Command{Tag: 7, LUN: 1 << 48, Attribute: srp.AttributeOrdered, CDB: [16]byte{0x2a}, Out: test.out, In: test.in}
		check(t, test.text, want, parseCommand, func(c *srp.Command, b []byte) []byte { return c.Append(b, 68) })
	}
}

func TestResponsesAndManagement(t *testing.T) {
	check(t, "c1 000000 00000002 0000000000000007 0000 26 02 00000003 00000200 00000002 00000000 7000",
		srp.Response{Tag: 7, Credits: 2, Status: 2, OutResidual: 3, InResidual: -512, Sense: unhex("7000")}, srp.ParseResponse, (*srp.Response).Append)
	check(t, "c1 000000 00000001 0000000000000007 0000 01 00 00000000 00000000 00000000 00000004 00000005",
		srp.Response{Tag: 7, Credits: 1, HasResult: true, Result: srp.ResultFailed}, srp.ParseResponse, (*srp.Response).Append)
	check(t, "01 00000000000000 0000000000000007 00000000 0001000000000000 0000 01 00 0000000000000009 0000000000000000",
		srp.TaskManagement{Tag: 7, LUN: 1 << 48, Function: srp.AbortTask, TaskTag: 9}, srp.ParseTaskManagement, (*srp.TaskManagement).Append)
	check(t, "81 000000 00000003 0000000000000007", srp.Credit{Type: srp.TypeCreditRequest, Tag: 7, Credits: 3}, srp.ParseCredit, (*srp.Credit).Append)
}

func FuzzParse(f *testing.F) {
	for _, test := range commands {
		f.Add(unhex(test.text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		_, _ = srp.ParseResponse(b)
		_, _ = srp.ParseLoginRequest(b, srp.LayoutIB)
		first, err := parseCommand(b)
		if err != nil {
			return
		}
		if second, err := parseCommand(first.Append(nil, 68)); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
