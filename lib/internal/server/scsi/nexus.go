package scsi

import (
	"encoding/hex"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/load"
	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/reservation"
	"rdmastor/internal/store/gateway"
	wire "rdmastor/pdu/scsi"
)

// The transports. ISCSI covers iSER too.
const (
	SRP   = reservation.SRP
	ISCSI = reservation.ISCSI
)

// A Port is a target port.
type Port struct {
	Protocol   reservation.Protocol
	RelativeID uint16
	// Name names the port and Target the device that it belongs to.
	Name, Target string
}

// An Initiator is an initiator port.
type Initiator struct {
	// Name is an iSCSI name, or for SRP the 32 hex digits of the port's ID.
	Name string
	// ISID is for iSCSI.
	ISID [6]byte
}

// A LUN gives a unit a number for one initiator.
type LUN struct {
	Number uint16
	// Unit is nil while the store is opening, which began at OpenStartTime.
	Unit          *Unit
	OpenStartTime time.Time
	ReadOnly      bool
	// Limiter, if set, is the initiator's. Other LUNs and nexuses may share it.
	Limiter *load.Limiter
	// Binding, if set, tells whether the initiator has another disk under this number.
	Binding *lunhistory.Binding
}

// A Nexus is what one initiator port sees through one target port. Its queues
// may run on different goroutines.
type Nexus struct {
	commands *table
	id       reservation.Nexus
	serial   uint64 // unlike id, another for each login
	hostKey  string
	port     Port
	paths    atomic.Pointer[pathTable]
	stats    Stats

	mu      sync.Mutex // also held to replace paths
	queues  []*Queue   // until they are closed
	closed  bool
	opening map[uint16]*openingLUN
}

type pathTable map[uint16]*path

// A path is a nexus's way to one unit.
type path struct {
	nexus      *Nexus
	unit       *Unit
	readOnly   atomic.Bool
	limiter    atomic.Pointer[load.Limiter]
	removed    atomic.Bool
	preempts   atomic.Uint32
	attentions atomic.Uint32 // a set of attention
	copies     sync.Map      // list identifier to *copyStatus
	// awaitsGroup says that the unit had ALUA groups when the path was made, and its port was in none.
	awaitsGroup bool
	staleCheck  staleCheck
}

// epoch changes whenever the path's tasks must be aborted from outside.
func (p *path) epoch() uint32 { return p.unit.resets.Load() + p.preempts.Load() }

// NewNexus maps luns, whose numbers differ, through port. Close must follow.
func NewNexus(initiator Initiator, port Port, luns []LUN) *Nexus {
	n := &Nexus{commands: diskCommands, port: port, serial: nexusSerials.Add(1), hostKey: gateway.DeriveHostKey(initiator.Name)}
	n.id = reservation.Nexus{Initiator: initiator.Name, Port: port.Name, RelativePort: port.RelativeID, Protocol: port.Protocol}
	if port.Protocol == ISCSI {
		n.id.ISID = hex.EncodeToString(initiator.ISID[:])
	}
	paths := make(pathTable, len(luns))
	for _, lun := range luns {
		if lun.Unit != nil {
			paths[lun.Number] = n.newPath(lun)
		}
	}
	n.replaceOpeningLocked(luns)
	n.paths.Store(&paths)
	return n
}

func (n *Nexus) newPath(lun LUN) *path {
	p := &path{nexus: n, unit: lun.Unit, staleCheck: staleCheck{binding: lun.Binding}}
	p.staleCheck.isVerified.Store(lun.Binding == nil)
	s := p.unit.settings.Load()
	p.awaitsGroup = len(s.groups) > 0 && p.group(s) == nil
	p.readOnly.Store(lun.ReadOnly)
	p.limiter.Store(lun.Limiter)
	p.unit.mu.Lock()
	defer p.unit.mu.Unlock()
	p.unit.paths[p] = struct{}{}
	p.raise(p.unit.owed[n.id])
	if delete(p.unit.owed, n.id); p.unit.told != nil && !p.unit.told[n.id] {
		p.raise(poweredOn)
	}
	return p
}

func (p *path) remove() {
	p.removed.Store(true)
	p.unit.mu.Lock()
	defer p.unit.mu.Unlock()
	delete(p.unit.paths, p)
	if holder := &p.unit.reservations.spc2Holder; holder.Load() == p.nexus {
		stillMapped := false // under another number
		p.unit.eachPathLocked(func(other *path) { stillMapped = stillMapped || other.nexus == p.nexus })
		if !stillMapped && holder.CompareAndSwap(p.nexus, nil) && p.unit.shared != nil {
			go p.unit.releaseShared(p.nexus)
		}
	}
}

// Close ends the nexus, and any RESERVE(6) with it, once its queues have been
// stopped.
func (n *Nexus) Close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	for _, p := range *n.paths.Load() {
		p.remove()
	}
}

// Remap changes the LUNs while the nexus is in use, and raises unit attentions.
// It reports whether the list changed, which a transport may announce too.
// Commands for a LUN that is gone fail. released is closed once none uses that
// LUN's store, which a hung store or a stuck connection can delay.
func (n *Nexus) Remap(luns []LUN) (listChanged bool, released <-chan struct{}) {
	done := make(chan struct{})
	all := newCountdown(func() { close(done) })
	defer all.tick()
	n.mu.Lock()
	if !n.closed {
		listChanged = n.remapLocked(luns)
	}
	queues := slices.Clone(n.queues)
	n.mu.Unlock()
	for _, q := range queues {
		all.left.Add(1)
		q.Do(func() {
			q.awaitRemoved(all)
			all.tick()
		})
	}
	return listChanged, done
}

func (n *Nexus) remapLocked(luns []LUN) (listChanged bool) {
	gone, paths := maps.Clone(*n.paths.Load()), make(pathTable, len(luns))
	for _, lun := range luns {
		if lun.Unit == nil {
			continue
		}
		p := gone[lun.Number]
		if p == nil || p.unit != lun.Unit {
			replaced := p != nil
			listChanged = listChanged || n.opening[lun.Number] == nil
			if p = n.newPath(lun); replaced {
				p.raise(inquiryChanged) // REPORT LUNS would clear the other, and show no change
			}
		} else if delete(gone, lun.Number); p.readOnly.Swap(lun.ReadOnly) != lun.ReadOnly {
			p.raise(modeChanged)
		}
		p.limiter.Store(lun.Limiter)
		paths[lun.Number] = p
	}
	if listChanged = n.replaceOpeningLocked(luns) || listChanged || len(gone) > 0; listChanged {
		for _, p := range paths {
			p.raise(lunsChanged)
		}
	}
	n.paths.Store(&paths)
	for _, p := range gone {
		p.remove()
	}
	return listChanged
}

// Stats counts the commands of all the nexus's queues.
func (n *Nexus) Stats() *Stats { return &n.stats }

func (n *Nexus) path(lun uint64) *path {
	number, ok := wire.DecodeLUN(lun)
	if !ok {
		return nil
	}
	return (*n.paths.Load())[number]
}
