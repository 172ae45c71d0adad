package store

import (
	"errors"

	"rdmastor/internal/sys/aio"
)

// An Async store can move data with no thread or goroutine waiting for it.
type Async interface {
	Store
	// Start takes r, and never blocks. The transfer begins at the batch's next Submit,
	// at the latest. If it reports false, use Read or Write.
	Start(b *Batch, r *Request) bool
}

// A Batch is the requests of one connection's loop, for any number of stores.
type Batch = aio.Batch

// NewBatch is explained at [aio.NewBatch].
func NewBatch(resume func()) *Batch { return aio.NewBatch(resume) }

// ErrMustBlock ends a request that has to be repeated with Read or Write.
var ErrMustBlock = errors.New("the transfer needs a call that may block")

// A Request is a Read or a Write. It belongs to the store from Start until Done.
type Request struct {
	Write, Durable bool
	Data           []byte
	Offset         int64
	// Done is called once, from any goroutine, and must not block.
	Done func(error)

	transfer transfer
}

// A transfer is a request for a file.
type transfer struct {
	aio.Request
	of   *Request
	file *file
}

// Start leaves durable writes to a regular file to Write, whose flushes take turns.
func (f *file) Start(b *Batch, r *Request) bool {
	op := aio.Read
	switch {
	case f.direct == nil || !f.direct.fits(r.Data, r.Offset) || f.isCut():
		return false
	case r.Write && (f.info.ReadOnly || r.Durable && !f.isDevice):
		return false
	case r.Write && r.Durable:
		op = aio.WriteThrough
	case r.Write:
		op = aio.Write
	}
	r.transfer.of, r.transfer.file = r, f
	return b.Add(&r.transfer.Request, f.direct.file, op, r.Data, r.Offset, &r.transfer)
}

func (t *transfer) Completed(done bool, err error) {
	r, f := t.of, t.file
	switch t.file = nil; {
	case err != nil && r.Write:
		err = f.failed("writing", len(r.Data), r.Offset, err)
	case err != nil:
		err = f.failed("reading", len(r.Data), r.Offset, err)
	case !done:
		err = ErrMustBlock
	case r.Write:
		raise(&f.length, r.Offset+int64(len(r.Data)))
	}
	r.Done(err)
}
