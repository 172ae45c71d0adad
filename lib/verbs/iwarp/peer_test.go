package iwarp

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	"rdmastor/verbs"
)

// These helpers play the peer on a plain socket. They share no code with the
// provider's codecs.

const patience = time.Minute

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %q, want one with %q", err, text)
	}
}

func noise(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

// unhex formats its arguments and decodes the result, ignoring spaces.
func unhex(format string, args ...any) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(fmt.Sprintf(format, args...), " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func mpaRequest(rest string) []byte { return append([]byte("MPA ID Req Frame"), unhex("%s", rest)...) }
func mpaReply(rest string) []byte   { return append([]byte("MPA ID Rep Frame"), unhex("%s", rest)...) }

// fpdu frames a segment. The CRC field is valid, whether or not it is checked.
func fpdu(segment []byte) []byte {
	b := append(binary.BigEndian.AppendUint16(nil, uint16(len(segment))), segment...)
	for len(b)%4 != 0 {
		b = append(b, 0)
	}
	return binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
}

// control is the DDP and RDMAP control bytes, in hexadecimal.
func tagged(control string, key uint32, addr uint64, payload []byte) []byte {
	return fpdu(unhex("%s %08x %016x %x", control, key, addr, payload))
}

func untagged(control string, key, queue, msn, offset uint32, payload []byte) []byte {
	return fpdu(unhex("%s %08x %08x %08x %08x %x", control, key, queue, msn, offset, payload))
}

func rawWrite(key uint32, addr uint64, payload []byte) []byte {
	return tagged("c140", key, addr, payload)
}

func rawSend(msn uint32, payload []byte) []byte { return untagged("4143", 0, 0, msn, 0, payload) }

// rawRead asks for a response at address 0x1000 of key 0x77.
func rawRead(msn, key uint32, addr uint64, size int) []byte {
	return untagged("4141", 0, 1, msn, 0, unhex("00000077 0000000000001000 %08x %08x %016x", size, key, addr))
}

type rawPeer struct {
	*net.TCPConn
	t testing.TB
}

func newRawPeer(t testing.TB, tcp *net.TCPConn) rawPeer {
	t.Helper()
	t.Cleanup(func() { _ = tcp.Close() })
	must(t, tcp.SetDeadline(time.Now().Add(patience)))
	return rawPeer{tcp, t}
}

func listenRaw(t testing.TB) (*net.TCPListener, verbs.Addr) {
	t.Helper()
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(loopback.IP))
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l, addrOf(l.Addr())
}

func dialRaw(t testing.TB, addr verbs.Addr) rawPeer {
	t.Helper()
	tcp, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr.IP))
	must(t, err)
	return newRawPeer(t, tcp)
}

func (p rawPeer) send(frames ...[]byte) {
	p.t.Helper()
	_, err := p.Write(bytes.Join(frames, nil))
	must(p.t, err)
}

func (p rawPeer) take(n int) []byte {
	p.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(p, b)
	must(p.t, err)
	return b
}

func (p rawPeer) expect(want []byte) {
	p.t.Helper()
	if got := p.take(len(want)); !bytes.Equal(got, want) {
		p.t.Fatalf("the peer received\n%x, want\n%x", got, want)
	}
}

// frame returns the next FPDU, less its padding and CRC field.
func (p rawPeer) frame() []byte {
	p.t.Helper()
	b := p.take(2)
	size := 2 + int(binary.BigEndian.Uint16(b))
	return append(b, p.take((size+3)&^3+2)...)[:size]
}

// expectTerminate skips to a Terminate, which must start with the given bytes.
func (p rawPeer) expectTerminate(control string) {
	p.t.Helper()
	b := p.frame()
	for b[3] != 0x47 {
		b = p.frame()
	}
	if want := unhex("4147 00000000 00000002 00000001 00000000 %s", control); !bytes.HasPrefix(b[2:], want) {
		p.t.Errorf("the peer received Terminate %x, want %x", b[2:], want)
	}
}

func (p rawPeer) expectHangUp() {
	p.t.Helper()
	if n, err := p.Read(make([]byte, 1)); !disconnected(err) {
		p.t.Errorf("the peer read %d bytes and error %v, want a hang-up", n, err)
	}
}

