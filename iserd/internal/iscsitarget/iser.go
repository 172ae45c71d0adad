package iscsitarget

import (
	"context"
	"errors"
	"fmt"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/server/rdmalink"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/trace"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	"rdmastor/verbs"
)

const (
	iserHeaders = iser.HeaderLength + iscsi.HeaderLength
	// iserSegment is the most data in a Send, either way.
	iserSegment    = loginSegment
	iserFirstBurst = 4 * iserSegment
	maxAHS         = 255 * 4
	inboxSize      = iserHeaders + maxAHS + iserSegment
	// maxInboxes serves 128 commands with all their unsolicited Data-Out.
	maxInboxes = 128*(1+iserFirstBurst/iserSegment) + maxImmediate
	// linuxReply is all the data that Linux has room for after the login of a
	// normal session, whatever it negotiated (ISER_RECV_DATA_SEG_LEN).
	linuxReply = 128
)

// An iserLink moves PDUs in Sends, and data by RDMA Write and Read.
type iserLink struct {
	conn *conn
	*rdmalink.Link
	dialect  dialect
	control  iser.Control   // of the PDU being handled
	controls []iser.Control // by task slot
	header   iscsi.Header
	sense    senseSegment
	dataOuts uint64

	helloReceived bool
	convention    addressConvention
	probes        map[*scsi.Task]addressProbe // those that are running
}

func (c *conn) acceptISER(ctx context.Context, request verbs.Request) error {
	l := &iserLink{conn: c, dialect: newDialect(request.Peer().PrivateData), probes: map[*scsi.Task]addressProbe{}}
	_, err := request.Accept(ctx, verbs.Config{
		PrivateData: iser.PrivateData{NoZeroBased: true, NoSendInvalidate: !l.dialect.invalidates}.Append(nil),
		SendDepth:   rdmalink.SendDepth, ReceiveDepth: maxInboxes + rdmalink.SpareInboxes, OutboundReads: rdmalink.OutboundReads,
		Borrow: true,
		Prepare: func(conn verbs.Conn) error {
			l.Link, c.Link = rdmalink.New(conn, l, c.Account()), l
			return l.AddInboxes(1, inboxSize) // a login goes one PDU at a time
		},
	})
	if err != nil {
		return err
	}
	info := l.Established()
	c.mover, c.login.link, c.provider, c.login.checked = l, l, info.Provider, info.CRC || info.Device != ""
	c.Recorder = c.Host.Tracer.NewRecorder(trace.ISER, c.Local, c.Remote)
	return nil
}

func (l *iserLink) limit(wishes *negotiate.Params, offers []iscsi.Pair) {
	wishes.RDMAExtensions, wishes.HeaderDigest, wishes.DataDigest = true, negotiate.DigestNone, negotiate.DigestNone
	wishes.MaxRecvDataSegmentLength = iserSegment
	wishes.InitiatorRecvDataSegmentLength, wishes.TargetRecvDataSegmentLength = iserSegment, iserSegment
	wishes.FirstBurstLength = min(wishes.FirstBurstLength, iserFirstBurst)
	l.dialect.limitUnsolicited(wishes, offers)
	if server := l.conn.server; server.options.NoImmediateData || server.unverifiedInitiators.contains(l.conn.Initiator) {
		wishes.ImmediateData, wishes.InitialR2T = false, true
	}
	wishes.FirstBurstLength = chooseFirstBurstLength(wishes, offers)
}

func (l *iserLink) enter(depth int) (queue scsi.QueueConfig, maxReply int, err error) {
	params := &l.conn.params
	maxReply = int(min(params.MaxXmitDataSegmentLength, iserSegment))
	if params.RDMAExtensions {
		maxReply = int(params.InitiatorRecvDataSegmentLength)
	}
	sends := 1 // for one command
	if l.conn.target != "" {
		if !params.TaggedBufferDeclared {
			maxReply = linuxReply
		}
		if segment := params.TargetRecvDataSegmentLength; !params.InitialR2T {
			sends += int((params.FirstBurstLength + segment - 1) / segment)
		}
	}
	queue = l.QueueConfig()
	queue.Window = min(depth, (maxInboxes-maxImmediate)/sends)
	return queue, maxReply, l.AddInboxes(queue.Window*sends+maxImmediate-1, inboxSize)
}

