// Package gate bounds a target's connections and their buffers, in such a way
// that no one host can keep the others out.
package gate

import (
	"container/list"
	"fmt"
	"net/netip"
	"sync"

	"rdmastor/internal/sys/buffer"
)

// Limits are a gate's.
type Limits struct {
	// Anonymous bounds the connections that have not logged in to a target.
	Anonymous int
	// LoggedIn bounds those that have. One host may have half of them.
	LoggedIn int
	// Buffers is in bytes.
	Buffers int64
}

// The usual limits.
const (
	DefaultAnonymous = 1024
	DefaultLoggedIn  = 8192
)

// A Gate is safe for concurrent use.
type Gate struct {
	limits Limits
	budget *buffer.Budget

	mu                  sync.Mutex
	hosts               map[netip.Addr]*host
	anonymous, loggedIn int
}

type host struct {
	account   *buffer.Account
	anonymous list.List // of *Pass, oldest first
	loggedIn  int
	passes    int // until they have left
}

// A Pass is one connection's place.
type Pass struct {
	gate     *Gate
	from     netip.Addr
	host     *host
	evict    func(cause error)
	waiting  *list.Element // in its host's anonymous
	loggedIn bool
}

// New returns a gate that nobody has passed.
func New(limits Limits) *Gate {
	return &Gate{limits: limits, budget: buffer.NewBudget(limits.Buffers), hosts: map[netip.Addr]*host{}}
}

// Buffers counts the bytes of buffers in use.
func (g *Gate) Buffers() int64 { return g.budget.Used() }

// Enter admits a new connection from an IP address or a GID. At the limit it
// takes the place of the oldest from the host that has most, by calling that
// one's evict, which must not block. Leave must follow.
func (g *Gate) Enter(from netip.Addr, evict func(cause error)) (*Pass, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	h := g.hosts[from]
	if h == nil {
		h = &host{account: g.budget.NewAccount()}
	}
	if g.anonymous >= g.limits.Anonymous {
		most := h
		for _, other := range g.hosts {
			if other.anonymous.Len() > most.anonymous.Len() {
				most = other
			}
		}
		cause := fmt.Errorf("%d connections have not logged in to a target, which is the limit, and no host has more of them than this one",
			g.limits.Anonymous)
		if most == h {
			return nil, cause
		}
		oldest := most.anonymous.Front().Value.(*Pass)
		oldest.stopWaitingLocked()
		oldest.evict(cause)
	}
	p := &Pass{gate: g, from: from, host: h, evict: evict}
	p.waiting, g.hosts[from] = h.anonymous.PushBack(p), h
	g.anonymous++
	h.passes++
	return p, nil
}

func (p *Pass) stopWaitingLocked() {
	if p.waiting != nil {
		p.host.anonymous.Remove(p.waiting)
		p.waiting = nil
		p.gate.anonymous--
	}
}

// Account is where the connection's buffers count.
func (p *Pass) Account() *buffer.Account { return p.host.account }

// LogIn moves the connection among those that have logged in, if there is room.
func (p *Pass) LogIn() error {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	switch limit := g.limits.LoggedIn; {
	case g.loggedIn >= limit:
		return fmt.Errorf("%d connections are logged in, which is all that --max-connections allows", limit)
	case p.host.loggedIn >= (limit+1)/2:
		return fmt.Errorf("its host has %d connections logged in, which is half of --max-connections", p.host.loggedIn)
	}
	p.stopWaitingLocked()
	p.loggedIn = true
	g.loggedIn++
	p.host.loggedIn++
	return nil
}

// Leave gives up the place. Call it once.
func (p *Pass) Leave() {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	p.stopWaitingLocked()
	if p.loggedIn {
		g.loggedIn--
		p.host.loggedIn--
	}
	if p.host.passes--; p.host.passes == 0 {
		delete(g.hosts, p.from)
	}
}
