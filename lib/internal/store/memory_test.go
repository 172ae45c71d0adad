package store

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
)

func residentBytes(s Store) int64 { return s.(Heritable).Held().RAMBytes() }

func TestHugeRAMDiskIsSparse(t *testing.T) {
	const gibibytes = 100
	s, _ := open(t, named(Spec{Kind: RAM, Size: gibibytes << 30}))
	block := randomBytes(512)
	for i := range int64(gibibytes) {
		must(t, s.Write(block, i<<30, false))
		wantBytes(t, s, i<<30+1<<29, make([]byte, 512))
		wantBytes(t, s, i<<30, append(block[:512:512], make([]byte, 1<<16)...))
		if memory := s.(Memory); memory.CanView(i<<30, 1<<16) || !bytes.Equal(memory.View(i<<30+1<<28, 1<<16), make([]byte, 1<<16)) {
			t.Fatal("a view may touch a hole")
		}
	}
	if got, want := residentBytes(s), int64(gibibytes*os.Getpagesize()); got > want {
		t.Errorf("%d bytes are resident, want %d", got, want)
	}
	if view := s.(Memory).View(99<<30, 512); !bytes.Equal(view, block) || cap(view) != 512 {
		t.Error("the view is not exactly the block written")
	}
}

func TestRAMDiskBeyondTheAddressSpace(t *testing.T) {
	wantRefusal(t, named(Spec{Kind: RAM, Size: 1 << 62}), "address space")
}

// compress streams, so that the frame does not state its length.
func compress(t *testing.T, raw []byte) []byte {
	var out bytes.Buffer
	encoder, err := zstd.NewWriter(&out, zstd.WithEncoderConcurrency(1))
	must(t, err)
	_, err = encoder.Write(raw)
	must(t, err)
	must(t, encoder.Close())
	return out.Bytes()
}

func TestImagesLoadSparse(t *testing.T) {
	raw := slices.Concat(randomBytes(5000), make([]byte, 24<<20), randomBytes(700))
	padded := slices.Concat(raw, make([]byte, 512-len(raw)%512))
	for name, content := range map[string][]byte{
		"raw.img": raw, "stream.zst": compress(t, raw), "unmarked": compress(t, raw),
		"frames.ZST": slices.Concat(compress(t, raw[:3000]), compress(t, raw[3000:])),
	} {
		t.Run(name, func(t *testing.T) {
			path := scratchFile(t, name, content)
			s, info := open(t, named(Spec{Kind: RAM, Image: path}))
			if resident := residentBytes(s); info.Size != int64(len(padded)) || resident > 1<<20 {
				t.Fatalf("size %d with %d resident, want %d with a few pages", info.Size, resident, len(padded))
			}
			wantBytes(t, s, 0, padded)
			must(t, s.Write(make([]byte, 512), 0, true))
			must(t, s.Close())
			if after, _ := os.ReadFile(path); !bytes.Equal(after, content) {
				t.Error("the image was written to")
			}
		})
	}
}

func TestImageWithHoles(t *testing.T) {
	path, block := scratchFile(t, "holes", nil), randomBytes(512)
	image, err := os.OpenFile(path, os.O_WRONLY, 0)
	must(t, err)
	defer image.Close()
	_, err = image.WriteAt(block, 1<<30)
	must(t, err)
	must(t, image.Truncate(2<<30))
	s, info := open(t, named(Spec{Kind: RAM, Image: path}))
	if info.Size != 2<<30 {
		t.Errorf("size %d", info.Size)
	}
	wantBytes(t, s, 1<<30-512, slices.Concat(make([]byte, 512), block, make([]byte, 512)))
	wantBytes(t, s, 2<<30-512, make([]byte, 512))

	must(t, image.Truncate(maxImageSize+1))
	wantRefusal(t, named(Spec{Kind: RAM, Image: path}), "longer than 262144 MiB")
}

func TestBadImages(t *testing.T) {
	whole := compress(t, randomBytes(1<<20))
	flipped := slices.Clone(whole)
	flipped[len(flipped)/2] ^= 1
	for name, test := range map[string]struct {
		content []byte
		want    string
	}{
		"empty":         {nil, "empty"},
		"truncated.zst": {whole[:len(whole)/2], "unexpected EOF"},
		"flipped.zst":   {flipped, "CRC"},
		"raw.zst":       {make([]byte, 512), "magic"},
	} {
		t.Run(name, func(t *testing.T) {
			wantRefusal(t, named(Spec{Kind: RAM, Image: scratchFile(t, name, test.content)}), test.want)
		})
	}
}

func TestImageLimits(t *testing.T) {
	spec := &Spec{Image: scratchFile(t, "image", compress(t, bytes.Repeat([]byte{1}, 3<<20)))}
	_, err := loadImage(spec, imageLimits{size: 2 << 20, data: 3 << 20}, nil)
	wantError(t, err, "longer than 2 MiB")
	_, err = loadImage(spec, imageLimits{size: 3 << 20, data: 2 << 20}, nil)
	wantError(t, err, "2 MiB of memory available")
}
