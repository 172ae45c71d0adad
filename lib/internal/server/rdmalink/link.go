// Package rdmalink is the target's end of an RDMA connection, as iSER and SRP
// both use it: messages in and out, and data pushed to or pulled from the
// initiator's memory, all in batches.
package rdmalink

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/sys/buffer"
	"rdmastor/verbs"
)

const (
	// SendDepth and OutboundReads are for the connection's verbs.Config, which may set Borrow.
	SendDepth     = 256
	OutboundReads = 16
	// SpareInboxes let receives be posted again so many at a time. They count in
	// the connection's ReceiveDepth.
	SpareInboxes = 16

	// A batch is posted early at this size, so that the initiator works meanwhile.
	batchBytes = 64 << 10
	// Borrowed data that the socket does not take is copied; this bounds that.
	congestedBytes = 1 << 20
)

// A Handler takes what a Link delivers.
type Handler interface {
	// Message takes a Send, which is valid during the call. An error ends the
	// connection.
	Message(data []byte) error
	// Sent says that the message given for t, and all before it, have left.
	Sent(t *scsi.Task)
	// Pulled says that every Pull for t has ended, or else that a PullOwn has
	// brought own, which is valid during the call.
	Pulled(t *scsi.Task, own []byte)
}

// Remote is a range of the initiator's memory, starting at Addr.
type Remote struct {
	Addr uint64
	Key  uint32
}

// A Link is for one goroutine, except for Wake.
type Link struct {
	conn    verbs.Conn
	info    verbs.Info
	handler Handler
	// locked counts the link's own memory. It is nil in software, which locks none.
	locked *buffer.Account
	pinned int

	inboxes  []verbs.Receive // by ID
	mappings []mapping
	filling  int  // the inbox that the next message comes to
	drained  bool // the last Receive left no completion behind
	reposts  []verbs.Receive
	spares   int // how many reposts may wait

	outboxes       *buffer.Pool
	work           []verbs.Work
	batched        int    // bytes pushed in work
	pushed         int    // bytes pushed since the last message
	unsentData     int    // bytes pushed and not known to have left
	unsentMessages int    // bytes
	sends          []send // oldest first
	settled        int    // those of them that are known to have left
	lastSend       int    // its index in work, if batchedSends > 0
	batchedSends   uint64
	pulls          pulls
	progress       uint64

	completions     [128]verbs.Completion
	err             error
	transportFailed bool
}

// A mapping holds count inboxes, from the one with the ID first on.
type mapping struct {
	memory               []byte
	first, count, stride int
}

// A send is what a message holds until it has left.
type send struct {
	task   *scsi.Task
	outbox buffer.Buffer
	pushed int
}

// New starts a link on a connection that is being prepared.
func New(conn verbs.Conn, handler Handler, account *buffer.Account) *Link {
	l := &Link{conn: conn, handler: handler}
	if conn.Info().Device != "" {
		l.locked = account
	}
	l.outboxes = l.ownPool(buffer.MaxSize, 0)
	l.pulls.owned = l.ownPool(2*buffer.MaxSize, verbs.ReadSink)
	return l
}

// Established must be called once the connection is, and returns its Info.
func (l *Link) Established() verbs.Info {
	l.info = l.conn.Info()
	l.pulls.limit = max(1, l.info.OutboundReads)
	return l.info
}

// QueueConfig fits a SCSI queue to the connection.
func (l *Link) QueueConfig() scsi.QueueConfig {
	return scsi.QueueConfig{Register: l.registrar(verbs.ReadSink | verbs.RelaxedOrder), Borrow: l.borrows()}
}

func (l *Link) borrows() bool { return l.info.MaxInline >= l.info.MaxMessage }

// AddInboxes makes room for count more messages of size bytes, for the
// connection's life. The first time that it is for several, it adds the spares.
func (l *Link) AddInboxes(count, size int) error {
	if count > 1 && l.spares == 0 {
		l.spares, count = SpareInboxes, count+SpareInboxes
	}
	stride := (size + 63) &^ 63
	if err := l.pin(count * stride); err != nil {
		return err
	}
	memory, err := buffer.Map(count * stride)
	if err != nil {
		return err
	}
	first := len(l.inboxes)
	l.mappings = append(l.mappings, mapping{memory, first, count, stride})
	key, _, err := l.registrar(verbs.RelaxedOrder)(memory)
	if err != nil {
		return err
	}
	for i := range count {
		l.inboxes = append(l.inboxes, verbs.Receive{ID: uint64(first + i), Data: memory[i*stride:][:size], LocalKey: key})
	}
	return l.conn.PostReceive(l.inboxes[first:])
}

// Trim frees the memory behind empty inboxes, where no adapter has it pinned.
// Software fills them only within Receive, and in turn.
func (l *Link) Trim() {
	l.outboxes.Trim()
	l.pulls.owned.Trim()
	if l.info.Device != "" || !l.drained {
		return
	}
	for _, m := range l.mappings {
		start, end := 0, 0 // of an inbox that may hold part of a message
		if i := l.filling - m.first; i >= 0 && i < m.count {
			start, end = i*m.stride, (i+1)*m.stride
		}
		buffer.Forget(m.memory, 0, start)
		buffer.Forget(m.memory, end, len(m.memory))
	}
}

