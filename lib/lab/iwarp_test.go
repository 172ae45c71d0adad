package lab_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// In each round of rping, the client advertises a buffer that the server reads,
// and then one to which the server writes the same text. The server answers
// each advertisement (address:8, key:4, length:4) with a Send.
const (
	rpingRounds   = 20
	rpingSize     = 65_001 // many segments, the last with padding
	rpingAdvert   = 16
	rpingPatience = 2 * time.Minute
	rpingScript   = `exec rping "$1" -a "$2" -p "$3" -C "$4" -S "$5" -V`
)

// An rpingPeer is the software provider's end of a connection to rping on siw.
type rpingPeer struct {
	verbs.Conn
	t       *testing.T
	process *lab.Process
	advert  []byte
	key     uint32
}

func (p *rpingPeer) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p *rpingPeer) config(acceptorFirst bool) verbs.Config {
	return verbs.Config{ReceiveDepth: 1, InboundReads: 1, OutboundReads: 1, AcceptorFirst: acceptorFirst}
}

func (p *rpingPeer) adopt(conn verbs.Conn, crc bool) {
	p.t.Cleanup(func() { _ = conn.Close() })
	p.Conn, p.advert = conn, make([]byte, rpingAdvert)
	p.key = p.register(p.advert, 0).LocalKey
	if conn.Info().CRC != crc {
		p.t.Errorf("CRC is %v", !crc)
	}
}

func (p *rpingPeer) register(buf []byte, access verbs.Access) verbs.Region {
	region, err := p.Register(buf, access)
	p.must(err)
	return region
}

func (p *rpingPeer) wait() error {
	for deadline := time.Now().Add(rpingPatience); time.Now().Before(deadline); {
		if n, err := p.Poll(make([]verbs.Completion, 1), deadline); n > 0 || err != nil {
			return err
		}
	}
	return fmt.Errorf("no completion for %v", rpingPatience)
}

// exchange posts work, and waits for rping's next Send.
func (p *rpingPeer) exchange(work ...verbs.Work) error {
	p.must(p.PostReceive([]verbs.Receive{{Data: p.advert, LocalKey: p.key}}))
	p.must(p.Post(work))
	return p.wait()
}

func (p *rpingPeer) advertised() (key uint32, addr uint64) {
	return binary.BigEndian.Uint32(p.advert[8:]), binary.BigEndian.Uint64(p.advert)
}

func rpingSend(region verbs.Region) verbs.Work {
	be := binary.BigEndian
	advert := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, region.Addr), region.RemoteKey), rpingSize)
	return verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: advert}
}

func startRping(t *testing.T, l *lab.Lab, role string, addr netip.AddrPort) *lab.Process {
	return l.Guest.Start(t, rpingScript, role, addr.Addr().String(), strconv.Itoa(int(addr.Port())),
		strconv.Itoa(rpingRounds), strconv.Itoa(rpingSize))
}

// acceptRping returns once the client's first advertisement has come.
func acceptRping(t *testing.T, l *lab.Lab, crc bool) *rpingPeer {
	p := &rpingPeer{t: t}
	var listener verbs.Listener
	p.must(l.OnHostNetwork(func() (err error) {
		listener, err = iwarp.Provider{CRC: crc}.Listen(verbs.Addr{IP: netip.MustParseAddrPort(lab.HostIP + ":0")})
		return err
	}))
	defer listener.Close()
	defer time.AfterFunc(rpingPatience, func() { _ = listener.Close() }).Stop()
	p.process = startRping(t, l, "-c", listener.Addr().IP)
	request, err := listener.Next()
	p.must(err)
	conn, err := request.Accept(t.Context(), p.config(false))
	p.must(err)
	p.adopt(conn, crc)
	p.must(p.exchange())
	return p
}

func dialRping(t *testing.T, l *lab.Lab, port uint16, crc, acceptorFirst bool) *rpingPeer {
	addr := netip.AddrPortFrom(netip.MustParseAddr(lab.GuestIP), port)
	p := &rpingPeer{t: t, process: startRping(t, l, "-s", addr)}
	l.Guest.WaitListening(t, int(port))
	var conn verbs.Conn
	p.must(l.OnHostNetwork(func() (err error) {
		conn, err = iwarp.Provider{CRC: crc}.Dial(t.Context(), verbs.Addr{IP: addr}, p.config(acceptorFirst))
		return err
	}))
	p.adopt(conn, crc)
	return p
}

