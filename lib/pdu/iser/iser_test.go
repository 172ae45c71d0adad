package iser

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
)

type encoder[T any] interface {
	*T
	Encode([]byte)
}

func check[T comparable, P encoder[T]](t *testing.T, parse func([]byte) (T, error), want T, spelled string) {
	t.Helper()
	wire := make([]byte, HeaderLength)
	if _, err := hex.Decode(wire, []byte(strings.ReplaceAll(spelled, " ", ""))); err != nil {
		t.Fatal(err)
	}
	if got, err := parse(wire); got != want || err != nil {
		t.Errorf("parsed %+v, %v; want %+v", got, err, want)
	}
	encoded := bytes.Repeat([]byte{0xee}, HeaderLength)
	if P(&want).Encode(encoded); !bytes.Equal(encoded, wire) {
		t.Errorf("encoded %+v as %x, want %x", want, encoded, wire)
	}
	for n := range HeaderLength {
		if _, err := parse(wire[:n]); err == nil {
			t.Errorf("%d bytes of a %T were accepted", n, want)
		}
	}
	wire[0] ^= 0x40
	if _, err := parse(wire); err == nil {
		t.Errorf("another opcode was accepted as a %T", want)
	}
}

func TestHeaders(t *testing.T) {
	// As Linux 6.12 sends them with a login, a read and a write.
	check(t, ParseControl, Control{}, "10")
	check(t, ParseControl, Control{ReadValid: true, ReadSTag: 0x5b79ec01, ReadAddr: 0xff24c25a03105500},
		"14000000 00000000 0000000000000000 5b79ec01 ff24c25a03105500")
	check(t, ParseControl, Control{WriteValid: true, WriteSTag: 0x5b79ec41, WriteAddr: 0xff24c25a062e4000},
		"18000000 5b79ec41 ff24c25a062e4000")
	// As RFC 7145 section 9 draws them.
	check(t, ParseHello, Hello{MaxVersion: Version, MinVersion: 1, IRD: 0x0102}, "20a10102")
	check(t, ParseHelloReply, HelloReply{Reject: true, MaxVersion: Version, CurrentVersion: 1, ORD: 0x0102}, "31a10102")
}

func TestPrivateData(t *testing.T) {
	for wire, want := range map[string]PrivateData{
		"\x80\x00\x00\x00": {NoZeroBased: true},
		"\x40\x00\x00\x00": {NoSendInvalidate: true},
	} {
		if got := ParsePrivateData([]byte(wire)); got != want || string(want.Append(nil)) != wire {
			t.Errorf("%x parsed as %+v; %+v encoded as %x", wire, got, want, want.Append(nil))
		}
	}
	if got := ParsePrivateData(nil); !got.NoZeroBased || !got.NoSendInvalidate {
		t.Errorf("silence parsed as %+v", got)
	}
}

func stable[T comparable, P encoder[T]](t *testing.T, parse func([]byte) (T, error), message []byte) {
	first, err := parse(message)
	if err != nil {
		return
	}
	encoded := make([]byte, HeaderLength)
	P(&first).Encode(encoded)
	if again, err := parse(encoded); again != first || err != nil {
		t.Errorf("%+v became %+v, %v", first, again, err)
	}
}

func FuzzHeaders(f *testing.F) {
	for _, first := range []byte{0x1f, 0x2f, 0x3f} {
		f.Add(bytes.Repeat([]byte{first}, HeaderLength))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		stable(t, ParseControl, message)
		stable(t, ParseHello, message)
		stable(t, ParseHelloReply, message)
	})
}
