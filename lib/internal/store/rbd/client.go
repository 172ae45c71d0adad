// Package rbd is the store of a Ceph image. A [Client] is a process's way to all of them.
//
// Each pool has one link at a time: a Ceph client, and its [gateway.Member]. When a link is lost,
// its stores fail every request, and each attaches itself to the next link as soon as it can.
// Nothing is sent again. The next link blocklists the last before it serves.
package rbd

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/store/gateway"
)

// A Client is safe for concurrent use. It connects to nothing until a store is opened.
type Client struct {
	self     gateway.Info
	log      *slog.Logger
	stopping atomic.Bool // Every store is being closed, so none need leave the record by itself.

	mu       sync.Mutex
	portals  []gateway.Portal
	access   map[string]string
	retained map[*pool]context.CancelFunc // see RetainPools
	pools    map[poolName]*pool
	stores   map[*Store]struct{}
}

// NewClient is for the gateway self, whose number is 0 if it shares no image.
func NewClient(self gateway.Info, log *slog.Logger) *Client {
	self.Process = rand.Text()
	return &Client{self: self, log: log, pools: map[poolName]*pool{}, stores: map[*Store]struct{}{}, retained: map[*pool]context.CancelFunc{}}
}

func (c *Client) pool(name poolName) *pool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pools[name] == nil {
		c.pools[name] = &pool{client: c, name: name, attaching: make(chan struct{}, maxAttaching)}
	}
	return c.pools[name]
}

func (c *Client) links() (links []*link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.pools {
		if l := p.link.Load(); l != nil {
			links = append(links, l)
		}
	}
	return links
}

// Publish tells the other gateways of this one's portals, in the background.
func (c *Client) Publish(portals []gateway.Portal) {
	c.mu.Lock()
	c.portals = portals
	c.mu.Unlock()
	for _, l := range c.links() {
		go l.publish()
	}
}

// PublishAccess sets this gateway's [gateway.Info.Access] in the background.
// The channel is closed once each pool has stored it, or has lost its link.
func (c *Client) PublishAccess(access map[string]string) <-chan struct{} {
	c.mu.Lock()
	c.access = access
	c.mu.Unlock()
	var all sync.WaitGroup
	for _, l := range c.links() {
		all.Go(l.publish)
	}
	done := make(chan struct{})
	go func() {
		all.Wait()
		close(done)
	}()
	return done
}

func (c *Client) info() gateway.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	info := c.self
	info.Portals, info.Access = c.portals, c.access
	return info
}

// A Gateway is one of a pool's, as this one sees it.
type Gateway struct {
	Pool string
	gateway.Status
}

// Gateways lists them by pool and number, if this process is one. It does not block.
func (c *Client) Gateways() (all []Gateway) {
	if c.self.Number == 0 {
		return nil
	}
	for _, l := range c.links() {
		for _, status := range l.member.Gateways() {
			all = append(all, Gateway{l.pool.name.pool, status})
		}
	}
	slices.SortFunc(all, func(a, b Gateway) int {
		return cmp.Or(strings.Compare(a.Pool, b.Pool), cmp.Compare(a.Number, b.Number))
	})
	// A pool has a link for each Ceph user.
	return slices.CompactFunc(all, func(a, b Gateway) bool { return a.Pool == b.Pool && a.Process == b.Process })
}

// Suspend lets go of every image, for a process that is about to end or to become another program. It waits at
// most limit: the next program expels what is left. Call resume if it goes on. No store may be in use until then.
func (c *Client) Suspend(limit time.Duration) (resume func()) {
	c.mu.Lock()
	stores := slices.Collect(maps.Keys(c.stores))
	c.mu.Unlock()
	c.stopping.Store(true)
	done := make(chan struct{})
	go func() {
		defer close(done)
		var all sync.WaitGroup
		defer all.Wait()
		// Closing many images takes longer than limit. A gateway holds no image's lock, so it need not be expelled for that.
		if c.self.Number != 0 {
			for _, l := range c.links() {
				all.Go(l.leave)
			}
			all.Wait()
		}
		for _, s := range stores {
			all.Go(func() { _ = s.detach(errSuspended) }) // Its data is safe in any case.
		}
	}()
	select {
	case <-done:
	case <-time.After(limit):
	}
	return func() {
		go func() {
			<-done
			c.stopping.Store(false)
			for _, s := range stores {
				s.resume()
			}
		}()
	}
}
