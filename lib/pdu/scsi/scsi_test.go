package scsi_test

import (
	"bytes"
	"testing"

	"rdmastor/pdu/scsi"
)

func TestSenseFormats(t *testing.T) {
	sense := scsi.Sense{Key: scsi.DataProtect, Code: scsi.SpaceAllocationFailed}
	for _, format := range []struct{ got, want []byte }{
		{sense.AppendFixed(nil), []byte{0x70, 0, 7, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0x27, 0x07, 0, 0, 0, 0}},
		{sense.AppendDescriptor(nil), []byte{0x72, 7, 0x27, 0x07, 0, 0, 0, 0}},
	} {
		if !bytes.Equal(format.got, format.want) {
			t.Errorf("encoded % x, want % x", format.got, format.want)
		}
		if parsed, err := scsi.ParseSense(format.want); err != nil || parsed != sense {
			t.Errorf("parsed % x as %v, %v", format.want, parsed, err)
		}
		for n := range len(format.want) {
			parsed, err := scsi.ParseSense(format.want[:n])
			if (err != nil) != (n < 4) || err == nil && parsed.Key != sense.Key {
				t.Errorf("parsed % x as %v, %v", format.want[:n], parsed, err)
			}
		}
	}
	if _, err := scsi.ParseSense(make([]byte, 18)); err == nil {
		t.Error("zeros parsed as sense data")
	}
	if got, want := sense.String(), "data protect: space allocation failed (27/07)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSenseDetails(t *testing.T) {
	sense := scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidFieldInCDB, Information: 0x102, HasInformation: true, BadByte: 2}
	want := []byte{0xf0, 0, 5, 0, 0, 1, 2, 10, 0, 0, 0, 0, 0x24, 0, 0, 0xc0, 0, 2}
	if parsed, err := scsi.ParseSense(want); err != nil || parsed != sense || !bytes.Equal(sense.AppendFixed(nil), want) {
		t.Errorf("encoded % x; parsed %+v, %v", sense.AppendFixed(nil), parsed, err)
	}
}

func TestLUN(t *testing.T) {
	for number, wire := range map[uint16]uint64{0: 0, 5: 0x0005 << 48, 300: 0x012c << 48} {
		if got, ok := scsi.DecodeLUN(wire); !ok || got != number || scsi.EncodeLUN(number) != wire {
			t.Errorf("LUN %d: encoded %#x, decoded %d, %v", number, scsi.EncodeLUN(number), got, ok)
		}
	}
	if _, ok := scsi.DecodeLUN(0x0001_0001_0000_0000); ok {
		t.Error("a two-level address was accepted")
	}
}
