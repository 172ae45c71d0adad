//go:build rdmacore

package rdmacore

import (
	"math/rand/v2"
	"reflect"
	"testing"

	"rdmastor/verbs"
)

// TestSendQueue runs random work on a model device that, like siw, completes
// Reads in their own order and later than the rest.
func TestSendQueue(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		q := sendQueue{depth: 1 + random.IntN(9), maxReads: 1 + random.IntN(4), signalAll: seed%5 == 0}
		var ready ring[verbs.Completion]
		var want []verbs.Completion
		var reads, others []uint64 // signalled and unfinished
		var pushed, started uint64

		const total = 100
		for pushed < total || len(reads)+len(others) > 0 {
			switch choice := random.IntN(4); {
			case choice < 2 && pushed < total:
				w := verbs.Work{ID: pushed, Op: verbs.OpSend + verbs.Op(random.IntN(4)), Quiet: pushed < total-1 && random.IntN(4) > 0}
				q.push(w)
				pushed++
				if !w.Quiet {
					want = append(want, verbs.Completion{ID: w.ID, Op: w.Op})
				}
			case choice == 2 && len(others) > 0:
				q.complete(others[0], &ready)
				others = others[1:]
			case choice == 3 && len(reads) > 0 && (len(others) == 0 || others[0] > reads[0]):
				q.complete(reads[0], &ready)
				reads = reads[1:]
			}
			for w, sequence, signalled := q.start(); w != nil; w, sequence, signalled = q.start() {
				if w.ID != started || sequence != started {
					t.Fatalf("seed %d: work %d started as number %d, want %d", seed, w.ID, sequence, started)
				}
				if q.signalAll && !signalled {
					t.Fatalf("seed %d: work %d is unsignalled", seed, w.ID)
				}
				started++
				if w.Op == verbs.OpRead && signalled {
					reads = append(reads, sequence)
				} else if signalled {
					others = append(others, sequence)
				}
			}
			if q.started > q.depth || len(reads) > q.maxReads {
				t.Fatalf("seed %d: the device has %d of %d entries and %d of %d Reads", seed, q.started, q.depth, len(reads), q.maxReads)
			}
			if len(reads) > 0 && ready.len > 0 && ready.at(ready.len-1).ID >= reads[0] {
				t.Fatalf("seed %d: work completed ahead of Read %d", seed, reads[0])
			}
		}

		var got []verbs.Completion
		for ready.len > 0 {
			got = append(got, ready.pop())
		}
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("seed %d: got completions %v, want %v", seed, got, want)
		}
	}
}

func TestReceivesBeyondTheDeviceWait(t *testing.T) {
	q := receiveQueue{depth: 2}
	for id := range uint64(3) {
		q.entries.push(verbs.Receive{ID: id})
	}
	if q.start().ID != 0 || q.start().ID != 1 || q.start() != nil {
		t.Fatal("a device with room for two did not get exactly the first two")
	}
	if q.complete().ID != 0 || q.start().ID != 2 {
		t.Fatal("a completion did not make room for the third")
	}
}
