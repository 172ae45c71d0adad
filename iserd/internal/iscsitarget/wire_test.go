package iscsitarget_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

type transport string

const (
	overTCP  transport = "tcp"
	overISER transport = "iser"
)

// A cable carries a test peer's messages: PDUs, after an iSER header if any.
type cable struct {
	rig     *rig
	tcp     net.Conn
	rdma    verbs.Conn
	inboxes []verbs.Receive
	// invalidated lists the keys that the target has revoked.
	invalidated []uint32
}

func (r *rig) plug(via transport) *cable { return r.plugWith(via, nil) }

func (r *rig) plugWith(via transport, privateData []byte) *cable {
	r.Helper()
	c := &cable{rig: r}
	var err error
	if via == overTCP {
		c.tcp, err = net.Dial("tcp", r.Addr.String())
	} else {
		c.rdma, err = iwarp.Provider{}.Dial(context.Background(), verbs.Addr{IP: r.Addr}, verbs.Config{
			PrivateData: privateData, SendDepth: 64, ReceiveDepth: 256, InboundReads: 4, Prepare: c.postInboxes,
		})
	}
	must(r, err)
	r.Cleanup(c.close)
	return c
}

func (c *cable) postInboxes(conn verbs.Conn) error {
	const size = iser.HeaderLength + iscsi.HeaderLength + 8192
	memory := make([]byte, 256*size)
	region, err := conn.Register(memory, 0)
	for i := range 256 {
		c.inboxes = append(c.inboxes, verbs.Receive{ID: uint64(i), Data: memory[i*size:][:size], LocalKey: region.LocalKey})
	}
	return errors.Join(err, conn.PostReceive(c.inboxes))
}

func (c *cable) close() {
	if c.tcp != nil {
		_ = c.tcp.Close()
	} else {
		_ = c.rdma.Close()
	}
}

// sendRaw ignores errors: a dropped connection shows in what is received.
func (c *cable) sendRaw(message []byte) {
	if c.tcp != nil {
		_, _ = c.tcp.Write(message)
	} else {
		_ = c.rdma.Post([]verbs.Work{{Op: verbs.OpSend, Quiet: true, Inline: true, Data: message}})
	}
}

type encoder interface{ Encode(*iscsi.Header) }

func (c *cable) send(pdu encoder, data []byte) { c.sendWith(iser.Control{}, pdu, data) }

func (c *cable) sendWith(control iser.Control, pdu encoder, data []byte) {
	var h iscsi.Header
	pdu.Encode(&h)
	message := slices.Concat(h[:], data)
	if c.tcp != nil {
		message = append(message, make([]byte, iscsi.Padding(len(data)))...)
	} else {
		message = append(make([]byte, iser.HeaderLength), message...)
		control.Encode(message)
	}
	c.sendRaw(message)
}

// poll returns the next iSER message, or nil if there is none by deadline.
func (c *cable) poll(deadline time.Time) ([]byte, error) {
	var done [1]verbs.Completion
	for time.Now().Before(deadline) {
		n, err := c.rdma.Poll(done[:], deadline)
		if err != nil {
			return nil, err
		}
		if n > 0 {
			if done[0].Invalidated {
				c.invalidated = append(c.invalidated, done[0].InvalidatedKey)
			}
			message := bytes.Clone(c.inboxes[done[0].ID].Data[:done[0].Len])
			_ = c.rdma.PostReceive(c.inboxes[done[0].ID:][:1])
			return message, nil
		}
	}
	return nil, nil
}

func (c *cable) tryReceive() (h iscsi.Header, data []byte, err error) {
	deadline := time.Now().Add(storetest.Patience)
	if c.tcp == nil {
		message, err := c.poll(deadline)
		if err != nil {
			return h, nil, err
		}
		if message == nil {
			c.rig.Fatal("the target sent nothing")
		}
		return iscsi.Header(message[iser.HeaderLength:]), message[iser.HeaderLength+iscsi.HeaderLength:], nil
	}
	must(c.rig, c.tcp.SetReadDeadline(deadline))
	if _, err = io.ReadFull(c.tcp, h[:]); err == nil {
		data = make([]byte, h.DataLength()+iscsi.Padding(h.DataLength()))
		_, err = io.ReadFull(c.tcp, data)
		data = data[:h.DataLength()]
	}
	if timeout := net.Error(nil); errors.As(err, &timeout) && timeout.Timeout() {
		c.rig.Fatal("the target sent nothing")
	}
	return h, data, err
}

func (c *cable) receive(want ...iscsi.Opcode) (*iscsi.Header, []byte) {
	c.rig.Helper()
	h, data, err := c.tryReceive()
	if err != nil || len(want) > 0 && h.Opcode() != want[0] {
		c.rig.Fatalf("got %v and error %v, want %v; the reports are %+v", h.Opcode(), err, want, c.rig.Host.Reports())
	}
	return &h, data
}

// awaitDrop reads until the target disconnects, and checks that it says why.
func (c *cable) awaitDrop(words string) {
	c.rig.Helper()
	for {
		if _, _, err := c.tryReceive(); err != nil {
			c.rig.AwaitReport(words)
			return
		}
	}
}
