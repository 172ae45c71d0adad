package daemon

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/running"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/sys/threads"
)

// placeFor says where the saved and the running configuration are.
func placeFor(options config.Options) (running.Place, error) {
	if len(options.Disks) > 0 {
		return running.Place{}, errors.New("it serves DISK arguments, and has no configuration to change; start it without them")
	} else if options.DataDir == "" {
		return running.Place{}, errors.New("it has nowhere to keep changes; start it with --data-dir")
	}
	file, isSystems := saveconfig.Locate(options.File)
	file, fileErr := filepath.Abs(file)
	dir, dirErr := filepath.Abs(options.DataDir)
	boot := cmp.Or(bootID(), "unknown")
	key := file
	if isSystems { // Which of the usual paths that is can change.
		key = "system"
	}
	return running.Place{Saved: file, Running: running.FileFor(dir, key, boot)}, cmp.Or(fileErr, dirErr)
}

// locateConfig is placeFor with the fallback in this daemon's state directory.
func (s *service) locateConfig() (running.Place, error) {
	place, err := placeFor(s.options)
	if err != nil {
		return place, err
	}
	stateDir, err := filepath.Abs(s.dir)
	place.Fallback = place.Running.FallbackIn(stateDir)
	return place, err
}

// unsavedChanges warns that the saved file is not what a daemon serves.
func unsavedChanges(options config.Options) (notes config.Problems) {
	place, err := placeFor(options)
	if err != nil {
		return nil
	}
	unsaved, _ := running.ReadLatest(place.Files()) // Only the daemon's user can, and the daemon reports a damaged file.
	if saved, _, _ := running.ReadSaved(place.Saved); unsaved != nil && !bytes.Equal(saved, unsaved.Text) {
		notes.Warnf("", "only %q is checked, but changes that are not saved in it are served; save them with: iserd cli saveconfig", place.Saved)
	}
	return notes
}

// readConfig loads text if there is one, or else the unsaved changes, or else the saved file.
func (s *service) readConfig(text []byte, reloading bool) (*config.Config, config.Problems) {
	options := s.options
	options.Text = text
	place, err := s.locateConfig()
	if err != nil {
		return saveconfig.Load(options)
	}
	var notes config.Problems
	if text == nil {
		if options.Text, notes = s.chooseText(place, reloading); notes.Fatal() {
			return nil, notes
		}
	}
	if options.Text != nil {
		options.File = cmp.Or(options.File, place.Saved)
	}
	cfg, problems := saveconfig.Load(options)
	if cfg != nil {
		cfg.Problems = append(cfg.Problems, notes...)
	}
	return cfg, append(problems, notes...)
}

// chooseText returns nil for the saved file.
func (s *service) chooseText(place running.Place, reloading bool) (text []byte, notes config.Problems) {
	unsaved, err := running.ReadLatest(place.Files())
	if err != nil {
		notes.Errorf("", "%v", err)
		return nil, notes
	} else if unsaved == nil && !s.startEmpty {
		return nil, nil
	}
	saved, absent, err := running.ReadSaved(place.Saved)
	const choice = "keep them with: iserd cli saveconfig, or take the file with: iserd cli restoreconfig clear_existing=true"
	switch {
	case unsaved == nil && absent:
		// As an omission, it cannot make a reload remove disks, or a start forget them.
		return saved, config.Problems{{Severity: config.Warning, Omits: true, Message: fmt.Sprintf("%q is missing or blank; add disks with: iserd cli", place.Saved)}}
	case unsaved == nil, err == nil && !absent && bytes.Equal(saved, unsaved.Text):
		return nil, nil
	case err == nil && running.Digest(saved) == unsaved.Base:
		notes.Warnf("", "changes that are not saved in %q are served; %s", place.Saved, choice)
	case reloading:
		notes.Errorf("", "%q has changed, and reading it would discard changes that are not saved; %s", place.Saved, choice)
	default:
		notes.Warnf("", "%q has changed, but the unsaved changes in %q are served instead; %s", place.Saved, string(place.Running), choice)
	}
	return unsaved.Text, notes
}

