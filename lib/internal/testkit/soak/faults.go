package soak

import (
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"

	"rdmastor/internal/server/statetree"
	"rdmastor/internal/testkit/storetest"
)

// A fault strikes a session that has commands in flight.
type fault struct {
	name string
	// inject returns an error if a session ends that should have lasted.
	inject     func(*rig) error
	endsDaemon bool
}

func faults() []fault {
	return []fault{
		{name: "reset", inject: (*rig).reset},
		{name: "cut at any byte", inject: (*rig).cut},
		{name: "cut in the login", inject: (*rig).cutLogin},
		{name: "freeze, then thaw", inject: (*rig).freezeBriefly},
		{name: "freeze, then thaw after a new login", inject: (*rig).deliverLate},
		{name: "freeze until the time-out", inject: (*rig).freezeForGood},
		{name: "half-open", inject: (*rig).halfOpen},
		{name: "store errors", inject: (*rig).failStore},
		{name: "store stalls over a new login", inject: (*rig).stallStore},
		{name: "many stores stall at once", inject: (*rig).stallOthers},
		{name: "reload", inject: (*rig).reload},
		{name: "kill -9 and restart", inject: restart(mood{}, syscall.SIGKILL), endsDaemon: true},
		{name: "power cut", inject: restart(mood{Volatile: true}, syscall.SIGKILL), endsDaemon: true},
		{name: "SIGTERM with unflushed writes", inject: restart(mood{Volatile: true}, syscall.SIGTERM), endsDaemon: true},
	}
}

func (r *rig) moment() time.Duration { return time.Duration(20+r.random.IntN(200)) * time.Millisecond }

func (r *rig) reset() error {
	r.cable.reset()
	r.loadUntilLost()
	return nil
}

func (r *rig) cut() error {
	r.cable.cut(direction(r.random.IntN(2)), r.random.IntN(64<<r.random.IntN(14)))
	r.loadUntilLost()
	return nil
}

// cutLogin strikes in the next login, or in the commands just after it.
func (r *rig) cutLogin() error {
	r.disconnect()
	way, bytes := direction(r.random.IntN(2)), r.random.IntN(64<<r.random.IntN(5))
	if r.connect(func(c *cable) { c.cut(way, bytes) }) == nil {
		r.loadUntilLost()
	}
	return nil
}

// freeze leaves commands and parts of them in the cable.
func (r *rig) freeze() error {
	r.cable.freeze()
	return r.loadUntil(after(r.moment()))
}

func (r *rig) freezeBriefly() error {
	err := r.freeze()
	if r.cable.thaw(); err != nil {
		return err
	}
	return r.load()
}

// deliverLate lets old writes reach the target after newer ones to their blocks.
func (r *rig) deliverLate() error {
	old := r.cable
	r.excuse(r.freeze())
	r.disconnect()
	r.insist(r.resume)
	old.thaw()
	r.daemon.Eventually("the old connection to end", old.isGone)
	return nil
}

func (r *rig) freezeForGood() error {
	// The state tree lags, so a count of sessions could still be about the one before.
	r.daemon.Eventually("the session to be listed", r.isListed)
	r.excuse(r.freeze())
	r.daemon.Eventually("the frozen session to be dropped", func() bool { return !r.isListed() })
	if r.cable.thaw(); r.client != nil {
		r.loadUntilLost()
	}
	return nil
}

// isListed reports whether the state tree has a session over the present cable.
func (r *rig) isListed() bool {
	var peer string
	r.cable.change(func() { peer = r.cable.target.LocalAddr().String() })
	files, err := fs.Glob(os.DirFS(r.daemon.StateDir), "sessions/*/peer")
	r.must(err)
	return slices.ContainsFunc(files, func(file string) bool { return r.daemon.State(file) == peer })
}

// halfOpen leaves the target to find out by its pings, or by the next login.
func (r *rig) halfOpen() error {
	old := r.cable
	old.halfOpen()
	if r.loadUntilLost(); r.random.IntN(2) == 0 {
		r.insist(r.resume)
	}
	r.daemon.Eventually("the target to close a half-open connection", old.isGone)
	return nil
}

func (r *rig) failStore() error {
	r.storeFails = true
	r.setMood(mood{Errno: []syscall.Errno{syscall.EIO, syscall.ENOSPC}[r.random.IntN(2)]})
	err := r.load()
	if r.setMood(mood{}); err == nil {
		err = r.drain()
	}
	r.storeFails = false
	return err
}

// stallStore has a write of the lost session in the store when the next one
// reads or writes its blocks.
func (r *rig) stallStore() error {
	stall := 2 * r.moment()
	r.setMood(mood{Stall: stall})
	r.excuse(r.load())
	landed := time.After(stall)
	r.cable.reset()
	r.disconnect()
	r.insist([]func() error{r.resume, r.verify}[r.random.IntN(2)])
	<-landed
	return nil
}

// stallOthers has the load go on while every other store holds writes of its session.
// They are let go only afterwards, so a load that waited for them would never end.
func (r *rig) stallOthers() error {
	r.tell(order{StallOthers: new(time.Now().Add(time.Hour))})
	defer r.tell(order{StallOthers: &time.Time{}})
	for i := range abandoned {
		r.client.abandon(uint16(firstOtherLUN+i%otherLUNs), i)
	}
	err := r.loadUntil(after(r.moment()))
	if err == nil {
		err = r.drain()
	}
	r.cable.reset()
	r.disconnect()
	r.insist(r.verify)
	return err
}

// reload adds or removes a second LUN.
func (r *rig) reload() error {
	r.spareLUN = !r.spareLUN
	r.configure()
	outcome := make(chan error, 1)
	go func() {
		_, err := statetree.Send(r.daemon.StateDir, "reload", storetest.Patience)
		outcome <- err
	}()
	err := r.loadUntil(func() bool { return len(outcome) > 0 })
	r.must(<-outcome)
	if served := r.daemon.State("stores/spare/state") != ""; served != r.spareLUN {
		r.Fatal("the reload changed nothing")
	}
	if r.spareLUN { // its lock and its memory come and go with it
		r.atStart.Descriptors += 2
	} else {
		r.atStart.Descriptors -= 2
	}
	return err
}

func restart(m mood, signal syscall.Signal) func(*rig) error {
	return func(r *rig) error {
		err := r.drain() // no call may straddle a change to volatile
		if r.setMood(m); err == nil {
			err = r.load()
		}
		r.excuse(err)
		r.endDaemon(signal, m.Volatile && signal == syscall.SIGKILL)
		r.startDaemon()
		return nil
	}
}
