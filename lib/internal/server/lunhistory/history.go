// Package lunhistory records which disk each initiator last accessed at each target and LUN.
// An initiator that still has another disk under that LUN is stale. Package scsi fails its
// medium access until it has discovered the device again.
//
// A record belongs to one I_T nexus, because a multipath host has a device for each nexus, and
// replaces them one at a time. libiscsi and iPXE choose a new ISID when they reconnect, so a
// nexus without a record inherits from the initiator's other records for that target and LUN.
//
// A record ends when its initiator logs out unasked, or when [MaxRecords] evicts it.
package lunhistory

import (
	"cmp"
	"slices"
	"sync"

	"rdmastor/internal/store"
)

// MaxRecords is how many records of sessions that are not logged in are kept at least.
const MaxRecords = 1 << 16

// A Disk identifies the contents behind a LUN.
type Disk struct {
	WWID string `json:"wwid"`
	store.BackingID
}

// hasSameContents trusts the WWID unless the backing IDs prove or disprove it.
func (d Disk) hasSameContents(other Disk) bool {
	if d.Exact != "" && d.Exact == other.Exact {
		return true
	}
	return d.WWID == other.WWID && !d.IsDifferentFrom(other.BackingID)
}

// An Initiator is a host as one target sees it.
type Initiator struct {
	Name   string `json:"initiator"`
	Target string `json:"target"`
	// IsKernel marks Linux's kernel initiators. They keep their nexus when they reconnect,
	// so they share no records with user-space programs of the same name.
	IsKernel bool `json:"kernel,omitempty"`
}

// A Nexus is an I_T nexus.
type Nexus struct {
	Initiator
	// Ports is any text that differs between two nexuses of one Initiator.
	Ports string `json:"ports"`
}

// A Route names the TPG and the ACL that admitted a nexus.
type Route struct {
	TPG string `json:"tpg"` // its port name
	ACL string `json:"acl"`
}

// A Record is the disk that a nexus knows at a LUN.
type Record struct {
	Nexus
	Route
	LUN uint16 `json:"lun"`
	// Disk is zero in a journal entry that deletes the record.
	Disk Disk `json:"disk,omitzero"`
	// Sequence orders the accesses.
	Sequence uint64 `json:"sequence"`
	// IsStale is set if the nexus was logged in while the LUN had another disk.
	IsStale bool `json:"stale,omitempty"`
	// WasScanned is set if Linux has scanned the LUN through the nexus, which its ISID may not reveal.
	WasScanned bool `json:"scanned,omitempty"`

	logoutSequence uint64 // orders evictions, together with Sequence
}

// A lunKey groups the records from which a new nexus inherits.
type lunKey struct {
	Initiator
	lun uint16
}

// A History has the records of one daemon. The zero value is not usable. Its methods, and
// those of its sessions and bindings, are safe for concurrent use.
type History struct {
	mu       sync.Mutex
	byNexus  map[Nexus]map[uint16]*Record
	byLUN    map[lunKey]map[*Record]struct{}
	sessions map[Nexus]*Session
	sequence uint64
	// evictionThreshold is the recordCount at which evictLocked next runs.
	recordCount, evictionThreshold int
	journal
}

// New returns a History that is kept in memory until [History.Load] gives it a file.
func New() *History {
	return &History{
		byNexus: map[Nexus]map[uint16]*Record{}, byLUN: map[lunKey]map[*Record]struct{}{}, sessions: map[Nexus]*Session{},
		evictionThreshold: MaxRecords + evictionBatch,
	}
}

