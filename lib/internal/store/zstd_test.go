package store

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"rdmastor/internal/testkit/storetest"
)

func TestBombsAreRefusedWithoutDecompressing(t *testing.T) {
	limits := imageLimits{size: maxImageSize, data: 768 << 20}
	for name, test := range map[string]struct {
		content []byte
		want    string
	}{
		"zeros":         {storetest.Bomb(0, 6<<30+maxZstdBlock), "longer than 6144 MiB"},
		"ones":          {storetest.Bomb(1, 1<<30), "768 MiB of memory available"},
		"several":       {bytes.Repeat(storetest.Bomb(0, 1<<30), 7), "longer than 6144 MiB"},
		"after a frame": {slices.Concat(compress(t, randomBytes(1<<18)), []byte{0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9}, storetest.Bomb(1, 1<<30)), "memory available"},
		"stated":        {[]byte{0x28, 0xb5, 0x2f, 0xfd, 0xc0, 0, 255, 255, 255, 255, 255, 255, 255, 255, 1, 0, 0}, "longer than"},
	} {
		var loaded byteCounter
		_, err := loadImage(&Spec{Image: scratchFile(t, name, test.content)}, limits, &loaded)
		if wantError(t, err, test.want); strings.Contains(err.Error(), "decompressing") || loaded > 0 {
			t.Errorf("%s was refused only while it was being loaded: %v", name, err)
		}
	}
}

type byteCounter int

func (c *byteCounter) WriteAt(p []byte, _ int64) (int, error) {
	*c += byteCounter(len(p))
	return len(p), nil
}

func TestAnImageThatDoesNotFitTakesNoMemory(t *testing.T) {
	var loaded byteCounter
	spec := &Spec{Image: scratchFile(t, "image", compress(t, bytes.Repeat([]byte("pattern"), 1<<20)))}
	_, err := loadImage(spec, imageLimits{size: 1 << 30, data: 2 << 20}, &loaded)
	if wantError(t, err, "2 MiB of memory available"); loaded > 0 {
		t.Errorf("%v had been loaded", loaded)
	}
}

func TestAHugeWindowIsRefused(t *testing.T) {
	frame := storetest.Bomb(0, maxZstdBlock)
	frame[5] = 18 << 3 // 256 MiB
	wantRefusal(t, named(Spec{Kind: RAM, Image: scratchFile(t, "image", frame)}), "limit of 128 MiB")
}

// FuzzSurvey holds the survey's bounds to what the decoder makes of a stream.
func FuzzSurvey(f *testing.F) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	must(f, err)
	f.Add(slices.Concat(storetest.Bomb(1, 2*maxZstdBlock), encoder.EncodeAll(bytes.Repeat([]byte("pattern"), 100), nil), storetest.Bomb(0, maxZstdBlock)))
	const limit = 4 << 20
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(limit))
	must(f, err)
	defer decoder.Close()
	f.Fuzz(func(t *testing.T, stream []byte) {
		extent := surveyZstd(bytes.NewReader(stream), imageLimits{size: maxImageSize, data: maxImageSize})
		plain, err := decoder.DecodeAll(stream, nil)
		data := int64(len(plain) - bytes.Count(plain, []byte{0}))
		if err == nil && (extent.length < int64(len(plain)) || extent.leastData > data || extent.mostData < data) {
			t.Errorf("%+v for %d bytes, of which %d are data", extent, len(plain), data)
		}
	})
}
