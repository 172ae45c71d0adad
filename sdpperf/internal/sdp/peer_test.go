package sdp

import (
	"context"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// A scripted peer sends what a test tells it to, by software iWARP. It never
// polls unless told, so it answers no RDMA Read.
type scripted struct {
	t    testing.TB
	link verbs.Conn
	seq  uint32
}

var goodHello = wire.Hello{Bufs: 16, Version: wire.Version, IPVersion: 4, MaxAdverts: 1, WantedSize: 4096, ReceiveSize: 4096}

func encodeHello(hello wire.Hello) []byte {
	data := make([]byte, wire.HelloLength)
	hello.Encode(data)
	return data
}

func dialScripted(t testing.TB, r *rig, privateData []byte) (*scripted, error) {
	t.Helper()
	if r.provider.Name() != "iwarp" {
		t.Skip("the scripted peer needs inline Sends")
	}
	link, err := r.provider.Dial(t.Context(), verbs.Addr{IP: r.addr}, verbs.Config{
		PrivateData: privateData, InboundReads: 1, AcceptorFirst: true,
	})
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = link.Close() })
	return &scripted{t: t, link: link}, nil
}

func scriptedPair(t testing.TB, cfg Config) (*scripted, *Conn) {
	t.Helper()
	r := newRig(t, cfg)
	peer, err := dialScripted(t, r, encodeHello(goodHello))
	must(t, err)
	return peer, r.next(t)
}

// raw ignores failure, since the other end may already have dropped the peer.
func (s *scripted) raw(message []byte) {
	_ = s.link.Post([]verbs.Work{{Op: verbs.OpSend, Quiet: true, Inline: true, Data: message}})
}

// message is the next in sequence. It grants nothing and acknowledges nothing.
func (s *scripted) message(id wire.ID, bodyLength int, change func(*wire.Header)) []byte {
	s.seq++
	message := make([]byte, wire.HeaderLength+bodyLength)
	h := wire.Header{ID: id, Bufs: goodHello.Bufs, Length: uint32(len(message)), MSeq: s.seq}
	if change != nil {
		change(&h)
	}
	h.Encode(message)
	return message
}

func (s *scripted) send(id wire.ID, bodyLength int) { s.raw(s.message(id, bodyLength, nil)) }

func (s *scripted) srcAvail(offer wire.SrcAvail, inline string) {
	message := s.message(wire.IDSrcAvail, wire.SrcAvailLength-wire.HeaderLength+len(inline), nil)
	offer.Encode(message)
	copy(message[wire.SrcAvailLength:], inline)
	s.raw(message)
}

func (s *scripted) rdmaRdCompl(length uint32) {
	message := s.message(wire.IDRdmaRdCompl, wire.RdmaRdComplLength-wire.HeaderLength, nil)
	(&wire.RdmaRdCompl{Length: length}).Encode(message)
	s.raw(message)
}

func TestBadHelloIsRefusedWithTheCause(t *testing.T) {
	changed := func(change func(*wire.Hello)) []byte {
		hello := goodHello
		change(&hello)
		return encodeHello(hello)
	}
	drops := make(chan error, 1)
	r := newRig(t, Config{OnDrop: func(_ string, cause error) { drops <- cause }})
	for cause, hello := range map[string][]byte{
		"does not speak SDP":                    []byte("\x80\x00\x00\x00"),
		"asks for buffers of 4294967295 bytes":  changed(func(h *wire.Hello) { h.WantedSize = 1<<32 - 1 }),
		"asks for buffers of 1048577 bytes":     changed(func(h *wire.Hello) { h.WantedSize = 1<<20 + 1 }),
		"has buffers of 1048577 bytes, outside": changed(func(h *wire.Hello) { h.ReceiveSize = 1<<20 + 1 }),
		"has buffers of 16 bytes, outside":      changed(func(h *wire.Hello) { h.ReceiveSize = 16 }),
		"has 2 receive buffers":                 changed(func(h *wire.Hello) { h.Bufs = 2 }),
		"version 1, not 2":                      changed(func(h *wire.Hello) { h.Version = 0x11 }),
		"MaxAdverts is 0":                       changed(func(h *wire.Hello) { h.MaxAdverts = 0 }),
	} {
		_, err := dialScripted(t, r, hello)
		mentions(t, explainRejection(err), cause)
		mentions(t, <-drops, cause)
	}
	if n := RegisteredBytes(); n != 0 {
		t.Errorf("refused peers hold %d bytes", n)
	}
}

