package running

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"

	"rdmastor/internal/sys/threads"
)

// Commit makes proposal the running configuration. It uses the data directory, or the
// daemons' state directories if that is full, read-only or unresponsive.
func (p Place) Commit(proposal Config) error {
	fallbacks := []File{p.Fallback}
	if proposal.Follower != "" {
		fallbacks = append(fallbacks, p.Running.FallbackIn(proposal.Follower))
	}
	saved, err := p.ReadSavedWithTimeout()
	isSaved := err == nil && !saved.Absent && bytes.Equal(saved.Text, proposal.Text)
	dataErr := threads.Run(string(p.Running), FileTimeout, func(ctx context.Context) error {
		if p.Running.sweepEarlierBoots(ctx); isSaved {
			return p.Running.Remove()
		} else if err := os.MkdirAll(filepath.Dir(string(p.Running)), 0o700); err != nil {
			return err
		}
		return p.Running.replace(ctx, proposal)
	})
	var errs []error
	for _, fallback := range fallbacks {
		if fallback.sweepEarlierBoots(context.Background()); dataErr == nil {
			errs = append(errs, fallback.Remove())
		} else {
			errs = append(errs, fallback.replace(context.Background(), proposal))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return errors.Join(dataErr, err)
	}
	return nil
}

// replace writes f atomically, unless ctx is canceled first.
func (f File) replace(ctx context.Context, c Config) error {
	staged := f.Proposal(newProposalName()) // If this process is killed, the next caller sweeps it.
	err := staged.write(c)
	if err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = os.Rename(string(staged), string(f))
	}
	if err != nil {
		_ = staged.Remove()
	}
	return err
}
