package gateway

// The simulation's clock, machines and Ceph cluster. One goroutine runs at a time, so a seed decides everything.

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"time"
)

type event struct {
	at  time.Duration
	run func()
}

type world struct {
	*rand.Rand
	now    time.Duration
	events []event // latest first
	yield  func(time.Duration) bool
	stops  []func()

	record    []Entry
	seq       uint64
	clients   []*client
	blocklist []string // each entry makes a new OSD map
	// The maps that the OSDs of the record and of the data have.
	recordMap, dataMap int
}

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.Int64N(int64(d))) }

func (w *world) after(d time.Duration, run func()) {
	at := w.now + max(d, 0)
	i, _ := slices.BinarySearchFunc(w.events, at, func(e event, at time.Duration) int { return cmp.Compare(at, e.at) })
	w.events = slices.Insert(w.events, i, event{at, run})
}

func (w *world) runUntil(end time.Duration) {
	for n := len(w.events) - 1; n >= 0 && w.events[n].at <= end; n = len(w.events) - 1 {
		e := w.events[n]
		w.events, w.now = w.events[:n], e.at
		e.run()
	}
	w.now = end
}

func (w *world) close() {
	for _, stop := range w.stops {
		stop()
	}
}

// A process is where goroutines run. Hosts and the network are one that nothing befalls.
type process struct {
	killed                bool
	frozenUntil, cutUntil time.Duration
	// stuckUntil holds up its own rounds, while it still answers those of others.
	stuckUntil time.Duration
	// clockLag is how long its clock has been stopped, as in a paused virtual machine.
	clockLag time.Duration
}

var errWorldEnded = errors.New("the simulation has ended")

func (w *world) spawn(p *process, f func()) {
	next, stop := iter.Pull(func(yield func(time.Duration) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != errWorldEnded { //nolint:errorlint // It is never wrapped.
				panic(cause)
			}
		}()
		w.yield = yield
		f()
	})
	w.stops = append(w.stops, stop)
	var step func()
	step = func() {
		if p.frozenUntil > w.now { // After a thaw its goroutines run in any order.
			w.after(p.frozenUntil-w.now+w.upTo(20*time.Millisecond), step)
		} else if !p.killed {
			if pause, more := next(); more {
				w.after(pause, step)
			}
		}
	}
	w.after(0, step)
}

func (w *world) Sleep(d time.Duration) {
	yield := w.yield
	goesOn := yield(d)
	if w.yield = yield; !goesOn {
		panic(errWorldEnded)
	}
}

func (w *world) await(done func() bool) {
	for pause := time.Millisecond; !done(); pause = min(2*pause, 100*time.Millisecond) {
		w.Sleep(pause)
	}
}

var errBlocklisted = errors.New("blocklisted")

// A client is a [Cluster].
type client struct {
	*world
	process             *process
	address             string
	member              *Member
	osdMap, notifyCount int
	// These take out a rule.
	noBlocklist, noMap bool
	onAppend           func(Entry)
	editAnswer         func(*answer)
}

func (w *world) newClient(p *process) *client {
	c := &client{world: w, process: p, address: fmt.Sprint("client", len(w.clients))}
	c.member = NewMember(c, c.address, func(error) {})
	w.clients = append(w.clients, c)
	return c
}

func (c *client) Now() time.Duration { return c.now - c.process.clockLag }

// travel is one way between a client and the cluster.
func (c *client) travel() {
	for c.Sleep(c.upTo(2 * time.Millisecond)); c.process.cutUntil > c.now; {
		c.Sleep(c.process.cutUntil - c.now)
	}
}

// reach is a request's arrival at an OSD, which first catches up with the map that it was sent under.
func (c *client) reach(osdMap *int, sentUnder int) error {
	if *osdMap = max(*osdMap, sentUnder); slices.Contains(c.blocklist[:*osdMap], c.address) {
		return errBlocklisted
	}
	return nil
}

func (c *client) Read(after uint64) ([]Entry, error) {
	c.travel()
	defer c.travel()
	entries := slices.DeleteFunc(slices.Clone(c.record), func(e Entry) bool { return e.Seq <= after })
	return entries, c.reach(&c.recordMap, c.osdMap)
}

func (c *client) Append(e Entry, deleted []uint64) (bool, error) {
	c.travel()
	defer c.travel()
	if err := c.reach(&c.recordMap, c.osdMap); err != nil || c.seq != e.Seq-1 {
		return false, err
	}
	c.record, c.seq = append(slices.DeleteFunc(c.record, func(old Entry) bool { return slices.Contains(deleted, old.Seq) }), e), e.Seq
	if c.onAppend != nil {
		c.onAppend(e)
	}
	return true, nil
}

func (c *client) Notify(seq uint64) ([][]byte, error) {
	c.notifyCount++
	c.Sleep(c.process.stuckUntil - c.now)
	c.travel()
	defer c.travel()
	if err := c.reach(&c.recordMap, c.osdMap); err != nil {
		return nil, err
	}
	var answers [][]byte
	asked, deadline := 0, c.now+AnswerTime
	for _, watcher := range c.clients {
		if slices.Contains(c.blocklist[:c.recordMap], watcher.address) {
			continue
		}
		asked++
		c.spawn(watcher.process, func() {
			watcher.travel()
			a := watcher.getAnswer(seq)
			if watcher.travel(); a != nil && c.now < deadline {
				answers = append(answers, a)
			}
		})
	}
	c.Sleep(4 * time.Millisecond)
	c.await(func() bool { return len(answers) == asked || c.now >= deadline })
	return slices.Clone(answers), nil
}

func (c *client) getAnswer(seq uint64) []byte {
	text := c.member.Answer(seq)
	if a := new(answer); c.editAnswer != nil && json.Unmarshal(text, a) == nil {
		c.editAnswer(a)
		text, _ = json.Marshal(a)
	}
	return text
}

// noLock is for a simulated process, in which a real lock would stop the scheduler.
type noLock struct{}

func (noLock) Lock()   {}
func (noLock) Unlock() {}

func (c *client) Blocklist(address string) error {
	c.travel()
	c.Sleep(c.upTo(time.Second))
	if !c.noBlocklist {
		c.blocklist = append(c.blocklist, address)
		for _, osdMap := range []*int{&c.recordMap, &c.dataMap} {
			latest := len(c.blocklist)
			c.after(c.upTo(10*time.Second), func() { *osdMap = max(*osdMap, latest) })
		}
	}
	c.travel()
	return nil
}

func (c *client) AwaitMap() error {
	if c.travel(); !c.noMap {
		c.osdMap = len(c.blocklist)
	}
	c.travel()
	return nil
}
