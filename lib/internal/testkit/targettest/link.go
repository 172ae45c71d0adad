package targettest

import (
	"context"
	"io"
	"net"
	"slices"
	"time"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	"rdmastor/verbs"
)

// A PDU is a request from the initiator.
type PDU struct {
	Header iscsi.Header
	Data   []byte
	// Control is zero on TCP.
	Control iser.Control
}

type link interface {
	receive() (PDU, error)
	send(h *iscsi.Header, data []byte) error
	close()
}

type tcpLink struct{ socket net.Conn }

func (l tcpLink) receive() (p PDU, err error) {
	if _, err := io.ReadFull(l.socket, p.Header[:]); err != nil {
		return p, err
	}
	length := p.Header.DataLength()
	padded := make([]byte, length+iscsi.Padding(length))
	_, err = io.ReadFull(l.socket, padded)
	p.Data = padded[:length]
	return p, err
}

func (l tcpLink) send(h *iscsi.Header, data []byte) error {
	_, err := l.socket.Write(slices.Concat(h[:], data, make([]byte, iscsi.Padding(len(data)))))
	return err
}

func (l tcpLink) close() { l.socket.Close() }

const (
	iserReceives = 128
	iserHeaders  = iser.HeaderLength + iscsi.HeaderLength
	iserMessage  = iserHeaders + 8192
)

type iserLink struct {
	conn    verbs.Conn
	memory  []byte
	key     uint32
	arrived []PDU
}

func acceptISER(listener verbs.Listener) (link, error) {
	request, err := listener.Next()
	if err != nil {
		return nil, err
	}
	l := &iserLink{memory: make([]byte, iserReceives*iserMessage)}
	_, err = request.Accept(context.Background(), verbs.Config{
		SendDepth: 4, ReceiveDepth: iserReceives, OutboundReads: 1,
		Prepare: func(conn verbs.Conn) error {
			region, err := conn.Register(l.memory, 0)
			l.conn, l.key = conn, region.LocalKey
			for id := uint64(0); err == nil && id < iserReceives; id++ {
				err = l.postReceive(id)
			}
			return err
		},
	})
	return l, err
}

func (l *iserLink) buffer(id uint64) []byte { return l.memory[id*iserMessage:][:iserMessage] }

func (l *iserLink) postReceive(id uint64) error {
	return l.conn.PostReceive([]verbs.Receive{{ID: id, Data: l.buffer(id), LocalKey: l.key}})
}

// poll takes at most one completion, and reports whether it was of posted work.
func (l *iserLink) poll() (workDone bool, err error) {
	var completions [1]verbs.Completion
	if n, err := l.conn.Poll(completions[:], time.Time{}); n == 0 {
		return false, err
	}
	done := completions[0]
	if done.Op != verbs.OpReceive {
		return true, nil
	}
	message := l.buffer(done.ID)[:done.Len]
	control, err := iser.ParseControl(message)
	if err != nil {
		return false, err
	}
	l.arrived = append(l.arrived, PDU{iscsi.Header(message[iser.HeaderLength:]), slices.Clone(message[iserHeaders:]), control})
	return false, l.postReceive(done.ID)
}

func (l *iserLink) receive() (PDU, error) {
	for len(l.arrived) == 0 {
		if _, err := l.poll(); err != nil {
			return PDU{}, err
		}
	}
	p := l.arrived[0]
	l.arrived = l.arrived[1:]
	return p, nil
}

// run does one piece of work and waits for it.
func (l *iserLink) run(work verbs.Work) error {
	region, err := l.conn.Register(work.Data, 0)
	if err != nil {
		return err
	}
	work.LocalKey = region.LocalKey
	err = l.conn.Post([]verbs.Work{work})
	for done := false; err == nil && !done; {
		done, err = l.poll()
	}
	if err != nil {
		return err
	}
	return l.conn.Deregister(region)
}

func (l *iserLink) send(h *iscsi.Header, data []byte) error {
	message := slices.Concat(make([]byte, iser.HeaderLength), h[:], data)
	new(iser.Control).Encode(message)
	return l.run(verbs.Work{Op: verbs.OpSend, Data: message})
}

func (l *iserLink) close() { l.conn.Close() }
