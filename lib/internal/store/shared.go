package store

import "rdmastor/internal/store/gateway"

// A Shared store may have other gateways, and keeps a little state for all of them.
type Shared interface {
	Store
	// Admit must precede every call that changes the store. See [gateway.Image.Admit].
	Admit(t *gateway.Ticket, connection *gateway.Connection, key string, start, end int64) error
	// Acquire is [gateway.Image.Acquire].
	Acquire(connection *gateway.Connection, key string) error
	// Fault says why hosts should use another gateway, or is nil. It does not block.
	Fault() error
	// Follow has f called now, and at each change of the state. f must not block.
	// missed says that this gateway has been away, and may have missed events.
	Follow(f func(update gateway.Update, missed bool))
	// Change is [gateway.Image.Change].
	Change(edit func(gateway.Update) (state, event []byte)) error
	// CompareAndWrite is atomic among the gateways. Both have [MaxSharedCompare] bytes.
	// It returns the index of the first byte that differs, or -1 once it has written.
	CompareAndWrite(expectedThenNew []byte, offset int64) (mismatch int, err error)
}

// MaxSharedCompare is the only length that [Shared.CompareAndWrite] takes.
const MaxSharedCompare = 512
