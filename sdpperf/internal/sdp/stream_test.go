package sdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"rdmastor/verbs"
)

// transfer writes size bytes in one call and reads them into one buffer.
func transfer(t *testing.T, from, to *Conn, size int) {
	t.Helper()
	want, got := noise(size), make([]byte, size)
	written := inBackground(from.Write, want)
	_, err := io.ReadFull(to, got)
	must(t, err)
	if w := <-written; w.n != size || w.err != nil || !bytes.Equal(got, want) {
		t.Fatalf("%d bytes: Write returned %d, %v; they arrived intact: %v", size, w.n, w.err, bytes.Equal(got, want))
	}
	holdsNoCallersMemory(t, from, to)
}

func holdsNoCallersMemory(t *testing.T, conns ...*Conn) {
	t.Helper()
	for _, c := range conns {
		if !locked(c, func() bool { return c.registered <= len(c.buffers) })() {
			t.Fatal("a caller's buffer is still registered")
		}
	}
}

func wantStats(t *testing.T, c *Conn, want Stats) {
	t.Helper()
	if got := c.Stats(); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func wantRest(t *testing.T, c *Conn, want []byte) {
	t.Helper()
	got, err := io.ReadAll(c)
	if err != nil || !bytes.Equal(got, want) {
		t.Fatalf("the stream ended after %d bytes with the error %v; want %d bytes as written", len(got), err, len(want))
	}
}

func awaitOffer(t *testing.T, c *Conn) {
	t.Helper()
	eventually(t, "a SrcAvail arrived", locked(c, func() bool { return c.offer.open }))
}

func TestSizesAreExactInEachMode(t *testing.T) {
	const window = (receiveCount - payloadCredits) * maxPayload
	sizes := []int{1, 8197, 16384, 49152}
	edges := []int{mergeLimit, maxPayload, minFetch, DefaultZcopyThreshold, postStep * maxPayload}
	if !testing.Short() {
		edges = append(edges, sendCount*maxPayload, window, maxTransfer)
	}
	for _, edge := range edges {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	for _, mode := range []struct {
		name      string
		threshold int
		zeroCopy  func(size int) bool
	}{
		{"bcopy", -1, func(int) bool { return false }},
		{"zcopy", 1, func(int) bool { return true }},
		{"default", 0, func(size int) bool { return size >= 65536 }},
	} {
		t.Run(mode.name, func(t *testing.T) {
			a, b := pair(t, zcopy)
			a.SetZcopyThreshold(mode.threshold)
			b.SetZcopyThreshold(mode.threshold)
			var want Stats
			for _, size := range sizes {
				transfer(t, b, a, size) // the acceptor speaks first
				transfer(t, a, b, size)
				if mode.zeroCopy(size) {
					want.ZcopySent += int64(size)
				} else {
					want.BcopySent += int64(size)
				}
				want.ZcopyReceived, want.BcopyReceived = want.ZcopySent, want.BcopySent
				wantStats(t, a, want)
				wantStats(t, b, want)
			}
		})
	}
}

func TestShortReadDeclinesTheRestOfAnOffer(t *testing.T) {
	a, b := pair(t, zcopy)
	want, got := noise(3*minFetch), make([]byte, 3*minFetch)
	written := inBackground(a.Write, want)
	for _, part := range [][]byte{got[:minFetch], got[minFetch : 2*minFetch-1], got[2*minFetch-1:]} {
		must(t, get(b, part))
	}
	must(t, (<-written).err)
	if !bytes.Equal(got, want) {
		t.Error("the bytes differ")
	}
	wantStats(t, a, Stats{ZcopySent: minFetch, BcopySent: 2 * minFetch, Declined: 1})
}

func TestInterruptedWriteCountsExactly(t *testing.T) {
	for name, c := range map[string]struct {
		interrupt func(*Conn) error
		want      error
	}{
		"deadline":   {func(c *Conn) error { return c.SetWriteDeadline(time.Now()) }, os.ErrDeadlineExceeded},
		"CloseWrite": {(*Conn).CloseWrite, syscall.EPIPE},
		"Close":      {(*Conn).Close, net.ErrClosed},
	} {
		for _, fetched := range []int{0, 49152} {
			t.Run(fmt.Sprint(name, "/", fetched), func(t *testing.T) {
				a, b := pair(t, zcopy)
				written := inBackground(a.Write, noise(128<<10))
				awaitOffer(t, b)
				must(t, get(b, make([]byte, fetched)))
				must(t, c.interrupt(a))
				w := <-written
				wantError(t, w.err, c.want)
				if w.n != fetched {
					t.Errorf("Write returned %d", w.n)
				}
				wantStats(t, a, Stats{ZcopySent: int64(fetched), Cancels: 1})
				holdsNoCallersMemory(t, a, b)
				if name == "deadline" {
					must(t, a.SetWriteDeadline(time.Time{}))
					transfer(t, a, b, 8197)
					must(t, a.CloseWrite())
				}
				wantRest(t, b, nil)
			})
		}
	}
}

// fill writes to a peer that does not read until the credits are spent.
func fill(t *testing.T, c *Conn) []byte {
	t.Helper()
	c.SetZcopyThreshold(-1)
	p := noise(2 * receiveCount * maxPayload)
	written := inBackground(c.Write, p)
	eventually(t, "the credits ran out", locked(c, func() bool { return c.ownCredits() < ownPayloadCredits }))
	must(t, c.SetWriteDeadline(time.Now()))
	w := <-written
	wantError(t, w.err, os.ErrDeadlineExceeded)
	return p[:w.n]
}

func TestFullEndsFallSilentAndCanStillClose(t *testing.T) {
	a, b := pair(t, bcopy)
	fromA, fromB := fill(t, a), fill(t, b)
	must(t, a.CloseWrite())
	must(t, b.CloseWrite())
	for _, c := range []*Conn{a, b} {
		eventually(t, "a DisConn passed the unread data", locked(c, func() bool { return c.disconnReceived }))
	}
	time.Sleep(50 * time.Millisecond)
	if locked(a, func() bool { return a.sends > receiveCount+8 })() {
		t.Error("the ends answer each other's credit updates without end")
	}
	wantRest(t, a, fromB)
	must(t, a.Close())
	wantRest(t, b, fromA)
	must(t, b.Close())
}

func TestWritesNeedNoReaderWhileTheyFit(t *testing.T) {
	t.Run("many short", func(t *testing.T) {
		a, b := pair(t, bcopy)
		want := noise(10 * receiveCount)
		for i := range want {
			must(t, put(a, want[i:i+1]))
		}
		must(t, a.Close())
		wantRest(t, b, want)
	})
	t.Run("one long", func(t *testing.T) {
		a, b := pair(t, Config{})
		want := noise(256 << 10)
		must(t, put(a, want))
		must(t, a.Close())
		wantRest(t, b, want)
		wantStats(t, a, Stats{BcopySent: 256 << 10, Declined: 1})
	})
	t.Run("crossing", func(t *testing.T) {
		a, b := pair(t, Config{})
		want := noise(256 << 10)
		written := inBackground(a.Write, want)
		awaitOffer(t, b)
		must(t, put(b, want))
		must(t, (<-written).err)
		for _, c := range []*Conn{a, b} {
			must(t, c.CloseWrite())
		}
		wantRest(t, a, want)
		wantRest(t, b, want)
	})
}

func TestHalfClose(t *testing.T) {
	a, b := pair(t, zcopy)
	must(t, a.CloseWrite())
	wantRest(t, b, nil)
	wantError(t, put(a, []byte{1}), syscall.EPIPE)
	transfer(t, b, a, 49152)
	must(t, b.Close())
	wantRest(t, a, nil)
	must(t, a.Close())
	wantError(t, a.Close(), net.ErrClosed)
}

func TestCloseAcknowledgesWhatCame(t *testing.T) {
	a, b := pair(t, bcopy)
	must(t, a.CloseWrite())
	wantRest(t, b, nil)
	transfer(t, b, a, 1)
	must(t, a.Close())
	must(t, b.Close())
}

func TestCloseReleasesThePeersWrite(t *testing.T) {
	a, b := pair(t, zcopy)
	written := inBackground(a.Write, noise(2*maxTransfer))
	awaitOffer(t, b)
	must(t, b.Close())
	wantError(t, (<-written).err, syscall.ECONNRESET)
	wantRest(t, a, nil)
}

func TestAbortIsNotTheEndOfTheStream(t *testing.T) {
	a, b := pair(t, bcopy)
	must(t, put(a, []byte("sent")))
	eventually(t, "the bytes arrived", locked(b, func() bool { return b.inbox.len > 0 }))
	a.Abort()
	got, err := io.ReadAll(b)
	wantError(t, err, syscall.ECONNRESET)
	if string(got) != "sent" || errors.Is(err, io.EOF) {
		t.Errorf("read %q, %v", got, err)
	}
	wantError(t, put(b, []byte{1}), syscall.ECONNRESET)
	wantError(t, get(a, []byte{1}), net.ErrClosed)
}

// A tally is a link that counts its regions, apart from the stream's own books.
type tally struct {
	verbs.Conn
	made, live int
}

func (l *tally) Register(p []byte, access verbs.Access) (verbs.Region, error) {
	l.made++
	l.live++
	return l.Conn.Register(p, access)
}

func (l *tally) Deregister(region verbs.Region) error {
	l.live--
	return l.Conn.Deregister(region)
}

func TestCallsDeregisterTheirBuffers(t *testing.T) {
	r := newRig(t, zcopy)
	var link tally
	a := r.dialThrough(t, func(l verbs.Conn) verbs.Conn {
		link.Conn = l
		return &link
	})
	b := r.next(t)
	transfer(t, a, b, 8197)
	transfer(t, b, a, 8197)
	written := inBackground(a.Write, noise(8197))
	awaitOffer(t, b)
	must(t, a.SetDeadline(time.Now()))
	wantError(t, (<-written).err, os.ErrDeadlineExceeded)
	if link.made != 3 || link.live != 0 {
		t.Errorf("three calls made %d regions and left %d", link.made, link.live)
	}
}

// lockedMemoryFull is a link that can register nothing more.
type lockedMemoryFull struct{ verbs.Conn }

func (lockedMemoryFull) Register([]byte, verbs.Access) (verbs.Region, error) {
	return verbs.Region{}, syscall.ENOMEM
}

func TestUnregistrableBuffersAreCopied(t *testing.T) {
	r := newRig(t, zcopy)
	a := r.dialThrough(t, func(link verbs.Conn) verbs.Conn { return lockedMemoryFull{link} })
	b := r.next(t)
	transfer(t, a, b, 49152)
	transfer(t, b, a, 16384)
	wantStats(t, b, Stats{BcopyReceived: 49152, BcopySent: 16384, Declined: 1})
}

func TestSequenceNumbersWrap(t *testing.T) {
	a, b := pair(t, zcopy)
	eventually(t, "the first message arrived", locked(b, func() bool { return b.receivedSeq == 1 }))
	for _, c := range []*Conn{a, b} {
		c.mu.Lock()
		for _, seq := range []*uint32{&c.sentSeq, &c.ackedSeq, &c.sendLimit, &c.receivedSeq, &c.receiveLimit} {
			*seq -= 40
		}
		c.mu.Unlock()
	}
	for _, threshold := range []int{1, -1} {
		a.SetZcopyThreshold(threshold)
		for range 20 {
			transfer(t, a, b, 49152)
			transfer(t, b, a, 1)
		}
	}
	must(t, a.Close())
	wantRest(t, b, nil)
}
