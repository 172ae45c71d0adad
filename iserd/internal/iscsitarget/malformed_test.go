package iscsitarget_test

import (
	"bytes"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

func TestAMalformedPDUEndsOnlyItsConnection(t *testing.T) {
	write := func(p *peer, length int) iscsi.SCSICommand {
		return p.newCommand(ramLUN, blockCDB(wire.Write16, 0, length), length, true)
	}
	unsolicited := func(out iscsi.DataOut) func(*peer) {
		return func(p *peer) {
			command := write(p, 4096)
			command.Final = false
			p.send(&command, nil)
			out.TaskTag, out.TransferTag = command.TaskTag, iscsi.NoTag
			p.send(&out, noise(1, out.DataLength))
		}
	}
	solicited := func(change func(*iscsi.DataOut)) func(*peer) {
		return func(p *peer) {
			command := write(p, 4096)
			p.send(&command, nil)
			h, _ := p.receive(iscsi.OpR2T)
			out := iscsi.DataOut{Final: true, DataLength: 4096, TaskTag: command.TaskTag, TransferTag: iscsi.ParseR2T(h).TransferTag}
			change(&out)
			p.send(&out, noise(1, out.DataLength))
		}
	}
	for _, test := range []struct {
		words string
		only  transport
		send  func(*peer)
	}{
		{words: "not allowed", send: func(p *peer) { p.send(&iscsi.R2T{}, nil) }},
		{words: "not allowed", send: func(p *peer) { p.send(&iscsi.LoginRequest{}, nil) }},
		{words: "is due", send: func(p *peer) { p.cmdSN++; p.startRead(ramLUN, 0, 512) }},
		{words: "in a Text Request", send: func(p *peer) {
			p.send(&iscsi.TextRequest{Immediate: true, Final: true, DataLength: 4, TransferTag: iscsi.NoTag}, text("key"))
		}},
		{words: "where 512 may be", send: func(p *peer) {
			command := write(p, 512)
			command.DataLength = 1024
			p.send(&command, noise(1, 1024))
		}},
		{words: "offset 512 where 0", send: unsolicited(iscsi.DataOut{Offset: 512, DataLength: 512})},
		{words: "runs to byte 8192", send: unsolicited(iscsi.DataOut{DataLength: 8192})},
		{words: "more than the 262144", only: overTCP, send: func(p *peer) { p.send(&iscsi.NOPOut{DataLength: iscsi.MaxDataLength}, nil) }},
		{words: "runs to byte 8192", only: overTCP, send: solicited(func(o *iscsi.DataOut) { o.DataLength = 8192 })},
		{words: "ended at byte 512", only: overTCP, send: solicited(func(o *iscsi.DataOut) { o.DataLength = 512 })},
		{words: "another task's", only: overTCP, send: solicited(func(o *iscsi.DataOut) { o.TaskTag++ })},
		{words: "no R2T gave", only: overTCP, send: solicited(func(o *iscsi.DataOut) { o.TransferTag = 0x7fff_0000 })},
		{words: "middle of a PDU", only: overTCP, send: func(p *peer) { p.sendRaw([]byte{1, 2, 3}); p.close() }},
		{words: "iser:", only: overISER, send: func(p *peer) { p.sendRaw([]byte{0x10}) }},
		{words: "no room for an iSCSI header", only: overISER, send: func(p *peer) { p.sendRaw(append([]byte{0x10}, make([]byte, 40)...)) }},
		{words: "declares", only: overISER, send: func(p *peer) { p.send(&iscsi.NOPOut{DataLength: 100}, nil) }},
		{words: "no buffer for the rest", only: overISER, send: func(p *peer) { command := write(p, 512); p.send(&command, nil) }},
		{words: "no buffer for it", only: overISER, send: func(p *peer) {
			command := p.newCommand(ramLUN, blockCDB(wire.Read16, 0, 512), 512, false)
			p.send(&command, nil)
		}},
	} {
		t.Run(test.words, func(t *testing.T) {
			for _, via := range []transport{overTCP, overISER} {
				if test.only != "" && test.only != via {
					continue
				}
				r := newRig(t)
				bystander := r.connect(via)
				bystander.isid = 1
				bystander.login()
				p := r.connect(via).login("InitialR2T=No", "TaggedBufferForSolicitedDataOnly=No")
				test.send(p)
				r.AwaitReport(test.words)
				r.Eventually("the session to end", func() bool { return len(r.Host.Sessions()) == 1 })
				if x := bystander.read(ramLUN, 0, 8192); x.status != wire.Good || !bytes.Equal(x.data, make([]byte, 8192)) {
					t.Errorf("another session then read %v, or bytes of the bad command", x.status)
				}
			}
		})
	}
}

func TestDataOutOfSequenceFailsOnlyItsWrite(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login("InitialR2T=No", "TaggedBufferForSolicitedDataOnly=No")
		command := p.newCommand(ramLUN, blockCDB(wire.Write16, 0, 4096), 4096, true)
		x := &exchange{}
		p.open[command.TaskTag], command.Final = x, false
		p.send(&command, nil)
		p.send(&iscsi.DataOut{Final: true, DataLength: 4096, TaskTag: command.TaskTag, TransferTag: iscsi.NoTag, DataSN: 3}, older)
		if p.await(x).sense.Code != wire.ProtocolCRCError || !bytes.Equal(p.read(ramLUN, 0, 4096).data, make([]byte, 4096)) {
			t.Errorf("the write gave %v, %v, or was stored", x.status, x.sense)
		}
		r.AwaitReport("DataSN 3 where 0")
	})
}

func TestDiscoveryThatTakesNoRepliesIsDropped(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via)
		p.loginWith("InitiatorName=iqn.2026-01.test:host", "SessionType=Discovery")
		data := make([]byte, 8192)
		for sent := 0; sent < 32<<20 && len(r.Host.Reports()) == 0; sent += len(data) {
			p.send(&iscsi.NOPOut{Immediate: true, DataLength: len(data), TransferTag: iscsi.NoTag}, data)
		}
		r.Eventually("a drop", func() bool { return len(r.Host.Reports()) > 0 })
	})
}

func TestStrangersAreToldApart(t *testing.T) {
	r := newRig(t, withTPG(func(g *config.TPG) { g.Portals[0].ISER = false }))
	c := r.plug(overTCP)
	c.sendRaw(bytes.Repeat([]byte("GET "), 300))
	c.awaitDrop("is the peer an iSCSI initiator?")
	c = r.plug(overTCP)
	c.sendRaw([]byte("MPA ID Req Frame"))
	c.awaitDrop(`does not have "iser": true`)
}
