package lunhistory

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// reconnectTimeout is how long a stale program may take to reconnect before it is taken to have exited.
const reconnectTimeout = 10 * time.Minute

// A Session is a nexus while it is logged in.
type Session struct {
	history *History
	nexus   Nexus
	route   Route
	// onRefusal is called without the History's lock.
	onRefusal func(Refusal)
	// bindings has the latest binding of each LUN, even if that LUN is no longer mapped.
	bindings map[uint16]*Binding
	hasEnded bool
	// hasRefusals lets ListRefusals skip the bindings of most sessions.
	hasRefusals bool
}

// A Refusal is a LUN at which a session has been refused.
type Refusal struct {
	LUN uint16
	// Store names the disk that the LUN has now, and KnownWWID the one that the initiator knows.
	Store, KnownWWID string
}

// A Binding relates a session to the disk that one of its LUNs has now.
type Binding struct {
	session   *Session
	lun       uint16
	store     string
	disk      Disk
	knownDisk Disk // what the initiator takes the LUN for
	isMapped  bool
	isRefused bool
	// isUsed is set once the session has discovered or accessed any disk at this LUN, or has been refused.
	isUsed     bool
	wasScanned bool
}

// BeginSession registers a nexus, whose previous session must have ended. onRefusal is called
// when a command is refused for the first time at a LUN.
func (h *History) BeginSession(nexus Nexus, route Route, onRefusal func(Refusal)) *Session {
	s := &Session{history: h, nexus: nexus, route: route, onRefusal: onRefusal, bindings: map[uint16]*Binding{}}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sessions[nexus] = s
	return s
}

// End keeps the records, since the initiator may reconnect.
func (s *Session) End() {
	h := s.history
	h.mu.Lock()
	defer h.mu.Unlock()
	s.hasEnded = true
	delete(h.sessions, s.nexus)
	for lun, r := range h.byNexus[s.nexus] {
		r.logoutSequence = h.sequence
		if r.IsStale && !r.IsKernel {
			time.AfterFunc(reconnectTimeout, func() {
				h.mu.Lock()
				defer h.mu.Unlock()
				h.clearStaleFlagsLocked(lunKey{s.nexus.Initiator, lun})
			})
		}
	}
}

// DeleteRecords is for an initiator that has logged out unasked, and so has given up its devices.
func (s *Session) DeleteRecords() {
	h := s.history
	h.mu.Lock()
	defer h.unlockAndFlush()
	s.hasEnded = true
	for _, r := range h.byNexus[s.nexus] {
		h.deleteLocked(r)
	}
}

// A Mapping is the disk that the configuration gives a LUN.
type Mapping struct {
	LUN   uint16
	Store string
	Disk  Disk
}

// BindLUNs replaces the session's LUNs, and returns a binding for each mapping, in order.
func (s *Session) BindLUNs(mappings []Mapping) []*Binding {
	s.history.mu.Lock()
	defer s.history.mu.Unlock()
	for _, b := range s.bindings {
		b.isMapped = false
	}
	bindings := make([]*Binding, len(mappings))
	for i, m := range mappings {
		b := s.bindings[m.LUN]
		if b == nil || b.disk != m.Disk {
			b = s.createBindingLocked(m)
		}
		b.store, b.isMapped, bindings[i] = m.Store, true, b
	}
	return bindings
}

func (s *Session) createBindingLocked(m Mapping) *Binding {
	b := &Binding{session: s, lun: m.LUN, disk: m.Disk}
	if previous := s.bindings[m.LUN]; previous != nil {
		b.knownDisk, b.isUsed = previous.knownDisk, previous.isUsed
	} else if r := b.findRecordLocked(); r != nil {
		b.knownDisk = r.Disk
	} else {
		b.knownDisk = s.history.findInheritedLocked(lunKey{s.nexus.Initiator, m.LUN}, m.Disk)
	}
	if !b.isStaleLocked() {
		b.knownDisk = m.Disk // The WWID, or one of the backing IDs, may be new.
	}
	s.bindings[m.LUN] = b
	// Linux has a device for every LUN, and may have had it since before there was a history.
	if s.nexus.IsKernel {
		b.saveRecordLocked(false)
	} else {
		b.updateRecordLocked()
	}
	return b
}

func (b *Binding) findRecordLocked() *Record {
	return b.session.history.byNexus[b.session.nexus][b.lun]
}

func (b *Binding) isStaleLocked() bool { return !b.knownDisk.hasSameContents(b.disk) }

// requiresScanLocked reports whether only the kernel's scan shows a discovery.
func (b *Binding) requiresScanLocked() bool {
	r := b.findRecordLocked()
	return b.session.nexus.IsKernel || b.isUsed || r != nil && r.WasScanned
}

