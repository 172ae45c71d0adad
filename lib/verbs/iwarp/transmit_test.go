package iwarp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"rdmastor/verbs"
)

// large is more than a pair of loopback sockets can hold.
const large = 48 << 20

func TestFramesOnTheWire(t *testing.T) {
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		e, peer := opened(t, crc)
		m := e.register([]byte("abcdefgh"), 0)
		e.post(
			verbs.Work{Op: verbs.OpSend, Data: m.buf[:1], LocalKey: m.LocalKey, RemoteKey: 5},
			verbs.Work{Op: verbs.OpWrite, Data: m.buf[:2], Inline: true, RemoteKey: 6, RemoteAddr: 1 << 40},
			verbs.Work{Op: verbs.OpRead, Data: m.buf[3:], LocalKey: m.LocalKey, RemoteKey: 7, RemoteAddr: 9},
			verbs.Work{Op: verbs.OpSendInvalidate, RemoteKey: 8})
		for _, want := range [][]byte{
			rawSend(1, []byte("a")),
			rawWrite(6, 1<<40, []byte("ab")),
			untagged("4141", 0, 1, 1, 0, unhex("%08x %016x 00000005 00000007 0000000000000009", m.LocalKey, m.Addr+3)),
			untagged("4144", 8, 0, 2, 0, nil),
		} {
			if !crc {
				clear(want[len(want)-4:])
			}
			peer.expect(want)
		}
	})
}

// takeTagged reads one tagged message, whose segments must be contiguous.
func (p rawPeer) takeTagged(op byte, addr uint64, longest int) (message []byte) {
	p.t.Helper()
	for last := false; !last; {
		b := p.frame()
		if b[3] != 0x40|op || binary.BigEndian.Uint64(b[8:]) != addr+uint64(len(message)) || len(b) > longest {
			p.t.Fatalf("after %d bytes came a frame of %d that starts %x", len(message), len(b), b[:16])
		}
		message, last = append(message, b[16:]...), b[2]&0x40 != 0
	}
	return message
}

func TestWorkBehindAHeldRead(t *testing.T) {
	e, peer := opened(t, true)
	first := e.postRead(1)
	e.postRead(1)
	e.postRead(1) // beyond the ORD of 2
	for _, text := range []string{"one", "two"} {
		data := []byte(text)
		e.post(verbs.Work{Op: verbs.OpSend, Inline: true, Header: data[:1], Data: data[1:]})
		clear(data)
	}
	peer.frame()
	peer.frame()
	e.pollInBackground()
	peer.send(rawRead(1, 0, 0, 0))
	peer.expect(tagged("c142", 0x77, 0x1000, nil)) // overtakes the held work
	peer.send(tagged("c142", first.LocalKey, first.Addr, []byte("x")))
	if third := peer.frame(); third[3] != 0x41 {
		t.Fatalf("got %x, want the third Read", third)
	}
	peer.expect(slices.Concat(rawSend(1, []byte("one")), rawSend(2, []byte("two"))))
}

func TestPeerThatIsNotReading(t *testing.T) {
	want := noise(large)
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		e, peer := accepted(t, crc)
		m := e.register(want, verbs.RemoteRead)
		e.postReceive(1)
		peer.send(rawRead(1, m.RemoteKey, m.Addr, large))
		e.pollUntil(func() bool { return e.heard })
		e.post(verbs.Work{Op: verbs.OpWrite, Data: m.buf, LocalKey: m.LocalKey})

		peer.send(rawSend(1, []byte("x")))
		e.expect(verbs.Completion{Op: verbs.OpReceive, Len: 1}) // and not the Write
		if backlog := e.sock.Backlog(); backlog > burst+maxSentFPDU {
			t.Errorf("%d bytes were copied to the backlog", backlog)
		}

		e.pollInBackground()
		if !bytes.Equal(peer.takeTagged(2, 0x1000, 64768), want) || !bytes.Equal(peer.takeTagged(0, 0, 64768), want) {
			t.Error("the peer received other bytes than the region's")
		}
	})
}

