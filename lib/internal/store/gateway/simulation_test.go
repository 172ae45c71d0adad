// One goroutine runs at a time, so the race detector would only slow it down.

//go:build !race

package gateway

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"
)

// A rule can be taken out of a run. That is done from outside, so the code under test is the code that ships.
type rule string

const (
	olderClaimsEnd    rule = "a claim waits for the older claims of other members"
	claimIsApplied    rule = "a claim waits until the other members have applied it"
	unfinishedWrites  rule = "a claim lasts until its writes have finished"
	allHostsConflicts rule = "an SRP claim conflicts with every key"
	confirmedGrant    rule = "a connection is confirmed after the grant"
	confirmedOverlap  rule = "a connection is confirmed after an overlapping write"
	stampBeforePing   rule = "a confirmation counts from the ping, not from its answer"
	blocklisting      rule = "an expelled member is blocklisted"
	latestMap         rule = "a member fetches the map after an expulsion"
	oneClient         rule = "a write goes through the client that admitted it"
	settling          rule = "a fence waits for every gateway"
	localOrder        rule = "one gateway keeps overlapping writes in order"
)

const (
	hosts     = 6
	onset     = 6 * time.Second
	faultTime = 30 * time.Second
	// calmTime follows the faults. By its end everything must work again.
	calmTime = 40 * time.Second
	fenced   = `"fenced"`
)

// A run has three gateways, and hosts that each count up in a block of their own. Host 1 gets fenced.
type run struct {
	*world
	without  rule
	outside  *process
	gateways [3]*node
	blocks   [hosts]int
	acked    [hosts]int
	isFenced bool
	odds     int // against a write's being slow
	// hasSRP makes the last gateway an srptd, and isExclusive makes all of them servers without a number.
	hasSRP, isExclusive bool
	// addressHolder is the index of the gateway that has the moving address.
	addressHolder int
	// Nothing is slow before onset, so every host is writing then.
	onset time.Duration
	fault string
}

// A node is a gateway's process, with what packages rbd and scsi do around a Member.
type node struct {
	*process
	client   *client
	image    *Image
	isFenced bool
	stopping bool
	attachAt time.Duration
	// starvedUntil holds up only the goroutines of hosts' connections.
	starvedUntil time.Duration
	inLine       [hosts][]*write
	inCeph       []*write
}

// A connection is a host's session with one gateway process.
type connection struct {
	Connection
	node *node
	key  string
	// isAbandoned says that its host has closed it, and answers nothing on it.
	isAbandoned, isLoggedIn bool
}

type write struct {
	host, value int
	ticket      Ticket
	done        bool
	err         error
}

var (
	errFenced    = errors.New("reservation conflict")
	errAbandoned = errors.New("the host has closed the connection")
)

func simulate(seed uint64, without rule) *run {
	r := &run{world: &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Hour}, without: without, outside: &process{}}
	defer r.close()
	r.odds = []int{4, 40}[r.IntN(2)]
	r.onset = r.now + onset
	r.plan(seed)
	calm := r.now + faultTime
	for host := range r.blocks {
		r.spawn(r.outside, func() { r.count(host, calm) })
	}
	r.after(r.upTo(faultTime), func() { r.spawn(r.outside, r.fence) })
	r.runUntil(calm + calmTime - 2*time.Second)
	before := r.acked[0]
	if r.runUntil(calm + calmTime); without == "" && r.fault == "" && (r.acked[0] == before || !r.isFenced) {
		r.fault = "it is stuck"
	}
	return r
}

// plan starts the gateways and chooses the faults.
func (r *run) plan(seed uint64) {
	r.hasSRP, r.isExclusive = seed%4 == 1, seed%16 == 2
	for i := range r.gateways {
		r.start(i, time.Duration(r.IntN(2))*r.upTo(faultTime/2))
	}
	for range 2 + r.IntN(8) {
		r.after(onset+r.upTo(faultTime-onset), r.strike)
	}
}

