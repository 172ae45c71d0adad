package trace

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"rdmastor/internal/cli"
)

var be = binary.BigEndian

const (
	// Wireshark looks for iSCSI on this port only, so every target appears on it.
	iscsiPort  = 3260
	maxComment = 2048
)

// An event is a PDU, or the end of a connection.
type event struct {
	flow *flow
	record
	ends  bool
	cause string
}

// A capture turns events into pcapng. Each connection is a made-up TCP stream.
type capture struct {
	bytes.Buffer // what has not been taken yet
	writer       *pcapgo.NgWriter
	packet       gopacket.SerializeBuffer
	streams      map[*flow]*stream
}

type stream struct {
	target, initiator netip.AddrPort
	// The next sequence numbers.
	received, sent uint32
}

func newCapture(program string) (*capture, error) {
	c := &capture{packet: gopacket.NewSerializeBuffer(), streams: map[*flow]*stream{}}
	var err error
	c.writer, err = pcapgo.NewNgWriterInterface(&c.Buffer,
		pcapgo.NgInterface{Name: program, LinkType: layers.LinkTypeRaw, TimestampResolution: 9},
		pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{
			Application: program + " " + cli.Version(),
			Comment:     "rdmastor-trace 1: the IP and TCP headers are made up; disk data and authentication values are left out",
		}})
	return c, err
}

// add also notes how many events were lost before e.
func (c *capture) add(e *event, lost uint64) error {
	s := c.streams[e.flow]
	if s == nil {
		var err error
		if s, err = c.open(e); err != nil {
			return err
		}
	}
	segment, direction := layers.TCP{ACK: true, PSH: true}, e.direction
	var payload []byte
	var missing int
	var comment string
	switch {
	case e.ends:
		delete(c.streams, e.flow)
		segment, direction, comment = layers.TCP{ACK: true, FIN: true}, Sent, "ended"
		if e.cause != "" {
			comment += ": " + e.cause
		}
	case e.flow.protocol == SRP:
		payload, comment = showSRP(e.flow, &e.record)
	default:
		payload, missing, comment = showISCSI(e.flow.protocol, &e.record)
	}
	if lost > 0 {
		comment = fmt.Sprintf("(%d PDUs before this one came too fast to be traced) %s", lost, comment)
	}
	return c.write(s, e.at, direction, segment, payload, missing, comment)
}

// open writes a handshake, which parts this stream from an earlier one with its ports.
func (c *capture) open(e *event) (*stream, error) {
	f := e.flow
	s := &stream{target: f.local, initiator: f.remote, received: rand.Uint32(), sent: rand.Uint32()}
	if f.protocol != SRP {
		s.target = netip.AddrPortFrom(f.local.Addr(), iscsiPort)
	}
	c.streams[f] = s
	comment := fmt.Sprintf("%s from %v to %v", [...]string{ISCSI: "iSCSI", ISER: "iSER", SRP: "SRP"}[f.protocol], f.remote, f.local)
	return s, errors.Join(
		c.write(s, e.at, Received, layers.TCP{SYN: true}, nil, 0, comment),
		c.write(s, e.at, Sent, layers.TCP{SYN: true, ACK: true}, nil, 0, ""))
}

type networkLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

// write adds a packet that had missing more bytes after payload.
func (c *capture) write(s *stream, at int64, direction Direction, segment layers.TCP, payload []byte, missing int, comment string) error {
	payload = append(payload[:len(payload):len(payload)], make([]byte, missing)...)
	from, to, next, acknowledged := s.initiator, s.target, &s.received, s.sent
	if direction == Sent {
		from, to, next, acknowledged = s.target, s.initiator, &s.sent, s.received
	}
	segment.SrcPort, segment.DstPort, segment.Seq, segment.Window = layers.TCPPort(from.Port()), layers.TCPPort(to.Port()), *next, 0xffff
	if segment.ACK {
		segment.Ack = acknowledged
	}
	if *next += uint32(len(payload)); segment.SYN {
		*next++
	}
	source, destination := from.Addr().As16(), to.Addr().As16()
	var ip networkLayer = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolTCP, SrcIP: source[:], DstIP: destination[:]}
	if from.Addr().Is4() && to.Addr().Is4() {
		ip = &layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolTCP, SrcIP: source[12:], DstIP: destination[12:]}
	}
	err := errors.Join(segment.SetNetworkLayerForChecksum(ip), gopacket.SerializeLayers(c.packet,
		gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, &segment, gopacket.Payload(payload)))
	if err != nil {
		return err
	}
	var options pcapgo.NgPacketOptions
	if comment != "" {
		options.Comments = []string{cli.Clip(cli.Printable(comment), maxComment)}
	}
	packet := c.packet.Bytes()
	kept := packet[:len(packet)-missing]
	return c.writer.WritePacketWithOptions(
		gopacket.CaptureInfo{Timestamp: time.Unix(0, at), CaptureLength: len(kept), Length: len(packet)}, kept, options)
}

// take returns what has been added since the last call. It is valid until the next add.
func (c *capture) take() ([]byte, error) {
	err := c.writer.Flush()
	return c.Next(c.Len()), err
}
