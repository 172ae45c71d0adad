package daemon

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/threads"
)

// retireWait is how long a reload waits for the stores that it removed to flush and close.
const retireWait = 5 * time.Second

// settle does what needs the stores' answers, once hosts have the new configuration.
func (s *service) settle(r *reload) error {
	return errors.Join(s.retire(r.removed, r.released), s.refreshKept(r, (*disk).refresh))
}

// refreshKept calls f on each kept disk that is open, and warns of those that do not answer.
func (s *service) refreshKept(r *reload, f func(*disk) (config.Problems, error)) error {
	type result struct {
		done     <-chan struct{}
		problems config.Problems
		err      error
	}
	var survey threads.Survey
	results := make([]result, len(r.kept))
	for i, d := range r.kept {
		if d.opened == nil || d.stalled.Load() {
			continue
		}
		results[i].done = survey.Go(surveyPath(d.spec), func() {
			d.refreshing.Lock()
			defer d.refreshing.Unlock()
			if !d.closed {
				results[i].problems, results[i].err = f(d)
			}
		})
	}
	survey.Wait(storePatience)
	var errs []error
	for i, d := range r.kept {
		switch {
		case d.opened == nil:
			r.problems = append(r.problems, d.problems(r.config)...)
		case !threads.Returned(results[i].done):
			r.problems.Warnf(d.spec.Origin, "%q keeps its size and state: %v", d.spec.Name, unanswered(d.spec))
		case r.restarting && errors.Is(results[i].err, store.ErrNeedsRestart):
		case results[i].err != nil:
			errs = append(errs, fmt.Errorf("the rest was applied, but %q %w", d.spec.Name, results[i].err))
		default:
			r.problems = append(r.problems, results[i].problems...)
		}
	}
	return errors.Join(errs...)
}

// inspect is refresh for a dry run.
func (d *disk) inspect() (problems config.Problems, _ error) {
	if d.spec.Path == "" {
		return nil, nil
	}
	info, err := store.Check(d.spec.Spec())
	if err != nil {
		problems.Warnf(d.spec.Origin, "%v", err)
	} else if info.Size > d.store.Size() && d.spec.Size == 0 {
		problems.Warnf(d.spec.Origin, "%q would grow from %d to %d bytes", d.spec.Name, d.store.Size(), info.Size)
	}
	info.Size = max(info.Size, d.store.Size())
	return append(problems, warnOfSizeMismatch(d.spec, info)...), nil
}

// refresh brings back a store that had failed, and gives it its new size.
func (d *disk) refresh() (problems config.Problems, _ error) {
	backed, isBacked := d.store.(store.Backed)
	if isBacked {
		if err := backed.Reopen(); err != nil {
			d.ioErr.Store(new(err.Error()))
			return nil, fmt.Errorf("stays as it was: %w", err)
		}
	}
	if growable, ok := d.store.(store.Growable); ok && d.spec.Image == "" {
		size := d.spec.Size
		if size > 0 { // restoreSize may have exceeded it.
			size = max(size, d.store.Size())
		}
		err := growable.Grow(size)
		if d.unit.Resize(); err != nil {
			return nil, fmt.Errorf("keeps its size: %w", err)
		}
	}
	if info := d.info; isBacked && !info.IsDevice {
		info.Length, info.Size = backed.Length(), backed.Size()
		if err := readMarker(d.dataDir, d.spec).update(d.spec, info); err != nil && info.Size > d.info.Size {
			problems.Warnf(d.spec.Origin, "the new size of %q was not recorded, so save the configuration: %v", d.spec.Name, err)
		}
		problems = append(problems, warnOfSizeMismatch(d.spec, info)...)
	}
	return problems, nil
}

// retire closes the disks once nothing uses them. It does not wait for those that are stalled.
func (s *service) retire(disks map[string]*disk, released []<-chan struct{}) error {
	const busy = "the configuration was applied, but a removed store is still busy; it is closed when it answers"
	closed, patience := make(chan error, len(disks)), retireWait
	for _, d := range disks {
		if d.stalled.Load() {
			patience = 0
		}
		go func() {
			for _, done := range released {
				<-done
			}
			closed <- s.closeRemoved(d)
		}()
	}
	var errs []error
	limit := time.After(patience)
	for range disks {
		select {
		case err := <-closed:
			errs = append(errs, err)
		case <-limit:
			return errors.New(busy)
		}
	}
	return errors.Join(errs...)
}

func (s *service) closeRemoved(d *disk) error {
	if d.isUnmapped {
		d.notePerishables()
		d.keeper.saveNote()
	} else {
		d.keeper.forget() // while the WWID is still this daemon's
		s.unstoreRAM(diskKey(d.spec), d.randomSerial())
	}
	err := d.close()
	s.mu.Lock()
	s.retired = slices.DeleteFunc(s.retired, func(other *disk) bool { return other == d })
	s.mu.Unlock()
	if d.isUnmapped && d.spec.Kind == store.RAM {
		s.chargeRetainedRAM(nil)
	}
	if err != nil {
		s.log.Error("a removed store was not flushed", "store", d.spec.Name, "cause", err)
		return fmt.Errorf("%q was removed but not flushed: %w", d.spec.Name, err)
	}
	return nil
}
