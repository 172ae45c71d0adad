package scsi

import (
	"maps"
	"slices"
	"time"

	wire "rdmastor/pdu/scsi"
)

// OpenTimeout is how long a LUN whose store is opening may delay a host's scan for its other LUNs.
// Linux scans LUNs in sequence, retries an INQUIRY that gets BUSY for about 80 seconds, and
// skips the whole target if that of LUN 0 fails.
const OpenTimeout = 30 * time.Second

// An openingLUN is a configured LUN that has no unit yet. Its nexus's mutex guards it.
type openingLUN struct {
	startTime time.Time
	// wasInquired is set by an INQUIRY, whose sender may have stopped retrying.
	wasInquired bool
}

func (o *openingLUN) hasTimedOut() bool { return time.Since(o.startTime) >= OpenTimeout }

// needsRescan reports whether the initiator may lack a device for the LUN.
func (o *openingLUN) needsRescan() bool { return o.wasInquired || o.hasTimedOut() }

// replaceOpeningLocked records the LUNs that have no Unit, and reports whether the initiator must
// scan because one of them was added, removed, or opened after a scan may have skipped it.
func (n *Nexus) replaceOpeningLocked(luns []LUN) (needsRescan bool) {
	previous := n.opening
	n.opening = map[uint16]*openingLUN{}
	for _, lun := range luns {
		entry := previous[lun.Number]
		delete(previous, lun.Number)
		if lun.Unit != nil {
			needsRescan = needsRescan || entry != nil && entry.needsRescan()
			continue
		}
		if entry == nil {
			entry, needsRescan = &openingLUN{}, true
		}
		entry.startTime, n.opening[lun.Number] = lun.OpenStartTime, entry
	}
	return needsRescan || len(previous) > 0
}

// listLUNs returns the numbers of the open and the opening LUNs in order, and the paths of the open ones.
func (n *Nexus) listLUNs() ([]uint16, pathTable) {
	n.mu.Lock()
	defer n.mu.Unlock()
	paths := *n.paths.Load()
	numbers := slices.AppendSeq(slices.Collect(maps.Keys(paths)), maps.Keys(n.opening))
	slices.Sort(numbers)
	return numbers, paths
}

// answerIfOpening takes a task for which no path was found, and reports whether it has answered it
// because the LUN is opening. The answer is BUSY, which Linux retries without counting the retries.
func (t *Task) answerIfOpening() bool {
	const notConnected = 0x3f // peripheral qualifier 001b, unknown device type
	opcode, n := wire.Opcode(t.CDB[0]), t.queue.nexus
	number, isValid := wire.DecodeLUN(t.LUN)
	if !isValid || opcode == wire.ReportLUNs {
		return false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	entry, paths := n.opening[number], *n.paths.Load()
	if entry == nil && paths[number] == nil { // A path exists if the LUN has opened since the lookup.
		return false
	}
	if entry != nil && opcode == wire.Inquiry {
		entry.wasInquired = true
		if isStandard := t.CDB[1] == 0 && t.CDB[2] == 0; isStandard && entry.hasTimedOut() && len(paths) > 0 {
			data := appendStandardInquiry(t, t.scratch[:0])
			data[0] = notConnected
			t.respond(data, uint32(be.Uint16(t.CDB[3:])))
			t.fitBuffer()
			return true
		}
	}
	t.end(wire.Busy)
	return true
}
