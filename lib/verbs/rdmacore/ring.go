//go:build rdmacore

package rdmacore

// A ring is a queue that allocates only to grow. The zero value is empty.
type ring[T any] struct {
	slots     []T // a power of two of them
	head, len int
}

// at returns the i-th oldest element, which is valid until the next push.
func (r *ring[T]) at(i int) *T { return &r.slots[(r.head+i)&(len(r.slots)-1)] }

func (r *ring[T]) push(v T) {
	if r.len == len(r.slots) {
		slots := make([]T, max(2*r.len, 16))
		for i := range r.len {
			slots[i] = *r.at(i)
		}
		r.slots, r.head = slots, 0
	}
	*r.at(r.len) = v
	r.len++
}

func (r *ring[T]) pop() T {
	var zero T
	v := *r.at(0)
	*r.at(0) = zero
	r.head = (r.head + 1) & (len(r.slots) - 1)
	r.len--
	return v
}
