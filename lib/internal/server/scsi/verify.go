package scsi

import (
	"bytes"
	"sync"

	wire "rdmastor/pdu/scsi"
)

// maxCompareBlocks is the most that COMPARE AND WRITE's CDB can name, or that Ceph makes atomic.
func (s *settings) maxCompareBlocks() uint8 {
	if s.Gateway {
		return 1
	}
	return 255
}

// A chunk is a whole number of blocks of any size.
type chunk [256 << 10]byte

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// eachChunk calls f with room for each piece of t's span, and where that starts
// in it, until f reports false. It reports whether f never did.
func (t *Task) eachChunk(f func(room []byte, at int64) bool) bool {
	room := chunks.Get().(*chunk)
	defer chunks.Put(room)
	for at := int64(0); at < t.span; at += int64(len(room)) {
		if !f(room[:min(int64(len(room)), t.span-at)], at) {
			return false
		}
	}
	return true
}

// compare reads t's span and checks it against want, repeated as need be. With
// an empty want it only reads.
func (t *Task) compare(want []byte) bool {
	return t.eachChunk(func(got []byte, at int64) bool {
		if !t.read(got, t.offset+at) {
			return false
		}
		for len(want) > 0 && len(got) > 0 {
			start := int(at % int64(len(want)))
			part := want[start:][:min(len(got), len(want)-start)]
			if !bytes.HasPrefix(got, part) {
				for i := 0; i < len(part)-1 && got[i] == part[i]; i++ { // an iWARP peer can change want meanwhile
					start++
				}
				t.miscompare(start)
				return false
			}
			got, at = got[len(part):], at+int64(len(part))
		}
		return true
	})
}

func runCompare(t *Task) { t.compare(t.data) }

// The values of BYTCHK.
const (
	checkMedium = iota
	checkAll
	_
	checkEachBlock
)

func (t *Task) byteCheck() uint8 { return t.CDB[1] >> 1 & 0x03 }

func planVerify(t *Task) {
	check := t.byteCheck()
	switch {
	case check != checkMedium && check != checkAll && check != checkEachBlock:
		t.invalidField()
	case !t.locate(accessInspect, MaxTransfer, runCompare):
	case check == checkAll:
		t.moves, t.wanted = Out, uint32(t.span)
	case check == checkEachBlock:
		t.moves, t.wanted = Out, uint32(t.disk.BlockSize)
	}
}

// planPreFetch reads the blocks, which brings them into whatever cache there is.
// Its GOOD promises nothing; CONDITION MET would promise that they stay there.
func planPreFetch(t *Task) { t.locate(accessInspect, MaxTransfer, runCompare) }

func planWriteAndVerify(t *Task) {
	if t.byteCheck() > checkAll {
		t.invalidField()
		return
	}
	t.planTransfer(accessWrite, Out, func(t *Task) {
		t.span = int64(len(t.data))
		_ = t.write(t.data, t.offset, true) && t.compare(t.data)
	})
}

func planORWrite(t *Task) {
	t.planTransfer(accessChange, Out, func(t *Task) {
		_ = t.eachChunk(func(old []byte, at int64) bool {
			if !t.read(old, t.offset+at) {
				return false
			}
			for i, b := range t.data[at:][:len(old)] {
				old[i] |= b
			}
			return t.write(old, t.offset+at, false)
		}) && t.settle()
	})
}

// planCompareAndWrite insists on exactly twice the blocks, since halves cut
// anywhere else would compare and write the wrong bytes.
func planCompareAndWrite(t *Task) {
	_, blocks, _ := t.extent()
	if blocks > uint32(t.disk.maxCompareBlocks()) || int64(t.Expected) != 2*int64(blocks)*int64(t.disk.BlockSize) {
		t.invalidField()
		return
	}
	t.planTransfer(accessChange, Out, runCompareAndWrite)
	t.wanted *= 2
}

func runCompareAndWrite(t *Task) {
	if !t.disk.Gateway {
		_ = t.compare(t.data[:t.span]) && t.write(t.data[t.span:], t.offset, t.durable)
		return
	}
	u := t.target.unit
	defer u.calls.end(u.calls.begin())
	if at, err := u.shared.CompareAndWrite(t.data, t.offset); t.stored("comparing and writing", err) && at >= 0 {
		t.miscompare(at)
	}
}

func (t *Task) miscompare(at int) {
	t.fail(wire.Miscompare, wire.MiscompareDuringVerify)
	t.sense.Information, t.sense.HasInformation = uint32(at), true
}
