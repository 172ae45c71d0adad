package iwarp

import (
	"bytes"
	"errors"
	"io"
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"rdmastor/verbs"
)

// Linux's siw sent these two frames, but for the keys, the addresses and the
// Write's text.
func TestFramesAsLinuxSendsThem(t *testing.T) {
	e, peer := accepted(t, false)
	m := e.register(make([]byte, 4096), verbs.RemoteRead|verbs.RemoteWrite)
	text := noise(36)
	peer.send(unhex("0032 c140 %08x %016x %x 00000000", m.RemoteKey, m.Addr, text),
		unhex("002e 4141 00000000 00000001 00000001 00000000 83e85300 00007f7b371f3000 00001000 %08x %016x 00000000", m.RemoteKey, m.Addr))
	e.pollInBackground()
	peer.expect(unhex("100e c142 83e85300 00007f7b371f3000 %x %x 00000000", text, make([]byte, 4096-36)))
}

func TestEverySplitOfTheStream(t *testing.T) {
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		for split, size := 1, 2; split < size; split++ {
			t.Run("", func(t *testing.T) { size = receiveInPieces(t, crc, split, math.MaxInt) })
		}
		receiveInPieces(t, crc, 1, 1)
	})
}

// receiveInPieces sends every kind of message, as first bytes and then step at
// a time, and returns the stream's length. Each piece is read before the next.
func receiveInPieces(t *testing.T, crc bool, first, step int) int {
	e, peer := opened(t, crc)
	target := e.register(make([]byte, 9), verbs.RemoteRead|verbs.RemoteWrite|verbs.RemoteInvalidate)
	other := e.register(nil, verbs.RemoteInvalidate)
	in, sink := e.postReceive(16), e.postRead(6)
	e.postReceive(0)
	e.postReceive(1)
	peer.frame()
	stream := slices.Concat(
		tagged("8140", target.RemoteKey, target.Addr+1, []byte("writ")),
		tagged("c140", target.RemoteKey, target.Addr+5, []byte("ten")),
		untagged("0145", 0, 0, 1, 0, []byte("soli")),
		untagged("4145", 0, 0, 1, 4, []byte("cited")),
		rawRead(1, target.RemoteKey, target.Addr+1, 7),
		tagged("8142", sink.LocalKey, sink.Addr, []byte("an")),
		tagged("c142", sink.LocalKey, sink.Addr+2, []byte("swer")),
		untagged("4144", target.RemoteKey, 0, 2, 0, nil),
		untagged("4146", other.RemoteKey, 0, 3, 0, []byte("x")))
	for rest, n := stream, first; len(rest) > 0; rest, n = rest[n:], min(step, len(rest)-n) {
		peer.send(rest[:n])
		e.unreadPolls = maxUnreadPolls
		_, err := e.Poll(nil, time.Now().Add(patience))
		must(t, err)
	}
	e.pollUntil(func() bool { return e.received == 3 })

	got := make([]verbs.Completion, 5)
	n, err := e.Poll(got, time.Now())
	must(t, err)
	slices.SortStableFunc(got[:n], func(a, b verbs.Completion) int { return int(a.Op) - int(b.Op) })
	want := []verbs.Completion{
		{Op: verbs.OpRead},
		{Op: verbs.OpReceive, Len: 9},
		{Op: verbs.OpReceive, Invalidated: true, InvalidatedKey: target.RemoteKey},
		{Op: verbs.OpReceive, Len: 1, Invalidated: true, InvalidatedKey: other.RemoteKey},
	}
	if !reflect.DeepEqual(got[:n], want) {
		t.Errorf("got completions %+v", got[:n])
	}
	if placed := string(slices.Concat(target.buf, in.buf[:10], sink.buf)); placed != "\x00written\x00solicited\x00answer" {
		t.Errorf("memory holds %q", placed)
	}
	if response := peer.frame(); !bytes.Equal(response, tagged("c142", 0x77, 0x1000, []byte("written"))[:23]) {
		t.Errorf("got Read Response %x", response)
	}
	return len(stream)
}

