//go:build rdmacore

package rdmacore

// #include <rdma/rdma_cma.h>
import "C"

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"rdmastor/internal/batchio"
	"rdmastor/verbs"
)

// explanationTime is how long a connection whose queue pair has stopped waits
// for the event that says why.
const explanationTime = time.Second

// A conn ends in two steps. Setting cause stops all use of the queue pair, and
// release then frees it; Close and the removal of the device do both.
type conn struct {
	endpoint *endpoint
	device   *device
	info     verbs.Info
	pair     queuePair
	waiter   *batchio.Waiter
	// exposeSinks is set where a Read's destination needs remote-write access.
	exposeSinks bool

	watcher     sync.WaitGroup
	releaseOnce sync.Once
	releaseErr  error

	// registering keeps slow registrations apart from release without stalling
	// the data path. It is taken before mu.
	registering sync.Mutex

	mu       sync.Mutex
	cause    error
	regions  map[uint32]*region // by local key
	sends    sendQueue
	receives receiveQueue
	ready    ring[verbs.Completion]
	// held keeps the send queue from the device until the peer may be sent to.
	held bool
	// stopped is the symptom of a queue pair whose cause is not known yet.
	stopped error
	// timer ends held or stopped.
	timer *time.Timer
}

// newConn takes over ep, which must hold its device.
func newConn(ep *endpoint, peer verbs.Peer, config verbs.Config) *conn {
	dev := ep.device
	depth := func(wanted int) int { return min(max(wanted, 1), dev.maxDepth) }
	return &conn{
		endpoint:    ep,
		device:      dev,
		info:        verbs.Info{Peer: peer, Provider: Provider{}.Name(), SendInvalidate: dev.sendsInvalidate},
		exposeSinks: dev.iwarp && !dev.siw,
		regions:     map[uint32]*region{},
		sends:       sendQueue{depth: depth(config.SendDepth), signalAll: dev.siw},
		receives:    receiveQueue{depth: depth(config.ReceiveDepth), limit: config.ReceiveDepth},
		held:        true,
	}
}

// prepare makes the queue pair and lets the caller fill it.
func (c *conn) prepare(config verbs.Config, outboundReads int) (err error) {
	c.info.OutboundReads = outboundReads
	if c.info.MaxMessage, err = c.device.maxMessage(c.info.Port); err != nil {
		return err
	}
	if err := c.pair.open(c.endpoint, c.sends.depth, c.receives.depth); err != nil {
		return err
	}
	if c.waiter, err = batchio.NewDozingWaiter(c.pair.notices(), "an RDMA completion channel", c.look); err != nil {
		return err
	}
	c.device.watchPair(c.pair.qp, c.end)
	if config.Prepare != nil {
		if err := config.Prepare(c); err != nil {
			return err
		}
	}
	return c.ended()
}

// start runs an established connection. Its send queue waits for the peer's
// first Send, but no longer than headStart.
func (c *conn) start(headStart time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sends.maxReads = c.sends.depth // the device enforces the agreed number
	if c.device.iwarp {
		// siw rounds it up to a power of two, which the peer need not have.
		c.sends.maxReads = c.info.OutboundReads
	}
	if headStart == 0 {
		c.unholdLocked()
	} else {
		c.afterLocked(headStart, c.unholdLocked)
	}
	c.watcher.Go(c.watch)
}

func (c *conn) unholdLocked() {
	c.held = false
	c.flushLocked()
}

// afterLocked runs f under the lock, in place of whatever was to run before.
func (c *conn) afterLocked(delay time.Duration, f func()) {
	if c.timer != nil {
		c.timer.Stop()
	}
	c.timer = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		f()
	})
}

// watch follows the connection manager until Close. It goes on after the
// connection has ended, because the kernel may still ask for the device back.
func (c *conn) watch() {
	err := c.endpoint.wait(c.device.present, func(e event) bool {
		if e.harmless() || e.kind == C.RDMA_CM_EVENT_ESTABLISHED {
			return false
		}
		cause := io.EOF
		if e.kind != C.RDMA_CM_EVENT_DISCONNECTED {
			cause = explainEvent(e)
		}
		c.end(cause)
		return false
	})
	c.end(err)
	if c.device.present.Err() != nil {
		c.release()
	}
}

func (c *conn) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endLocked(cause)
}

// endLocked ends the connection after collecting what has completed. A failed
// completion, or the device's removal or report of a fault, is an earlier cause.
func (c *conn) endLocked(cause error) {
	c.reapLocked(false)
	if c.cause != nil {
		return
	}
	if c.device.present.Err() != nil {
		cause = verbs.ErrDeviceRemoved
	} else if fault := c.device.fault(c.pair.qp); fault != nil {
		cause = fault
	}
	c.failLocked(cause)
}

// stoppedLocked handles a symptom that every kind of end produces, and that
// may come before the event which tells them apart.
func (c *conn) stoppedLocked(symptom error) {
	if c.stopped != nil {
		return
	}
	c.stopped = symptom
	if fault := c.device.fault(c.pair.qp); fault != nil {
		c.failLocked(fault)
		return
	}
	c.afterLocked(explanationTime, func() { c.endLocked(symptom) })
}

// failLocked keeps the first cause, stops the queue pair and tells the peer.
func (c *conn) failLocked(cause error) {
	if c.cause != nil {
		return
	}
	c.cause = cause
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.pair.qp != nil {
		C.rdma_disconnect(c.endpoint.id) // fails only where there is nothing to disconnect
	}
	if c.waiter != nil {
		c.waiter.Wake()
	}
}

func (c *conn) ended() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

func (c *conn) closed() bool { return errors.Is(c.ended(), net.ErrClosed) }

func (c *conn) Info() verbs.Info { return c.info }

func (c *conn) Wake() { c.waiter.Wake() }

func (c *conn) Close() error {
	c.mu.Lock()
	c.failLocked(net.ErrClosed)
	c.mu.Unlock()
	c.release()
	c.watcher.Wait()
	return c.releaseErr
}

// release frees everything. The connection must have ended.
func (c *conn) release() {
	c.releaseOnce.Do(func() {
		// Closing these waits for their readers, which take mu.
		_ = c.endpoint.events.Close()
		if c.waiter != nil {
			_ = c.waiter.Close()
		}
		c.registering.Lock()
		defer c.registering.Unlock()
		c.mu.Lock()
		regions := c.regions
		c.regions = nil
		c.sends.entries, c.receives.entries = ring[sendEntry]{}, ring[verbs.Receive]{}
		c.mu.Unlock()

		// The queue pair goes first: after it, nothing can reach a region.
		err := c.pair.stop(c.endpoint)
		for _, r := range regions {
			err = errors.Join(err, r.deregister())
			r.pinner.Unpin()
		}
		if err = errors.Join(err, c.pair.close()); err != nil {
			c.releaseErr = fmt.Errorf("closing an RDMA connection on %s: %w", c.device.name, err)
		}
		c.endpoint.close()
	})
}
