package scsi

import (
	"math"
	"math/bits"

	wire "rdmastor/pdu/scsi"
)

// Bits in the second byte of READ and WRITE.
const (
	fua     = 0x08
	dpo     = 0x10
	protect = 0xe0
)

// extent reads the address, length and flags of a block command, whose layout
// follows from the opcode's group (SPC-4 4.2.5.1).
func (t *Task) extent() (lba uint64, blocks uint32, flags uint8) {
	cdb := &t.CDB
	switch cdb[0] >> 5 {
	case 0:
		blocks = uint32(cdb[4])
		if blocks == 0 {
			blocks = 256
		}
		return uint64(be.Uint32(cdb[0:]) & 0x1f_ffff), blocks, 0
	case 4:
		return be.Uint64(cdb[2:]), be.Uint32(cdb[10:]), cdb[1]
	case 5:
		return uint64(be.Uint32(cdb[2:])), be.Uint32(cdb[6:]), cdb[1]
	default:
		return uint64(be.Uint32(cdb[2:])), uint32(be.Uint16(cdb[7:])), cdb[1]
	}
}

// inRange fails t unless the blocks exist.
func (t *Task) inRange(lba uint64, blocks uint32) bool {
	capacity := t.disk.blocks
	if lba > capacity || uint64(blocks) > capacity-lba {
		t.illegal(wire.LBAOutOfRange)
		return false
	}
	return true
}

// locate vets the blocks that a CDB names, at most limit bytes of them, and
// plans for them. It reports false if t has failed or there are none.
func (t *Task) locate(access access, limit int64, run func(*Task)) bool {
	lba, blocks, flags := t.extent()
	size := int64(t.disk.BlockSize)
	if opcode := wire.Opcode(t.CDB[0]); blocks == 0 && (opcode == wire.WriteSame10 || opcode == wire.WriteSame16) {
		// To the end of the disk, which must have the first block.
		blocks = uint32(min(max(t.disk.blocks-min(lba, t.disk.blocks), 1), math.MaxUint32))
	}
	switch {
	case flags&protect != 0:
		t.invalidField()
	case !t.inRange(lba, blocks):
	case int64(blocks)*size > limit:
		t.invalidField()
	case blocks > 0:
		t.plan = plan{access: access, offset: int64(lba) * size, span: int64(blocks) * size, run: run}
		t.durable = access.writes() && !t.disk.WriteBack
		return true
	}
	return false
}

// planTransfer plans a command that has an FUA bit and moves all its blocks.
func (t *Task) planTransfer(access access, moves Direction, run func(*Task)) {
	if t.locate(access, MaxTransfer, run) {
		_, _, flags := t.extent()
		t.moves, t.wanted = moves, uint32(t.span)
		t.durable = t.durable || flags&fua != 0 && t.disk.WriteBack
	}
}

func planRead(t *Task) {
	t.planTransfer(accessRead, In, runRead)
	t.plain = true
}

func planWrite(t *Task) {
	t.planTransfer(accessWrite, Out, runWrite)
	t.plain = true
}

// planNothing is for commands that only need an answer. SEEK and REZERO UNIT are
// obsolete, but some firmware still sends them.
func planNothing(*Task) {}

// A read with FUA must first put cached blocks on the medium (SBC-3 5.11).
func runRead(t *Task)  { _ = t.settle() && t.read(t.data, t.offset) }
func runWrite(t *Task) { t.write(t.data, t.offset, t.durable) }
func runFlush(t *Task) { t.flush() }

// planSynchronize flushes the whole store, and waits for that even with IMMED,
// since there would be no command left to report a failure to.
func planSynchronize(t *Task) {
	if lba, blocks, _ := t.extent(); t.inRange(lba, blocks) {
		t.access, t.run = accessInspect, runFlush
	}
}

// planStartStop flushes when asked to stop, but stays ready: other hosts may
// be using the disk.
func planStartStop(t *Task) {
	const start, eject, noFlush, powerCondition = 0x01, 0x02, 0x04, 0xf0
	switch flags := t.CDB[4]; {
	case flags&(powerCondition|eject) != 0:
		t.invalidField()
	case flags&(start|noFlush) == 0:
		t.access, t.run = accessInspect, runFlush
	}
}

func planReadCapacity10(t *Task) {
	u := t.disk
	data := be.AppendUint32(t.scratch[:0], uint32(min(u.blocks-1, math.MaxUint32)))
	t.respond(be.AppendUint32(data, uint32(u.BlockSize)), 8)
}

func planReadCapacity16(t *Task) {
	u := t.disk
	var data [32]byte
	be.PutUint64(data[0:], u.blocks-1)
	be.PutUint32(data[8:], uint32(u.BlockSize))
	if perPhysical := u.PhysicalBlock / u.BlockSize; perPhysical > 1 {
		const mostAligned = 0x3fff
		data[13] = uint8(min(bits.TrailingZeros(uint(perPhysical)), 15))
		be.PutUint16(data[14:], uint16(u.AlignmentOffset/u.BlockSize)&mostAligned)
	}
	if u.thin() {
		const managed, readsZeros = 0x80, 0x40
		data[14] |= managed | bit(!u.UnmapLeavesData, readsZeros)
	}
	t.respond(append(t.scratch[:0], data[:]...), be.Uint32(t.CDB[10:]))
}

// planReadDefects returns the lists that were asked for, which are empty.
func planReadDefects(t *Task) {
	const listsAndFormat = 0x1f
	if wire.Opcode(t.CDB[0]) == wire.ReadDefectData10 {
		t.respond(append(t.scratch[:0], 0, t.CDB[2]&listsAndFormat, 0, 0), uint32(be.Uint16(t.CDB[7:])))
	} else {
		t.respond(append(t.scratch[:0], 0, t.CDB[1]&listsAndFormat, 0, 0, 0, 0, 0, 0), be.Uint32(t.CDB[6:]))
	}
}