func TestLentSendsStayWhole(t *testing.T) {
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		e, peer := accepted(t, crc)
		e.lends = true
		var in []memory
		for range 4 {
			in = append(in, e.postReceive(8))
		}
		take := func(i int, want string, lent bool) {
			t.Helper()
			c, err := e.poll()
			must(t, err)
			got := c.Lent
			if got == nil {
				got = in[i].buf[:c.Len]
			}
			if string(got) != want || c.Len != len(want) || (c.Lent != nil) != lent {
				t.Errorf("got %q by %+v, want %q", got, c, want)
			}
		}
		peer.send(slices.Concat(rawSend(1, []byte("first")), rawSend(2, []byte("second"))))
		take(0, "first", true)

		// More input takes the second's place in the socket's buffer before it is handed out.
		peer.send(slices.Concat(untagged("0143", 0, 0, 3, 0, []byte("thi")), untagged("4143", 0, 0, 3, 3, []byte("rd"))))
		e.pollUntil(func() bool { return e.received == 2 })
		take(1, "second", false)
		take(2, "third", false)

		peer.send(rawSend(4, []byte("too long!")))
		e.expectEnd("too long")
	})
}

func TestLongestFrame(t *testing.T) {
	withAndWithoutCRC(t, func(t *testing.T, crc bool) {
		e, peer := accepted(t, crc)
		want := noise(0xffff - 18)
		in := e.postReceive(len(want))
		go func() { _, _ = peer.Write(rawSend(1, want)) }()
		e.expect(verbs.Completion{Op: verbs.OpReceive, Len: len(want)})
		if !bytes.Equal(in.buf, want) {
			t.Error("the buffer differs from the Send")
		}
	})
}

// A scene is a connection with eight bytes of each kind of memory.
type scene struct {
	end
	readable, writable, revocable, in, sink, stale, foreign memory
}

func newScene(t *testing.T, crc bool) (scene, rawPeer) {
	const all = verbs.RemoteRead | verbs.RemoteWrite | verbs.RemoteInvalidate
	e, peer := opened(t, crc)
	other, _ := accepted(t, crc)
	s := scene{end: e, foreign: other.register(make([]byte, 8), all), stale: e.register(make([]byte, 8), all)}
	must(t, e.Deregister(s.stale.Region))
	s.writable = e.register(make([]byte, 8), verbs.RemoteWrite) // in the same slot as stale and foreign
	s.readable = e.register(make([]byte, 8), verbs.RemoteRead)
	s.revocable = e.register(make([]byte, 8), all)
	s.in, s.sink = e.postReceive(8), e.postRead(8)
	return s, peer
}

