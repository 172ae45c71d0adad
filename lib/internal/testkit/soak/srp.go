package soak

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/srpclient"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const (
	srpGUID, srpInitiator = "0000000000000001", "ib.00000000000000000000000000000002"
	srpTarget             = "ib.fe800000000000000000000000000001"

	maxImmediate  = 8192
	pieceSize     = 24 << 10 // of an indirect buffer
	tableSize     = (slotSize/pieceSize + 1) * srp.DescriptorLength
	abandonedTags = 1 << 32
	busyPause     = 2 * time.Millisecond
)

type srpClient struct {
	channel        *srpclient.Channel
	commands       [depth]*command
	tables         [depth * tableSize]byte
	memory, tabled srp.Descriptor
	abandoned      uint64
}

// dialSRP lets the target reach memory, which has a slot for each command's data.
func dialSRP(addr netip.AddrPort, memory []byte) (client, error) {
	ctx, cancel := context.WithTimeout(context.Background(), storetest.Patience)
	defer cancel()
	channel, err := srpclient.Dial(ctx, iwarp.Provider{}, verbs.Addr{IP: addr}, srpclient.LinuxLogin(srp.PortID{15: 2}, srp.PortID{7: 1, 15: 1}))
	if err != nil {
		return nil, err
	}
	s := &srpClient{channel: channel}
	if s.memory, err = channel.Expose(memory); err == nil {
		s.tabled, err = channel.Expose(s.tables[:])
	}
	if err != nil {
		return nil, errors.Join(err, channel.Close())
	}
	return s, nil
}

func part(whole srp.Descriptor, offset, length int) srp.Descriptor {
	return srp.Descriptor{Addr: whole.Addr + uint64(offset), Key: whole.Key, Len: uint32(length)}
}

// describe uses every format, by the command's size.
func (s *srpClient) describe(c *command) srp.Buffer {
	size, start := len(c.data), c.slot*slotSize
	switch {
	case size == 0:
		return srp.Buffer{}
	case size <= maxImmediate && c.opcode == wire.Write16:
		return srp.Buffer{Format: srp.FormatImmediate, Length: uint32(size), Data: c.data}
	case size <= pieceSize:
		return srp.Buffer{Format: srp.FormatDirect, Length: uint32(size), Inline: part(s.memory, start, size).Append(nil)}
	}
	table := s.tables[c.slot*tableSize:][:0]
	for at := 0; at < size; at += pieceSize {
		table = part(s.memory, start+at, min(pieceSize, size-at)).Append(table)
	}
	return srp.Buffer{
		Format: srp.FormatIndirect, Length: uint32(size),
		Table: part(s.tabled, c.slot*tableSize, len(table)), Inline: table[:2*srp.DescriptorLength],
	}
}

func (s *srpClient) submit(c *command) {
	s.commands[c.slot] = c
	request := srp.Command{Tag: uint64(c.slot), CDB: c.cdb()}
	if c.opcode == wire.Write16 {
		request.Out = s.describe(c)
	} else {
		request.In = s.describe(c)
	}
	s.channel.Command(&request)
}

func (s *srpClient) abandon(lun uint16, block int) {
	s.abandoned++
	s.channel.Command(&srp.Command{
		Tag: abandonedTags + s.abandoned, LUN: wire.EncodeLUN(lun), CDB: daemontest.BlockCDB(wire.Write16, block*blockSize, blockSize),
		Out: srp.Buffer{Format: srp.FormatImmediate, Length: blockSize, Data: make([]byte, blockSize)},
	})
}

func (s *srpClient) wait(limit time.Duration) (answered []*command, err error) {
	responses, err := s.channel.Exchange(time.Now().Add(limit))
	for _, response := range responses {
		if response.Tag > abandonedTags {
			continue
		}
		if response.Tag >= depth || s.commands[response.Tag] == nil {
			return answered, fmt.Errorf("a response has the tag %d, which is not in flight", response.Tag)
		}
		c, status := s.commands[response.Tag], wire.Status(response.Status)
		sense, _ := wire.ParseSense(response.Sense) // most have none
		switch {
		case status == wire.Busy, status == wire.TaskSetFull, sense.Key == wire.UnitAttention:
			time.Sleep(busyPause)
			s.submit(c)
			continue
		case status != wire.Good:
			c.err = fmt.Errorf("%v, %v", status, sense)
		case response.InResidual != 0 || response.OutResidual != 0:
			c.err = errors.New("the target did not move all of the data")
		}
		s.commands[c.slot], answered = nil, append(answered, c)
	}
	return answered, err
}

func (s *srpClient) close() { _ = s.channel.Close() }