func (l *iserLink) entered() {}

func (l *iserLink) Flow() session.Flow {
	flow := l.Link.Flow()
	flow.Progress += l.dataOuts
	return flow
}

func (l *iserLink) Message(message []byte) error {
	opcode, err := iser.ParseOpcode(message)
	if err == nil && opcode == iser.OpHello && l.conn.phase != loggingIn {
		l.conn.Recorder.Bare(trace.Received, message)
		return l.answerHello(message)
	}
	if l.control, err = iser.ParseControl(message); err == nil && len(message) < iserHeaders {
		err = fmt.Errorf("an iSER message of %d bytes has no room for an iSCSI header", len(message))
	}
	if err != nil {
		l.conn.Recorder.Bare(trace.Received, message)
		return err
	}
	l.header = iscsi.Header(message[iser.HeaderLength:])
	start := iserHeaders + l.header.AHSLength()
	if len(message) == start && l.header.Opcode() == iscsi.OpSCSICommand && l.control.WriteValid {
		clear(l.header[5:8]) // DataSegmentLength: libiscsi 1.19 declares immediate data and sends none
	}
	end := start + l.header.DataLength()
	var data []byte
	if end <= len(message) {
		data = message[start:end]
	}
	l.conn.Recorder.ISCSI(trace.Received, message[:iser.HeaderLength], &l.header, data)
	if len(message) < end {
		return fmt.Errorf("an iSER message has %d bytes where its %v declares %d", len(message), l.header.Opcode(), end)
	}
	if l.header.Opcode() == iscsi.OpDataOut {
		l.dataOuts++
	}
	return l.conn.handle(&l.header, data)
}

// answerHello echoes the version, since Solaris sends 1 for the RFC's 10.
func (l *iserLink) answerHello(message []byte) error {
	hello, err := iser.ParseHello(message)
	if err != nil || l.conn.phase >= leaving {
		return err
	}
	l.helloReceived = true
	reply := iser.HelloReply{MaxVersion: iser.Version, CurrentVersion: iser.Version, ORD: uint16(l.LimitPulls(int(hello.IRD)))}
	switch {
	case hello.MinVersion > iser.Version || hello.IRD == 0:
		l.conn.dismiss("hello", fmt.Errorf("it needs iSER version %d and takes %d RDMA Reads; we have version %d and need one",
			hello.MinVersion, hello.IRD, iser.Version))
		reply.Reject, reply.ORD = true, 0
	case hello.MaxVersion < iser.Version:
		reply.MaxVersion, reply.CurrentVersion = hello.MaxVersion, hello.MaxVersion
	}
	message = l.Send(iser.HeaderLength, nil)
	reply.Encode(message)
	l.conn.Recorder.Bare(trace.Sent, message)
	return nil
}

func (l *iserLink) send(h *iscsi.Header, data []byte) { l.sendFor(nil, h, data) }

func (l *iserLink) sendFor(t *scsi.Task, h *iscsi.Header, data []byte) {
	message := l.Send(iserHeaders+len(data), t)
	(&iser.Control{}).Encode(message)
	copy(message[iser.HeaderLength:], h[:])
	copy(message[iserHeaders:], data)
	l.conn.Recorder.ISCSI(trace.Sent, message[:iser.HeaderLength], h, data)
}

func (l *iserLink) begin(t *scsi.Task) error {
	if t.Direction == scsi.In && t.Expected > 0 && !l.control.ReadValid {
		return errors.New("a command reads data but advertises no buffer for it")
	}
	*scsi.SlotOf(&l.controls, t) = l.control
	return nil
}

func (l *iserLink) Reply(t *scsi.Task) {
	control := &l.controls[t.Slot()]
	if len(t.Data()) > 0 {
		l.Push(t, t.Data(), rdmalink.Remote{Key: control.ReadSTag, Addr: control.ReadAddr})
	}
	sense := l.conn.encodeResponse(t, &l.sense)
	l.sendFor(t, &l.conn.out, sense)
	if stag, ok := l.dialect.revocable(control); ok {
		l.Invalidate(stag)
	}
}

func (l *iserLink) Sent(t *scsi.Task) { l.conn.Queue.Release(t) }
