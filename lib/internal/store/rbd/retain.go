package rbd

import (
	"context"
	"time"
)

// RetainPools keeps this gateway a member of the images' pools, even if it opens no image there,
// and replaces the list of the previous call. It does not block.
func (c *Client) RetainPools(images []Name) {
	pools := map[*pool]bool{}
	for _, image := range images {
		pools[c.pool(image.poolName)] = true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for p, cancel := range c.retained {
		if !pools[p] {
			cancel()
			delete(c.retained, p)
		}
	}
	for p := range pools {
		if c.retained[p] == nil {
			var ctx context.Context
			ctx, c.retained[p] = context.WithCancel(context.Background())
			go p.retainLink(ctx)
		}
	}
}

// retainLink is a user of each of the pool's links in turn, until ctx is done.
func (p *pool) retainLink(ctx context.Context) {
	for delay := firstRetry; ctx.Err() == nil; time.Sleep(delay) {
		if p.client.stopping.Load() {
			continue
		}
		l, err := p.acquire()
		if err != nil { // Opening an image of the pool reports the same error.
			delay = min(2*delay, slowestRetry)
			continue
		}
		select {
		case <-ctx.Done():
		case <-l.retired:
		}
		_ = l.release() // If it fails, the others expel this gateway.
		delay = firstRetry
	}
}
