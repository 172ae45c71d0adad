package scsi

import (
	"bytes"
	"math"
	"slices"

	"rdmastor/internal/sys/threads"
	wire "rdmastor/pdu/scsi"
)

// EXTENDED COPY (LID1) from one disk to one disk, named by their NAA designators.
const (
	copyHeader                = 16
	targetType, targetLength  = 0xe4, 32
	segmentType, segmentBytes = 0x02, 28

	maxCopyTargets  = 2
	maxCopySegments = 8
	maxCopyList     = 1024
	maxCopySegment  = 32 << 20
)

// A copyStatus is the outcome of a path's last copy with some list identifier.
type copyStatus struct {
	done, failed bool
	segments     uint16
	bytes        uint32
}

type segment struct{ from, to, length int64 }

func planCopy(t *Task) {
	if length := be.Uint32(t.CDB[10:]); length > 0 && length < copyHeader || length > copyHeader+maxCopyList {
		t.illegal(wire.ParameterListLength)
	} else {
		t.expect(length, applyCopy)
	}
}

func applyCopy(t *Task) {
	const listIDUsage, noListID = 0x18, 0x18
	list := bytes.Clone(t.data) // an iWARP adapter lets the peer rewrite t.Data
	report := func(copyStatus) {}
	if list[1]&listIDUsage != noListID {
		t.path.copies.Delete(list[0]) // or a refused copy would show an earlier one's success
		report = func(status copyStatus) { t.path.copies.Store(list[0], &status) }
	}
	targetsLength, segmentsLength := int64(be.Uint16(list[2:])), int64(be.Uint32(list[8:]))
	switch {
	case int64(len(list)) < copyHeader+targetsLength+segmentsLength:
		t.illegal(wire.ParameterListLength)
		return
	case targetsLength%targetLength != 0 || be.Uint32(list[12:]) != 0: // inline data
		t.illegal(wire.InvalidFieldInParameters)
		return
	}
	targets := t.copyTargets(list[copyHeader:][:targetsLength])
	if t.status != wire.Good {
		return
	}
	segments := t.copySegments(list[copyHeader+targetsLength:][:segmentsLength], targets)
	if t.status != wire.Good || len(segments) == 0 {
		return
	}
	start, end := int64(math.MaxInt64), int64(0)
	for _, s := range segments {
		start, end = min(start, s.to), max(end, s.to+s.length)
	}
	t.access, t.slow, t.offset, t.span = accessChange, true, start, end-start
	t.durable = !t.target.unit.settings.Load().WriteBack
	t.run = func(t *Task) { t.runCopy(segments, report) }
}

// copyTargets finds each descriptor's disk among those that the initiator may
// use. A disk that is not among them is nil.
func (t *Task) copyTargets(descriptors []byte) (targets []*path) {
	const null, typeMask = 0x20, 0x3f
	for d := range slices.Chunk(descriptors, targetLength) {
		if d[0] != targetType {
			t.illegal(wire.UnsupportedCopyTarget)
			return nil
		}
		var found *path
		for _, p := range *t.queue.nexus.paths.Load() {
			s := p.unit.settings.Load()
			named := d[1]&null == 0 && d[5]&typeMask == ofUnit|typeNAA && int(d[7]) == len(s.NAA) && [16]byte(d[8:]) == s.NAA
			if named && !s.NoCopy && (found == nil || !p.readOnly.Load()) {
				found = p
			}
		}
		targets = append(targets, found)
	}
	if len(targets) > maxCopyTargets {
		t.illegal(wire.TooManyCopyTargets)
	}
	return targets
}

// copySegments vets the segments, and sets t's source and target.
func (t *Task) copySegments(descriptors []byte, targets []*path) (segments []segment) {
	for d := range slices.Chunk(descriptors, segmentBytes) {
		switch {
		case d[0] != segmentType:
			t.illegal(wire.UnsupportedSegment)
		case len(d) < segmentBytes || be.Uint16(d[2:]) != segmentBytes-4 || !bytes.Equal(d[4:8], descriptors[4:8]):
			t.illegal(wire.InvalidFieldInParameters)
		case len(descriptors) > maxCopySegments*segmentBytes:
			t.illegal(wire.TooManySegments)
		case len(segments) > 0 || t.chooseDisks(targets, int(be.Uint16(d[4:])), int(be.Uint16(d[6:]))):
			segments = append(segments, t.copySegment(be.Uint64(d[12:]), be.Uint64(d[20:]), uint64(be.Uint16(d[10:]))))
		}
		if t.status != wire.Good {
			return nil
		}
	}
	return segments
}