// sometimes is true once in n calls, until the faults end.
func (r *run) sometimes(n int) bool {
	return r.IntN(n) == 0 && r.now >= r.onset && r.now < time.Hour+faultTime
}

func (r *run) strike() {
	i, until := r.IntN(len(r.gateways)), r.now+r.upTo(12*time.Second)
	switch n := r.gateways[i]; r.IntN(8) {
	case 0:
		n.frozenUntil = max(n.frozenUntil, until)
	case 5:
		n.clockLag += max(0, until-max(r.now, n.frozenUntil))
		n.frozenUntil = max(n.frozenUntil, until)
	case 6:
		r.addressHolder = i
	case 1:
		n.cutUntil = until
	case 2:
		n.starvedUntil = until
	case 3:
		n.stuckUntil = until
	case 4:
		n.stopping = true
	default:
		n.killed = true
		r.start(i, r.upTo(8*time.Second))
	}
}

func (r *run) start(i int, delay time.Duration) {
	n := &node{process: &process{}}
	r.gateways[i] = n
	info := Info{Number: i + 1, Host: fmt.Sprint(i), Process: fmt.Sprint(i, " ", r.now)}
	if r.isExclusive {
		info.Number = 0
	}
	r.spawn(n.process, func() {
		r.Sleep(delay)
		for predecessor := ""; ; r.Sleep(RoundInterval) {
			c := r.newClient(n.process)
			c.noBlocklist, c.noMap = r.without == blocklisting, r.without == latestMap
			c.onAppend = func(e Entry) {
				r.isFenced = r.isFenced || r.without == settling && bytes.Contains(e.Value, []byte(fenced))
			}
			switch r.without {
			case olderClaimsEnd:
				c.editAnswer = func(a *answer) { a.Claims = nil }
			case claimIsApplied:
				c.editAnswer = func(a *answer) { a.Applied += 1 << 32 }
			}
			left := r.serve(n, c, info, predecessor)
			if predecessor = c.address; left {
				predecessor = ""
			}
		}
	})
}

// serve returns when another client may take over, and reports whether this one has left the record.
func (r *run) serve(n *node, c *client, info Info, predecessor string) bool {
	m := c.member
	if m.Join(info, predecessor) == nil {
		r.spawn(n.process, m.Ask)
		r.spawn(n.process, m.Tend)
		r.Sleep(max(n.attachAt-r.now, time.Duration(r.IntN(2))*r.upTo(3*time.Second))) // as when a reload adds the image
		if image, err := m.Attach("image", nil, func(u Update) { n.isFenced = string(u.State) == fenced }); err == nil {
			n.client, n.image = c, image
			for m.Lost(len(n.inCeph) > 0) == nil {
				if r.Sleep(RoundInterval); n.stopping && !m.Writing() {
					n.client, n.image, n.stopping = nil, nil, false
					return (r.IntN(2) == 0 || image.Detach() == nil) && m.Leave() == nil
				}
			}
		}
	}
	_ = m.lose(errResigned)
	n.client, n.image = nil, nil
	for _, w := range n.inCeph {
		w.done, w.err = true, ErrCutOff
	}
	r.await(func() bool { return r.without == oneClient || !m.Writing() })
	return false
}

// delay is one way between a host and a gateway.
func (r *run) delay() {
	if r.Sleep(r.upTo(2 * time.Millisecond)); r.sometimes(20) {
		r.Sleep(r.upTo(12 * time.Second))
	}
}

// confirm is a ping and its answer, or a login.
func (r *run) confirm(c *connection) error {
	sent := NewStamp()
	if r.delay(); c.isAbandoned {
		return errAbandoned
	}
	if r.delay(); r.without == stampBeforePing {
		sent = NewStamp()
	}
	c.Confirm(sent)
	return nil
}

