package store

import (
	"bufio"
	"io"

	"github.com/klauspost/compress/zstd"
)

// maxZstdBlock is the most that one block expands to (RFC 8878 3.1.1.2.4).
const maxZstdBlock = 128 << 10

// A zstdExtent is what a stream's headers say of its contents.
type zstdExtent struct {
	// length counts a compressed block as a full one, unless its frame states a length.
	length int64
	// leastData and mostData bound the bytes that are not zeros.
	leastData, mostData int64
}

// surveyZstd reads headers only, and so is quick however far a stream expands. It
// stops once past a limit, and at damage, which it leaves to the decoder to name.
func surveyZstd(source io.Reader, limits imageLimits) (extent zstdExtent) {
	stream := bufio.NewReaderSize(source, 64<<10)
	for {
		var header zstd.Header
		head, _ := stream.Peek(zstd.HeaderMaxSize + 4) // which leaves out the magic number
		if header.Decode(head) != nil {
			return extent
		}
		if !skip(stream, int64(header.HeaderSize)+int64(header.SkippableSize)) {
			return extent
		}
		if !header.Skippable && !extent.addFrame(stream, &header, limits) {
			return extent
		}
	}
}

// addFrame reports whether to go on.
func (e *zstdExtent) addFrame(stream *bufio.Reader, header *zstd.Header, limits imageLimits) bool {
	const raw, repeated, compressed = 0, 1, 2
	const headerBytes, checksumBytes = 3, 4
	full := int64(maxZstdBlock)
	if header.HasFCS { // the decoder holds the frame to it
		e.length += int64(min(header.FrameContentSize, uint64(limits.size)+1))
	} else {
		full = int64(min(header.WindowSize, maxZstdBlock))
	}
	for last := false; !last; {
		b, err := stream.Peek(headerBytes + 1)
		if len(b) < headerBytes || e.length > limits.size || e.leastData > limits.data {
			return false
		}
		bits := int64(b[0]) | int64(b[1])<<8 | int64(b[2])<<16
		last = bits&1 != 0
		stored, expanded := bits>>3, bits>>3
		switch kind := bits >> 1 & 3; {
		case expanded > maxZstdBlock:
			return false
		case kind == raw:
			e.mostData += expanded
		case kind == compressed:
			expanded = full
			e.mostData += expanded
		case kind != repeated || err != nil:
			return false
		case b[headerBytes] != 0:
			stored, e.leastData, e.mostData = 1, e.leastData+expanded, e.mostData+expanded
		default:
			stored = 1
		}
		if !header.HasFCS {
			e.length += expanded
		}
		if last && header.HasCheckSum {
			stored += checksumBytes
		}
		if !skip(stream, headerBytes+stored) {
			return false
		}
	}
	return true
}

func skip(stream *bufio.Reader, length int64) bool {
	_, err := stream.Discard(int(length))
	return err == nil
}
