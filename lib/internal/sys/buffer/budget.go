package buffer

import (
	"fmt"
	"sync/atomic"
)

const (
	// MinBudget leaves room for the largest buffer.
	MinBudget = 4 * MaxSize
	// hostFloor is what a host may always hold. The small buffers that no
	// connection is refused can add up to the whole budget on another host.
	hostFloor = 4 << 20
)

// A Budget bounds the buffers of all connections together. Nothing is set
// aside: the more a host or a pool has, the sooner it is refused, so some is
// always left for those that have little (Choudhury and Hahne's dynamic
// thresholds).
type Budget struct {
	limit int64
	// used includes pinned.
	used, pinned atomic.Int64
}

// NewBudget allows limit bytes, at least [MinBudget].
func NewBudget(limit int64) *Budget { return &Budget{limit: max(limit, MinBudget)} }

// Used counts the bytes that all accounts hold.
func (b *Budget) Used() int64 { return b.used.Load() }

// An Account is one host's part of a budget. A nil one has no limit.
type Account struct {
	budget *Budget
	// used leaves out pinned, which must not cost a host its share of buffers.
	used, pinned atomic.Int64
}

// NewAccount returns an empty account.
func (b *Budget) NewAccount() *Account { return &Account{budget: b} }

// Charge counts memory as taken or, if negative, given back.
func (a *Account) Charge(bytes int) {
	if a != nil {
		a.used.Add(int64(bytes))
		a.budget.used.Add(int64(bytes))
	}
}

func (a *Account) free() int64 { return a.budget.limit - a.budget.used.Load() }

func (a *Account) isScarce() bool { return a != nil && a.budget.used.Load() > a.budget.limit/4 }

// Overdrawn reports whether the budget as a whole has been passed, and this
// host holds enough to share the blame.
func (a *Account) Overdrawn() bool { return a != nil && a.free() < 0 && a.used.Load() > 2*hostFloor }

// Allows reports whether a connection that holds some bytes may take more. One
// that holds none can always run a small command.
func (a *Account) Allows(held, more int) bool { return a.allowsAfter(held, more, 0) }

// allowsAfter is Allows as it would be once some bytes had been given back.
func (a *Account) allowsAfter(held, more, freed int) bool {
	if a == nil || held+more <= minSlab {
		return true
	}
	used, free := a.used.Load()-int64(freed), a.free()+int64(freed)
	switch {
	case used+int64(more) <= hostFloor:
		return true
	case held == 0:
		return int64(more) <= free-used/4
	}
	return int64(held+more) <= free-used
}

// Pin counts memory that a connection keeps locked for its whole life, until
// Unpin. Such memory gets half of the budget at most, since no waiting frees it,
// and one host four fifths of that.
func (a *Account) Pin(bytes int) error {
	if a == nil {
		return nil
	}
	b, more := a.budget, int64(bytes)
	b.used.Add(more)
	if own, all := a.pinned.Add(more), b.pinned.Add(more); own > hostFloor && all+own/4 > b.limit/2 {
		a.Unpin(bytes)
		return fmt.Errorf("connections on RDMA adapters have locked %d MiB for their queues, which is all that --buffer-limit allows", (all-more)>>20)
	}
	return nil
}

// Unpin undoes Pin.
func (a *Account) Unpin(bytes int) {
	if a != nil {
		a.pinned.Add(-int64(bytes))
		a.budget.pinned.Add(-int64(bytes))
		a.budget.used.Add(-int64(bytes))
	}
}