// configure obeys [running.Verb].
func (s *service) configure(ctx context.Context, words []string) ([]statetree.Remark, error) {
	place, err := s.locateConfig()
	if err != nil {
		return nil, err
	}
	switch line := strings.Join(words, " "); {
	case line == running.Where, line == running.Show:
		return s.show(ctx, place, line == running.Show)
	case line == running.Follow:
		return s.follow(ctx, place)
	case len(words) != 2 || words[0] != running.Try && words[0] != running.Apply:
		return nil, fmt.Errorf("%s is only for iserd cli", running.Verb)
	}
	var followerDir string
	readProposal := func() (*running.Config, error) {
		proposal, err := place.ReadProposal(words[1])
		if proposal == nil {
			return nil, cmp.Or(err, errors.New("nothing was changed: the proposal has been withdrawn"))
		}
		followerDir = proposal.Follower
		return proposal, nil
	}
	if words[0] == running.Try {
		return s.reloadFrom(ctx, readProposal, nil)
	}
	var commitErr error
	remarks, err := s.reloadFrom(ctx, readProposal, func() error {
		commitErr = place.Commit(*s.proposal)
		return commitErr
	})
	if commitErr != nil {
		return []statetree.Remark{{Kind: running.Uncommitted}}, err
	} else if err == nil {
		more := running.Daemon{StateDir: followerDir}.SendFollow()
		remarks = append(remarks, slices.DeleteFunc(more, func(r statetree.Remark) bool { return slices.Contains(remarks, r) })...)
	}
	return remarks, err
}

func warning(text string) statetree.Remark {
	return statetree.Remark{Kind: string(config.Warning), Text: text}
}

func (s *service) show(ctx context.Context, place running.Place, settled bool) ([]statetree.Remark, error) {
	if settled {
		if err := s.takeTurn(ctx); err != nil {
			return nil, err
		}
		served := s.config.Text
		if s.endTurn(); !isConfigStored(place, served) {
			place.Served = served
		}
		place.RetiredLUNs = s.host.LUNHistory.ListRetiredLUNs()
	} else {
		place.Running.CreateLock()
	}
	text, err := json.Marshal(place)
	return []statetree.Remark{{Kind: running.Where, Text: string(text)}}, err
}

// isConfigStored reports whether there is a running file, or else the saved file has the text served.
func isConfigStored(place running.Place, served []byte) bool {
	if latest, err := running.ReadLatestWithTimeout(place.Files()); latest != nil || err != nil {
		return err == nil
	}
	saved, err := place.ReadSavedWithTimeout()
	return err == nil && bytes.Equal(saved.Text, served)
}

func (s *service) follow(ctx context.Context, place running.Place) ([]statetree.Remark, error) {
	return s.reloadFrom(ctx, func() (*running.Config, error) {
		latest, err := running.ReadLatestWithTimeout(place.Files())
		if _, timedOut := errors.AsType[*threads.TimeoutError](err); timedOut {
			// The other daemon could not write to the data directory either, and has left a fallback.
			if fallback, _ := running.ReadLatest([]running.File{place.Fallback}); fallback != nil {
				latest, err = fallback, nil
			}
		} else if latest == nil && err == nil {
			latest, err = threads.Call(place.Saved, running.FileTimeout, func(context.Context) (*running.Config, error) {
				text, err := os.ReadFile(place.Saved)
				return &running.Config{Text: text}, err
			})
		}
		if err != nil {
			return nil, err
		}
		latest.Lenient = true // The change has been made, so as much of it as possible must be served.
		return latest, nil
	}, func() error { return nil })
}

