package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/threads"
)

const (
	// storePatience is how long a start, a reload or a check waits for stores that are slow.
	storePatience = 2 * time.Second
	// slowOpen is how long a DISK argument may take to open before the log names it.
	slowOpen = 3 * time.Second
)

var (
	errUnidentified   = errors.New("its filesystem does not answer, and its WWID derives from its path; reload once it does")
	errUnanswered     = errors.New("its filesystem or device does not answer")
	errCephUnanswered = errors.New("its Ceph cluster does not answer, its last server is being fenced, or an older release serves its pool")
)

// An Opener is [store.Open], or a test's wrapper of it.
type Opener func(*store.Spec) (store.Store, store.Info, error)

// An opening is a call of openDisk that has been left behind.
type opening struct {
	done      <-chan struct{}
	result    *disk
	startTime time.Time
	// isInstalled is set, by the holder of the turn, once result has replaced the disk in service.disks.
	isInstalled bool
}

func surveyPath(spec *config.Store) string { return cmp.Or(spec.Path, spec.Image, spec.Object) }

// openAll returns a disk for each spec. Pass those that are still opening to awaitOpening.
func (s *service) openAll(specs []*config.Store, patience time.Duration) []*disk {
	var survey threads.Survey
	disks := make([]*disk, len(specs))
	for i, spec := range specs {
		if spec.Unidentified {
			disks[i] = &disk{spec: spec, openErr: errUnidentified}
			continue
		}
		o := &opening{startTime: time.Now()}
		open := func() { o.result = s.openDisk(spec) }
		// Local stores open in order, which decides which one gets a file lock or the remaining RAM budget.
		if spec.Kind == store.RBD {
			o.done = survey.GoConcurrently(formatImagePath(spec), open)
		} else {
			o.done = survey.Go(surveyPath(spec), open)
		}
		disks[i] = &disk{spec: spec, opening: o}
	}
	survey.Wait(patience)
	for i, d := range disks {
		if d.opening != nil && threads.Returned(d.opening.done) {
			disks[i] = d.opening.result
		}
	}
	return disks
}

// awaitDiskArguments reports false if ctx is done first: a large image or a dead file
// server can take any time, and whoever typed a DISK wants that one. Ceph is not waited for.
func (s *service) awaitDiskArguments(ctx context.Context, disks []*disk) bool {
	for i, d := range disks {
		for slow := time.After(slowOpen); disks[i].opening != nil && d.spec.Kind != store.RBD; {
			select {
			case <-d.opening.done:
				disks[i] = d.opening.result
			case <-slow:
				s.log.Warn("still opening a store", "store", d.spec.Name)
			case <-ctx.Done():
				return false
			}
		}
	}
	return true
}

// awaitOpening serves a disk as soon as it has opened, unless a reload has removed it.
func (s *service) awaitOpening(o *opening) {
	ctx := s.host.Context()
	select {
	case <-o.done:
	case <-ctx.Done():
	}
	if ctx.Err() != nil || s.takeTurn(ctx) != nil {
		return
	}
	defer s.endTurn()
	if !o.isInstalled {
		s.installOpenedDisks()
	}
	if !o.isInstalled {
		go s.abandon(o.result)
	}
}

// installOpenedDisks serves all disks whose opening has ended in one batch, since each batch remaps every session.
func (s *service) installOpenedDisks() {
	disks := slices.Clone(s.disks)
	var problems config.Problems
	for i, pending := range disks {
		if pending.opening == nil || !threads.Returned(pending.opening.done) {
			continue
		}
		d := *pending.opening.result
		d.spec, disks[i], pending.opening.isInstalled = pending.spec, &d, true
		if d.opened != nil {
			s.keepInherited(&d)
			d.unit.Reconfigure(d.unitConfig(s.log.Logger))
			s.log.Warn("a store is ready", "store", d.spec.Name, "cause", "it has opened at last")
			s.host.Note(d.spec.Name, "store", "it has opened at last")
		}
		problems = append(problems, d.problems(s.config)...)
	}
	s.mu.Lock()
	s.disks = disks
	s.mu.Unlock()
	s.program.print(problems)
	s.offer(disks)
	s.host.Readmit()
	s.host.Changed()
}

