package buffer

import (
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// hugePage is that of amd64, and of arm64 with 4 KiB pages. An adapter needs
	// one translation for it, where it needs 512 for small pages.
	hugePage = 2 << 20
	// triesAfterRefusal is how many slabs are not asked for after the system has refused one.
	triesAfterRefusal = 1024
)

type slab struct {
	memory     []byte // nil once it is freed
	class      int
	inUse      int
	deregister func()
}

// Yield is for a pool that has fallen idle, perhaps only between two commands.
// It gives up what other pools may need. Registered memory is dear to get again,
// so of that it keeps its share.
func (p *Pool) Yield() {
	if p.register != nil {
		p.shed()
	} else if p.mapped > minSlab && p.account.isScarce() {
		p.Trim()
	}
}

// Trim gives every unused slab back to the system.
func (p *Pool) Trim() {
	p.skips = 0
	p.freeUnused(func(*slab) bool { return true })
}

// shed frees unused slabs while the pool is over its share, because others have
// come since it grew. It frees none that it could have back at once.
func (p *Pool) shed() {
	if !p.account.Allows(p.held(), 0) {
		p.freeUnused(func(s *slab) bool { return p.room(len(s.memory), len(s.memory)) != nil })
	}
}

// Close frees every buffer, in use or not.
func (p *Pool) Close() {
	for _, s := range p.slabs {
		s.inUse = 0
	}
	p.Trim()
}

func (p *Pool) freeUnused(chosen func(*slab) bool) {
	before := p.mapped
	p.slabs = slices.DeleteFunc(p.slabs, func(s *slab) bool {
		if s.inUse > 0 || !chosen(s) {
			return false
		}
		if s.deregister != nil {
			s.deregister()
		}
		p.mapped -= len(s.memory)
		p.account.Charge(-len(s.memory))
		Unmap(s.memory)
		s.memory = nil
		return true
	})
	for class := 0; class < len(p.free) && p.mapped != before; class++ {
		p.free[class] = slices.DeleteFunc(p.free[class], func(b Buffer) bool { return b.slab.memory == nil })
	}
}

// refill finds a free buffer for an empty class, and returns the class that has
// it. A pool that cannot grow makes do with larger buffers, and gives up smaller
// ones only where that makes room, so it settles on slabs that suit its load.
func (p *Pool) refill(class int) (int, error) {
	if p.skips > 0 {
		p.skips--
	} else if p.addSlab(class) == nil {
		return class, nil
	}
	for larger := class + 1; larger < len(p.free); larger++ {
		if len(p.free[larger]) > 0 {
			return larger, nil
		}
	}
	mayWait := p.out > p.setAside
	if size, unused := leastSlab(class), p.unused(); mayWait && (unused < size || p.room(size, unused) != nil) {
		return 0, ErrFull
	}
	p.Trim()
	err := p.addSlab(class)
	if err != nil && mayWait {
		err = ErrFull
	}
	return class, err
}

func (p *Pool) unused() (bytes int) {
	for _, s := range p.slabs {
		if s.inUse == 0 {
			bytes += len(s.memory)
		}
	}
	return bytes
}

// room says why the pool could not take more bytes after it had freed some.
func (p *Pool) room(more, freed int) error {
	held := max(0, p.held()-freed)
	if held+more > p.limit {
		return ErrFull
	}
	if !p.account.allowsAfter(held, more, freed) {
		return ErrNoBudget
	}
	return nil
}

func leastSlab(class int) int { return max(1<<(class+minShift), minSlab) }

// nextSlab is a huge page once the class has filled that much registered
// memory, unless the budget is too tight for such steps.
func (p *Pool) nextSlab(class int) int {
	filled := 0
	for _, s := range p.slabs {
		if s.class == class {
			filled += len(s.memory)
		}
	}
	if p.register != nil && filled >= hugePage && !p.account.isScarce() && p.room(hugePage, 0) == nil {
		return max(leastSlab(class), hugePage)
	}
	return leastSlab(class)
}

func (p *Pool) addSlab(class int) error {
	if err := p.room(leastSlab(class), 0); err != nil {
		return err
	}
	memory, err := Map(p.nextSlab(class))
	if err != nil {
		return err
	}
	s := &slab{memory: memory, class: class}
	var key uint32
	if p.register != nil {
		if len(memory) >= hugePage {
			_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // small pages do too
		}
		if key, s.deregister, err = p.register(memory); err != nil { // a locked-memory limit, as a rule
			Unmap(memory)
			p.skips = triesAfterRefusal
			return err
		}
	}
	p.slabs = append(p.slabs, s)
	p.mapped += len(memory)
	p.account.Charge(len(memory))
	for data := range slices.Chunk(memory, 1<<(class+minShift)) {
		p.free[class] = append(p.free[class], Buffer{Data: data, Key: key, slab: s})
	}
	return nil
}
