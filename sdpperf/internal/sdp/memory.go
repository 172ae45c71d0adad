package sdp

import (
	"sync/atomic"

	"rdmastor/internal/sys/buffer"
	wire "rdmastor/pdu/sdp"
	"rdmastor/verbs"
)

const (
	// maxPayload is the most of the stream that one Data message carries.
	maxPayload = 32 << 10
	bufferSize = wire.HeaderLength + maxPayload

	receiveCount = 32
	sendCount    = 16

	// maxTransfer is the most of a caller's buffer that is registered at once.
	maxTransfer = 4 << 20
)

var registeredBytes atomic.Int64

// RegisteredBytes counts the memory that this process's streams have registered.
func RegisteredBytes() int64 { return registeredBytes.Load() }

// memory is a connection's own buffers: those for receiving, then for sending.
type memory struct {
	buffers    []byte
	key        uint32
	registered int // bytes, the callers' included
}

func (m *memory) receiveBuffer(i int) []byte { return m.buffers[i*bufferSize:][:bufferSize:bufferSize] }

// sendBuffer returns the buffer of the connection's nth Send.
func (m *memory) sendBuffer(n uint64) []byte {
	return m.receiveBuffer(receiveCount + int(n%sendCount))
}

func (m *memory) countRegistered(bytes int) {
	m.registered += bytes
	registeredBytes.Add(int64(bytes))
}

func (m *memory) unmap() {
	if m.buffers != nil {
		buffer.Unmap(m.buffers)
		m.buffers = nil
	}
}

// prepare posts the receive buffers. It runs before c is shared.
func (c *Conn) prepare(link verbs.Conn) (err error) {
	c.unmap() // a dialler may try one provider after another
	if c.buffers, err = buffer.Map((receiveCount + sendCount) * bufferSize); err != nil {
		return err
	}
	region, err := link.Register(c.buffers, 0)
	if err != nil {
		return err
	}
	c.key = region.LocalKey
	receives := make([]verbs.Receive, receiveCount)
	for i := range receives {
		receives[i] = verbs.Receive{ID: uint64(i), Data: c.receiveBuffer(i), LocalKey: c.key}
	}
	return link.PostReceive(receives)
}

// register lends a caller's buffer to the link until deregister.
func (c *Conn) register(p []byte, access verbs.Access) (verbs.Region, error) {
	region, err := c.link.Register(p, access)
	if err == nil {
		c.countRegistered(len(p))
	}
	return region, err
}

func (c *Conn) deregister(p []byte, region verbs.Region) {
	if c.err != nil {
		return // the link's end took every region with it
	}
	c.countRegistered(-len(p))
	if err := c.link.Deregister(region); err != nil {
		c.fail(err)
	}
}

func (c *Conn) transferLimit() int { return min(maxTransfer, c.info.MaxMessage) }
