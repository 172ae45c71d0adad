package measure

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// A pattern is an endless stream in which each byte depends on the seed and on its
// offset, so that a byte that is lost, repeated, stale or another connection's shows.
type pattern struct{ seed, offset uint64 }

func (t Test) requests() pattern  { return pattern{seed: t.Seed} }
func (t Test) responses() pattern { return pattern{seed: ^t.Seed} }

// word scrambles its index as SplitMix64 does.
func (p *pattern) word(index uint64) uint64 {
	z := p.seed + (index+1)*0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

// fill puts the next bytes of the stream in b.
func (p *pattern) fill(b []byte) {
	for len(b) > 0 {
		word, n := p.word(p.offset/8), 8
		if skip := p.offset % 8; skip == 0 && len(b) >= 8 {
			binary.LittleEndian.PutUint64(b, word)
		} else {
			b[0], n = byte(word>>(8*skip)), 1
		}
		b, p.offset = b[n:], p.offset+uint64(n)
	}
}

// prefill gives unverified messages their content, and takes the page faults before the clock starts.
func prefill(b []byte) {
	filled := min(len(b), 4096)
	new(pattern).fill(b[:filled])
	for filled < len(b) {
		filled += copy(b[filled:], b[:filled])
	}
}

// check reports whether b holds the next bytes of the stream.
func (p *pattern) check(b []byte) error {
	var scratch [512]byte
	for len(b) > 0 {
		start, want := p.offset, scratch[:min(len(b), len(scratch))]
		p.fill(want)
		if !bytes.Equal(b[:len(want)], want) {
			i := 0
			for b[i] == want[i] {
				i++
			}
			return fmt.Errorf("corrupt data: byte %d of the stream is 0x%02x, and should be 0x%02x", start+uint64(i), b[i], want[i])
		}
		b = b[len(want):]
	}
	return nil
}
