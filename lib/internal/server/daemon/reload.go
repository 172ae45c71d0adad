package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/threads"
)

// loadPatience is how long a reload waits for the configuration to be read.
const loadPatience = 10 * time.Second

var errStopping = errors.New("the daemon is stopping")

// A reload goes through planReload, apply and settle. It holds the turn for the first two.
type reload struct {
	config   *config.Config
	ports    config.PortIDs
	problems config.Problems
	changes  []config.Change

	// kept are the disks that stay, with their new specs, and added the specs of the rest.
	kept       []*disk
	added      []*config.Store
	removed    map[string]*disk // by WWID
	deletedRAM []string         // by diskKey: RAM disks that had no LUN
	released   []<-chan struct{}
	restarting bool
}

func (s *service) takeTurn(ctx context.Context) error {
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return errStopping
	}
}

func (s *service) endTurn() { <-s.turn }

func (s *service) reload(ctx context.Context, dryRun bool) ([]statetree.Remark, error) {
	if err := s.takeTurn(ctx); err != nil {
		return nil, err
	}
	baseline := s.getAccessBaseline()
	r, err := s.planReload()
	if err == nil && !dryRun {
		err = s.apply(ctx, r)
	}
	switch s.endTurn(); {
	case err != nil:
	case dryRun:
		_, problems := checkStores(r.config, r.added, s.options.DataDir, s.ceph)
		r.problems = append(r.problems, problems...)
		err = s.refreshKept(r, (*disk).inspect)
	default:
		err = s.settle(r)
		r.problems = append(r.problems, s.reportAccessDifferences(baseline, false)...)
	}
	if !dryRun {
		s.program.print(r.problems)
	}
	return r.remarks(), err
}

func (r *reload) remarks() []statetree.Remark {
	remarks := remarksOn(r.problems)
	for _, change := range r.changes {
		remarks = append(remarks, statetree.Remark{Kind: statetree.Change, Text: change.Text})
	}
	return remarks
}

func remarksOn(problems config.Problems) (remarks []statetree.Remark) {
	for _, problem := range problems {
		remarks = append(remarks, statetree.Remark{Kind: string(problem.Severity), Text: problem.WithEffect()})
	}
	return remarks
}

func (s *service) load() (*config.Config, config.Problems) {
	var (
		survey   threads.Survey
		cfg      *config.Config
		problems config.Problems
	)
	text := s.proposedText()
	done := survey.Go(s.dir, func() { cfg, problems = s.readConfig(text, true) })
	if survey.Wait(loadPatience); !threads.Returned(done) {
		return nil, config.Problems{{Severity: config.Error, Message: "the filesystem of the configuration, or of a DISK, does not answer"}}
	}
	return cfg, problems
}

// planReload changes nothing. Its reload has the problems, even if it is refused.
func (s *service) planReload() (*reload, error) {
	r := &reload{removed: map[string]*disk{}}
	if r.config, r.problems = s.load(); r.config == nil {
		return r, r.refuse(r.problems, "")
	}
	var served []*config.Store
	for _, d := range s.disks {
		if d.openErr == nil {
			r.removed[d.spec.Identity.WWID()] = d
		}
		if d.opened != nil {
			served = append(served, d.spec)
		}
	}
	s.inheritSerials(r.config)
	// A mistake that is served already must not keep the operator from revoking a host.
	news := append(r.problems.Beyond(s.config.Problems), r.config.InheritFrom(served)...)
	if !news.MayOmit() { // Otherwise an object may be missing by mistake, and dropInherited keeps its data.
		news = append(news, s.planRetainedRAM(r)...)
	}
	if news.HasErrors() {
		return r, r.refuse(news, "")
	}
	changes := r.config.ChangesFrom(s.config)
	if i := slices.IndexFunc(changes, func(c config.Change) bool { return c.Removes }); i >= 0 && news.MayOmit() {
		return r, r.refuse(news, "it would "+changes[i].Text+", perhaps because of this: ")
	}
	r.ports, r.changes = r.config.NumberPorts(s.ports), changes
	for _, spec := range r.config.Stores {
		if old := r.removed[spec.Identity.WWID()]; old != nil && (old.opened != nil || old.spec.OpensAs(spec)) {
			r.kept = append(r.kept, &disk{spec: spec, opened: old.opened, opening: old.opening})
			delete(r.removed, spec.Identity.WWID())
		} else {
			r.added = append(r.added, spec)
		}
	}
	maps.DeleteFunc(r.removed, func(_ string, d *disk) bool { return d.opened == nil })
	for _, d := range s.disks {
		if r.removed[d.spec.Identity.WWID()] == nil || isUnmapped(r.config, d.spec) {
			continue
		}
		if d.hasRAMData() {
			r.problems.Warnf("", "the RAM disk %q is deleted, with its data", d.spec.Name)
		}
		if state, _ := d.unit.Reservations(); len(state.Registrations) > 0 && !state.Persist && d.spec.Kind != store.RBD {
			r.problems.Warnf("", "%q is deleted, with its reservations", d.spec.Name)
		}
	}
	return r, nil
}

