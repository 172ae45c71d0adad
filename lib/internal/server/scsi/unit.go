package scsi

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"rdmastor/internal/server/load"
	"rdmastor/internal/server/reservation"
	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/buffer"
	"rdmastor/internal/sys/threads"
	wire "rdmastor/pdu/scsi"
)

// MaxTransfer is the most data that one command moves.
const MaxTransfer = min(buffer.MaxSize, store.MaxView)

// UnitConfig describes a disk to initiators.
type UnitConfig struct {
	Vendor, Product, Revision, Serial string
	NAA                               [16]byte
	// BlockSize is a power of two; 0 means 512.
	BlockSize int
	ReadOnly  bool
	// WriteBack lets a write without FUA complete before it is durable.
	WriteBack     bool
	NonRotational bool
	// Unmap and WriteSameUnmap offer thin provisioning through those commands.
	Unmap, WriteSameUnmap bool
	store.Geometry
	// UnmapLeavesData says that a discarded block may read as anything. It rules
	// out WriteSameUnmap.
	UnmapLeavesData bool
	// These switch off COMPARE AND WRITE, EXTENDED COPY, and reservations of both kinds.
	NoCompareAndWrite, NoCopy, NoReservations bool
	// AlwaysPersist treats every registration as if it had asked for APTPL.
	AlwaysPersist bool
	// Gateway says that other processes may serve the store, which is a [store.Shared]. Only
	// the store can then make a command atomic, and this process knows only its own ports.
	Gateway bool
	// SingleOwner gives all hosts one owner among the gateways, for hosts that have several initiator names.
	SingleOwner bool
	// Groups are the ALUA groups. If there are any, a port that comes before it is
	// in one, as during a reload, answers BUSY meanwhile: its group may be on standby.
	Groups []PortGroup
	// Ports are all that lead to the unit, for a registration with ALL_TG_PT.
	Ports []Port
	// Limits bound all initiators together.
	Limits load.Limits
	// Volume is the store's. It counts only when the unit is made.
	Volume uint64
	// OnError, if set, is told of every store error, from any goroutine.
	OnError func(error)
}

// settings are what commands read of a unit. They are replaced, never changed.
type settings struct {
	UnitConfig
	blocks     uint64
	protected  bool        // by the control mode page
	groups     []PortGroup // as initiators have set them since
	steered    bool        // groups has only this gateway's
	restricted bool        // some group is not active
}

func (s *settings) thin() bool { return s.Unmap || s.WriteSameUnmap }

// A Unit is a logical unit, shared by every nexus that maps it.
type Unit struct {
	store    store.Store
	memory   store.Memory // the store, if it is one
	cached   store.Cached // likewise
	async    store.Async  // likewise
	shared   store.Shared // likewise
	inMemory bool         // its calls wait for no device

	settings     atomic.Pointer[settings]
	reservations reservations
	damage       atomic.Pointer[error]          // of the shared state
	lastUpdate   atomic.Pointer[gateway.Update] // of a shared store
	admission    sync.Mutex                     // makes shared writes enter the guard in the order of their admission
	guard        guard
	resets       atomic.Uint32
	busyLevel    atomic.Int32 // the weight of aborted tasks in the store, and of resets under way
	threads      *threads.Share
	calls        storeCalls
	working      sync.WaitGroup
	meter        Meter
	limiter      load.Limiter

	mu    sync.Mutex // guards the fields below, and is held to replace settings
	paths map[*path]struct{}
	told  map[reservation.Nexus]bool // of a loss; nil if there has been none
	owed  map[reservation.Nexus]attention
}

// NewUnit serves the whole blocks of s, which it now owns.
func NewUnit(s store.Store, config UnitConfig) *Unit {
	u := &Unit{store: s, threads: threads.Process().NewShare(config.Volume), paths: map[*path]struct{}{}}
	u.memory, _ = s.(store.Memory)
	u.cached, _ = s.(store.Cached)
	u.inMemory = u.memory != nil || u.cached != nil && u.cached.InMemory()
	u.async, _ = s.(store.Async)
	u.calls.uncounted = u.inMemory
	u.settings.Store(&settings{})
	u.reservations.persistent.Store(&reservation.State{})
	u.lastUpdate.Store(&gateway.Update{})
	if u.shared, _ = s.(store.Shared); u.shared != nil {
		u.shared.Follow(u.follow)
	}
	u.Reconfigure(config)
	return u
}

