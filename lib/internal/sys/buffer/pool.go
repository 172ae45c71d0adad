// Package buffer hands out I/O memory from outside the Go heap.
package buffer

import (
	"errors"
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"
)

const (
	minShift = 9
	maxShift = 24
	// MaxSize is the largest buffer that a pool gives.
	MaxSize = 1 << maxShift
	// Small buffers are cut from slabs of this size, to spare registrations.
	minSlab = 128 << 10
)

// Map returns zeroed, page-aligned memory that takes no room until it is used.
func Map(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("allocating %d bytes of buffers: %w", size, err)
	}
	return memory, nil
}

// Unmap frees what Map returned.
func Unmap(memory []byte) {
	if err := unix.Munmap(memory); err != nil {
		panic("buffer: memory that Map did not return: " + err.Error())
	}
}

// Forget frees the whole pages of a mapping from start to end, which then read
// as zeros. It must not be registered with an adapter.
func Forget(memory []byte, start, end int) {
	page := unix.Getpagesize()
	if start, end = (start+page-1)/page*page, end/page*page; start < end {
		_ = unix.Madvise(memory[start:end], unix.MADV_DONTNEED) // they only stay if it fails
	}
}

// A Registrar makes memory usable by an RDMA connection. It returns the local
// key, and a function that undoes the registration.
type Registrar func(memory []byte) (key uint32, deregister func(), err error)

// A Buffer is aligned to its size, or to a page, and holds whatever its pool's
// last user left there.
type Buffer struct {
	// Data has the length that was asked for.
	Data []byte
	// Key is what the pool's Registrar returned for it.
	Key  uint32
	slab *slab
}

// A Pool holds one connection's buffers, for one goroutine. It starts empty and
// grows on demand up to a limit.
type Pool struct {
	limit, mapped int
	out, setAside int // bytes of buffers
	skips         int // how many more times it will not try to grow
	register      Registrar
	account       *Account
	slabs         []*slab
	free          [maxShift - minShift + 1][]Buffer
}

// The ways in which Get is refused.
var (
	// ErrFull means that Get may succeed after a Put.
	ErrFull = errors.New("the connection's buffers are all in use")
	// ErrNoBudget means that it must wait for other connections.
	ErrNoBudget = errors.New("other connections hold the buffers that the limit allows")
)

// NewPool returns a pool of at most limit bytes, which must be MaxSize or more.
// register and account may be nil.
func NewPool(limit int, register Registrar, account *Account) *Pool {
	return &Pool{limit: limit, register: register, account: account}
}

// Get returns a buffer of 1 to MaxSize bytes.
func (p *Pool) Get(size int) (Buffer, error) {
	class := max(0, bits.Len(uint(size-1))-minShift)
	if len(p.free[class]) == 0 {
		var err error
		if class, err = p.refill(class); err != nil {
			return Buffer{}, err
		}
	}
	last := len(p.free[class]) - 1
	b := p.free[class][last]
	p.free[class] = p.free[class][:last]
	b.slab.inUse++
	p.out += 1 << (class + minShift)
	b.Data = b.Data[:size]
	p.shed()
	return b, nil
}

// Put takes b back and clears it. A zero Buffer is ignored.
func (p *Pool) Put(b *Buffer) {
	if b.slab == nil {
		return
	}
	b.slab.inUse--
	p.out -= 1 << (b.slab.class + minShift)
	p.free[b.slab.class] = append(p.free[b.slab.class], *b)
	*b = Buffer{}
}

// Mapped counts the bytes that the pool holds, in use or not.
func (p *Pool) Mapped() int { return p.mapped }

// SetAside adds to the bytes of buffers that are stuck, or takes from them, and returns
// the sum. They count in the budget, but leave the pool its whole limit for others.
func (p *Pool) SetAside(bytes int) int {
	p.setAside += bytes
	return p.setAside
}

func (p *Pool) held() int {
	if p.setAside > 0 && p.out == p.setAside {
		return 0
	}
	return p.mapped - p.setAside
}
