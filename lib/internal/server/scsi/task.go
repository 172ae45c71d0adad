package scsi

import (
	"sync/atomic"
	"time"

	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/buffer"
	wire "rdmastor/pdu/scsi"
)

// A Task is a command in a queue. A transport fills in the Request, and sees the
// rest through the methods in transport.go.
type Task struct {
	Request
	slot     int
	data     []byte
	key      uint32
	borrowed bool
	arrived  int
	status   wire.Status
	sense    wire.Sense

	queue    *Queue
	state    state
	sequence uint64
	command  *command
	path     *path     // nil if the LUN is not mapped
	disk     *settings // of the path's unit
	// source and target are the path, except in a copy.
	source, target *path
	epoch          uint32 // of those three
	plan
	buffer, stash buffer.Buffer
	collecting    bool // unsolicited data is still to come
	ticks         int  // that it has seen while pending
	outOfWindow   bool
	throttling
	// arrival and storeBegan are on the queue's clock.
	arrival, storeBegan, storeTime time.Duration
	storeFailed                    bool

	ticket        gateway.Ticket
	claim         claim
	request       store.Request
	call          uint32 // the request's generation in its unit's calls
	failedFlushes uint64 // the store's, when a worker began
	aborted       atomic.Bool
	storeState    atomic.Int32
	aborts        []*countdown
	scratch       []byte
}

type state uint8

const (
	free     state = iota
	waiting        // for a limit, its turn, a buffer or an uncongested transport
	admitted       // has its buffer
	fetching
	storing
	replying
)

// access is what a command does with the store.
type access uint8

const (
	accessNone    access = iota
	accessRead           // a plain READ
	accessWrite          // a plain WRITE
	accessInspect        // any other command that reads, and a flush
	accessChange         // any other that writes
	accessReserve        // no store, but a file of reservations, or the other gateways
)

func (a access) writes() bool { return a == accessWrite || a == accessChange }

// A plan is what the CDB asks for.
type plan struct {
	access access
	moves  Direction
	wanted uint32 // bytes that the CDB asks to move
	length int    // bytes that will move
	// offset and span are the bytes of the disk that are concerned.
	offset, span int64
	durable      bool
	// plain says that run is one Read or Write of the data, which a batch can do instead.
	plain bool
	// slow commands go to a worker even on a RAM disk.
	slow bool
	// apply runs on the queue's goroutine once the data-out has come, and may
	// change the plan. run then does what access says.
	apply, run func(*Task)
}

func (t *Task) fail(key wire.SenseKey, code wire.SenseCode) {
	t.end(wire.CheckCondition)
	t.sense = wire.Sense{Key: key, Code: code}
}

func (t *Task) illegal(code wire.SenseCode) { t.fail(wire.IllegalRequest, code) }
func (t *Task) invalidField()               { t.illegal(wire.InvalidFieldInCDB) }

// expect plans to receive a parameter list, unless it is empty.
func (t *Task) expect(length uint32, apply func(*Task)) {
	if length > 0 {
		t.moves, t.wanted, t.apply = Out, length, apply
	}
}

// end gives t a status other than GOOD, with which no data-in goes.
func (t *Task) end(status wire.Status) {
	t.status, t.length = status, 0
	if t.moves != Out || t.state == free {
		t.wanted = 0
	}
}

// blank starts a response with n zeros, on t.scratch.
func (t *Task) blank(n int) []byte { return append(t.scratch[:0], make([]byte, n)...) }

// respond plans to return what a command has built on t.scratch, cut to the
// CDB's allocation length.
func (t *Task) respond(data []byte, allocation uint32) {
	t.scratch = data
	t.moves, t.wanted = In, min(uint32(len(data)), allocation)
}