// abandon takes back the opening of a disk that no host has seen.
func (s *service) abandon(d *disk) {
	if d.opened == nil {
		return
	}
	if !d.inheritedRAM {
		s.unstoreRAM(diskKey(d.spec), d.randomSerial())
	}
	if err := errors.Join(d.close(), d.uncreate()); err != nil {
		s.log.Warn("a store that was never served has not closed cleanly", "store", d.spec.Name, "cause", err)
	}
}

func (s *service) openDisk(spec *config.Store) *disk {
	s.mu.Lock()
	from := cmp.Or(s.inherited[diskKey(spec)], &inheritedDisk{})
	s.mu.Unlock()
	d, marker := &disk{spec: spec}, readMarker(s.options.DataDir, spec)
	if d.created = from.Data == 0 && isMissing(spec.Path); d.created {
		d.openErr = marker.checkMayCreate(spec)
	}
	if d.openErr == nil {
		d.openErr = s.openUnit(d, from, marker)
	}
	if spec.Kind != store.RAM {
		s.mu.Lock()
		delete(s.inherited, diskKey(spec))
		s.mu.Unlock()
		from.Close()
	}
	if d.openErr != nil {
		return &disk{spec: spec, openErr: d.openErr}
	}
	if err := marker.update(spec, d.info); err != nil {
		s.log.Warn("a store was not recorded as served, so a missing or smaller file would go unnoticed", "store", spec.Name, "cause", err)
	}
	if from.Data == 0 {
		s.storeRAM(d)
	}
	return d
}

func (s *service) openUnit(d *disk, from *inheritedDisk, marker backingMarker) error {
	giveBack, err := s.takeDescriptors(d.spec)
	if err != nil {
		return err
	}
	backing, info, err := s.openStore(d.spec, from)
	if err != nil {
		giveBack()
		return err
	}
	o := &opened{store: backing, info: info, reported: statetree.StoreReady, dataDir: s.options.DataDir, keeper: s.newKeeper(d.spec, from)}
	d.opened, o.inheritedRAM = o, d.spec.Kind == store.RAM && from.Data != 0
	o.unit, o.close = scsi.NewUnit(backing, d.unitConfig(s.log.Logger)), sync.OnceValue(func() error {
		defer giveBack()
		o.refreshing.Lock()
		defer o.refreshing.Unlock()
		o.closed = true
		return o.unit.Close()
	})
	err = cmp.Or(s.ram.Cover(backing), d.restoreSize(marker))
	if err == nil && from.Data == 0 {
		err = checkDiskFormat(s.options.DataDir, d.spec, info)
	}
	if err == nil {
		err = o.unit.KeepReservations(o.keeper)
	}
	if err != nil {
		return errors.Join(err, d.close(), d.uncreate())
	}
	// Nothing here says whether an image's last server had a RESERVE(6).
	if lost := o.keeper.lost; lost.Settings || d.spec.Kind == store.RBD && from.State == nil || lost.Data && from.Data == 0 {
		s.log.Info("hosts will be told that a store has lost its state", "store", d.spec.Name)
		o.unit.AnnounceLoss()
	} else if lost.Announcing {
		o.unit.AnnounceLoss(lost.Told...)
	}
	if from.State != nil {
		o.unit.Owe(from.State.Attentions)
	}
	d.notePerishables()
	o.keeper.saveNote()
	return nil
}