// refuse moves the errors among causes, or else their omissions, from the problems into an error.
func (r *reload) refuse(causes config.Problems, preamble string) error {
	var texts []string
	hasErrors := causes.HasErrors()
	for _, problem := range causes {
		if problem.Severity == config.Error || problem.Omits && !hasErrors {
			texts = append(texts, problem.String())
			r.problems = slices.DeleteFunc(slices.Clone(r.problems), func(p config.Problem) bool { return p == problem })
		}
		if len(texts) == maxCauses {
			break
		}
	}
	return fmt.Errorf("nothing was changed: %s%s", preamble, strings.Join(texts, "; "))
}

// maxCauses keeps a refusal readable. Further errors stay among the problems.
const maxCauses = 8

// apply opens what is new before it changes anything.
func (s *service) apply(ctx context.Context, r *reload) error {
	s.chargeRetainedRAM(r.added)
	defer s.chargeRetainedRAM(nil)
	added, bySpec := s.openAll(r.added, storePatience), map[*config.Store]*disk{}
	if err := s.vetAdded(added); err != nil {
		s.undoOpening(added)
		return fmt.Errorf("nothing was changed: %w", err)
	}
	for _, d := range slices.Concat(r.kept, added) {
		bySpec[d.spec] = d
	}
	var disks []*disk
	for _, spec := range r.config.Stores {
		disks = append(disks, bySpec[spec])
	}
	s.offer(slices.Concat(s.disks, disks))
	// From the first login on, the new disks have data that a stop must flush.
	s.mu.Lock()
	s.retired = append(s.retired, added...)
	s.mu.Unlock()
	retained, err := retainRAM(r)
	if ctx.Err() != nil {
		err = errStopping
	} else if err == nil {
		r.released, err = s.server.Reload(r.config)
	}

	s.mu.Lock()
	s.retired = slices.DeleteFunc(s.retired, func(d *disk) bool { return bySpec[d.spec] == d })
	if err == nil {
		s.config, s.ports, s.disks, s.portals = r.config, r.ports, disks, portalsOf(s.server)
		s.retired = slices.AppendSeq(s.retired, maps.Values(r.removed))
		maps.Copy(s.inherited, retained)
		for _, d := range r.removed {
			d.isUnmapped = isUnmapped(r.config, d.spec)
			s.retainReservationsLocked(d)
		}
	}
	s.mu.Unlock()
	s.offer(s.disks)
	if err != nil {
		for _, d := range retained {
			d.Close()
		}
		r.changes = nil
		s.undoOpening(added)
		return fmt.Errorf("nothing was changed: %w", err)
	}
	for _, d := range r.kept {
		if d.opened != nil {
			d.unit.Reconfigure(d.unitConfig(s.log.Logger))
		}
	}
	r.problems = append(r.problems, s.begin(added)...)
	s.dropInherited(r.config, r.deletedRAM)
	s.log.Info("reloaded", "added", len(added), "removed", len(r.removed))
	return nil
}

func (s *service) undoOpening(disks []*disk) {
	var survey threads.Survey
	for _, d := range disks {
		if d.opening != nil {
			go s.awaitOpening(d.opening)
		} else {
			survey.Go(surveyPath(d.spec), func() { s.abandon(d) })
		}
	}
	survey.Wait(storePatience)
}
