package iwarp

import (
	"fmt"
	"math/rand/v2"
	"reflect"

	"rdmastor/verbs"
)

// A key is a slot number and that slot's generation, XORed with a random mask
// so that one connection's keys say nothing about another's.
const (
	slotBits   = 16
	maxRegions = 1 << slotBits
)

type region struct {
	buf         []byte
	addr        uint64
	key         uint32
	generation  uint16
	access      verbs.Access
	live        bool
	invalidated bool
}

// A regionTable is one connection's protection domain.
type regionTable struct {
	mask  uint32
	slots []region
	// free is oldest first, which puts off the day that a key comes round again.
	free ring[uint32]
}

func newRegionTable() regionTable { return regionTable{mask: random32()} }

//nolint:gosec // The runtime's generator is ChaCha8, seeded by the kernel.
func random32() uint32 { return rand.Uint32() }

func (t *regionTable) add(buf []byte, access verbs.Access) (verbs.Region, error) {
	slot := uint32(len(t.slots))
	switch {
	case t.free.len > 0:
		slot = *t.free.at(0)
		t.free.pop()
	case slot == maxRegions:
		return verbs.Region{}, fmt.Errorf("iwarp: a connection can have only %d regions", maxRegions)
	default:
		t.slots = append(t.slots, region{})
	}
	r := &t.slots[slot]
	// The address is made up: a real one would tell the peer our memory layout.
	*r = region{buf: buf, addr: (uint64(random32()) + 1) << 16, generation: r.generation, access: access, live: true}
	for r.key == 0 { // adapters give STag 0 a special meaning
		r.generation++
		r.key = (uint32(r.generation)<<slotBits | slot) ^ t.mask
	}
	return verbs.Region{Addr: r.addr, LocalKey: r.key, RemoteKey: r.key}, nil
}

func (t *regionTable) slot(key uint32) uint32 { return (key ^ t.mask) % maxRegions }

// find returns nil for a key that is not registered.
func (t *regionTable) find(key uint32) *region {
	if slot := t.slot(key); int(slot) < len(t.slots) && t.slots[slot].live && t.slots[slot].key == key {
		return &t.slots[slot]
	}
	return nil
}

func (t *regionTable) remove(key uint32) error {
	r := t.find(key)
	if r == nil {
		return fmt.Errorf("iwarp: key %#x is not registered", key)
	}
	r.buf, r.live = nil, false
	*t.free.push() = t.slot(key)
	return nil
}

// local returns the address of data in key's region. Software could do without
// the check, but a caller that fails it would fail on an adapter.
func (t *regionTable) local(key uint32, data []byte) (uint64, error) {
	if len(data) == 0 {
		return 0, nil
	}
	r := t.find(key)
	if r == nil {
		return 0, fmt.Errorf("local key %#x is not registered", key)
	}
	if len(data) <= len(r.buf) {
		offset := reflect.ValueOf(&data[0]).Pointer() - reflect.ValueOf(&r.buf[0]).Pointer()
		if offset <= uintptr(len(r.buf)-len(data)) {
			return r.addr + uint64(offset), nil
		}
	}
	return 0, fmt.Errorf("the buffer is outside the region of local key %#x", key)
}

// remote returns the memory that the peer's Write or Read Request names.
func (t *regionTable) remote(op opcode, key uint32, addr, size uint64) ([]byte, *fault) {
	// DDP vets a Write and RDMAP a Read, each with causes of its own.
	need, badKey, bounds, wrap := verbs.RemoteWrite, taggedBadSTag, taggedBounds, taggedWrap
	if op == opReadRequest {
		need, badKey, bounds, wrap = verbs.RemoteRead, rdmapBadSTag, rdmapBounds, rdmapWrap
	}
	r := t.find(key)
	switch {
	case r == nil || r.invalidated:
		return nil, faultf(badKey, "the peer's %v names key %#x, which is not valid on this connection", op, key)
	case r.access&need == 0:
		return nil, faultf(rdmapAccess, "the peer's %v is against the access rights of key %#x", op, key)
	case addr+size < addr:
		return nil, faultf(wrap, "the peer's %v of %d bytes at %#x wraps around", op, size, addr)
	case addr < r.addr || addr+size > r.addr+uint64(len(r.buf)):
		return nil, faultf(bounds, "the peer's %v of %d bytes at %#x is outside the bounds of key %#x (%d bytes at %#x)",
			op, size, addr, key, len(r.buf), r.addr)
	}
	return r.buf[addr-r.addr:][:size], nil
}

// invalidate revokes the peer's rights at its own request.
func (t *regionTable) invalidate(key uint32) *fault {
	r := t.find(key)
	switch {
	case r == nil || r.invalidated:
		return faultf(rdmapCannotInvalidate, "the peer tried to invalidate key %#x, which is not valid on this connection", key)
	case r.access&verbs.RemoteInvalidate == 0:
		return faultf(rdmapProtectedSTag, "the peer tried to invalidate key %#x without the right to", key)
	}
	r.invalidated = true
	return nil
}
