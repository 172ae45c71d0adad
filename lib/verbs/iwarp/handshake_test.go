package iwarp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
)

func TestAnswers(t *testing.T) {
	config := verbs.Config{InboundReads: 24, OutboundReads: 200, PrivateData: []byte{0xc0}}
	for name, test := range map[string]struct {
		request, reply, data string
		askCRC, crc          bool
		reads                int
	}{
		"Linux's iSER initiator": {request: "10 02 0008 0080 0001 80000000", reply: "10 02 0005 0010 0080 c0", data: "80000000", reads: 128},
		"a small IRD":            {request: "10 02 0004 0004 0000", reply: "10 02 0005 0010 0004 c0", reads: 4},
		"revision 1":             {request: "00 01 0002 abcd", reply: "00 01 0001 c0", data: "abcd", reads: 128},
		"reserved bits":          {request: "1f 01 0002 abcd", reply: "00 01 0001 c0", data: "abcd", reads: 128},
		"not enhanced":           {request: "00 02 0000", reply: "00 02 0001 c0", reads: 128},
		"the peer asks for CRC":  {request: "40 01 0000", reply: "40 01 0001 c0", crc: true, reads: 128},
		"we ask for CRC":         {request: "10 02 0004 0000 0000", reply: "50 02 0005 0010 0000 c0", askCRC: true, crc: true},
		"no negotiation":         {request: "10 02 0004 3fff 3fff", reply: "10 02 0005 3fff 3fff c0", reads: 128},
		"any RTR":                {request: "10 02 0004 c001 c001", reply: "10 02 0005 8010 8001 c0", reads: 1},
		"Read RTR":               {request: "10 02 0004 8001 4001", reply: "10 02 0005 8010 4001 c0", reads: 1},
		"Send RTR":               {request: "10 02 0004 c001 0001", reply: "10 02 0005 8010 8001 c0", reads: 1},
	} {
		t.Run(name, func(t *testing.T) {
			peer, request, err := handshake(t, Provider{CRC: test.askCRC}, mpaRequest(test.request))
			must(t, err)
			c, err := request.Accept(t.Context(), config)
			must(t, err)
			peer.expect(mpaReply(test.reply))
			info := newEnd(t, c).Info()
			if info.CRC != test.crc || info.OutboundReads != test.reads || !bytes.Equal(info.PrivateData, unhex("%s", test.data)) {
				t.Errorf("got %+v", info)
			}
		})
	}
}

func TestBadRequests(t *testing.T) {
	for text, first := range map[string][]byte{
		"not an MPA frame":     []byte("MGET"),
		`got "MPA ID Rep`:      mpaReply("00 01 0000"),
		"revision 3":           mpaRequest("00 03 0000"),
		"513 bytes":            mpaRequest("00 01 0201"),
		"too few for IRD":      mpaRequest("10 02 0002 0000"),
		"revision 0 is not su": mpaRequest("00 00 0000"),
	} {
		peer, _, err := handshake(t, Provider{}, first)
		wantError(t, err, text)
		peer.expectHangUp()
	}
}

func TestMarkersAreRefused(t *testing.T) {
	peer, _, err := handshake(t, Provider{}, mpaRequest("c0 01 0000"))
	wantError(t, err, "markers")
	peer.expect(mpaReply("60 01 0000"))
	peer.expectHangUp()
}

func TestStartupFrameInPieces(t *testing.T) {
	whole := mpaRequest("10 02 0008 0080 0001 80000000")
	for n := range whole {
		if _, err := readStartupFrame(bytes.NewReader(whole[:n]), requestKey); !disconnected(err) {
			t.Errorf("%d bytes gave error %v", n, err)
		}
	}
	frame, err := readStartupFrame(iotest.OneByteReader(bytes.NewReader(whole)), requestKey)
	if err != nil || frame.ird != 128 || frame.ord != 1 || len(frame.privateData) != 4 {
		t.Errorf("got %+v and error %v", frame, err)
	}
}