// admit does what package scsi does for a write.
func (r *run) admit(c *connection, w *write) error {
	for n := c.node; ; {
		r.await(func() bool { return n.starvedUntil <= r.now })
		image := n.image
		if image == nil {
			return ErrCutOff
		}
		if claim := cmp.Or(image.exclusiveClaim, image.openClaims[c.key]); claim != nil && r.without == confirmedGrant {
			claim.granted = min(claim.granted, 1)
		} else if r.without == confirmedOverlap {
			image.history = writeHistory{}
		}
		err := image.Admit(&w.ticket, &c.Connection, c.key, int64(w.host), int64(w.host)+1)
		switch {
		case errors.Is(err, ErrNotOwner):
			err = image.Acquire(&c.Connection, c.key, noLock{})
		case errors.Is(err, ErrUnconfirmed):
			err = r.confirm(c)
		default:
			return err
		}
		if err != nil {
			return err
		}
	}
}

// receive is a connection's goroutine.
func (r *run) receive(c *connection, w *write) error {
	n := c.node
	if !c.isLoggedIn {
		if err := r.confirm(c); err != nil {
			return err
		}
		c.isLoggedIn = true
	}
	r.delay()
	if err := r.admit(c, w); err != nil {
		return err
	}
	if r.without == unfinishedWrites {
		w.ticket.Finish()
	}
	defer w.ticket.Finish()

	line := &n.inLine[w.host]
	*line = append(*line, w)
	defer func() { *line = omit(*line, w) }()
	r.await(func() bool { return (*line)[0] == w || r.without == localOrder })
	if r.sometimes(8 * r.odds) { // as when it waits for a thread
		if r.IntN(4) == 0 { // Its gateway loses its place meanwhile.
			n.cutUntil = r.now + 7*time.Second
		}
		r.Sleep(r.upTo(20 * time.Second))
	}
	switch {
	case w.host == 1 && n.isFenced:
		return errFenced
	case n.client == nil:
		return ErrCutOff
	}
	return r.store(n, w)
}

func omit(writes []*write, gone *write) []*write {
	return slices.DeleteFunc(writes, func(w *write) bool { return w == gone })
}

// store sends w to Ceph. Once it has left, nothing that befalls its process stops it.
func (r *run) store(n *node, w *write) error {
	c, slow := n.client, r.sometimes(r.odds)
	n.inCeph = append(n.inCeph, w)
	r.spawn(n.process, func() {
		c.travel()
		sentUnder := c.osdMap
		r.spawn(r.outside, func() {
			if slow {
				r.Sleep(r.upTo(12 * time.Second))
			}
			err := c.reach(&r.dataMap, sentUnder)
			if err == nil {
				r.land(w)
			}
			if c.travel(); !w.done {
				w.done, w.err = true, err
			}
		})
	})
	r.await(func() bool { return w.done })
	n.inCeph = omit(n.inCeph, w)
	return w.err
}

func (r *run) land(w *write) {
	switch {
	case r.fault != "":
	case w.value < r.blocks[w.host]:
		r.fault = fmt.Sprintf("at %v, write %d landed on write %d", r.now-time.Hour, w.value, r.blocks[w.host])
	case w.host == 1 && r.isFenced:
		r.fault = fmt.Sprintf("at %v, a fenced host wrote", r.now-time.Hour)
	}
	r.blocks[w.host] = w.value
}

// connect opens one of a host's paths, of which each gateway has two.
func (r *run) connect(host, pathIndex int) *connection {
	i := pathIndex % len(r.gateways)
	c := &connection{node: r.gateways[i], key: DeriveHostKey(fmt.Sprint("iqn.host", host))}
	if r.hasSRP && i == len(r.gateways)-1 {
		if c.key = AllHosts; r.without == allHostsConflicts {
			c.key = fmt.Sprint("port", host)
		}
	}
	return c
}

