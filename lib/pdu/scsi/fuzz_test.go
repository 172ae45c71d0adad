package scsi_test

import (
	"testing"

	"rdmastor/pdu/scsi"
)

func FuzzSense(f *testing.F) {
	sense := scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidFieldInCDB, Information: 7, HasInformation: true, BadByte: 2}
	f.Add(sense.AppendFixed(nil))
	f.Add(sense.AppendFixed(nil)[:13])
	f.Add(sense.AppendDescriptor(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		sense, err := scsi.ParseSense(data)
		if err != nil {
			return
		}
		if again, err := scsi.ParseSense(sense.AppendFixed(nil)); err != nil || again != sense || sense.String() == "" {
			t.Errorf("%#v is read back as %#v, %v", sense, again, err)
		}
	})
}

func FuzzLUN(f *testing.F) {
	f.Add(scsi.EncodeLUN(300))
	f.Add(uint64(1))
	f.Fuzz(func(t *testing.T, wire uint64) {
		if number, ok := scsi.DecodeLUN(wire); ok != (scsi.EncodeLUN(number) == wire) {
			t.Errorf("it is read as %d, %v", number, ok)
		}
	})
}
