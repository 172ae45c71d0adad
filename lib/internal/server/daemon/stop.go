package daemon

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
)

// By when each step of stopping must be over, counted from the signal. The
// process has to be gone in five seconds.
const (
	flushLimit = 4 * time.Second
	treeLimit  = 4300 * time.Millisecond
	logLimit   = 4600 * time.Millisecond
)

// sessionGrace is how long the flushes wait for the sessions to end.
const sessionGrace = time.Second

// stop ends the sessions, then flushes and closes the stores side by side. It
// reports whether all of that succeeded in time, and prints what did not.
func (s *service) stop() bool {
	s.mu.Lock()
	s.state = statetree.Stopping
	disks := slices.Concat(s.disks, s.retired)
	s.mu.Unlock()
	s.host.Changed()
	var all sync.WaitGroup
	for _, d := range disks {
		if d.opened != nil {
			s.warnOfLoss(d)
			if d.notePerishables() {
				all.Go(d.keeper.saveNote)
			}
		}
	}

	serverClosed := make(chan struct{})
	go func() {
		defer close(serverClosed)
		s.notify(systemd.SdNotifyStopping)
		if s.server != nil {
			s.server.Close()
		}
	}()
	all.Go(func() { <-serverClosed })
	// Images are let go of together, and have nothing to flush.
	suspendCeph := sync.OnceFunc(func() {
		<-serverClosed
		s.ceph.Suspend(flushLimit / 2)
	})
	if s.options.Gateway != 0 { // It may be a member of a pool in which it has no open image.
		all.Go(suspendCeph)
	}
	var closings []*closing
	for _, d := range disks {
		if d.opened != nil {
			c := &closing{disk: d, outcome: errUnfinished}
			closings = append(closings, c)
			all.Go(func() {
				if d.spec.Kind == store.RBD {
					suspendCeph()
				}
				c.run(serverClosed)
			})
		}
	}
	within(flushLimit, all.Wait)

	var failures []error
	select {
	case <-serverClosed:
	default:
		failures = append(failures, fmt.Errorf("sessions had not ended after %v; their last writes may be lost", flushLimit))
	}
	for _, c := range closings {
		if err := c.result(); err != nil {
			failures = append(failures, fmt.Errorf("store %q was not flushed: %w", c.disk.spec.Name, err))
		}
	}
	for _, err := range failures {
		s.program.Fail(cli.ExitFailure, err)
	}
	return len(failures) == 0
}

func (s *service) warnOfLoss(d *disk) {
	if d.hasRAMData() && d.unit.InUse() {
		s.log.Warn("a RAM disk's data is lost"+note(underSystemd(), ", unless systemd is restarting the service")+
			"; hosts that have it get errors until they scan it again; the restart command keeps the data", "store", d.spec.Name)
	}
}

var errUnfinished = errors.New("it was still busy after " + flushLimit.String())

// A closing is the end of one disk.
type closing struct {
	disk *disk

	mu      sync.Mutex
	outcome error
}

func (c *closing) run(serverClosed <-chan struct{}) {
	var flushErr error
	select {
	case <-serverClosed:
	case <-time.After(sessionGrace):
		// Closing a store under live sessions is not safe, but flushing it is.
		flushErr = c.disk.store.Flush()
		c.record(flushErr)
		<-serverClosed
	}
	if flushErr == nil {
		c.record(errUnfinished)
		c.record(c.disk.close())
	}
}

func (c *closing) record(outcome error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outcome = outcome
}

func (c *closing) result() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.outcome
}

// closeTree does not affect the exit status: the next start clears what is left.
func (s *service) closeTree(limit time.Duration) {
	within(limit, func() {
		s.host.Tracer.Close()
		if err := s.tree.Close(); err != nil {
			s.log.Warn("the state tree was not removed", "cause", err)
		}
	})
}

// within runs f, and stops waiting for it after limit.
func within(limit time.Duration, f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-done:
	case <-time.After(limit):
	}
}
