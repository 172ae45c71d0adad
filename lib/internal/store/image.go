package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
)

const (
	// maxImageSize applies after decompression, and bounds how long loading takes.
	maxImageSize = 256 << 30
	imageChunk   = 1 << 20
	// maxExpansion is how many times the memory available a compressed image may
	// be long. Unlike the holes of a raw one, its zeros take time to load.
	maxExpansion = 8
	// maxWindow is the most history that zstd(1) itself keeps without being told to.
	maxWindow = 128 << 20
	// sparseUnit is the shortest run of zeros that takes no memory.
	sparseUnit = 4096
)

// imageLimits bound an image's length, and the part of it that is not zeros.
type imageLimits struct{ size, data int64 }

// presentImageLimits heeds ulimit -v, -d and -f, against which even zeros count.
func presentImageLimits() imageLimits {
	limits := imageLimits{size: maxImageSize, data: DefaultRAMLimit(0)}
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA, unix.RLIMIT_FSIZE} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil {
			limits.size = int64(min(uint64(limits.size), limit.Cur/4*3))
		}
	}
	return limits
}

// An imageLoader copies all but the zeros of an image.
type imageLoader struct {
	limits  imageLimits
	into    io.WriterAt // nil if the contents are not kept
	length  int64       // of the image so far
	nonzero int64
	chunk   []byte
	zeros   [sparseUnit]byte
}

// loadImage fills up a last block that is not whole with zeros.
func loadImage(spec *Spec, limits imageLimits, into io.WriterAt) (Info, error) {
	l := &imageLoader{limits: limits, into: into, chunk: make([]byte, imageChunk)}
	image, err := os.Open(spec.Image)
	if err != nil {
		return Info{}, err
	}
	defer image.Close()
	head := make([]byte, zstd.HeaderMaxSize)
	n, err := image.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return Info{}, err
	}
	var header zstd.Header
	if header.Decode(head[:n]) == nil || strings.HasSuffix(strings.ToLower(spec.Image), ".zst") {
		err = l.loadZstd(image)
	} else {
		err = l.loadRaw(image)
	}
	if err != nil {
		return Info{}, err
	}
	if l.length == 0 {
		return Info{}, errors.New("the image is empty")
	}
	block := int64(blockSize(spec))
	size := (l.length + block - 1) / block * block
	info, err := newInfo(spec, size, int(block))
	info.Format = imageFormat(image)
	return info, err
}

func (l *imageLoader) tooLong() error {
	return fmt.Errorf("the image is longer than %d MiB, the limit for one in RAM here; serve it, uncompressed, as a file", l.limits.size>>20)
}

func (l *imageLoader) tooFull() error {
	return fmt.Errorf("the image holds more data than the %d MiB of memory available; serve it as a file", l.limits.data>>20)
}

// loadZstd refuses what is too large before it takes the memory for any of it.
func (l *imageLoader) loadZstd(image *os.File) error {
	l.limits.size = min(l.limits.size, min(l.limits.size, l.limits.data)*maxExpansion)
	extent := surveyZstd(io.NewSectionReader(image, 0, math.MaxInt64), l.limits)
	switch {
	case extent.length > l.limits.size:
		return l.tooLong()
	case extent.leastData > l.limits.data:
		return l.tooFull()
	case extent.mostData > l.limits.data && l.into != nil:
		trial := imageLoader{limits: l.limits, chunk: l.chunk}
		if err := trial.decompress(image); err != nil {
			return err
		}
	}
	return l.decompress(image)
}

func (l *imageLoader) decompress(image *os.File) error {
	decoder, err := zstd.NewReader(io.NewSectionReader(image, 0, math.MaxInt64),
		zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	if err != nil {
		return err
	}
	defer decoder.Close()
	if err := l.append(decoder); errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return fmt.Errorf("the zstd window is larger than the limit of %d MiB, or the image is damaged: %w", maxWindow>>20, err)
	} else if err != nil {
		return fmt.Errorf("decompressing zstd, after %d bytes: %w", l.length, withoutPath(err))
	}
	return nil
}

// loadRaw skips holes. A filesystem that knows of none calls the whole file data.
func (l *imageLoader) loadRaw(image *os.File) error {
	size, err := image.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size > l.limits.size {
		return l.tooLong()
	}
	for l.length < size {
		start, err := image.Seek(l.length, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		}
		if err != nil {
			return err
		}
		end, err := image.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		l.length = start
		if err := l.append(io.NewSectionReader(image, start, end-start)); err != nil {
			return err
		}
		if l.length != end || end > size {
			return errors.New("the image changed while it was being read")
		}
	}
	l.length = size
	return nil
}

// append does not use io.ReadFull, which reports a last short chunk with the
// same error as the decoder does a truncated stream.
func (l *imageLoader) append(source io.Reader) error {
	for {
		n, readErr := source.Read(l.chunk)
		if err := l.store(l.chunk[:n]); err != nil {
			return err
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

func (l *imageLoader) store(p []byte) error {
	end := l.length + int64(len(p))
	if end > l.limits.size {
		return l.tooLong()
	}
	kept := 0 // the start of what is neither zeros nor written yet
	for at := 0; at < len(p); {
		unit := p[at:min(len(p), at+sparseUnit-int((l.length+int64(at))%sparseUnit))]
		if at += len(unit); bytes.Equal(unit, l.zeros[:len(unit)]) {
			if err := l.keep(p[kept:at-len(unit)], kept); err != nil {
				return err
			}
			kept = at
		}
	}
	err := l.keep(p[kept:], kept)
	l.length = end
	return err
}

// keep takes data that lies at an offset in the present chunk.
func (l *imageLoader) keep(data []byte, offset int) error {
	if l.nonzero += int64(len(data)); l.nonzero > l.limits.data {
		return l.tooFull()
	}
	if l.into == nil || len(data) == 0 {
		return nil
	}
	_, err := l.into.WriteAt(data, l.length+int64(offset))
	return err
}
