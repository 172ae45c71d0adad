package iwarp

// A ring is a queue that grows on demand and then reuses its storage.
type ring[T any] struct {
	items     []T // a power of two of them
	head, len int
}

// at returns the i'th oldest item. The pointer is good until the next push.
func (r *ring[T]) at(i int) *T { return &r.items[(r.head+i)&(len(r.items)-1)] }

// push appends a zero item and returns it.
func (r *ring[T]) push() *T {
	if r.len == len(r.items) {
		grown := make([]T, max(16, 2*r.len))
		n := copy(grown, r.items[r.head:])
		copy(grown[n:], r.items[:r.head])
		r.items, r.head = grown, 0
	}
	r.len++
	return r.at(r.len - 1)
}

// pop drops the oldest item.
func (r *ring[T]) pop() {
	var zero T
	*r.at(0) = zero
	r.head = (r.head + 1) & (len(r.items) - 1)
	r.len--
}
