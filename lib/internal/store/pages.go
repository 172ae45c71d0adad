package store

import (
	"math/bits"
	"os"
	"sync/atomic"
)

var pageSize = int64(os.Getpagesize())

// A pageSet says which pages of a RAM disk have been written. Like the disk, it
// costs memory only where it is used.
type pageSet []atomic.Uint64

func newPageSet(size int64) pageSet { return make(pageSet, (size/pageSize+64)/64) }

// eachWord calls f with the bits of each word that stand for pages first to end.
func (s pageSet) eachWord(first, end int64, f func(word *atomic.Uint64, mask uint64)) {
	for first < end {
		n := min(end-first, 64-first%64)
		f(&s[first/64], (1<<n-1)<<(first%64))
		first += n
	}
}

// missing counts the pages that are not in the set.
func (s pageSet) missing(first, end int64) (count int64) {
	s.eachWord(first, end, func(word *atomic.Uint64, mask uint64) { count += int64(bits.OnesCount64(mask &^ word.Load())) })
	return count
}

// add and remove return how many pages they changed.
func (s pageSet) add(first, end int64) (count int64) {
	s.eachWord(first, end, func(word *atomic.Uint64, mask uint64) { count += int64(bits.OnesCount64(mask &^ word.Or(mask))) })
	return count
}

func (s pageSet) remove(first, end int64) (count int64) {
	s.eachWord(first, end, func(word *atomic.Uint64, mask uint64) {
		if word.Load()&mask != 0 {
			count += int64(bits.OnesCount64(mask & word.And(^mask)))
		}
	})
	return count
}

// run returns whether page first is in the set, and the first page before end
// that differs in that, or else end.
func (s pageSet) run(first, end int64) (in bool, next int64) {
	in = s.missing(first, first+1) == 0
	for next = first; next < end; next += 64 - next%64 {
		word := s[next/64].Load()
		if in {
			word = ^word
		}
		if word >>= next % 64; word != 0 {
			return in, min(end, next+int64(bits.TrailingZeros64(word)))
		}
	}
	return in, end
}