// saveRecordLocked creates or updates the record. With isAccess it becomes the latest of its LUN.
func (b *Binding) saveRecordLocked(isAccess bool) {
	s, existing := b.session, b.findRecordLocked()
	if s.hasEnded || s.bindings[b.lun] != b { // A command may still run on a LUN that has been replaced.
		return
	}
	r := Record{Nexus: s.nexus, Route: s.route, LUN: b.lun, Disk: b.knownDisk, IsStale: b.isStaleLocked()}
	r.WasScanned = b.wasScanned || existing != nil && existing.WasScanned
	if isAccess {
		r.Sequence = s.history.sequence + 1
	} else if existing != nil {
		r.Sequence = existing.Sequence
	}
	if existing == nil || *existing != r {
		s.history.saveLocked(r)
	}
}

// updateRecordLocked creates no record.
func (b *Binding) updateRecordLocked() {
	if b.findRecordLocked() != nil {
		b.saveRecordLocked(false)
	}
}

// acceptAndUnlock records that the initiator knows the present disk, and releases the lock.
func (b *Binding) acceptAndUnlock() {
	h, existing := b.session.history, b.findRecordLocked()
	isChanged := existing == nil || existing.Disk != b.disk
	b.knownDisk, b.isRefused, b.isUsed = b.disk, false, true
	b.saveRecordLocked(true)
	if isChanged {
		h.unlockAndFlush()
	} else {
		h.mu.Unlock()
	}
}

// RecordKernelScan is for the commands with which Linux creates a device.
func (b *Binding) RecordKernelScan() {
	b.session.history.mu.Lock()
	b.wasScanned = true
	b.acceptAndUnlock()
}

// RecordCapacityRead is for a READ CAPACITY. User-space initiators and firmware send one when they open
// a disk, and none when they reconnect. Linux also sends one for a device that it already has.
func (b *Binding) RecordCapacityRead() {
	h := b.session.history
	h.mu.Lock()
	if b.requiresScanLocked() {
		h.mu.Unlock()
		return
	}
	h.clearStaleFlagsLocked(lunKey{b.session.nexus.Initiator, b.lun}) // This program has most likely replaced those.
	b.acceptAndUnlock()
}

// AdmitAccess reports whether the initiator may access the medium, and records the outcome.
func (b *Binding) AdmitAccess() bool {
	b.session.history.mu.Lock()
	if b.isStaleLocked() {
		b.refuseAndUnlock()
		return false
	}
	b.acceptAndUnlock()
	return true
}

// AdmitReadinessTest reports whether a TEST UNIT READY may succeed. It fails on a stale path, so that multipathd
// does not reinstate that path. libiscsi and iPXE send one before they read the capacity, so theirs must succeed.
func (b *Binding) AdmitReadinessTest() bool {
	b.session.history.mu.Lock()
	if b.isStaleLocked() && b.requiresScanLocked() {
		b.refuseAndUnlock()
		return false
	}
	b.session.history.mu.Unlock()
	return true
}

func (b *Binding) refuseAndUnlock() {
	isFirst, refusal := !b.isRefused, b.describeRefusalLocked()
	b.isRefused, b.isUsed, b.session.hasRefusals = true, true, true
	b.saveRecordLocked(false)
	b.session.history.mu.Unlock()
	if isFirst {
		b.session.onRefusal(refusal)
	}
}

func (b *Binding) describeRefusalLocked() Refusal {
	return Refusal{LUN: b.lun, Store: b.store, KnownWWID: b.knownDisk.WWID}
}

// ListRefusals returns the LUNs at which the session has been refused and is still stale, in order.
func (s *Session) ListRefusals() (refusals []Refusal) {
	s.history.mu.Lock()
	defer s.history.mu.Unlock()
	if !s.hasRefusals {
		return nil
	}
	for _, b := range s.bindings {
		if b.isRefused && b.isMapped {
			refusals = append(refusals, b.describeRefusalLocked())
		}
	}
	slices.SortFunc(refusals, func(a, b Refusal) int { return cmp.Compare(a.LUN, b.LUN) })
	return refusals
}

// A RetiredLUN is a number that is no longer mapped, under which a logged-in initiator has used a disk.
type RetiredLUN struct {
	TPG  string `json:"tpg"` // its port name
	LUN  uint16 `json:"lun"`
	WWID string `json:"wwid"`
}

// ListRetiredLUNs returns those of all sessions, without duplicates and in no order.
func (h *History) ListRetiredLUNs() []RetiredLUN {
	h.mu.Lock()
	defer h.mu.Unlock()
	retired := map[RetiredLUN]struct{}{}
	for nexus, s := range h.sessions {
		for lun, r := range h.byNexus[nexus] {
			if b := s.bindings[lun]; b == nil || !b.isMapped {
				retired[RetiredLUN{s.route.TPG, lun, r.Disk.WWID}] = struct{}{}
			}
		}
	}
	return slices.Collect(maps.Keys(retired))
}
