package subnet

import (
	"context"
	"errors"
	"sync"

	"rdmastor/pdu/mad"
)

// maxSAQueries bounds the load on the SA. Queries of other ports are not
// bounded, or dead ports would hold every place.
const maxSAQueries = 4

// An saQueue lets a few queries at a time through to one SA. When the SA dies,
// those that wait fail with the first, rather than each after timeouts of its own.
type saQueue struct {
	places chan struct{}

	mu      sync.Mutex // guards the fields below
	answers int
	silence chan struct{} // closed and replaced when the SA is found dead
}

func newSAQueue() *saQueue {
	return &saQueue{places: make(chan struct{}, maxSAQueries), silence: make(chan struct{})}
}

func (q *saQueue) state() (answers int, silence <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.answers, q.silence
}

func (q *saQueue) run(ctx context.Context, query func() (mad.Packet, error)) (mad.Packet, error) {
	_, silence := q.state()
	select {
	case q.places <- struct{}{}:
		defer func() { <-q.places }()
	case <-silence:
		return mad.Packet{}, ErrSilent
	case <-ctx.Done():
		return mad.Packet{}, ctx.Err()
	}
	before, _ := q.state()
	response, err := query()

	q.mu.Lock()
	defer q.mu.Unlock()
	if !errors.Is(err, ErrSilent) {
		q.answers++
	} else if q.answers == before { // else it is only this query that the SA ignores
		close(q.silence)
		q.silence = make(chan struct{})
	}
	return response, err
}