func TestViolations(t *testing.T) {
	x := func(n int) []byte { return bytes.Repeat([]byte{'x'}, n) }
	for name, test := range map[string]struct {
		terminate, text string
		frames          func(s scene) []byte
	}{
		"empty frame":          {"1000 00", "shorter than any header", func(scene) []byte { return fpdu(nil) }},
		"short header":         {"1000 00", "shorter than its header", func(scene) []byte { return fpdu(rawSend(1, nil)[2:19]) }},
		"tagged DDP version":   {"1104", "DDP version 2", func(scene) []byte { return tagged("c240", 0, 0, nil) }},
		"untagged DDP version": {"1206", "DDP version 0", func(scene) []byte { return untagged("4043", 0, 0, 1, 0, nil) }},
		"RDMAP version":        {"0205", "RDMAP version 2", func(scene) []byte { return untagged("4183", 0, 0, 1, 0, nil) }},
		"opcode":               {"0206", "opcode 10", func(scene) []byte { return untagged("414a", 0, 0, 1, 0, nil) }},
		"tagged Send":          {"0206", "tagged flag", func(scene) []byte { return tagged("c143", 0, 0, x(4)) }},
		"untagged Write":       {"0206", "tagged flag", func(scene) []byte { return untagged("4140", 0, 0, 1, 0, nil) }},
		"queue":                {"1201", "queue 3", func(scene) []byte { return untagged("4143", 0, 3, 1, 0, nil) }},

		"Send out of sequence": {"1203 c000 0013 4143", "number 0, not 1", func(scene) []byte { return rawSend(0, x(1)) }},
		"Send with a hole":     {"1204", "offset 4", func(scene) []byte { return untagged("4143", 0, 0, 1, 4, x(1)) }},
		"Send too long":        {"1205", "too long", func(scene) []byte { return rawSend(1, x(9)) }},
		"Send too long later": {"1205", "too long", func(scene) []byte {
			return append(untagged("0143", 0, 0, 1, 0, make([]byte, 4)), untagged("4143", 0, 0, 1, 4, x(5))...)
		}},
		"invalidate foreign":   {"0209", "not valid", func(s scene) []byte { return untagged("4144", s.foreign.RemoteKey, 0, 1, 0, nil) }},
		"invalidate protected": {"0109", "without the right", func(s scene) []byte { return untagged("4144", s.writable.RemoteKey, 0, 1, 0, nil) }},

		"Write foreign":    {"1100", "not valid on this connection", func(s scene) []byte { return rawWrite(s.foreign.RemoteKey, s.writable.Addr, x(1)) }},
		"Write stale":      {"1100", "not valid", func(s scene) []byte { return rawWrite(s.stale.RemoteKey, s.writable.Addr, x(1)) }},
		"Write read-only":  {"0102", "access rights", func(s scene) []byte { return rawWrite(s.readable.RemoteKey, s.readable.Addr, x(1)) }},
		"Write to a sink":  {"0102", "access rights", func(s scene) []byte { return rawWrite(s.sink.LocalKey, s.sink.Addr, x(1)) }},
		"Write before":     {"1101", "bounds", func(s scene) []byte { return rawWrite(s.writable.RemoteKey, s.writable.Addr-1, x(2)) }},
		"Write beyond":     {"1101", "bounds", func(s scene) []byte { return rawWrite(s.writable.RemoteKey, s.writable.Addr+1, x(8)) }},
		"Write wraps":      {"1103", "wraps", func(s scene) []byte { return rawWrite(s.writable.RemoteKey, math.MaxUint64, x(2)) }},
		"Read foreign":     {"0100 e000 002e 4141", "not valid", func(s scene) []byte { return rawRead(1, s.foreign.RemoteKey, s.foreign.Addr, 1) }},
		"Read write-only":  {"0102", "access rights", func(s scene) []byte { return rawRead(1, s.writable.RemoteKey, s.writable.Addr, 1) }},
		"Read beyond":      {"0101", "bounds", func(s scene) []byte { return rawRead(1, s.readable.RemoteKey, s.readable.Addr, math.MaxInt32) }},
		"Read wraps":       {"0104", "wraps", func(s scene) []byte { return rawRead(1, s.readable.RemoteKey, math.MaxUint64, 2) }},
		"Read out of turn": {"1203", "number 2, not 1", func(scene) []byte { return rawRead(2, 0, 0, 0) }},
		"Read truncated":   {"0207", "28 bytes", func(scene) []byte { return untagged("4141", 0, 1, 1, 0, x(27)) }},
		"Reads beyond IRD": {"0207", "agreed 2", func(scene) []byte {
			return slices.Concat(rawRead(1, 0, 0, 0), rawRead(2, 0, 0, 0), rawRead(3, 0, 0, 0))
		}},

		"response short":     {"1101", "1 bytes short", func(s scene) []byte { return tagged("c142", s.sink.LocalKey, s.sink.Addr, x(7)) }},
		"response empty":     {"1101", "8 bytes short", func(s scene) []byte { return tagged("c142", s.sink.LocalKey, s.sink.Addr, nil) }},
		"response long":      {"1101", "1 bytes too long", func(s scene) []byte { return tagged("c142", s.sink.LocalKey, s.sink.Addr, x(9)) }},
		"response elsewhere": {"1100", "names key", func(s scene) []byte { return tagged("c142", s.writable.RemoteKey, s.writable.Addr, x(8)) }},
		"response repeats": {"1101", "is at address", func(s scene) []byte {
			return append(tagged("8142", s.sink.LocalKey, s.sink.Addr, make([]byte, 4)), tagged("c142", s.sink.LocalKey, s.sink.Addr, x(4))...)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			withAndWithoutCRC(t, func(t *testing.T, crc bool) {
				s, peer := newScene(t, crc)
				peer.send(test.frames(s))
				s.expectEnd(test.text)
				peer.expectTerminate(test.terminate)
				peer.expectHangUp()
				for _, m := range []memory{s.readable, s.writable, s.revocable, s.in, s.sink, s.stale, s.foreign} {
					if bytes.IndexByte(m.buf, 'x') >= 0 {
						t.Errorf("the refused payload reached key %#x", m.LocalKey)
					}
				}
			})
		})
	}
}

