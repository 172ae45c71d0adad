package iscsitarget

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/iscsi/tcp"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/trace"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

const (
	// A batch is sent early at this size, so that the initiator works meanwhile.
	tcpBatch = 64 << 10
	// maxBacklog is more than all of a connection's buffers and one borrowed read.
	maxBacklog = scsi.BufferLimit + 2*scsi.MaxTransfer
)

// A tcpLink moves data in Data-In, R2T and Data-Out PDUs.
type tcpLink struct {
	conn     *conn
	socket   *tcp.Conn
	bursts   []burst // by task slot
	lastTag  uint16
	batched  int
	dataOuts uint64
	answered []*scsi.Task // whose data the batch borrows
	sense    senseSegment
}

// A burst is a task's one outstanding R2T.
type burst struct {
	transferTag uint32 // NoTag if there is none
	end         int
	count       uint32 // of the task's R2Ts so far
}

func (c *conn) acceptTCP(stream *net.TCPConn) error {
	socket, err := tcp.New(stream)
	if err != nil {
		return err
	}
	l := &tcpLink{conn: c, socket: socket}
	c.Link, c.mover, c.login.link = l, l, l
	c.Recorder = c.Host.Tracer.NewRecorder(trace.ISCSI, c.Local, c.Remote)
	return nil
}

func (l *tcpLink) limit(wishes *negotiate.Params, _ []iscsi.Pair) {
	wishes.RDMAExtensions = false
	wishes.MaxRecvDataSegmentLength = min(wishes.MaxRecvDataSegmentLength, tcp.MaxWhole)
}

func (l *tcpLink) enter(depth int) (queue scsi.QueueConfig, maxReply int, err error) {
	params := &l.conn.params
	// A write to RAM would change borrowed data under its digest.
	return scsi.QueueConfig{Window: depth, Borrow: params.DataDigest == negotiate.DigestNone}, int(params.MaxXmitDataSegmentLength), nil
}

func (l *tcpLink) entered() {
	l.socket.HeaderDigest = l.conn.params.HeaderDigest == negotiate.DigestCRC32C
	l.socket.DataDigest = l.conn.params.DataDigest == negotiate.DigestCRC32C
}

func (l *tcpLink) send(h *iscsi.Header, data []byte) {
	l.conn.Recorder.ISCSI(trace.Sent, nil, h, data)
	l.socket.Send(h, data)
}

// Flow counts a backlog that drains as progress, since an R2T may be at its end.
func (l *tcpLink) Flow() session.Flow {
	if backlog := l.socket.Backlog(); backlog > 0 {
		return session.Flow{Copied: backlog, Progress: l.dataOuts + l.socket.Sent()}
	}
	return session.Flow{Progress: l.dataOuts, Delivered: true}
}

func (l *tcpLink) Trim()           {}
func (l *tcpLink) Unsent() int     { return int(l.socket.Queued() - l.socket.Sent()) }
func (l *tcpLink) Close() error    { return l.socket.Close() }
func (l *tcpLink) Wake()           { l.socket.Wake() }
func (l *tcpLink) Congested() bool { return l.socket.Backlog() > 0 }

func (l *tcpLink) Receive(deadline time.Time) error {
	err := l.socket.Receive(l, deadline)
	if err != nil && errors.Is(err, io.EOF) && l.socket.MidPDU() {
		return errors.New("the initiator disconnected in the middle of a PDU")
	}
	return err
}

func (l *tcpLink) Flush() error {
	err := l.socket.Flush()
	queue := l.conn.Queue
	if len(l.answered) > 0 && queue.Waiting() {
		l.Wake() // for the buffers that come free here
	}
	for _, t := range l.answered {
		queue.Release(t)
	}
	l.answered, l.batched = l.answered[:0], 0
	if err == nil && l.socket.Backlog() > maxBacklog {
		return errNotReading
	}
	return err
}

// Sink lets solicited data go straight to its task's buffer.
func (l *tcpLink) Sink(h *iscsi.Header) ([]byte, error) {
	err := l.conn.checkSize(h)
	var t *scsi.Task
	if err == nil && l.isSolicited(h) {
		t, err = l.solicitor(h)
	}
	if err != nil {
		l.conn.Recorder.ISCSI(trace.Received, nil, h, nil)
	}
	if t == nil {
		return nil, err
	}
	return t.Room()[:h.DataLength()], nil
}

