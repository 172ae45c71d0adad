package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
)

const (
	blockSize  = 512
	diskBlocks = 8192
)

// A version numbers a write. Version 0 is the empty disk.
type version uint32

// A ledger knows what each block may hold. Commands in flight must not overlap.
type ledger struct {
	last   version
	blocks [diskBlocks]history
}

type history struct {
	// versions ascend from the one known to be durable.
	versions []version
	// current is the latest that was acknowledged or read. Later ones are in doubt.
	current version
}

func newLedger() *ledger {
	l := &ledger{}
	for i := range l.blocks {
		l.blocks[i].versions = []version{0}
	}
	return l
}

// stamp fills a block with bytes that only this version of it has.
func stamp(data []byte, block int, v version) {
	if v == 0 {
		clear(data[:blockSize])
		return
	}
	word := uint64(block)<<32 | uint64(v)
	for at := 0; at < blockSize; at += 8 {
		binary.LittleEndian.PutUint64(data[at:], word)
		word = word*6364136223846793005 + 1442695040888963407
	}
}

// issue fills data for a write, which is in doubt until it is acknowledged.
func (l *ledger) issue(first int, data []byte) version {
	l.last++
	for i := range len(data) / blockSize {
		stamp(data[i*blockSize:], first+i, l.last)
		h := &l.blocks[first+i]
		h.versions = append(h.versions, l.last)
	}
	return l.last
}

func (l *ledger) acknowledge(first, count int, v version, durable bool) {
	for i := range count {
		h := &l.blocks[first+i]
		if h.current = v; durable {
			h.forgetBefore(v)
		}
	}
}

func (h *history) forgetBefore(v version) {
	h.versions = slices.DeleteFunc(h.versions, func(old version) bool { return old < v })
}

// snapshot returns what a flush that is sent now must make durable.
func (l *ledger) snapshot() []version {
	current := make([]version, diskBlocks)
	for i := range current {
		current[i] = l.blocks[i].current
	}
	return current
}

func (l *ledger) flushed(snapshot []version) {
	for i, v := range snapshot {
		l.blocks[i].forgetBefore(v)
	}
}

// cutPower puts every write that is not durable in doubt.
func (l *ledger) cutPower() {
	for i := range l.blocks {
		l.blocks[i].current = l.blocks[i].versions[0]
	}
}

// check takes blocks that were read. That settles their doubts: a write that
// has not landed by now would be late.
func (l *ledger) check(first int, data []byte) error {
	var want [blockSize]byte
	for i := range len(data) / blockSize {
		block, got := first+i, data[i*blockSize:][:blockSize]
		h, v := &l.blocks[block], version(binary.LittleEndian.Uint32(got))
		stamp(want[:], block, v)
		at := slices.Index(h.versions, v)
		switch {
		case !bytes.Equal(got, want[:]):
			return fmt.Errorf("block %d holds what was never written there: % x", block, got[:24])
		case v < h.current:
			return fmt.Errorf("block %d has gone back from write %d to %d: one was lost, or one landed late", block, h.current, v)
		case at < 0:
			return fmt.Errorf("block %d holds write %d, which landed after write %d had been read there", block, v, h.current)
		}
		h.current, h.versions = v, h.versions[:at+1]
	}
	return nil
}
