//go:build rdmacore

package rdmacore

/*
#include <errno.h>
#include <infiniband/verbs.h>

static struct ibv_mr *register_memory(struct ibv_pd *pd, uintptr_t addr, size_t len, unsigned int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, (void *)addr, len, access);

	// A driver should ignore an optional flag that it lacks, but some refuse it.
	if (!mr && (access & IBV_ACCESS_RELAXED_ORDERING) && (errno == EINVAL || errno == EOPNOTSUPP))
		mr = ibv_reg_mr(pd, (void *)addr, len, access & ~IBV_ACCESS_RELAXED_ORDERING);
	return mr;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"rdmastor/verbs"
)

type region struct {
	buf    []byte
	pinner runtime.Pinner
	mr     *C.struct_ibv_mr
	// writable says that mr has remote-write access. If not, sink registers buf
	// again for Reads on iWARP; see the package comment.
	writable bool
	sink     *C.struct_ibv_mr
}

func (c *conn) Register(buf []byte, access verbs.Access) (verbs.Region, error) {
	if access&^(verbs.RemoteRead|verbs.RemoteWrite|verbs.ReadSink|verbs.RelaxedOrder) != 0 {
		return verbs.Region{}, fmt.Errorf("the rdmacore provider offers no remote invalidation: %w", errors.ErrUnsupported)
	}
	if len(buf) == 0 {
		// Devices refuse an empty region, and check no key for an empty transfer.
		buf, access = make([]byte, 1), 0
	}
	c.registering.Lock()
	defer c.registering.Unlock()
	if err := c.ended(); err != nil {
		return verbs.Region{}, err
	}

	flags := C.uint(C.IBV_ACCESS_LOCAL_WRITE)
	if access&verbs.RemoteRead != 0 {
		flags |= C.IBV_ACCESS_REMOTE_READ
	}
	r := &region{buf: buf, writable: access&verbs.RemoteWrite != 0 || access&verbs.ReadSink != 0 && c.exposeSinks}
	if r.writable {
		flags |= C.IBV_ACCESS_REMOTE_WRITE
	}
	if access&verbs.RelaxedOrder != 0 {
		flags |= C.IBV_ACCESS_RELAXED_ORDERING
	}
	r.pinner.Pin(&buf[0]) // does nothing outside the Go heap
	var err error
	r.mr, err = c.registerMemory(buf, flags)
	if errors.Is(err, syscall.EFAULT) && access&(verbs.RemoteWrite|verbs.ReadSink) == 0 {
		// A read-only mapping can still be a source.
		r.mr, err = c.registerMemory(buf, flags&^C.IBV_ACCESS_LOCAL_WRITE)
	}
	if err != nil {
		r.pinner.Unpin()
		return verbs.Region{}, err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.regions[uint32(r.mr.lkey)] = r
	return verbs.Region{Addr: uint64(address(buf)), LocalKey: uint32(r.mr.lkey), RemoteKey: uint32(r.mr.rkey)}, nil
}

func (c *conn) registerMemory(buf []byte, flags C.uint) (*C.struct_ibv_mr, error) {
	mr, err := C.register_memory(c.pair.pd, C.uintptr_t(address(buf)), C.size_t(len(buf)), flags)
	if mr == nil {
		return nil, fmt.Errorf("cannot register %d bytes with %s: %w", len(buf), c.device.name, explainAllocation(err))
	}
	return mr, nil
}

// checkBufferLocked finds what the device would, since some drivers report it
// only as a flushed queue.
func (c *conn) checkBufferLocked(data []byte, localKey uint32) error {
	if len(data) == 0 {
		return nil
	}
	r := c.regions[localKey]
	if r == nil {
		return unknownKey(localKey)
	}
	if len(data) > len(r.buf) || address(data)-address(r.buf) > uintptr(len(r.buf)-len(data)) {
		return fmt.Errorf("the buffer is not inside the region of local key %#x", localKey)
	}
	return nil
}

func unknownKey(localKey uint32) error {
	return fmt.Errorf("no region of this connection has the local key %#x", localKey)
}

// sinkKeyLocked returns the key under which a Read may fill a known region.
func (c *conn) sinkKeyLocked(localKey uint32) (uint32, error) {
	r := c.regions[localKey]
	if r.writable {
		return localKey, nil
	}
	if r.sink == nil {
		var err error
		if r.sink, err = c.registerMemory(r.buf, C.IBV_ACCESS_LOCAL_WRITE|C.IBV_ACCESS_REMOTE_WRITE); err != nil {
			return 0, err
		}
	}
	return uint32(r.sink.lkey), nil
}

func (c *conn) Deregister(region verbs.Region) error {
	c.registering.Lock()
	defer c.registering.Unlock()
	c.mu.Lock()
	released := c.regions == nil
	r := c.regions[region.LocalKey]
	delete(c.regions, region.LocalKey)
	c.mu.Unlock()
	switch {
	case released:
		return nil
	case r == nil:
		return unknownKey(region.LocalKey)
	}

	if err := r.deregister(); err != nil {
		// The peer may still reach the memory, so the connection must go.
		c.mu.Lock()
		defer c.mu.Unlock()
		c.regions[region.LocalKey] = r
		c.endLocked(err)
		return err
	}
	r.pinner.Unpin()
	return nil
}

// deregister may be tried again after an error.
func (r *region) deregister() error {
	for _, mr := range []**C.struct_ibv_mr{&r.sink, &r.mr} {
		if *mr == nil {
			continue
		}
		if err := destroyed("memory region", C.ibv_dereg_mr(*mr)); err != nil {
			return err
		}
		*mr = nil
	}
	return nil
}