// Reconfigure applies a configuration, and the store's present size, while the
// unit is in use, and tells initiators of what changed. The identity and the
// block size must stay as they are, and the store must not have shrunk.
func (u *Unit) Reconfigure(config UnitConfig) {
	config.BlockSize = cmp.Or(config.BlockSize, 512)
	config.WriteSameUnmap = config.WriteSameUnmap && !config.UnmapLeavesData
	config.NoCompareAndWrite = config.NoCompareAndWrite || config.Gateway && config.BlockSize != store.MaxSharedCompare
	u.limiter.Set(config.Limits)
	steered := config.isSteered()
	if steered {
		config.Groups = []PortGroup{u.newGatewayGroup(config.Ports)}
	}
	u.change(nil, func(s *settings) {
		s.groups, s.steered = s.regroup(config.Groups), steered
		s.UnitConfig, s.blocks = config, uint64(u.store.Size())/uint64(config.BlockSize)
	})
}

// Resize tells initiators that the store has grown.
func (u *Unit) Resize() {
	u.change(nil, func(s *settings) { s.blocks = uint64(u.store.Size()) / uint64(s.BlockSize) })
}

// change replaces the settings, and tells every path but the one that asked.
func (u *Unit) change(by *path, edit func(*settings)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	old := u.settings.Load()
	s := *old
	edit(&s)
	s.restricted = slices.ContainsFunc(s.groups, func(g PortGroup) bool { return g.State > ActiveNonOptimized })
	u.settings.Store(&s)

	features := func(s *settings) [5]bool {
		return [...]bool{s.Unmap, s.WriteSameUnmap, s.NoCompareAndWrite, s.NoCopy, s.NonRotational}
	}
	for kind, happened := range map[attention]bool{
		capacityChanged: s.blocks != old.blocks,
		modeChanged:     s.protected != old.protected || s.ReadOnly != old.ReadOnly || s.WriteBack != old.WriteBack,
		accessChanged:   !reflect.DeepEqual(s.groups, old.groups),
		inquiryChanged:  features(&s) != features(old),
	} {
		if happened {
			u.eachPathLocked(func(p *path) {
				if p != by {
					p.raise(kind)
				}
			})
		}
	}
}

func (u *Unit) eachPath(f func(*path)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.eachPathLocked(f)
}

func (u *Unit) eachPathLocked(f func(*path)) {
	for p := range u.paths {
		f(p)
	}
}

// One aborted write or one reset makes a unit busy. Aborted reads endanger no
// data, and do so only when there are enough to clog the store; else every
// retry against a hung disk would pile up more.
const (
	readWeight = 1
	busyWeight = threads.PerShare * readWeight
)

func (t *Task) weight() int32 {
	if t.access.writes() {
		return busyWeight
	}
	return readWeight
}

func (u *Unit) busy() bool { return u.busyLevel.Load() >= busyWeight }

// InUse reports whether a host that is logged in has the unit.
func (u *Unit) InUse() (mapped bool) {
	u.eachPath(func(*path) { mapped = true })
	return mapped
}

// Counts returns what the unit has done for all initiators.
func (u *Unit) Counts() Counts { return u.meter.Counts() }

// Meter measures the same.
func (u *Unit) Meter() *Meter { return &u.meter }

// Close waits for store I/O and closes the store. Every queue that reaches the
// unit must have been stopped, or its nexus remapped.
func (u *Unit) Close() error {
	u.working.Wait()
	return u.store.Close()
}

// storeFailed ends t with the sense that fits err; code is the one for a bad medium.
// Linux neither retries a MEDIUM ERROR nor tries another path, so that is only for
// data that is known to be bad. The rest gets what LIO gives.
func (u *Unit) storeFailed(t *Task, action string, code wire.SenseCode, err error) {
	is := func(causes ...error) bool {
		return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
	}
	switch {
	case is(syscall.ENOSPC, syscall.EDQUOT):
		t.fail(wire.DataProtect, wire.SpaceAllocationFailed)
	case is(store.ErrDataLost, syscall.ENODATA, syscall.EILSEQ, syscall.EBADMSG, syscall.EUCLEAN): // blk_errors, and filesystems' checks
		t.fail(wire.MediumError, code)
	default:
		t.fail(wire.NotReady, wire.CommunicationFailure)
	}
	t.storeFailed = true
	u.report(fmt.Errorf("%s: %w", action, err))
}

func (u *Unit) report(err error) {
	if onError := u.settings.Load().OnError; onError != nil {
		onError(err)
	}
}
