package sdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"
)

// A whim makes one goroutine's random choices.
type whim struct{ *rand.Rand }

// size is spread evenly over the powers of two up to 512 KiB.
func (w whim) size() int { return 1 + w.IntN(1<<w.IntN(20)) }

// deadline is none, past, or close enough to fall inside a transfer.
func (w whim) deadline() time.Time {
	if w.IntN(2) == 0 {
		return time.Time{}
	}
	return time.Now().Add(time.Duration(w.IntN(400)-20) * time.Microsecond)
}

func (w whim) dawdle() {
	if w.IntN(20) == 0 {
		time.Sleep(time.Duration(w.IntN(3000)) * time.Microsecond)
	}
}

// write spoils its buffer after each call, so that a late fetch would show.
func (w whim) write(c *Conn, stream []byte) error {
	for len(stream) > 0 {
		p := bytes.Clone(stream[:min(len(stream), w.size())])
		c.SetZcopyThreshold([]int{-1, 0, 1, 1}[w.IntN(4)])
		if err := c.SetWriteDeadline(w.deadline()); err != nil {
			return err
		}
		n, err := c.Write(p)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) || err == nil && n != len(p) {
			return fmt.Errorf("wrote %d of %d bytes: %w", n, len(p), err)
		}
		clear(p)
		stream = stream[n:]
		w.dawdle()
	}
	return c.CloseWrite()
}

func (w whim) read(c *Conn, stream []byte) error {
	buffer := make([]byte, 512<<10)
	for {
		if err := c.SetReadDeadline(w.deadline()); err != nil {
			return err
		}
		p := buffer[:w.size()]
		if w.IntN(4) > 0 {
			p = buffer[:max(len(p), minFetch)] // or else few offers would be fetched
		}
		n, err := c.Read(p)
		var expected bool
		switch stream, expected = bytes.CutPrefix(stream, buffer[:n]); {
		case !expected:
			return fmt.Errorf("wrong bytes, %d from the end", len(stream))
		case errors.Is(err, io.EOF) && len(stream) == 0:
			return nil
		case err != nil && !errors.Is(err, os.ErrDeadlineExceeded):
			return fmt.Errorf("%d bytes from the end: %w", len(stream), err)
		}
		w.dawdle()
	}
}

// TestRandomTraffic mixes sizes, modes, deadlines and pauses in both directions
// at once. A deadlock ends in pair's watchdog.
func TestRandomTraffic(t *testing.T) {
	seeds, length := uint64(8), 4<<20
	if testing.Short() {
		seeds, length = 1, 1<<20
	}
	var total Stats
	for seed := range seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			a, b := pair(t, Config{offerLife: time.Duration(1+seed%2*99) * time.Millisecond})
			choices := func(i uint64) whim { return whim{rand.New(rand.NewPCG(seed, i))} }
			forth, back := noise(length), noise(length+1)
			results := make(chan error, 4)
			go func() { results <- choices(0).write(a, forth) }()
			go func() { results <- choices(1).read(b, forth) }()
			go func() { results <- choices(2).write(b, back) }()
			go func() { results <- choices(3).read(a, back) }()
			for range cap(results) {
				must(t, <-results)
			}
			holdsNoCallersMemory(t, a, b)
			must(t, errors.Join(a.Close(), b.Close()))
			sent, received := a.Stats(), b.Stats()
			if sent.ZcopySent != received.ZcopyReceived || sent.BcopySent != received.BcopyReceived {
				t.Errorf("one end counts %+v and the other %+v", sent, received)
			}
			total.ZcopySent += sent.ZcopySent
			total.BcopySent += sent.BcopySent
			total.Cancels += sent.Cancels
			total.Declined += sent.Declined
		})
	}
	t.Logf("in one direction: %+v", total)
	if !testing.Short() && min(total.ZcopySent, total.BcopySent, total.Cancels, total.Declined) == 0 {
		t.Error("a path was never taken")
	}
}

// TestRandomCrossingWriters has both ends write before either reads.
func TestRandomCrossingWriters(t *testing.T) {
	a, b := pair(t, Config{ZcopyThreshold: 1, offerLife: 10 * time.Millisecond})
	exchange := func(c *Conn) error {
		w := whim{rand.New(rand.NewPCG(1, 1))}
		for range 40 {
			// Two rounds fit the peer's buffers, should it be one behind.
			want := noise(min(w.size(), 256<<10))
			got := make([]byte, len(want))
			if err := put(c, want); err != nil {
				return err
			}
			if err := get(c, got); err != nil || !bytes.Equal(got, want) {
				return errors.Join(fmt.Errorf("%d bytes did not arrive as written", len(want)), err)
			}
		}
		return nil
	}
	other := make(chan error, 1)
	go func() { other <- exchange(b) }()
	must(t, errors.Join(exchange(a), <-other))
}

// TestWritesDoNotInterleave has many goroutines write at once.
func TestWritesDoNotInterleave(t *testing.T) {
	const writers, size = 20, 3*maxPayload + 1
	for _, cfg := range []Config{bcopy, zcopy} {
		a, b := pair(t, cfg)
		var written []<-chan outcome
		for i := range writers {
			written = append(written, inBackground(a.Write, bytes.Repeat([]byte{byte(i)}, size)))
		}
		got, seen := make([]byte, size), map[byte]bool{}
		for range written {
			must(t, get(b, got))
			if bytes.Count(got, got[:1]) != size || seen[got[0]] {
				t.Fatalf("the write of %ds is broken up or repeated", got[0])
			}
			seen[got[0]] = true
		}
		for _, w := range written {
			must(t, (<-w).err)
		}
	}
}