func TestAcceptorWaitsForTheFirstFPDU(t *testing.T) {
	e, peer := accepted(t, true)
	data := []byte("early")
	e.post(verbs.Work{ID: 1, Op: verbs.OpSend, Inline: true, Data: data})
	clear(data)
	must(t, peer.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	if _, err := peer.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the acceptor spoke first (error %v)", err)
	}
	must(t, peer.SetReadDeadline(time.Now().Add(patience)))
	peer.send(rawRead(1, 1, 0, 0)) // a ready-to-receive message, whose key means nothing
	e.expect(verbs.Completion{ID: 1, Op: verbs.OpSend})
	peer.expect(rawSend(1, []byte("early")))
	peer.expect(tagged("c142", 0x77, 0x1000, nil))
}

// dialled has a raw acceptor check the request and run then.
func dialled(ctx context.Context, t *testing.T, config verbs.Config, request string, then func(rawPeer)) (verbs.Conn, rawPeer, error) {
	t.Helper()
	l, addr := listenRaw(t)
	var c verbs.Conn
	done := make(chan error, 1)
	go func() {
		var err error
		c, err = Provider{CRC: true}.Dial(ctx, addr, config)
		done <- err
	}()
	tcp, err := l.AcceptTCP()
	must(t, err)
	peer := newRawPeer(t, tcp)
	peer.expect(mpaRequest(request))
	then(peer)
	if err = <-done; err == nil {
		newEnd(t, c)
	}
	return c, peer, err
}

func TestDialReplies(t *testing.T) {
	config := verbs.Config{InboundReads: 7, OutboundReads: 9, AcceptorFirst: true}
	emptyWrite := rawWrite(1, 0, nil)
	emptyRead := untagged("4141", 0, 1, 1, 0, unhex("00000001 %016x 00000000 00000001 %016x", 0, 0))
	for name, test := range map[string]struct {
		reply, fails, terminate string
		opener                  []byte
		reads                   int
	}{
		"Write RTR":        {reply: "50 02 0004 8002 8004", opener: emptyWrite, reads: 2},
		"Read RTR":         {reply: "50 02 0004 8080 4004", opener: emptyRead, reads: 9},
		"no peer-to-peer":  {reply: "10 02 0004 3fff 3fff", opener: emptyWrite, reads: 9},
		"revision 1":       {reply: "40 01 0000", opener: emptyWrite, reads: 9},
		"Send RTR":         {reply: "50 02 0004 c002 0004", fails: "ready-to-receive", terminate: "2007"},
		"too large an ORD": {reply: "50 02 0004 8002 8081", fails: "129 RDMA Reads", terminate: "2006"},
		"markers":          {reply: "c0 01 0000", fails: "markers", terminate: "2004"},
	} {
		t.Run(name, func(t *testing.T) {
			c, peer, err := dialled(t.Context(), t, config, "50 02 0004 8004 c009", func(p rawPeer) { p.send(mpaReply(test.reply)) })
			if test.fails != "" {
				wantError(t, err, test.fails)
				peer.expectTerminate(test.terminate)
				return
			}
			must(t, err)
			peer.expect(test.opener)
			if info := c.Info(); info.OutboundReads != test.reads || !info.CRC {
				t.Errorf("got %+v", info)
			}
		})
	}
}

// Intel's adapters refuse a request without the bits for peer-to-peer mode.
const plainRequest = "50 02 0004 8000 8000"

func TestFPDUStraightAfterTheReply(t *testing.T) {
	config := verbs.Config{ReceiveDepth: 1, Prepare: func(c verbs.Conn) error {
		end{c.(*conn), t}.postReceive(8)
		return nil
	}}
	c, _, err := dialled(t.Context(), t, config, plainRequest, func(p rawPeer) {
		p.send(mpaReply("50 02 0004 0000 0000"), rawSend(1, []byte("hello")))
	})
	must(t, err)
	newEnd(t, c).expect(verbs.Completion{Op: verbs.OpReceive, Len: 5})
}

func TestUnansweredFirstFPDUIsFollowedUp(t *testing.T) {
	c, peer, err := dialled(t.Context(), t, verbs.Config{AcceptorFirst: true}, "50 02 0004 8000 8000", func(p rawPeer) {
		p.send(mpaReply("50 02 0004 8000 8000"))
	})
	must(t, err)
	peer.expect(rawWrite(1, 0, nil))
	peer.expect(rawWrite(1, 0, nil))
	must(t, c.Close())
}