// count is a host. It abandons a path that is slow, and takes another after a delay that may be zero.
// Hosts 0 and 3 keep to one path, 1 and 4 alternate, and 2 and 5 follow the moving address.
func (r *run) count(host int, calm time.Duration) {
	var paths [2 * len(r.gateways)]*connection
	pathIndex, failoverDelay := r.IntN(len(paths)), time.Duration(r.IntN(2))*r.upTo(2*time.Second)
	for host < 1 || r.now < calm {
		switch host % 3 {
		case 1:
			pathIndex = r.IntN(len(paths))
		case 2:
			pathIndex = r.addressHolder
		}
		if c := paths[pathIndex]; c == nil || c.isAbandoned || c.node.killed {
			paths[pathIndex] = r.connect(host, pathIndex)
		}
		c, w := paths[pathIndex], &write{host: host, value: r.acked[host] + 1}
		var answered bool
		var err error
		r.spawn(c.node.process, func() {
			err = r.receive(c, w)
			answered = true
		})
		deadline := r.now + 5*time.Millisecond + r.upTo(time.Second)
		if r.IntN(4) == 0 || r.now > calm {
			deadline = r.now + 15*time.Second
		}
		r.await(func() bool { return answered || r.now > deadline || host%3 == 2 && pathIndex != r.addressHolder })
		switch {
		case !answered:
			c.isAbandoned, pathIndex = true, r.IntN(len(paths))
			r.Sleep(failoverDelay)
		case err == nil:
			r.acked[host] = w.value
			r.Sleep(time.Duration(r.IntN(2)) * r.upTo(time.Second))
		case errors.Is(err, errFenced):
			r.Sleep(time.Second)
		default:
			pathIndex = r.IntN(len(paths))
			r.Sleep(r.upTo(50 * time.Millisecond))
		}
	}
}

// fence asks one gateway after another, until one says that the fence holds.
func (r *run) fence() {
	for !r.isFenced {
		if n := r.gateways[r.IntN(len(r.gateways))]; n.image != nil {
			image := n.image
			r.spawn(n.process, func() {
				err := image.Change(func(u Update) (state, event []byte) {
					if string(u.State) == fenced {
						return nil, nil
					}
					return []byte(fenced), nil
				})
				if err == nil {
					r.isFenced = true
					r.readBack()
				}
			})
		}
		r.Sleep(r.upTo(2 * time.Second))
	}
}

// readBack is the survivor's first read after a fence, through the member with the oldest map.
// What lands before it cannot be told from what landed before the fence.
func (r *run) readBack() {
	oldest := len(r.blocklist)
	for _, n := range r.gateways {
		if n.image != nil && !slices.Contains(r.blocklist, n.client.address) {
			oldest = min(oldest, n.client.osdMap)
		}
	}
	r.dataMap = max(r.dataMap, oldest)
}

func TestSimulationFindsNoLateWrite(t *testing.T) {
	runs, writes, expulsions := uint64(100), 0, 0
	if os.Getenv("RDMASTOR_TEST_FULL") != "" {
		runs = 10_000
	}
	for seed := range runs {
		r := simulate(seed, "")
		for _, acked := range r.acked {
			writes += acked
		}
		if expulsions += len(r.blocklist); r.fault != "" {
			t.Fatalf("seed %d: %s", seed, r.fault)
		}
	}
	t.Logf("%d runs, %d writes, %d expulsions", runs, writes, expulsions)
	if expulsions < int(runs) {
		t.Error("the faults are too mild to show anything")
	}
}

func TestSimulationNeedsEveryRule(t *testing.T) {
	for _, without := range []rule{
		olderClaimsEnd, claimIsApplied, unfinishedWrites, allHostsConflicts, confirmedGrant, confirmedOverlap, stampBeforePing,
		blocklisting, latestMap, oneClient, settling, localOrder,
	} {
		t.Run(string(without), func(t *testing.T) {
			for seed := range uint64(1000) {
				if r := simulate(seed, without); r.fault != "" {
					t.Logf("seed %d: %s", seed, r.fault)
					return
				}
			}
			t.Error("nothing goes wrong without it")
		})
	}
}