func TestDialChecksTheAnswer(t *testing.T) {
	absurd := make([]byte, wire.HelloAckLength)
	(&wire.HelloAck{Bufs: 16, Version: wire.Version, MaxAdverts: 1, ReceiveSize: 1 << 31}).Encode(absurd)
	provider, addr := testProvider(t)
	source, err := provider.Listen(addr)
	must(t, err)
	defer source.Close()
	for cause, answer := range map[string][]byte{"does not speak SDP": {0x80}, "has buffers of 2147483648 bytes": absurd} {
		dialled := make(chan error, 1)
		go func() {
			_, err := Dial(t.Context(), provider.Dial, source.Addr().IP, Config{})
			dialled <- err
		}()
		request, err := source.Next()
		must(t, err)
		link, err := request.Accept(t.Context(), verbs.Config{PrivateData: answer})
		must(t, err)
		mentions(t, <-dialled, cause)
		must(t, link.Close())
	}
}

func TestDialGivesUpOnASilentPeer(t *testing.T) {
	silent, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer silent.Close()
	_, err = Dial(t.Context(), iwarp.Provider{}.Dial, silent.Addr().(*net.TCPAddr).AddrPort(), Config{PeerTimeout: 20 * time.Millisecond})
	wantError(t, err, context.DeadlineExceeded)
}

func TestRuleBreakerIsDroppedWithTheCause(t *testing.T) {
	header := func(change func(*wire.Header)) func(*scripted) {
		return func(s *scripted) { s.raw(s.message(wire.IDData, 1, change)) }
	}
	// after spends all the credits that payload may.
	after := func(then func(*scripted)) func(*scripted) {
		return func(s *scripted) {
			for range receiveCount - 2 {
				s.send(wire.IDData, maxPayload)
			}
			then(s)
		}
	}
	for cause, script := range map[string]func(*scripted){
		"its Data needs 3 credits and it had 2":     after(func(s *scripted) { s.send(wire.IDData, 1) }),
		"its SrcAvail needs 3 credits and it had 2": after(func(s *scripted) { s.srcAvail(wire.SrcAvail{Length: 1}, "") }),
		"it took back 15 credits":                   header(func(h *wire.Header) { h.Bufs = 1 }),
		"sequence number 7, not 1":                  header(func(h *wire.Header) { h.MSeq = 7 }),
		"acknowledged message 9":                    header(func(h *wire.Header) { h.MSeqAck = 9 }),
		"has 17 bytes but claims 4000":              header(func(h *wire.Header) { h.Length = 4000 }),
		"has 3 bytes, need 16":                      func(s *scripted) { s.raw([]byte{1, 2, 3}) },
		"too long for the receive buffer":           func(s *scripted) { s.send(wire.IDData, maxPayload+1) },
		"SinkAvail, which is not supported":         func(s *scripted) { s.send(0xfd, 20) },
		"SendSm with no SrcAvail open":              func(s *scripted) { s.send(wire.IDSendSm, 0) },
		"RdmaRdCompl with no SrcAvail open":         func(s *scripted) { s.rdmaRdCompl(1) },
		"SrcAvail has 20 bytes, need 32":            func(s *scripted) { s.send(wire.IDSrcAvail, 4) },
		"leaves nothing to fetch":                   func(s *scripted) { s.srcAvail(wire.SrcAvail{Length: 1}, "ab") },
		"the peer aborted":                          func(s *scripted) { s.send(wire.IDAbortConn, 0) },
		"Data while its SrcAvail was open": func(s *scripted) {
			s.srcAvail(wire.SrcAvail{Length: 1<<32 - 1}, "")
			s.send(wire.IDData, 1)
		},
		"Data after its DisConn": func(s *scripted) {
			s.send(wire.IDDisConn, 0)
			s.send(wire.IDData, 1)
		},
	} {
		t.Run(strings.ReplaceAll(cause, ",", ""), func(t *testing.T) {
			peer, c := scriptedPair(t, zcopy)
			script(peer)
			eventually(t, "the peer was dropped", locked(c, func() bool { return c.err != nil }))
			mentions(t, put(c, []byte{1}), cause)
			if n := RegisteredBytes(); n != 0 {
				t.Errorf("%d bytes are still registered", n)
			}
		})
	}
}

