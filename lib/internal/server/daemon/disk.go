package daemon

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
)

// A disk is a configured store and, if it opened, the unit on it. A reload makes
// a new one, which shares what was opened.
type disk struct {
	spec *config.Store
	*opened
	opening *opening // set while neither has come
	openErr error
	created bool // its file was made for this spec
	// isUnmapped is set when a reload removes the disk's last LUN, but not its storage object.
	isUnmapped bool
}

type opened struct {
	store  store.Store
	info   store.Info
	unit   *scsi.Unit
	keeper *keeper
	// dataDir has the store's [backingMarker].
	dataDir string
	// inheritedRAM says that service.inherited keeps its data until the disk is served.
	inheritedRAM bool
	close        func() error           // repeatable
	ioErr        atomic.Pointer[string] // the latest

	stalled  atomic.Bool
	reported string // the state that watchStores last saw

	refreshing sync.Mutex // keeps the store open
	closed     bool
}

// offer makes the disks, and only those, available under their specs.
func (s *service) offer(disks []*disk) {
	units := session.Units{}
	for _, d := range disks {
		if d.opened != nil {
			units[d.spec] = session.Unit{Unit: d.unit, Disk: d.identifyContents()}
		} else if d.opening != nil {
			units[d.spec] = session.Unit{OpenStartTime: d.opening.startTime}
		}
	}
	s.host.Offer(units)
}

func (d *disk) unitConfig(log *slog.Logger) scsi.UnitConfig {
	features, info := d.spec.Features, d.info
	id, _ := identityOf(d.spec, info)
	c := scsi.UnitConfig{
		Vendor: id.Vendor, Product: id.Product, Revision: id.Revision, Serial: id.Serial, NAA: id.NAA(),
		BlockSize: info.BlockSize, ReadOnly: info.ReadOnly, WriteBack: info.WriteBack,
		NonRotational: info.NonRotational || d.spec.NonRotational,
		Unmap:         features.Unmap && !info.Thick, WriteSameUnmap: features.WriteSameUnmap && !info.Thick,
		UnmapLeavesData: info.DiscardLeavesData, Geometry: info.Geometry, Volume: info.Volume,
		NoCompareAndWrite: features.NoCompareAndWrite, NoCopy: features.NoCopy, NoReservations: features.NoReservations,
		AlwaysPersist: features.AlwaysPersist, Gateway: features.Gateway, SingleOwner: features.SingleOwner, Limits: d.spec.Limits,
		OnError: func(err error) {
			d.ioErr.Store(new(err.Error()))
			log.Error("store I/O failed", "store", d.spec.Name, "cause", err)
		},
	}
	c.DiscardGranularity = cmp.Or(c.DiscardGranularity, os.Getpagesize())
	for _, g := range d.spec.Groups {
		group := scsi.PortGroup{ID: g.ID, State: scsi.AccessState(g.State), Preferred: g.Preferred, Implicit: g.Implicit, Explicit: g.Explicit}
		group.Explicit = group.Explicit && !features.Gateway // The other gateways would not hear of a host's change.
		for _, tpg := range g.TPGs {
			group.Ports = append(group.Ports, tpg.PortID)
			c.Ports = append(c.Ports, scsi.Port{RelativeID: tpg.PortID, Name: tpg.PortName})
		}
		if len(group.Ports) > 0 {
			c.Groups = append(c.Groups, group)
		}
	}
	return c
}

// uncreate takes back a file that a failed start has made, if it holds no data.
func (d *disk) uncreate() error {
	var stat unix.Stat_t
	if !d.created || unix.Lstat(d.spec.Path, &stat) != nil || stat.Blocks != 0 {
		return nil
	}
	_ = os.Remove(readMarker(d.dataDir, d.spec).markerPath) // There may be none yet.
	return os.Remove(d.spec.Path)
}

func (d *disk) snapshot() statetree.Store {
	s := statetree.Store{Name: d.spec.Name}
	_, s.WWID = identityOf(d.spec, store.Info{})
	if d.opening != nil {
		s.State, s.Error = statetree.StoreStalled, "it is not served yet: "+unanswered(d.spec).Error()
		return s
	} else if d.openErr != nil {
		s.State, s.Error = statetree.StoreFailed, d.openErr.Error()
		return s
	}
	_, s.WWID = identityOf(d.spec, d.info)
	s.Size, s.Stat, s.Reservations = d.store.Size(), statetree.Counts(d.unit.Counts()), d.reservations()
	s.State, s.Error = d.state()
	if text := d.ioErr.Load(); text != nil && s.Error == "" {
		s.Error = *text
	}
	return s
}

func (d *disk) randomSerial() string {
	if d.spec.FreshIdentity {
		return d.spec.Identity.Serial
	}
	return ""
}

// hasRAMData does not block.
func (d *disk) hasRAMData() bool {
	heritable, ok := d.store.(store.Heritable)
	return ok && d.spec.Kind == store.RAM && heritable.Held().RAMBytes() > 0
}

func (d *disk) perishables() perishables {
	p := perishables{Settings: d.unit.HasVolatileSettings(), Data: !d.spec.FreshIdentity && d.hasRAMData()}
	p.Told, p.Announcing = d.unit.ToldOfLoss()
	return p
}

// notePerishables reports whether the keeper has something new to write.
func (d *disk) notePerishables() bool { return d.keeper.note(d.perishables()) }

func (d *disk) reservations() (shown []statetree.Reservation) {
	state, spc2Holder := d.unit.Reservations()
	describe := func(n *reservation.Nexus, r statetree.Reservation) {
		if r.Initiator, r.Port = n.Initiator, n.Port; n.ISID != "" {
			r.Initiator += ",i,0x" + n.ISID
		}
		shown = append(shown, r)
	}
	for i, registration := range state.Registrations {
		r := statetree.Reservation{Key: fmt.Sprintf("%#x", registration.Key), Until: cmp.Or(note(state.Persist || d.spec.Kind == store.RBD, "cleared"), "reboot")}
		r.Type = note(state.Holds(i), state.Type.String())
		describe(&registration.Nexus, r)
	}
	if spc2Holder != nil {
		describe(spc2Holder, statetree.Reservation{Type: "reserve-6", Until: "logout"})
	}
	return shown
}
