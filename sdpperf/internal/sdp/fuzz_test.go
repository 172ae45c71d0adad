package sdp

import (
	"testing"
	"time"

	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

// A ledger is a link that checks the stream's use of it, and does nothing.
type ledger struct {
	verbs.Conn
	t        *testing.T
	receives []verbs.Receive
	sent     uint32
	limit    uint32 // of the credits that the stream has been given
	received uint32
}

func (*ledger) Info() verbs.Info { return verbs.Info{OutboundReads: 1, MaxMessage: maxTransfer} }
func (*ledger) Close() error     { return nil }

func (*ledger) Register([]byte, verbs.Access) (verbs.Region, error) { return verbs.Region{}, nil }

func (l *ledger) PostReceive(receives []verbs.Receive) error {
	for _, r := range receives {
		for _, posted := range l.receives {
			if posted.ID == r.ID {
				l.t.Fatalf("buffer %d is posted twice", r.ID)
			}
		}
		l.receives = append(l.receives, r)
	}
	return nil
}

func (l *ledger) Post(work []verbs.Work) error {
	for _, w := range work {
		h, err := wire.ParseHeader(w.Data)
		must(l.t, err)
		if l.sent++; h.MSeq != l.sent || h.MSeq > l.limit || h.MSeqAck+uint32(h.Bufs) > l.received+uint32(len(l.receives)) {
			l.t.Fatalf("sent %+v, with credit up to %d and %d buffers posted", h, l.limit, len(l.receives))
		}
	}
	return nil
}

// FuzzMessages takes four bytes a step: a message's kind, length, grant and body,
// and in their spare bits what the local program does. Whatever the peer sends,
// the stream must keep to its own credits and promise only buffers that it has.
func FuzzMessages(f *testing.F) {
	const data, srcAvail, cancel, disconn = 0, 1, 2, 5
	f.Add([]byte{data, 200, 1, 1, data, 1, 1, 0, srcAvail, 17, 1, 9, cancel, 0, 0x41, 0, disconn, 0, 0x81, 0})
	f.Add([]byte{data, 0, 0x10, 0, 3, 4, 0, 0, 4, 0, 0xc0, 0})
	kinds := []wire.ID{
		wire.IDData, wire.IDSrcAvail, wire.IDSrcAvailCancel, wire.IDRdmaRdCompl,
		wire.IDSendSm, wire.IDDisConn, wire.IDAbortConn, wire.IDHello,
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		link := &ledger{t: t, limit: minPeerBuffers}
		c := newConn(Config{offerLife: time.Hour})
		defer c.Abort()
		c.link = link
		must(t, c.prepare(link))
		c.start(wire.HelloAck{Bufs: minPeerBuffers, ReceiveSize: bufferSize})
		for ; len(script) >= 4 && c.err == nil; script = script[4:] {
			if len(link.receives) < controlCredits {
				t.Fatalf("only %d buffers are posted", len(link.receives))
			}
			buffer := link.receives[0]
			link.receives = link.receives[1:]
			link.received++
			link.limit += uint32(script[2] & 0x0f)
			message := buffer.Data[:wire.HeaderLength+int(script[1])<<(script[0]>>5)]
			for i := range min(len(message), wire.SrcAvailLength) {
				message[i] = script[3]
			}
			(&wire.Header{
				ID: kinds[int(script[0])%len(kinds)], Length: uint32(len(message)),
				MSeq: link.received, MSeqAck: link.sent, Bufs: uint16(link.limit - link.sent),
			}).Encode(message)

			if script[2]&0x10 != 0 && !c.advert.open {
				c.advert = advert{open: true, unfetched: 1 << 30, cancelDue: script[2]&0x20 != 0}
			}
			c.sendsCompleted = c.lastSignalled
			c.complete(verbs.Completion{Op: verbs.OpReceive, ID: buffer.ID, Len: len(message)})
			c.sendControl()
			if script[2]&0x40 != 0 {
				c.copyIn(make([]byte, int(script[3])<<8))
			}
			if script[2]&0x80 != 0 {
				_ = c.CloseWrite()
			}
			if c.err == nil && len(link.receives)+c.inbox.len != receiveCount {
				t.Fatalf("%d buffers are posted and %d held", len(link.receives), c.inbox.len)
			}
		}
	})
}