// applyLocked inserts, replaces or deletes a record in memory.
func (h *History) applyLocked(r Record) {
	key, existing := lunKey{r.Initiator, r.LUN}, h.byNexus[r.Nexus][r.LUN]
	h.sequence = max(h.sequence, r.Sequence)
	switch isDeletion := r.Disk == (Disk{}); {
	case existing != nil && isDeletion:
		h.recordCount--
		delete(h.byNexus[r.Nexus], r.LUN)
		delete(h.byLUN[key], existing)
		if len(h.byNexus[r.Nexus]) == 0 {
			delete(h.byNexus, r.Nexus)
		}
		if len(h.byLUN[key]) == 0 {
			delete(h.byLUN, key)
		}
	case existing != nil:
		*existing = r
	case !isDeletion:
		h.recordCount++
		if h.byNexus[r.Nexus] == nil {
			h.byNexus[r.Nexus] = map[uint16]*Record{}
		}
		if h.byLUN[key] == nil {
			h.byLUN[key] = map[*Record]struct{}{}
		}
		h.byNexus[r.Nexus][r.LUN], h.byLUN[key][&r] = &r, struct{}{}
	}
}

// saveLocked is applyLocked for a change that must reach the journal too.
func (h *History) saveLocked(r Record) {
	h.applyLocked(r)
	h.appendLocked(r)
	if h.recordCount >= h.evictionThreshold {
		h.evictLocked()
	}
}

func (h *History) deleteLocked(r *Record) { h.saveLocked(Record{Nexus: r.Nexus, LUN: r.LUN}) }

// evictionBatch spreads the cost of an eviction's sort over many insertions.
const evictionBatch = MaxRecords / 8

// evictLocked deletes the least recently used records beyond MaxRecords. It keeps those of sessions that are logged in.
func (h *History) evictLocked() {
	idle := slices.DeleteFunc(h.listLocked(), func(r Record) bool { return h.sessions[r.Nexus] != nil })
	slices.SortFunc(idle, func(a, b Record) int {
		return cmp.Compare(max(a.Sequence, a.logoutSequence), max(b.Sequence, b.logoutSequence))
	})
	evicted := idle[:max(0, len(idle)-MaxRecords)]
	h.evictionThreshold = h.recordCount + 1
	for i := range evicted {
		h.deleteLocked(&evicted[i])
	}
	h.evictionThreshold = max(h.recordCount, MaxRecords) + evictionBatch
}

func (h *History) listLocked() []Record {
	records := make([]Record, 0, h.recordCount)
	for _, luns := range h.byNexus {
		for _, r := range luns {
			records = append(records, *r)
		}
	}
	return records
}

// ListRecords returns every record, for the hand-over of a restart.
func (h *History) ListRecords() []Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.listLocked()
}

// findInheritedLocked returns the disk that a nexus without a record is assumed to know at key. That is
// the disk of the latest access, unless a stale nexus still holds another: this nexus may be its successor.
func (h *History) findInheritedLocked(key lunKey, current Disk) Disk {
	latest := &Record{Disk: current}
	for r := range h.byLUN[key] {
		if r.IsStale && !r.Disk.hasSameContents(current) {
			return r.Disk
		}
		if r.Sequence >= latest.Sequence {
			latest = r
		}
	}
	return latest.Disk
}

// clearStaleFlagsLocked keeps the records of key whose sessions have ended from blocking later sessions.
func (h *History) clearStaleFlagsLocked(key lunKey) {
	for r := range h.byLUN[key] {
		if r.IsStale && h.sessions[r.Nexus] == nil {
			cleared := *r
			cleared.IsStale = false
			h.saveLocked(cleared)
		}
	}
}

// Unblock lets every initiator use disk at the LUNs that map to it now, whether or not the initiator
// is logged in. mapsToDisk must not call the History.
func (h *History) Unblock(disk Disk, mapsToDisk func(route Route, lun uint16) bool) {
	h.mu.Lock()
	defer h.unlockAndFlush()
	for _, r := range h.listLocked() {
		if !r.Disk.hasSameContents(disk) && mapsToDisk(r.Route, r.LUN) {
			r.Disk, r.IsStale = disk, false
			h.saveLocked(r)
		}
	}
	for _, s := range h.sessions {
		for _, b := range s.bindings {
			if b.disk == disk && b.isStaleLocked() {
				b.knownDisk, b.isRefused = disk, false
				b.updateRecordLocked()
			}
		}
	}
}