func (l *tcpLink) Handle(h *iscsi.Header, data []byte, placed bool) error {
	l.conn.Recorder.ISCSI(trace.Received, nil, h, data)
	if h.Opcode() == iscsi.OpDataOut {
		l.dataOuts++
	}
	if !l.isSolicited(h) {
		return l.conn.handle(h, data)
	}
	l.conn.Watch.Heard = true
	t, err := l.solicitor(h)
	if t == nil {
		return err
	}
	if placed {
		t.Filled(len(data))
	} else {
		t.Place(data)
	}
	l.conn.countDataOut(t, iscsi.ParseDataOut(h).DataSN)
	b := &l.bursts[t.Slot()]
	switch {
	case t.Arrived() < b.end && h.Final():
		return fmt.Errorf("a burst ended at byte %d where the R2T asked for %d", t.Arrived(), b.end)
	case t.Arrived() < b.end:
	case t.Arrived() < len(t.Data()) && t.Status() == wire.Good:
		l.Fetch(t)
	default:
		b.transferTag = iscsi.NoTag
		l.conn.Queue.Received(t)
	}
	return nil
}

func (l *tcpLink) isSolicited(h *iscsi.Header) bool {
	return h.Opcode() == iscsi.OpDataOut && l.conn.phase == serving && iscsi.ParseDataOut(h).TransferTag != iscsi.NoTag
}

// solicitor returns the task that asked for a Data-Out. There is none, and no
// error, for data that was on its way when its task was aborted.
func (l *tcpLink) solicitor(h *iscsi.Header) (*scsi.Task, error) {
	if err := l.conn.checkSize(h); err != nil {
		return nil, err
	}
	out := iscsi.ParseDataOut(h)
	slot := int(out.TransferTag >> 16)
	if slot >= len(l.bursts) {
		return nil, fmt.Errorf("a Data-Out has the transfer tag %#x, which no R2T gave", out.TransferTag)
	}
	if l.bursts[slot].transferTag != out.TransferTag {
		return nil, nil
	}
	t := l.conn.Queue.Task(slot)
	if uint64(out.TaskTag) != t.Tag {
		return nil, errors.New("a Data-Out has another task's transfer tag")
	}
	if err := l.conn.checkDataOut(t, &out, l.bursts[slot].end); err != nil {
		return nil, err
	}
	return t, nil
}

func (l *tcpLink) begin(t *scsi.Task) error {
	*scsi.SlotOf(&l.bursts, t) = burst{transferTag: iscsi.NoTag}
	return nil
}

// Fetch sends the next R2T. Its tag is the slot and a serial number, so that
// late data for an aborted task is not taken for the slot's next one.
func (l *tcpLink) Fetch(t *scsi.Task) {
	c, b := l.conn, &l.bursts[t.Slot()]
	l.lastTag++
	b.transferTag = uint32(t.Slot())<<16 | uint32(l.lastTag)
	b.end = min(len(t.Data()), t.Arrived()+int(c.params.MaxBurstLength))
	r2t := iscsi.R2T{
		LUN: t.LUN, TaskTag: uint32(t.Tag), TransferTag: b.transferTag, Sequence: c.sequence(),
		R2TSN: b.count, Offset: uint32(t.Arrived()), Length: uint32(b.end - t.Arrived()),
	}
	b.count++
	c.dataSNs[t.Slot()] = 0
	r2t.Encode(&c.out)
	l.send(&c.out, nil)
}

func (l *tcpLink) Abandon(t *scsi.Task) bool {
	l.bursts[t.Slot()].transferTag = iscsi.NoTag
	return true
}

// Reply sends data, whose last PDU carries the status, or else a SCSI Response.
func (l *tcpLink) Reply(t *scsi.Task) {
	c := l.conn
	l.answered = append(l.answered, t)
	if len(t.Data()) == 0 {
		sense := c.encodeResponse(t, &l.sense)
		l.send(&c.out, sense) // short enough to be copied at once
		return
	}
	segment, burstLength := int(c.params.MaxXmitDataSegmentLength), int(c.params.MaxBurstLength)
	in := iscsi.DataIn{TaskTag: uint32(t.Tag), TransferTag: iscsi.NoTag}
	for offset := 0; offset < len(t.Data()); in.DataSN++ {
		burstEnd := min(len(t.Data()), (offset/burstLength+1)*burstLength)
		end := min(offset+segment, burstEnd)
		in.Offset, in.DataLength, in.Final = uint32(offset), end-offset, end == burstEnd
		if in.HasStatus = end == len(t.Data()); in.HasStatus {
			in.Overflow, in.Underflow, in.Residual = residual(t)
			in.Sequence = c.status()
		} else {
			in.Sequence = c.sequence()
		}
		in.Encode(&c.out)
		l.send(&c.out, t.Data()[offset:end])
		offset = end
	}
	if l.batched += len(t.Data()); l.batched >= tcpBatch {
		l.batched = 0
		_ = l.socket.Flush() // the turn's Flush reports the error
	}
}
