package sdp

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

// check takes the bytes before from to be another type's, which Encode must leave.
func check[T comparable, P encoder[T]](t *testing.T, parse func([]byte) (T, error), want T, from int, spelled string) {
	t.Helper()
	wire, err := hex.DecodeString(strings.ReplaceAll(spelled, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	if got, err := parse(wire); got != want || err != nil {
		t.Errorf("parsed %+v, %v; want %+v", got, err, want)
	}
	encoded := bytes.Repeat([]byte{0xee}, len(wire))
	copy(encoded, wire[:from])
	if P(&want).Encode(encoded); !bytes.Equal(encoded, wire) {
		t.Errorf("encoded %+v as %x, want %x", want, encoded, wire)
	}
	for n := range len(wire) {
		if _, err := parse(wire[:n]); err == nil {
			t.Errorf("%d bytes of a %T were accepted", n, want)
		}
	}
	if _, anyID := any(want).(Header); !anyID {
		wire[0] ^= 0x40
		if _, err := parse(wire); err == nil {
			t.Errorf("another message was accepted as a %T", want)
		}
	}
}

// There is no peer to capture: these are spelled from the layouts in OFED's source.
func TestMessages(t *testing.T) {
	check(t, ParseHeader, Header{ID: IDDisConn, Flags: 4, Bufs: 0x0102, Length: 16, MSeq: 0x03040506, MSeqAck: 0x0708090a}, 0,
		"02 04 0102 00000010 03040506 0708090a")
	check(t, ParseSrcAvail, SrcAvail{Length: 0x01020304, Key: 0x05060708, Addr: 0x090a0b0c0d0e0f10}, HeaderLength,
		"fe 00 0020 00000020 00000001 00000000  01020304 05060708 090a0b0c0d0e0f10")
	check(t, ParseRdmaRdCompl, RdmaRdCompl{Length: 0x01020304}, HeaderLength,
		"06 00 0020 00000014 00000001 00000001  01020304")
	check(t, ParseHello, Hello{Bufs: 0x0102, Version: Version, IPVersion: 4, MaxAdverts: 3, WantedSize: 0x04050607, ReceiveSize: 0x08090a0b, Port: 0x0c0d}, 0,
		"00 00 0102 00000020 00000000 00000000  22 40 00 03 04050607 08090a0b 0c0d 0000")
	check(t, ParseHelloAck, HelloAck{Bufs: 0x0102, Version: Version, MaxAdverts: 3, ReceiveSize: 0x04050607}, 0,
		"01 00 0102 00000018 00000000 00000000  22 00 00 03 04050607")
}

func TestIDs(t *testing.T) {
	for id, want := range map[ID]string{
		0x03: "AbortConn", 0x04: "SendSm", 0x08: "SrcAvailCancel", 0xff: "Data", 0xfd: "SinkAvail", 0x55: "message 0x55",
	} {
		if id.String() != want {
			t.Errorf("%#x is called %v, want %s", uint8(id), id, want)
		}
	}
}

func TestLengthMustBeTheMessages(t *testing.T) {
	for length, valid := range map[uint32]bool{0: false, 19: false, 20: true, 21: false, 1<<32 - 1: false} {
		message := make([]byte, 20)
		(&Header{ID: IDData, Length: length}).Encode(message)
		if _, err := ParseHeader(message); (err == nil) != valid {
			t.Errorf("20 bytes that claim %d: %v", length, err)
		}
	}
}

func stable[T comparable, P encoder[T]](t *testing.T, parse func([]byte) (T, error), message []byte) {
	first, err := parse(message)
	if err != nil {
		return
	}
	encoded := make([]byte, len(message))
	encoded[0] = message[0]
	P(&first).Encode(encoded)
	if again, err := parse(encoded); again != first || err != nil {
		t.Errorf("%+v became %+v, %v", first, again, err)
	}
}

func FuzzMessages(f *testing.F) {
	for _, id := range []ID{IDHello, IDHelloAck, IDSrcAvail, IDRdmaRdCompl} {
		message := bytes.Repeat([]byte{0xa5}, 40)
		(&Header{ID: id, Length: 40}).Encode(message)
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		stable(t, ParseHeader, message)
		stable(t, ParseHello, message)
		stable(t, ParseHelloAck, message)
		stable(t, ParseSrcAvail, message)
		stable(t, ParseRdmaRdCompl, message)
	})
}
