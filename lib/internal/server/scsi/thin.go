package scsi

import (
	"bytes"
	"math"

	wire "rdmastor/pdu/scsi"
)

// These bound how long one command can keep a RAM disk's connection waiting.
const (
	maxWriteSame   = MaxTransfer
	maxUnmap       = 512 << 20
	maxUnmapRanges = 256
	maxStatusRuns  = 128
)

func planWriteSame(t *Task) {
	const noData, obsolete, unmap, anchor = 0x01, 0x06, 0x08, 0x10
	_, _, flags := t.extent()
	size := uint32(t.disk.BlockSize)
	if flags&noData != 0 {
		size = 0
	}
	switch {
	case flags&(obsolete|anchor) != 0 || flags&unmap != 0 && !t.disk.WriteSameUnmap,
		flags&noData != 0 && wire.Opcode(t.CDB[0]) == wire.WriteSame10,
		t.Expected != size:
		t.invalidField()
	case t.locate(accessChange, maxWriteSame, runWriteSame):
		t.expect(size, nil)
	}
}

func runWriteSame(t *Task) {
	const unmap = 0x08
	if t.CDB[1]&unmap != 0 && isZero(t.data) {
		_ = t.discard(t.offset, t.span) && t.settle()
		return
	}
	_ = t.eachChunk(func(room []byte, at int64) bool {
		if at == 0 {
			clear(room)
			for filled := copy(room, t.data); filled > 0 && filled < len(room); {
				filled += copy(room[filled:], room[:filled])
			}
		}
		return t.write(room, t.offset+at, false)
	}) && t.settle()
}

func isZero(p []byte) bool { return bytes.Count(p, []byte{0}) == len(p) }

const unmapHeader, unmapRange = 8, 16

func planUnmap(t *Task) {
	const anchor = 0x01
	switch length := uint32(be.Uint16(t.CDB[7:])); {
	case t.CDB[1]&anchor != 0:
		t.invalidField()
	case length > 0 && length < unmapHeader:
		t.illegal(wire.ParameterListLength)
	default:
		t.expect(length, applyUnmap)
	}
}

// unmapRanges yields the whole descriptors that both the header and the list have.
func (t *Task) unmapRanges(yield func(lba uint64, blocks uint32) bool) {
	list := t.scratch[unmapHeader:]
	list = list[:min(len(list), int(be.Uint16(t.scratch[2:])))]
	for ; len(list) >= unmapRange && yield(be.Uint64(list), be.Uint32(list[8:])); list = list[unmapRange:] {
	}
}

// applyUnmap vets a copy, since an iWARP adapter lets the peer rewrite t.Data.
func applyUnmap(t *Task) {
	t.scratch = append(t.scratch[:0], t.data...)
	size := int64(t.disk.BlockSize)
	count, total, start, end := 0, int64(0), int64(math.MaxInt64), int64(0)
	for lba, blocks := range t.unmapRanges {
		if !t.inRange(lba, blocks) {
			return
		}
		count, total = count+1, total+int64(blocks)*size
		start, end = min(start, int64(lba)*size), max(end, (int64(lba)+int64(blocks))*size)
	}
	if count > maxUnmapRanges || total > maxUnmap {
		t.illegal(wire.InvalidFieldInParameters)
	} else if total > 0 {
		t.access, t.offset, t.span, t.durable, t.run = accessChange, start, end-start, !t.disk.WriteBack, runUnmap
	}
}

func runUnmap(t *Task) {
	size := int64(t.disk.BlockSize)
	for lba, blocks := range t.unmapRanges {
		if blocks > 0 && !t.discard(int64(lba)*size, int64(blocks)*size) {
			return
		}
	}
	t.settle()
}

const statusHeader, statusRun = 8, 16

func planLBAStatus(t *Task) {
	if lba := be.Uint64(t.CDB[2:]); t.inRange(lba, 1) {
		t.plan = plan{
			access: accessInspect, offset: int64(lba) * int64(t.disk.BlockSize), run: runLBAStatus,
			moves: In, wanted: min(be.Uint32(t.CDB[10:]), statusHeader+maxStatusRuns*statusRun),
		}
		if t.wanted == 0 {
			t.access = accessNone
		}
	}
}

// runLBAStatus calls a block mapped if any of it is.
func runLBAStatus(t *Task) {
	const deallocated = 1
	size := int64(t.disk.BlockSize)
	data := t.blank(statusHeader)
	for lba := t.offset / size; uint64(lba) < t.disk.blocks && (len(data) == statusHeader || len(data) < int(t.wanted)); {
		blocks, mapped := int64(t.disk.blocks)-lba, true
		if t.disk.thin() {
			length, allocated, ok := t.findExtent(lba * size)
			if !ok {
				return
			}
			if mapped = allocated || length < size; mapped {
				length += size - 1
			}
			blocks = min(blocks, max(1, length/size))
		}
		blocks = min(blocks, math.MaxUint32)
		data = append(be.AppendUint32(be.AppendUint64(data, uint64(lba)), uint32(blocks)), bit(!mapped, deallocated), 0, 0, 0)
		lba += blocks
	}
	be.PutUint32(data, uint32(len(data)-4))
	t.respond(data, t.wanted)
	t.length = copy(t.data, data)
	t.data = t.data[:t.length]
}