// restoreSize grows a disk that has just opened to the size that hosts have had.
func (d *disk) restoreSize(marker backingMarker) error {
	size, err := marker.chooseSize(d.spec, d.info)
	if growable, ok := d.store.(store.Growable); ok && size > d.info.Size {
		err = growable.Grow(size)
		d.info.Size = size
		d.unit.Resize()
	}
	return err
}

func (s *service) newKeeper(spec *config.Store, from *inheritedDisk) *keeper {
	k := &keeper{inherited: from.State, warn: func(err error) {
		s.log.Warn("a store's reservations would not outlast a crash", "store", spec.Name, "cause", err)
		s.host.Note(spec.Name, "store", "its reservations would not outlast a crash: "+err.Error())
	}}
	dir, wwid := note(spec.Kind != store.RBD, s.options.DataDir), spec.Identity.WWID() // Ceph keeps an image's.
	// A disk with a random identity is seen again only if systemd keeps it, and never after a reboot.
	if dir != "" && !spec.FreshIdentity {
		k.aptpl = &reservation.File{Path: filepath.Join(dir, "reservations", wwid+".json")}
	}
	if dir != "" && (!spec.FreshIdentity || underSystemd()) {
		k.path = volatilePath(dir, wwid)
	}
	return k
}

// problems are those of a disk that a start or a reload has tried to open.
func (d *disk) problems(cfg *config.Config) (problems config.Problems) {
	switch {
	case d.opening != nil:
		problems.Warnf(d.spec.Origin, "%q is not served yet: %v; it will be when it does", d.spec.Name, unanswered(d.spec))
		return problems
	case d.openErr != nil:
		return config.Problems{storeProblem(cfg, d.spec, d.openErr)}
	case d.created:
		problems.Warnf(d.spec.Origin, "created an empty file of %d bytes, %q", d.info.Size, d.spec.Path)
	}
	return append(problems, surprises(cfg, d.spec, d.info)...)
}

// surprises says how a store that opens may not be what was meant.
func surprises(cfg *config.Config, spec *config.Store, info store.Info) (problems config.Problems) {
	if info.OnReadOnlyFilesystem {
		problems.Warnf(spec.Origin, "%q is served read-only, since its filesystem is", spec.Path)
	}
	// A configured object is not refused: a host may have written that header to its raw disk.
	if info.Format != "" && cfg.File != "" {
		problems.Warnf(spec.Origin, "%q looks like a %s image, but hosts get its bytes as they are; "+
			"to serve the disk inside it, convert it with qemu-img convert -O raw", spec.Path, info.Format)
	}
	return slices.Concat(problems, warnOfSizeMismatch(spec, info), unmetWishes(cfg, spec, info))
}

// warnOfSizeMismatch compares a file's configured size with its length, and with the size that is served.
func warnOfSizeMismatch(spec *config.Store, info store.Info) (problems config.Problems) {
	if spec.Size == 0 || spec.Kind != store.File || info.IsDevice {
		return nil
	}
	if info.Size > spec.Size {
		problems.Warnf(spec.Origin+".size", "%q keeps the %d bytes that hosts have had, although size is %d; set size to %[2]d, or see SHRINKING in rdmastor-config(5)",
			spec.Name, info.Size, spec.Size)
	}
	if size := max(info.Size, spec.Size); info.Length > size {
		problems.Warnf(spec.Origin+".size", "%q has %d bytes, and hosts get only the first %d; raise size to give them the rest", spec.Path, info.Length, size)
	}
	return problems
}

// storeProblem rates a store that cannot be opened. Whoever has just typed a
// DISK wants that one; a machine that boots without one device wants the rest.
func storeProblem(cfg *config.Config, spec *config.Store, err error) config.Problem {
	if cfg.File == "" {
		return config.Problem{Severity: config.Error, Path: spec.Origin, Message: err.Error()}
	}
	return config.Problem{
		Severity: config.Warning, OmitsDisk: true, Path: spec.Origin, Message: fmt.Sprintf("%q is not served: %v", spec.Name, err),
	}
}