func (t *Task) chooseDisks(targets []*path, from, to int) bool {
	if max(from, to) >= len(targets) {
		t.fail(wire.CopyAborted, wire.UnreachableCopyTarget)
		return false
	}
	if targets[from] == nil || targets[to] == nil || !targets[from].staleCheck.admitAccess() || !targets[to].staleCheck.admitAccess() {
		t.fail(wire.CopyAborted, wire.CopyTargetNotReachable) // Only on this code does ESXi copy the data itself.
		return false
	}
	// Reading the new epoch before checking the old one lets no fence slip between.
	source, target := targets[from], targets[to]
	epoch := t.path.epoch() + source.epoch() + target.epoch()
	if !t.mayGoOn() {
		return false
	}
	t.source, t.target, t.epoch = source, target, epoch
	return t.mayPass(t.source, t.command) && t.mayPass(t.target, t.command) && t.mayAccess(t.source, reading) && t.mayChange(t.target)
}

func (t *Task) copySegment(from, to, blocks uint64) segment {
	source, target := t.source.unit.settings.Load(), t.target.unit.settings.Load()
	size := uint64(source.BlockSize)
	switch {
	case source.BlockSize != target.BlockSize || blocks*size > maxCopySegment:
		t.illegal(wire.InvalidFieldInParameters)
	case from > source.blocks || blocks > source.blocks-from || to > target.blocks || blocks > target.blocks-to:
		t.fail(wire.CopyAborted, 0)
	}
	return segment{int64(from * size), int64(to * size), int64(blocks * size)}
}

func (t *Task) runCopy(segments []segment, report func(copyStatus)) {
	room := chunks.Get().(*chunk)
	defer chunks.Put(room)
	var status copyStatus
	for _, s := range segments {
		report(status)
		for done := int64(0); done < s.length && t.status == wire.Good; {
			piece, at := room[:min(int64(len(room)), s.length-done)], done
			if s.to > s.from { // backwards, in case the ranges overlap
				at = s.length - done - int64(len(piece))
			}
			if t.read(piece, s.from+at) && t.copyPiece(piece, s.from+at, s.to+at) {
				done, status.bytes = done+int64(len(piece)), status.bytes+uint32(len(piece))
			}
		}
		if t.status != wire.Good {
			break
		}
		status.segments++
	}
	status.done, status.failed = true, t.status != wire.Good || !t.settle()
	report(status)
}

// copyPiece leaves a hole where the source has one, if the target's holes read as zeros.
func (t *Task) copyPiece(piece []byte, from, to int64) bool {
	target := t.target.unit.settings.Load()
	for len(piece) > 0 && t.status == wire.Good {
		part, isHole := piece, false
		if target.thin() && !target.UnmapLeavesData {
			length, allocated, ok := t.findExtent(from)
			if !ok {
				return false
			}
			block := int64(target.BlockSize)
			part = piece[:min(int64(len(piece)), (length+block-1)/block*block)]
			isHole = !allocated && isZero(part) // The source may have changed since it was read.
		}
		t.copyPart(part, to, isHole)
		piece, from, to = piece[len(part):], from+int64(len(part)), to+int64(len(part))
	}
	return t.status == wire.Good
}

// copyPart locks a RAM disk for each part, so never while it waits for the source.
func (t *Task) copyPart(part []byte, offset int64, isHole bool) {
	write := func(t *Task) {
		if isHole {
			t.discard(offset, int64(len(part)))
		} else {
			t.write(part, offset, false)
		}
	}
	if !t.claims() {
		t.locking((&claim{start: offset, end: offset + int64(len(part))}).shards(), write)
	} else if t.mayGoOn() {
		write(t)
	}
}

func planCopyStatus(t *Task) {
	const inProgress, completed, completedWithErrors = 0, 1, 2
	held, ok := t.path.copies.Load(t.CDB[2])
	if !ok {
		t.invalidField()
		return
	}
	status := held.(*copyStatus)
	data := t.blank(12)
	data[3], data[4] = 8, inProgress
	if status.failed {
		data[4] = completedWithErrors
	} else if status.done {
		data[4] = completed
	}
	be.PutUint16(data[5:], status.segments)
	be.PutUint32(data[8:], status.bytes)
	t.respond(data, be.Uint32(t.CDB[10:]))
}

func planCopyLimits(t *Task) {
	const worksWithoutListID = 0x01
	data := t.blank(43)
	data[4] = worksWithoutListID
	be.PutUint16(data[8:], maxCopyTargets)
	be.PutUint16(data[10:], maxCopySegments)
	be.PutUint32(data[12:], maxCopyList)
	be.PutUint32(data[16:], maxCopySegment)
	be.PutUint16(data[34:], threads.PerShare)
	data[36] = threads.PerShare
	for size := t.disk.BlockSize; size > 1; size >>= 1 {
		data[37]++ // the granularity of a segment, as a power of two
	}
	data = append(data, 2, segmentType, targetType)
	be.PutUint32(data, uint32(len(data)-4))
	t.respond(data, be.Uint32(t.CDB[10:]))
}
