package initiator

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/sys/buffer"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	"rdmastor/verbs"
)

const (
	// iserSegment is the most data in one Send, either way.
	iserSegment = 8192
	iserHeaders = iser.HeaderLength + iscsi.HeaderLength
	// iserMessage has room for padding, and is a whole number of cache lines.
	iserMessage = iserSegment + 128
	// spareMessages are for PDUs that belong to no command.
	spareMessages = 16
	inboundReads  = 128
)

// iserTransport sends each PDU as one RDMA Send (RFC 7145). A command's buffer
// is registered for that command alone, with the one right that it needs, unless
// it lies in memory that has been lent.
type iserTransport struct {
	session *Session
	conn    verbs.Conn
	info    verbs.Info
	// memory is count receive buffers, then a ring of count send buffers.
	memory []byte
	count  uint64
	key    uint32
	// Sends are numbered from 1. Those up to completed have left their buffers.
	queued, completed uint64
	loan              loan

	work        []verbs.Work
	receives    []verbs.Receive
	completions []verbs.Completion
}

func dialISER(ctx context.Context, address netip.AddrPort, s *Session) (transport, error) {
	count := s.options.Depth + spareMessages
	memory, err := buffer.Map(2 * count * iserMessage)
	if err != nil {
		return nil, err
	}
	t := &iserTransport{session: s, memory: memory, count: uint64(count), completions: make([]verbs.Completion, 2*count)}
	t.conn, err = rdma.Dial(ctx, s.options.RDMA, s.options.CRC, verbs.Addr{IP: address}, verbs.Config{
		PrivateData:   iser.PrivateData{NoZeroBased: true, NoSendInvalidate: true}.Append(nil),
		SendDepth:     count,
		ReceiveDepth:  count,
		OutboundReads: 1, // unused, but what targets expect from Linux
		InboundReads:  inboundReads,
		TypeOfService: s.options.TOS,
		Prepare:       t.prepare,
	})
	if err != nil {
		buffer.Unmap(memory)
		return nil, err
	}
	t.info = t.conn.Info()
	return t, nil
}

func (t *iserTransport) prepare(conn verbs.Conn) error {
	region, err := conn.Register(t.memory, 0)
	if err != nil {
		return err
	}
	t.key, t.receives = region.LocalKey, t.receives[:0]
	for id := range t.count {
		t.offerReceive(id)
	}
	return t.postReceives(conn)
}

func (t *iserTransport) message(index uint64) []byte {
	return t.memory[index*iserMessage:][:iserMessage]
}

func (t *iserTransport) offerReceive(id uint64) {
	t.receives = append(t.receives, verbs.Receive{ID: id, Data: t.message(id), LocalKey: t.key})
}

func (t *iserTransport) postReceives(conn verbs.Conn) error {
	receives := t.receives
	if len(receives) == 0 {
		return nil
	}
	t.receives = receives[:0]
	return conn.PostReceive(receives)
}

func (t *iserTransport) ready() bool { return t.queued-t.completed < t.count }

func (t *iserTransport) send(h *iscsi.Header, data []byte) { t.queue(&iser.Control{}, h, data) }

func (t *iserTransport) queue(control *iser.Control, h *iscsi.Header, data []byte) {
	t.queued++
	message := t.message(t.count + t.queued%t.count)[:iserHeaders+len(data)]
	control.Encode(message)
	copy(message[iser.HeaderLength:], h[:])
	work := verbs.Work{ID: t.queued, Op: verbs.OpSend, Quiet: true, Data: message, LocalKey: t.key}
	if len(message) <= t.info.MaxInline {
		work.Inline, work.Header, work.Data = true, message[:iserHeaders], data
	} else {
		copy(message[iserHeaders:], data)
	}
	t.work = append(t.work, work)
}

func (t *iserTransport) sendCommand(h *iscsi.Header, c *Command, immediate int) error {
	var control iser.Control
	if immediate < len(c.Data) {
		region, lent := t.loan.find(c)
		if !lent {
			var err error
			if region, err = t.conn.Register(c.Data, targetAccess(c.Write)); err != nil {
				return fmt.Errorf("registering a command's %d bytes for RDMA: %w", len(c.Data), err)
			}
			c.exposed, c.isExposed = region, true
		}
		if c.Write {
			control = iser.Control{WriteValid: true, WriteSTag: region.RemoteKey, WriteAddr: region.Addr}
		} else {
			control = iser.Control{ReadValid: true, ReadSTag: region.RemoteKey, ReadAddr: region.Addr}
		}
	}
	t.queue(&control, h, c.Data[:immediate])
	return nil
}

func (t *iserTransport) release(c *Command) error {
	if !c.isExposed {
		return nil
	}
	c.isExposed = false
	if err := t.conn.Deregister(c.exposed); err != nil {
		return t.session.lost(err)
	}
	return nil
}

func (t *iserTransport) flush() error {
	work := t.work
	if len(work) == 0 {
		return nil
	}
	t.work = work[:0]
	work[len(work)-1].Quiet = false
	if err := t.conn.Post(work); err != nil {
		return t.session.lost(err)
	}
	return nil
}

func (t *iserTransport) receive(deadline time.Time) error {
	n, err := t.conn.Poll(t.completions, deadline)
	if err != nil {
		return t.session.lost(err)
	}
	for _, completion := range t.completions[:n] {
		if completion.Op != verbs.OpReceive {
			t.completed = completion.ID
			continue
		}
		if err := t.deliver(t.message(completion.ID)[:completion.Len]); err != nil {
			return err
		}
		t.offerReceive(completion.ID)
	}
	// If this fails the connection has ended. The next Poll says why, after the
	// caller has had the commands that did finish.
	_ = t.postReceives(t.conn)
	return nil
}

func (t *iserTransport) deliver(message []byte) error {
	if _, err := iser.ParseControl(message); err != nil {
		return protocolError("%w", err)
	}
	if len(message) < iserHeaders {
		return protocolError("it sent an iSER message of %d bytes, too few for a PDU", len(message))
	}
	h := (*iscsi.Header)(message[iser.HeaderLength:])
	start := iserHeaders + h.AHSLength()
	switch op := h.Opcode(); {
	case op == iscsi.OpDataIn || op == iscsi.OpR2T:
		return protocolError("it sent a %v, which iSER replaces with RDMA", op)
	case start+h.DataLength() > len(message):
		return protocolError("its %v declares %d bytes of data in a message of %d", op, h.DataLength(), len(message))
	}
	return t.session.handle(h, message[start:start+h.DataLength()])
}

func (t *iserTransport) wake() { t.conn.Wake() }

func (t *iserTransport) close() {
	t.conn.Close()
	buffer.Unmap(t.memory)
}

func (t *iserTransport) describe(info *Info) {
	info.Provider, info.Device, info.CRC = t.info.Provider, t.info.Device, t.info.CRC
}
