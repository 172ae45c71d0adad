package measure

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"
)

func FuzzControlMessage(f *testing.F) {
	var seeds [3]bytes.Buffer
	_ = writeControl(&seeds[0], Test{Kind: RR, Size: 1, ResponseSize: MaxMessage, Duration: time.Second, Parallel: 2})
	_ = writeControl(&seeds[1], answer{Tally: &tally{Bytes: 1}})
	_ = writeControl(&seeds[2], answer{Error: "no"})
	for i := range seeds {
		f.Add(append(seeds[i].Bytes(), startByte))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		input := bytes.NewReader(stream)
		if _, err := readControl[answer](input); err == nil && len(stream)-input.Len() != headerSize+int(binary.BigEndian.Uint16(stream[6:])) {
			t.Errorf("%d of %d bytes are left", input.Len(), len(stream))
		}
		test, err := readControl[Test](bytes.NewReader(stream))
		if err != nil || test.Check() != nil {
			return
		}
		if each := test.serverBuffers(); each < 1 || each > MaxBuffers/int64(test.Parallel) {
			t.Errorf("%+v is admitted", test)
		}
		var sent bytes.Buffer
		_ = writeControl(&sent, test) // checked by reading it
		if again, err := readControl[Test](&sent); err != nil || again != test {
			t.Errorf("%+v is read back as %+v, %v", test, again, err)
		}
	})
}
