// Package tcp frames iSCSI PDUs on a TCP connection, for initiators and
// targets alike.
package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"time"

	"rdmastor/internal/batchio"
	"rdmastor/pdu/iscsi"
)

// MaxWhole is the longest data segment that can be delivered without a sink.
const MaxWhole = 256 << 10

// A Handler takes the PDUs of a connection. Headers and data are valid during
// the call only. Additional header segments are skipped.
type Handler interface {
	// Sink is asked, once, about a PDU whose data has not all come. It refuses
	// the PDU, or returns where the data is to go: exactly h.DataLength() bytes,
	// which must stay valid until Handle. With nil, the data is buffered.
	Sink(h *iscsi.Header) ([]byte, error)
	// Handle takes a PDU. If placed, data is what Sink returned, now filled.
	Handle(h *iscsi.Header, data []byte, placed bool) error
}

// A Conn is for one goroutine, except for Wake and Close.
type Conn struct {
	*batchio.Conn
	// HeaderDigest and DataDigest apply to the PDUs that begin after they are set.
	HeaderDigest, DataDigest bool

	header iscsi.Header
	// open is set from a PDU's header until its data has been handled.
	open       bool
	sink, room []byte // room is the unfilled end of sink
}

// New takes over tcp, which it closes whatever the outcome.
func New(tcp *net.TCPConn) (*Conn, error) {
	conn, err := batchio.New(tcp)
	if err != nil {
		return nil, err
	}
	return &Conn{Conn: conn}, nil
}

// Send adds a PDU to the batch. data must have the length that h declares, and
// stay as it is until Flush.
func (c *Conn) Send(h *iscsi.Header, data []byte) {
	header := c.Reserve(iscsi.HeaderLength)
	copy(header, h[:])
	if c.HeaderDigest {
		sum := digest(header, nil)
		le.PutUint32(c.Reserve(digestLength), sum)
	}
	c.Borrow(data)
	padding := c.Reserve(iscsi.Padding(len(data)))
	clear(padding)
	if c.DataDigest && len(data) > 0 {
		sum := digest(data, padding)
		le.PutUint32(c.Reserve(digestLength), sum)
	}
}

// A digest is a CRC32C, which goes on the wire little-endian (RFC 7143 13.1).
const digestLength = 4

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func digest(data, padding []byte) uint32 {
	return crc32.Update(crc32.Checksum(data, castagnoli), castagnoli, padding)
}

// MidPDU reports whether part of a PDU has come.
func (c *Conn) MidPDU() bool { return c.open || len(c.Buffered()) > 0 }

// Receive reads once, as [batchio.Conn.Fill] does, and hands over every PDU
// that is then complete. An error, the handler's too, ends the connection.
func (c *Conn) Receive(handler Handler, deadline time.Time) error {
	n, err := c.Fill(c.room, deadline)
	if err != nil {
		return err
	}
	c.room = c.room[n:]
	for len(c.room) == 0 {
		if !c.open {
			if err := c.begin(handler); err != nil || !c.open || len(c.room) > 0 {
				return err
			}
		}
		length := c.header.DataLength()
		data, placed, padding := c.sink, c.sink != nil, iscsi.Padding(length)
		in, rest, digested := c.Buffered(), padding, c.DataDigest && length > 0
		if !placed {
			rest += length
		}
		if digested {
			rest += digestLength
		}
		if len(in) < rest {
			break
		}
		c.Discard(rest)
		if !placed {
			data, in = in[:length], in[length:]
		}
		if digested && digest(data, in[:padding]) != le.Uint32(in[padding:]) {
			return fmt.Errorf("the data of a %v does not match its digest: something on the way damages data", c.header.Opcode())
		}
		c.open, c.sink = false, nil
		if err := handler.Handle(&c.header, data, placed); err != nil {
			return err
		}
	}
	return nil
}

// begin opens the next PDU, if its headers have come.
func (c *Conn) begin(handler Handler) error {
	in := c.Buffered()
	if len(in) < iscsi.HeaderLength {
		return nil
	}
	c.header = iscsi.Header(in)
	headers := iscsi.HeaderLength + c.header.AHSLength()
	if c.HeaderDigest {
		headers += digestLength
	}
	if len(in) < headers {
		return nil
	}
	if end := headers - digestLength; c.HeaderDigest && digest(in[:end], nil) != le.Uint32(in[end:]) {
		return errors.New("a header does not match its digest: something on the way damages data")
	}
	c.Discard(headers)
	in, c.open = in[headers:], true
	length := c.header.DataLength()
	if len(in) >= length {
		return nil
	}
	sink, err := handler.Sink(&c.header)
	switch {
	case err != nil:
		return err
	case sink != nil:
		c.sink, c.room = sink, sink[copy(sink, in):length]
		c.Discard(len(in))
	case length > MaxWhole:
		return fmt.Errorf("%v has %d bytes of data, more than the %d supported", c.header.Opcode(), length, MaxWhole)
	}
	return nil
}
