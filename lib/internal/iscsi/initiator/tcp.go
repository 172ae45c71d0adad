package initiator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"rdmastor/internal/iscsi/tcp"
	"rdmastor/pdu/iscsi"
)

// maxBacklog is how much unsent output holds back new commands.
const maxBacklog = 1 << 20

// tcpTransport carries all data in PDUs.
type tcpTransport struct {
	session *Session
	conn    *tcp.Conn
	// refusal tells the session's own errors from those of the socket.
	refusal error
}

func dialerOn(device string) *net.Dialer {
	if device == "" {
		return new(net.Dialer)
	}
	return &net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		var err error
		failure := socket.Control(func(fd uintptr) { err = syscall.BindToDevice(int(fd), device) })
		if err != nil {
			return fmt.Errorf("network interface %q: %w", device, err)
		}
		return failure
	}}
}

func dialTCP(ctx context.Context, address netip.AddrPort, s *Session) (transport, error) {
	socket, err := dialerOn(s.options.Device).DialTCP(ctx, "tcp", netip.AddrPortFrom(s.options.SourceAddress, 0), address)
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return nil, failure.Err // The caller names the address.
	}
	if err != nil {
		return nil, err
	}
	conn, err := tcp.New(socket)
	if err != nil {
		return nil, err
	}
	return &tcpTransport{session: s, conn: conn}, nil
}

func (t *tcpTransport) ready() bool { return t.conn.Backlog() < maxBacklog }

func (t *tcpTransport) send(h *iscsi.Header, data []byte) { t.conn.Send(h, data) }

func (t *tcpTransport) sendCommand(h *iscsi.Header, c *Command, immediate int) error {
	t.conn.Send(h, c.Data[:immediate])
	return nil
}

func (t *tcpTransport) release(*Command) error { return nil }

func (t *tcpTransport) flush() error {
	if err := t.conn.Flush(); err != nil {
		return t.session.lost(err)
	}
	return nil
}

func (t *tcpTransport) receive(deadline time.Time) error {
	err := t.conn.Receive(t, deadline)
	if err != nil && t.refusal == nil {
		return t.session.lost(err)
	}
	return err
}

// Sink lets read data go straight to its command.
func (t *tcpTransport) Sink(h *iscsi.Header) (sink []byte, err error) {
	switch {
	case !t.session.loggedIn && !t.session.loginAnswered() && h.Opcode() != iscsi.OpLoginResponse:
		t.refusal = protocolError("its first answer is not an iSCSI Login Response")
	case h.Opcode() == iscsi.OpDataIn:
		sink, t.refusal = t.session.placeData(h)
	}
	return sink, t.refusal
}

func (t *tcpTransport) Handle(h *iscsi.Header, data []byte, placed bool) error {
	if h.Opcode() == iscsi.OpDataIn && !placed {
		sink, err := t.Sink(h)
		if err != nil {
			return err
		}
		copy(sink, data)
	}
	t.refusal = t.session.handle(h, data)
	return t.refusal
}

func (t *tcpTransport) wake() { t.conn.Wake() }

func (t *tcpTransport) close() { t.conn.Close() }

func (t *tcpTransport) describe(*Info) {}