// Send adds a message to the batch and returns its size bytes, every one of
// which the caller sets at once. If t is not nil, Handler.Sent is called for it.
func (l *Link) Send(size int, t *scsi.Task) []byte {
	outbox, err := l.outboxes.Get(size)
	if errors.Is(err, buffer.ErrFull) {
		err = errors.New("the initiator keeps sending but takes no replies, or locked memory has run out")
	}
	if err != nil {
		l.Fail(err)
		return make([]byte, size)
	}
	l.sends = append(l.sends, send{task: t, outbox: outbox, pushed: l.pushed})
	l.pushed = 0
	l.unsentMessages += size
	l.lastSend = len(l.work)
	l.batchedSends++
	l.work = append(l.work, verbs.Work{Op: verbs.OpSend, Quiet: true, Data: outbox.Data, LocalKey: outbox.Key})
	return outbox.Data
}

// Invalidate has the message just added revoke the initiator's key, if the
// adapter can. That spares the initiator a work request.
func (l *Link) Invalidate(key uint32) {
	if l.info.SendInvalidate && l.err == nil {
		last := &l.work[l.lastSend]
		last.Op, last.RemoteKey = verbs.OpSendInvalidate, key
	}
}

// Push adds an RDMA Write of data, a part of t.Data, to the batch. A Send for t
// must follow.
func (l *Link) Push(t *scsi.Task, data []byte, to Remote) {
	if l.batched >= batchBytes {
		l.post()
	}
	l.batched += len(data)
	l.pushed += len(data)
	l.unsentData += len(data)
	for len(data) > 0 {
		n := min(len(data), l.info.MaxMessage)
		l.work = append(l.work, verbs.Work{
			Op: verbs.OpWrite, Quiet: true, Inline: t.Borrowed(), Data: data[:n], LocalKey: t.Key(),
			RemoteKey: to.Key, RemoteAddr: to.Addr,
		})
		data, to.Addr = data[n:], to.Addr+uint64(n)
	}
}

// Congested reports whether no more data should be pushed for now.
func (l *Link) Congested() bool { return l.unsentData >= congestedBytes && l.borrows() }

// Flow estimates the data that waits in the provider's own memory, and counts the
// Reads and replies that have completed. It is never sure of delivery: a
// disconnect can overtake a completed Send.
func (l *Link) Flow() session.Flow {
	if l.Congested() {
		return session.Flow{Copied: l.unsentData, Progress: l.progress}
	}
	return session.Flow{Progress: l.progress}
}

// Unsent counts the bytes of messages that have not left.
func (l *Link) Unsent() int { return l.unsentMessages }

// Fail ends the connection at the next Flush, with the first cause given.
func (l *Link) Fail(cause error) {
	if l.err == nil {
		l.err = cause
	}
}

// HasTransportFailed reports whether Flush or Receive has returned an error of the
// RDMA connection, such as a disconnect, as opposed to one from Fail or the Handler.
func (l *Link) HasTransportFailed() bool { return l.transportFailed }

// Flush posts the batch.
func (l *Link) Flush() error {
	l.startPulls()
	l.post()
	return l.err
}

// post returns receives first, since the messages grant the right to fill them.
func (l *Link) post() {
	if len(l.reposts) > l.spares && l.err == nil {
		l.err, l.reposts = l.conn.PostReceive(l.reposts), l.reposts[:0]
		l.transportFailed = l.err != nil
	}
	// One completion stands for all the messages of a batch, and its ID counts them.
	if l.batchedSends > 0 {
		last := &l.work[l.lastSend]
		last.ID, last.Quiet, l.batchedSends = l.batchedSends, false, 0
	}
	if len(l.work) > 0 && l.err == nil {
		l.err = l.conn.Post(l.work)
		l.transportFailed = l.err != nil
	}
	l.work, l.batched = l.work[:0], 0
}

// Receive waits as verbs.Conn.Poll does, and hands over what has completed.
func (l *Link) Receive(deadline time.Time) error {
	n, err := l.conn.Poll(l.completions[:], deadline)
	if err != nil {
		l.transportFailed = true
		return err
	}
	l.drained = n < len(l.completions)
	for i := range l.completions[:n] {
		done := &l.completions[i]
		if done.Op != verbs.OpReceive {
			l.settle(done)
			continue
		}
		inbox := l.inboxes[done.ID]
		message := done.Lent
		if message == nil {
			message = inbox.Data[:done.Len]
		}
		done.Lent = nil // or it would keep an idle socket's old buffer alive
		if err := l.handler.Message(message); err != nil {
			return err
		}
		l.reposts, l.filling = append(l.reposts, inbox), (int(done.ID)+1)%len(l.inboxes)
	}
	return nil
}

func (l *Link) settle(done *verbs.Completion) {
	if done.Op == verbs.OpRead {
		l.progress++
		l.pulled(int(done.ID))
		return
	}
	for range done.ID {
		s := l.sends[l.settled]
		l.settled++
		l.unsentData -= s.pushed
		l.unsentMessages -= len(s.outbox.Data)
		l.outboxes.Put(&s.outbox)
		if s.task != nil {
			l.progress++
			l.handler.Sent(s.task)
		}
	}
	if 2*l.settled >= len(l.sends) {
		l.sends, l.settled = slices.Delete(l.sends, 0, l.settled), 0
	}
}

// Wake makes the current Receive return, or else the next one.
func (l *Link) Wake() { l.conn.Wake() }

// Close disconnects and frees the link's memory. Nothing touches a task's
// buffer afterwards. Only Wake may follow.
func (l *Link) Close() error {
	if err := l.conn.Close(); err != nil {
		// The adapter may still hold the memory, so it is better lost than reused.
		return fmt.Errorf("closing an RDMA connection: %w", err)
	}
	l.outboxes.Close()
	l.pulls.owned.Close()
	for _, m := range l.mappings {
		buffer.Unmap(m.memory)
	}
	l.locked.Unpin(l.pinned)
	l.mappings, l.pinned = nil, 0
	return nil
}
