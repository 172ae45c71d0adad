package batchio_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"rdmastor/internal/batchio"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pair(t *testing.T) (*batchio.Conn, net.Conn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	peer, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	must(t, peer.SetDeadline(time.Now().Add(time.Minute)))
	tcp, err := listener.AcceptTCP()
	must(t, err)
	must(t, listener.Close())
	c, err := batchio.New(tcp)
	must(t, err)
	t.Cleanup(func() { _, _ = c.Close(), peer.Close() })
	return c, peer
}

func noise(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

func TestOutputSurvivesAPeerThatIsNotReading(t *testing.T) {
	c, peer := pair(t)
	want := noise(24 << 20)
	random := rand.New(rand.NewPCG(1, 2))
	scratch := bytes.Clone(want)
	for rest := scratch; len(rest) > 0; {
		n := min(len(rest), random.IntN(1<<random.IntN(20)))
		switch random.IntN(8) {
		case 0:
			c.EndRecord()
		case 1:
			must(t, c.Flush())
		case 2, 3, 4:
			copy(c.Reserve(n), rest)
			rest = rest[n:]
		default:
			c.Borrow(rest[:n])
			rest = rest[n:]
		}
	}
	must(t, c.Flush())
	clear(scratch) // borrowed bytes are the caller's again
	if c.Backlog() == 0 {
		t.Fatal("the socket took everything, so the backlog is untested")
	}

	_, err := peer.Write([]byte("x"))
	must(t, err)
	for len(c.Buffered()) == 0 {
		_, err := c.Fill(nil, time.Time{})
		must(t, err)
	}

	got := make([]byte, len(want))
	_, err = io.ReadFull(peer, got)
	must(t, err)
	if !bytes.Equal(got, want) {
		t.Error("the peer received other bytes than were written")
	}
	for c.Backlog() > 0 { // a shrinking backlog wakes the reader
		_, err := c.Fill(nil, time.Time{})
		must(t, err)
	}
	if c.Sent() != uint64(len(want)) || c.Queued() != c.Sent() {
		t.Errorf("queued %d and sent %d of %d bytes", c.Queued(), c.Sent(), len(want))
	}
}

func TestInputArrivesInOrderDirectOrBuffered(t *testing.T) {
	c, peer := pair(t)
	want := noise(8 << 20)
	go func() { _, _ = peer.Write(want); _ = peer.Close() }()
	random := rand.New(rand.NewPCG(3, 4))
	var got []byte
	for {
		var direct []byte
		take := len(c.Buffered())
		if random.IntN(2) == 0 {
			direct = make([]byte, random.IntN(100_000))
		} else {
			take -= min(take, random.IntN(5000))
		}
		got = append(got, c.Buffered()[:take]...)
		c.Discard(take)
		n, err := c.Fill(direct, time.Time{})
		if errors.Is(err, io.EOF) {
			break
		}
		must(t, err)
		got = append(got, direct[:n]...)
	}
	if got = append(got, c.Buffered()...); !bytes.Equal(got, want) {
		t.Errorf("read %d bytes that differ from the %d sent", len(got), len(want))
	}
}

func TestNoWakeIsLost(t *testing.T) {
	c, _ := pair(t)
	left := make(chan int, 1)
	next := make(chan struct{})
	go func() {
		for range next {
			left <- 1
			c.Wake()
		}
	}()
	defer close(next)
	deadline := time.Now().Add(time.Minute)
	for range 20_000 {
		next <- struct{}{}
		for len(left) == 0 {
			_, err := c.Fill(nil, deadline)
			must(t, err)
		}
		<-left
	}
	if time.Now().After(deadline) {
		t.Error("a Fill slept through its Wake")
	}
}

func TestCloseEndsFillAndFlush(t *testing.T) {
	c, _ := pair(t)
	c.Borrow(make([]byte, 32<<20))
	must(t, c.Flush())
	go func() { _ = c.Close() }()
	var err error
	for err == nil {
		_, err = c.Fill(nil, time.Time{})
	}
	if !errors.Is(err, net.ErrClosed) || !errors.Is(c.Flush(), net.ErrClosed) {
		t.Errorf("Fill gave %v and Flush %v, want net.ErrClosed", err, c.Flush())
	}
}

func TestUnconsumedInputIsBounded(t *testing.T) {
	c, peer := pair(t)
	go func() { _, _ = peer.Write(make([]byte, 2*batchio.MaxBuffered)) }()
	for {
		if _, err := c.Fill(nil, time.Time{}); err != nil {
			break
		}
	}
	if len(c.Buffered()) != batchio.MaxBuffered {
		t.Errorf("gave up at %d bytes, want %d", len(c.Buffered()), batchio.MaxBuffered)
	}
}