func (p *rpingPeer) serve() {
	text := make([]byte, rpingSize)
	region := p.register(text, 0)
	for round := range rpingRounds {
		work := verbs.Work{Op: verbs.OpRead, Data: text, LocalKey: region.LocalKey}
		work.RemoteKey, work.RemoteAddr = p.advertised()
		p.must(p.Post([]verbs.Work{work}))
		p.must(p.wait())
		if !bytes.HasPrefix(text, fmt.Appendf(nil, "rdma-ping-%d:", round)) {
			p.t.Fatalf("round %d: read %q", round, text[:20])
		}
		p.must(p.exchange(rpingSend(verbs.Region{})))

		work.Op, work.Quiet = verbs.OpWrite, true
		work.RemoteKey, work.RemoteAddr = p.advertised()
		if err := p.exchange(work, rpingSend(verbs.Region{})); round < rpingRounds-1 {
			p.must(err)
		}
	}
	if p.process.Wait(p.t); strings.Contains(p.process.Output(), "mismatch") {
		p.t.Error(p.process.Output())
	}
}

func (p *rpingPeer) ping() {
	text, echo := make([]byte, rpingSize), make([]byte, rpingSize)
	source, sink := p.register(text, verbs.RemoteRead), p.register(echo, verbs.RemoteWrite)
	for round := range rpingRounds {
		// The server echoes up to the first zero.
		for i, b := range noise(byte(round), rpingSize-1) {
			text[i] = max(b, 1)
		}
		p.must(p.exchange(rpingSend(source)))
		p.must(p.exchange(rpingSend(sink)))
		checkSame(p.t, "the echo", echo, text)
	}
}

// expectTerminate tries again if siw only closes. It leaves the Terminate out when
// the fault comes before it has finished with its own last Send.
func expectTerminate(t *testing.T, text string, provoke func() error) {
	t.Helper()
	err := provoke()
	for tries := 1; tries < 5 && errors.Is(err, io.EOF); tries++ {
		err = provoke()
	}
	if err == nil || !strings.Contains(err.Error(), "the peer terminated") || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want a Terminate that says %q", err, text)
	}
}

func TestSoftwareIWARPAgainstSIW(t *testing.T) {
	l := siwLab(t)
	l.RealSegments(t)
	for i, crc := range []bool{false, true} {
		run := func(name string, test func(t *testing.T)) { t.Run(fmt.Sprintf("crc=%v/%s", crc, name), test) }
		port := uint16(7180 + 2*i)
		run("accept", func(t *testing.T) { acceptRping(t, l, crc).serve() })
		run("dial", func(t *testing.T) { dialRping(t, l, port, crc, false).ping() })
		run("dial peer-to-peer", func(t *testing.T) { dialRping(t, l, port+1, crc, true).ping() })

		run("Send with Invalidate", func(t *testing.T) {
			expectTerminate(t, "key is not valid", func() error {
				p := acceptRping(t, l, crc)
				send := rpingSend(verbs.Region{})
				key, addr := p.advertised()
				send.Op, send.RemoteKey = verbs.OpSendInvalidate, key
				p.must(p.exchange(send))
				return p.exchange(verbs.Work{Op: verbs.OpWrite, Quiet: true, Inline: true, Data: []byte{1}, RemoteKey: key, RemoteAddr: addr})
			})
		})
		run("Send too long", func(t *testing.T) {
			expectTerminate(t, "too small", func() error {
				return acceptRping(t, l, crc).exchange(verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: make([]byte, rpingAdvert+1)})
			})
		})
		run("our Terminate", func(t *testing.T) {
			// siw reads the layer and the type in each other's place.
			const count = `dmesg | grep -c 'got TERMINATE. layer 1, type 0, code 0' || true`
			before := strings.TrimSpace(l.Guest.Run(t, count))
			p := dialRping(t, l, port+10, crc, false)
			if err := p.exchange(rpingSend(verbs.Region{RemoteKey: 0xbad})); err == nil || !strings.Contains(err.Error(), "0xbad") {
				t.Errorf("got error %v for a Read of an unknown key", err)
			}
			l.Guest.Until(t, `[[ $(`+count+`) -gt $1 ]]`, before)
		})
	}
}