// The stream grants credits before a peer gets this low, unless it has none itself.
func TestLastCredits(t *testing.T) {
	bare := wire.Header{ID: wire.IDData, Length: wire.HeaderLength, MSeq: 1}
	last := credits{receiveLimit: 1, posted: 3}
	mentions(t, last.admit(bare), "spent its last credit and granted none")
	bare.ID, bare.Bufs = wire.IDDisConn, 1
	mentions(t, last.admit(bare), "DisConn needs 2 credits and it had 1")
	bare.ID = wire.IDData
	must(t, last.admit(bare))
	bare.MSeq, bare.Bufs = 2, 2
	mentions(t, last.admit(bare), "needs 1 credits and it had 0")
}

func TestFetchesAreAddedUpAndChecked(t *testing.T) {
	peer, c := scriptedPair(t, zcopy)
	for _, last := range []uint32{60, 61} {
		written := inBackground(c.Write, noise(100))
		eventually(t, "a SrcAvail was sent", locked(c, func() bool { return c.advert.open }))
		peer.rdmaRdCompl(40)
		peer.rdmaRdCompl(last)
		if w := <-written; last == 61 {
			mentions(t, w.err, "fetched 61 bytes of the 60 on offer")
		} else if w.n != 100 || w.err != nil {
			t.Fatalf("Write returned %d, %v", w.n, w.err)
		}
	}
}

func TestInlineBytesComeFirst(t *testing.T) {
	peer, c := scriptedPair(t, zcopy)
	region, err := peer.link.Register([]byte("inline and fetched"), verbs.RemoteRead)
	must(t, err)
	peer.srcAvail(wire.SrcAvail{Length: 18, Key: region.RemoteKey, Addr: region.Addr}, "inline")
	go func() {
		for err := error(nil); err == nil; {
			_, err = peer.link.Poll(make([]verbs.Completion, 1), time.Time{})
		}
	}()
	got := make([]byte, 18)
	if _, err := io.ReadFull(c, got); string(got) != "inline and fetched" {
		t.Errorf("read %q, %v", got, err)
	}
	wantStats(t, c, Stats{BcopyReceived: 6, ZcopyReceived: 12})
}

func TestNoWaitForASilentPeerIsEndless(t *testing.T) {
	for cause, call := range map[string]func(*scripted, *Conn) error{
		"answer a SrcAvailCancel": func(_ *scripted, c *Conn) error {
			written := inBackground(c.Write, noise(100))
			eventually(t, "a SrcAvail was sent", locked(c, func() bool { return c.advert.open }))
			must(t, c.SetDeadline(time.Now()))
			return (<-written).err
		},
		"finish an RDMA Read": func(s *scripted, c *Conn) error {
			s.srcAvail(wire.SrcAvail{Length: 100}, "")
			read := inBackground(c.Read, make([]byte, 100))
			eventually(t, "the fetch began", locked(c, func() bool { return c.offer.fetching > 0 }))
			must(t, c.SetDeadline(time.Now()))
			return (<-read).err
		},
		"acknowledge the close": func(_ *scripted, c *Conn) error {
			c.SetZcopyThreshold(-1)
			must(t, put(c, []byte("unheard")))
			return c.Close()
		},
	} {
		peer, c := scriptedPair(t, zcopy)
		locked(c, func() bool {
			c.cfg.PeerTimeout = 20 * time.Millisecond // the handshake needed longer
			return true
		})()
		err := call(peer, c)
		mentions(t, err, "the peer did not "+cause)
		wantError(t, err, syscall.ECONNABORTED)
		if n := RegisteredBytes(); n != 0 {
			t.Errorf("%s: %d bytes are still registered", cause, n)
		}
	}
}
