package rdmalink

import (
	"rdmastor/internal/sys/buffer"
	"rdmastor/verbs"
)

// queueBytes stands for what an adapter locks for a connection's queues, which
// no query tells. It allows 256 bytes for a send and 64 for a completion.
const queueBytes = 160 << 10

// registrar registers memory with the link's connection.
func (l *Link) registrar(access verbs.Access) buffer.Registrar {
	return func(memory []byte) (uint32, func(), error) {
		region, err := l.conn.Register(memory, access)
		// Deregistering fails only after Close, which has done it.
		return region.LocalKey, func() { _ = l.conn.Deregister(region) }, err
	}
}

// ownPool returns a pool for the link itself. The budget counts it but never
// refuses it, since a connection could not go on without.
func (l *Link) ownPool(limit int, access verbs.Access) *buffer.Pool {
	register := l.registrar(access)
	return buffer.NewPool(limit, func(memory []byte) (uint32, func(), error) {
		key, deregister, err := register(memory)
		if err != nil {
			return 0, nil, err
		}
		l.locked.Charge(len(memory))
		return key, func() {
			deregister()
			l.locked.Charge(-len(memory))
		}, nil
	}, nil)
}

// pin counts memory that stays locked until Close.
func (l *Link) pin(bytes int) error {
	if l.pinned == 0 {
		bytes += queueBytes
	}
	if err := l.locked.Pin(bytes); err != nil {
		return err
	}
	l.pinned += bytes
	return nil
}