// reloadFrom is a reload from a proposal, which it reads once earlier changes have ended. It calls commit as
// soon as hosts have the change, and without one it is a dry run. Its remarks are only about what is new.
func (s *service) reloadFrom(ctx context.Context, readProposal func() (*running.Config, error), commit func() error) ([]statetree.Remark, error) {
	if err := s.takeTurn(ctx); err != nil {
		return nil, err
	}
	proposal, err := readProposal()
	if err != nil {
		s.endTurn()
		return nil, err
	}
	old, baseline := s.config, s.getAccessBaseline()
	s.proposal = proposal
	r, err := s.planReload()
	if err == nil && !proposal.Lenient {
		if news := r.config.Problems.Beyond(old.Problems); news.MayOmit() {
			err = r.refuse(news, "")
		}
	}
	if err == nil && commit != nil {
		err = s.enact(ctx, r, old, commit)
	}
	s.proposal = nil
	if s.endTurn(); err != nil || commit == nil {
		return nil, err
	}
	var remarks []statetree.Remark
	for _, p := range r.problems.Beyond(old.Problems) {
		kind := string(config.Warning)
		if p.Severity == config.Warning && !p.Omits && slices.Contains(r.config.Problems, p) {
			kind = running.Advice
		}
		// A JSON path means little to someone who has not seen the file.
		if p.Path = ""; kind != running.Advice || !strings.Contains(p.Message, "target is left out") && !strings.Contains(p.Message, "nothing is served") {
			remarks = append(remarks, statetree.Remark{Kind: kind, Text: p.WithEffect()})
		}
	}
	if err := s.retire(r.removed, r.released); err != nil {
		remarks = append(remarks, warning(err.Error()))
	}
	return append(remarks, remarksOn(s.reportAccessDifferences(baseline, true))...), nil
}

// enact cannot undo a disk's growth. A command that grows one does nothing else, so that comes
// first, and can fail it. A restored file may fail elsewhere, so its disks grow last.
func (s *service) enact(ctx context.Context, r *reload, old *config.Config, commit func() error) error {
	if !s.proposal.Lenient {
		if err := s.growKept(r, old); err != nil {
			return err
		}
	}
	if err := s.apply(ctx, r); err != nil {
		return err
	}
	if err := commit(); err != nil {
		return fmt.Errorf("the change is served, but was not recorded, and the next change may undo it: %w", err)
	}
	if s.proposal.Lenient {
		if err := s.growKept(r, old); err != nil {
			r.problems.Warnf("", "%v", err)
		}
	}
	return nil
}

func (s *service) growKept(r *reload, old *config.Config) error {
	sizes := map[string]int64{}
	for _, spec := range old.Stores {
		sizes[spec.Object] = spec.Size
	}
	grown := &reload{config: r.config}
	for _, d := range r.kept {
		if d.opened == nil || d.spec.Size == sizes[d.spec.Object] {
			continue
		}
		if !s.proposal.Lenient && d.spec.Size < d.store.Size() {
			return fmt.Errorf("%q is served with %d bytes, and a disk can only grow", d.spec.Name, d.store.Size())
		}
		grown.kept = append(grown.kept, d)
	}
	if err := s.refreshKept(grown, (*disk).refresh); err != nil {
		return errors.New(strings.ReplaceAll(err.Error(), "the rest was applied, but ", ""))
	}
	r.problems = append(r.problems, grown.problems...)
	return nil
}

// vetAdded fails a proposal if a disk that it adds has not opened.
func (s *service) vetAdded(added []*disk) error {
	for _, d := range added {
		isOld := func(old *disk) bool { return old.spec.Object == d.spec.Object }
		if s.proposal != nil && !s.proposal.Lenient && d.opened == nil && !slices.ContainsFunc(s.disks, isOld) {
			return fmt.Errorf("%q cannot be served: %w", d.spec.Name, cmp.Or(d.openErr, unanswered(d.spec)))
		}
	}
	return nil
}

// proposedText is nil unless a proposal has the turn.
func (s *service) proposedText() []byte {
	if s.proposal == nil {
		return nil
	}
	return s.proposal.Text
}