func TestDialPlainService(t *testing.T) {
	const hint = "iSCSI without iSER"
	_, _, err := dialled(t.Context(), t, verbs.Config{}, plainRequest, func(p rawPeer) { must(t, p.Close()) })
	wantError(t, err, hint)
	_, _, err = dialled(t.Context(), t, verbs.Config{}, plainRequest, func(p rawPeer) { p.send([]byte{0x23, 0}) })
	wantError(t, err, hint)

	// An iSCSI target waits in silence for the rest of a 48-byte header.
	_, addr := listenRaw(t)
	config := verbs.Config{}
	ctx, expire := context.WithCancel(t.Context())
	config.Prepare = func(verbs.Conn) error { expire(); return nil }
	_, err = Provider{}.Dial(expiring{ctx}, addr, config)
	wantError(t, err, hint)
}

// expiring makes a cancellation look like a deadline, at a moment of the test's choice.
type expiring struct{ context.Context }

func (e expiring) Value(any) any { return nil }

func (e expiring) Err() error {
	if e.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestBadClientsDelayNobody(t *testing.T) {
	l, err := Provider{}.Listen(loopback)
	must(t, err)
	defer l.Close()
	silent := make([]rawPeer, maxPending+10)
	for i := range silent {
		silent[i] = dialRaw(t, l.Addr())
	}
	garbage := dialRaw(t, l.Addr())
	garbage.send([]byte("GET /"))
	garbage.expectHangUp()
	good := dialRaw(t, l.Addr())
	good.send(mpaRequest("00 01 0001 2a"))
	request, err := l.Next()
	must(t, err)
	must(t, request.Reject([]byte{7}))
	good.expect(mpaReply("20 01 0001 07"))
	silent[0].expectHangUp()

	pending := l.(*listener)
	pending.mu.Lock()
	if n := pending.pending.Len(); n > maxPending {
		t.Errorf("%d clients are pending", n)
	}
	pending.mu.Unlock()
	must(t, l.Close())
	if _, err := io.ReadAll(silent[len(silent)-1]); err != nil {
		t.Errorf("Close left a silent client with %v", err)
	}
}

func TestTypeOfService(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		l, err := net.Listen("tcp", address)
		if err != nil {
			t.Log(err) // not every machine has IPv6
			continue
		}
		defer l.Close()
		tcp, err := dialler(104).Dial("tcp", l.Addr().String())
		must(t, err)
		defer tcp.Close()
		level, option := unix.IPPROTO_IP, unix.IP_TOS
		if address[0] == '[' {
			level, option = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
		}
		socket, err := tcp.(*net.TCPConn).SyscallConn()
		must(t, err)
		must(t, socket.Control(func(fd uintptr) {
			if got, err := unix.GetsockoptInt(int(fd), level, option); got != 104 {
				t.Errorf("to %s it is %d (error %v)", address, got, err)
			}
		}))
	}
}

func TestBadArguments(t *testing.T) {
	if _, err := (Provider{}).Listen(verbs.Addr{}); !errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("an InfiniBand address gave error %v", err)
	}
	_, addr := listenRaw(t)
	_, err := Provider{}.Dial(t.Context(), addr, verbs.Config{InboundReads: -1})
	wantError(t, err, "negative")
	_, err = Provider{}.Dial(t.Context(), addr, verbs.Config{PrivateData: make([]byte, verbs.MaxDialData+1)})
	wantError(t, err, "limit of 56")

	// The dialler is not left waiting.
	peer, request, err := handshake(t, Provider{}, mpaRequest("00 01 0000"))
	must(t, err)
	_, err = request.Accept(t.Context(), verbs.Config{PrivateData: make([]byte, verbs.MaxAcceptData+1)})
	wantError(t, err, "limit of 196")
	peer.expect(mpaReply("20 01 0000"))
	wantError(t, request.Reject(nil), "already answered")
}