func TestCompletionWaitsForTheSocket(t *testing.T) {
	e, peer := opened(t, false)
	data := noise(large)
	e.post(verbs.Work{Op: verbs.OpWrite, Quiet: true, Inline: true, Data: data}, verbs.Work{ID: 1, Op: verbs.OpSend})
	clear(data)
	if n, err := e.Poll(make([]verbs.Completion, 1), time.Now()); n != 0 || err != nil {
		t.Fatalf("got %d completions and error %v before the peer read", n, err)
	}
	completed := make(chan verbs.Completion, 1)
	go func() {
		c, _ := e.poll()
		completed <- c
	}()
	if !bytes.Equal(peer.takeTagged(0, 0, 64768), noise(large)) {
		t.Error("the peer received other bytes than were posted")
	}
	if c := <-completed; c.ID != 1 {
		t.Errorf("got %+v", c)
	}
}

// The cuts fall before, within and after the ends of the first frames.
func TestHeaderAndDataAreOneMessage(t *testing.T) {
	want := noise(150_000)
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		e, peer := opened(t, crc)
		for _, cut := range []int{0, 1, 76, 64751, 64752, 64753, 140_000, len(want)} {
			message := bytes.Clone(want)
			e.post(verbs.Work{Op: verbs.OpWrite, Quiet: true, Inline: true, Header: message[:cut], Data: message[cut:]})
			clear(message)
			if !bytes.Equal(peer.takeTagged(0, 0, 64768), want) {
				t.Errorf("cut at %d: the peer received other bytes than were posted", cut)
			}
		}
	})
}

func TestDeregisterDuringAResponse(t *testing.T) {
	e, peer := accepted(t, false)
	m := e.register(make([]byte, large), verbs.RemoteRead)
	peer.send(rawRead(1, m.RemoteKey, m.Addr, large))
	e.pollUntil(func() bool { return e.heard })
	must(t, e.Deregister(m.Region))
	e.expectEnd("not valid")
}

func TestBadWorkEndsTheConnection(t *testing.T) {
	buf := make([]byte, 16)
	for text, work := range map[string]func(key uint32) verbs.Work{
		"not work for the send queue": func(uint32) verbs.Work { return verbs.Work{Op: verbs.OpReceive} },
		"cannot be inline":            func(uint32) verbs.Work { return verbs.Work{Op: verbs.OpRead, Inline: true} },
		"only inline work":            func(uint32) verbs.Work { return verbs.Work{Op: verbs.OpSend, Header: buf} },
		"is not registered":           func(key uint32) verbs.Work { return verbs.Work{Op: verbs.OpSend, Data: buf[4:8], LocalKey: key + 1} },
		"Send 0: the buffer is outsi": func(key uint32) verbs.Work { return verbs.Work{Op: verbs.OpSend, Data: buf[3:5], LocalKey: key} },
		"Read 0: the buffer is outsi": func(key uint32) verbs.Work { return verbs.Work{Op: verbs.OpRead, Data: buf[11:13], LocalKey: key} },
	} {
		e, peer := opened(t, false)
		wantError(t, e.Post([]verbs.Work{work(e.register(buf[4:12], 0).LocalKey)}), text)
		e.expectEnd(text)
		peer.expectTerminate("0000")
	}
}

func TestKeysAreNotReusedSoon(t *testing.T) {
	table, seen := newRegionTable(), map[uint32]bool{0: true}
	for range 60_000 {
		r, err := table.add(nil, 0)
		must(t, err)
		if seen[r.RemoteKey] {
			t.Fatalf("key %#x came up after %d others", r.RemoteKey, len(seen)-1)
		}
		seen[r.RemoteKey] = true
		must(t, table.remove(r.LocalKey))
	}
	for range maxRegions {
		_, err := table.add(nil, 0)
		must(t, err)
	}
	_, err := table.add(nil, 0)
	wantError(t, err, "only 65536 regions")
}