// handshake has a raw dialler send first.
func handshake(t testing.TB, provider Provider, first []byte) (rawPeer, verbs.Request, error) {
	t.Helper()
	l, addr := listenRaw(t)
	peer := dialRaw(t, addr)
	tcp, err := l.AcceptTCP()
	must(t, err)
	must(t, l.Close())
	peer.send(first)
	request, err := provider.Handshake(t.Context(), tcp)
	return peer, request, err
}

// An end is our side of a connection.
type end struct {
	*conn
	t testing.TB
}

func newEnd(t testing.TB, c verbs.Conn) end {
	t.Cleanup(func() { _ = c.Close() })
	return end{c.(*conn), t}
}

// accepted connects a raw dialler, with two Reads each way.
func accepted(t testing.TB, crc bool) (end, rawPeer) {
	t.Helper()
	peer, request, err := handshake(t, Provider{CRC: crc}, mpaRequest("10 02 0004 0002 0002"))
	must(t, err)
	c, err := request.Accept(t.Context(), verbs.Config{ReceiveDepth: 8, InboundReads: 2, OutboundReads: 2})
	must(t, err)
	peer.take(24)
	return newEnd(t, c), peer
}

// opened is accepted, after the first FPDU.
func opened(t testing.TB, crc bool) (end, rawPeer) {
	t.Helper()
	e, peer := accepted(t, crc)
	peer.send(rawWrite(1, 0, nil))
	e.pollUntil(func() bool { return e.heard })
	return e, peer
}

type memory struct {
	verbs.Region
	buf []byte
}

func (e end) register(buf []byte, access verbs.Access) memory {
	e.t.Helper()
	region, err := e.Register(buf, access)
	must(e.t, err)
	return memory{region, buf}
}

func (e end) postReceive(size int) memory {
	e.t.Helper()
	m := e.register(make([]byte, size), 0)
	must(e.t, e.PostReceive([]verbs.Receive{{Data: m.buf, LocalKey: m.LocalKey}}))
	return m
}

func (e end) postRead(size int) memory {
	e.t.Helper()
	m := e.register(make([]byte, size), 0)
	e.post(verbs.Work{Op: verbs.OpRead, Data: m.buf, LocalKey: m.LocalKey, RemoteKey: 9})
	return m
}

func (e end) post(work ...verbs.Work) {
	e.t.Helper()
	must(e.t, e.Post(work))
}

// poll returns the next completion, or why the connection ended.
func (e end) poll() (verbs.Completion, error) {
	var into [1]verbs.Completion
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		if n, err := e.Poll(into[:], deadline); n > 0 || err != nil {
			return into[0], err
		}
	}
	return into[0], fmt.Errorf("nothing happened for %v", patience)
}

func (e end) expect(want verbs.Completion) {
	e.t.Helper()
	if got, err := e.poll(); !reflect.DeepEqual(got, want) || err != nil {
		e.t.Fatalf("got %+v and error %v, want %+v", got, err, want)
	}
}

// expectEnd allows no completion first.
func (e end) expectEnd(text string) {
	e.t.Helper()
	_, err := e.poll()
	wantError(e.t, err, text)
}

// pollUntil makes progress and takes no completion.
func (e end) pollUntil(done func() bool) {
	e.t.Helper()
	for deadline := time.Now().Add(patience); !done(); {
		_, err := e.Poll(nil, deadline)
		must(e.t, err)
		if time.Now().After(deadline) {
			e.t.Fatal("the awaited state never came")
		}
	}
}

// pollInBackground runs until the connection ends, and delivers the cause.
func (e end) pollInBackground() <-chan error {
	ended := make(chan error, 1)
	go func() {
		for {
			if _, err := e.poll(); err != nil {
				ended <- err
				return
			}
		}
	}()
	return ended
}

func withAndWithoutCRC(t *testing.T, test func(t *testing.T, crc bool)) {
	t.Run("plain", func(t *testing.T) { test(t, false) })
	t.Run("crc", func(t *testing.T) { test(t, true) })
}