func TestWhatCameBeforeAViolationIsDelivered(t *testing.T) {
	s, peer := newScene(t, false)
	peer.send(untagged("4144", s.revocable.RemoteKey, 0, 1, 0, nil), rawWrite(s.revocable.RemoteKey, s.revocable.Addr, []byte("x")))
	s.expect(verbs.Completion{Op: verbs.OpReceive, Invalidated: true, InvalidatedKey: s.revocable.RemoteKey})
	s.expectEnd("not valid")
}

func TestUnexpectedMessages(t *testing.T) {
	e, peer := accepted(t, false)
	peer.send(rawSend(1, nil))
	e.expectEnd("no receive buffer")
	peer.expectTerminate("1202")

	e, peer = accepted(t, false)
	m := e.register(make([]byte, 1), verbs.RemoteWrite)
	peer.send(tagged("c142", m.RemoteKey, m.Addr, []byte("x")))
	e.expectEnd("no Read outstanding")
	peer.expectTerminate("0206")
}

func TestBadCRCPlacesNothing(t *testing.T) {
	s, peer := newScene(t, true)
	frame := rawWrite(s.writable.RemoteKey, s.writable.Addr, []byte("payload"))
	frame[17] ^= 1
	peer.send(frame)
	s.expectEnd("CRC")
	peer.expectTerminate("2002")
	if !bytes.Equal(s.writable.buf, make([]byte, 8)) {
		t.Errorf("memory holds %q", s.writable.buf)
	}
}

func TestTerminateIsExplained(t *testing.T) {
	for payload, text := range map[string]string{
		"1205 0000": "too long for the receive buffer (Terminate 12 05 00 00)",
		"2102 0300": "if it is Linux siw, no receive buffer was posted",
		"1002 0000": "if it is Linux siw, the remote region's access rights",
		"0207 0000": "too many RDMA Reads at once; or, if it is Linux siw, no ready-to-receive",
		"7777 0000": "no known cause (Terminate 77 77 00 00)",
		"":          "no known cause",
	} {
		e, peer := accepted(t, false)
		peer.send(untagged("4147", 0, 2, 1, 0, unhex("%s", payload)))
		e.expectEnd(text)
		peer.expectHangUp() // a Terminate is never answered
	}
}

func TestTerminateOutlivesAFailedWrite(t *testing.T) {
	e, peer := opened(t, false)
	peer.send(untagged("4147", 0, 2, 1, 0, unhex("1205 0000")))
	must(t, peer.Close())
	for deadline := time.Now().Add(patience); e.Post([]verbs.Work{{Op: verbs.OpSend, Quiet: true}}) == nil; {
		if time.Now().After(deadline) {
			t.Fatal("Post never noticed the reset")
		}
	}
	e.expectEnd("too long for the receive buffer")
}

func TestHangUpInAFrameCompletesNothing(t *testing.T) {
	s, peer := newScene(t, false)
	peer.send(tagged("c142", s.sink.LocalKey, s.sink.Addr, noise(8))[:23])
	must(t, peer.CloseWrite())
	_, err := s.poll()
	wantError(t, err, "middle of a frame")
	if !errors.Is(err, io.EOF) {
		t.Error("the cause is not io.EOF")
	}
}

func TestDeregisterDuringPlacement(t *testing.T) {
	e, peer := accepted(t, false)
	m := e.register(make([]byte, 60_000), verbs.RemoteWrite)
	frame := rawWrite(m.RemoteKey, m.Addr, noise(len(m.buf)))
	peer.send(frame[:1000])
	e.pollUntil(func() bool { return e.inSegment })
	ended := e.pollInBackground() // now reads straight into the region
	must(t, e.Deregister(m.Region))
	clear(m.buf)
	_, _ = peer.Write(frame[1000:]) // may find the socket closed
	wantError(t, <-ended, "deregistered during")
	peer.expectTerminate("1100")
	if !bytes.Equal(m.buf, make([]byte, len(m.buf))) {
		t.Error("the peer reached the region after Deregister")
	}
}
