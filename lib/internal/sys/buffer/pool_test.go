package buffer_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"rdmastor/internal/sys/buffer"
)

func TestBuffersNeverOverlapOrPassTheLimit(t *testing.T) {
	const limit = buffer.MaxSize
	registered := 0
	pool := buffer.NewPool(limit, func(memory []byte) (uint32, func(), error) {
		registered += len(memory)
		return 7, func() { registered -= len(memory) }, nil
	}, nil)
	type marked struct {
		buffer.Buffer
		mark byte
	}
	var out []marked
	put := func(i int) {
		if b := out[i]; b.Data[0] != b.mark || b.Data[len(b.Data)-1] != b.mark {
			t.Fatalf("a buffer of %d bytes was overwritten", len(b.Data))
		}
		pool.Put(&out[i].Buffer)
		out = slices.Delete(out, i, i+1)
	}
	random := rand.New(rand.NewPCG(1, 1))
	refusals := 0
	for step := range 5000 {
		size := 1 + random.IntN(1<<random.IntN(25))
		b, err := pool.Get(size)
		for ; errors.Is(err, buffer.ErrFull); b, err = pool.Get(size) {
			refusals++
			put(random.IntN(len(out))) // panics if an empty pool refuses
		}
		if err != nil || len(b.Data) != size || b.Key != 7 || registered != pool.Mapped() || registered > limit {
			t.Fatalf("Get(%d): %d bytes, key %d, %v; %d registered, %d mapped", size, len(b.Data), b.Key, err, registered, pool.Mapped())
		}
		b.Data[0], b.Data[size-1] = byte(step), byte(step)
		out = append(out, marked{b, byte(step)})
	}
	for len(out) > 0 {
		put(0)
	}
	if pool.Trim(); registered != 0 || pool.Mapped() != 0 || refusals == 0 {
		t.Errorf("%d bytes registered and %d mapped at the end, after %d refusals", registered, pool.Mapped(), refusals)
	}
}

func TestRegistrationFailureIsFinalOnlyWhenWaitingCannotHelp(t *testing.T) {
	errLimit := errors.New("locked-memory limit")
	locked := 0
	pool := buffer.NewPool(buffer.MaxSize, func(memory []byte) (uint32, func(), error) {
		if locked+len(memory) > 1<<20 {
			return 0, nil, errLimit
		}
		locked += len(memory)
		return 0, func() { locked -= len(memory) }, nil
	}, nil)
	defer pool.Trim()
	first, err := pool.Get(4096)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := pool.Get(1 << 20); !errors.Is(err, buffer.ErrFull) {
		t.Errorf("with a buffer out: %v, want ErrFull", err)
	}
	pool.Put(&first)
	second, err := pool.Get(1 << 20)
	if err != nil {
		t.Errorf("with room made: %v", err)
	}
	pool.Put(&second)
	if _, err := pool.Get(2 << 20); !errors.Is(err, errLimit) {
		t.Errorf("past the limit: %v, want the cause", err)
	}
}
