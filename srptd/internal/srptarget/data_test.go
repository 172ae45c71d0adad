package srptarget_test

import (
	"bytes"
	"testing"

	"rdmastor/internal/server/scsi"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

func TestEveryKindOfDescriptor(t *testing.T) {
	r := newRig(t)
	p := r.login()
	for i, test := range []struct {
		name     string
		size     int
		describe func([]byte) srp.Buffer
	}{
		{"direct", 512, p.direct},
		{"direct, longest", scsi.MaxTransfer, p.direct},
		{"immediate", 8192, immediate},
		{"indirect", 65536, func(data []byte) srp.Buffer { return p.indirect(data, 7001, 12) }},
		{"outside table", 1 << 20, func(data []byte) srp.Buffer { return p.indirect(data, 4000, 12) }},
		{"outside table, none inline", scsi.MaxTransfer, func(data []byte) srp.Buffer { return p.indirect(data, 4096, 0) }},
	} {
		for _, lun := range []uint16{slowLUN, ramLUN} {
			offset, data, back := 512*i, noise(byte(i), test.size), make([]byte, test.size)
			if status := p.write(lun, offset, test.describe(data)); status != wire.Good || !bytes.Equal(r.Stored(lun, offset, test.size), data) {
				t.Errorf("%s, LUN %d: the write gave %v, or stored other bytes", test.name, lun, status)
			}
			buffer := test.describe(back)
			if buffer.Format == srp.FormatImmediate {
				continue
			}
			if response := p.await(p.start(lun, blockCDB(wire.Read16, offset, test.size), buffer)); response.InResidual != 0 || !bytes.Equal(back, data) {
				t.Errorf("%s, LUN %d: the read gave %+v, or other bytes", test.name, lun, response)
			}
		}
	}
	if got := r.Host.Sessions()[0].Channels[0]; got.Immediate != 2 || got.Tables != 8 || got.Commands != 22 || p.Credits != credits {
		t.Errorf("counted %+v, and %d credits are left", got, p.Credits)
	}
}

func TestResidualsAndSense(t *testing.T) {
	p := newRig(t).login()
	for _, test := range []struct {
		opcode     wire.Opcode
		asks, room int
		in, out    int64
		sense      wire.SenseCode
	}{
		{opcode: wire.Read16, asks: 512, room: 2000, in: -1488},
		{opcode: wire.Read16, asks: 1024, room: 200, in: 824},
		{opcode: wire.Read16, asks: 512, in: 512},
		{opcode: wire.Write16, asks: 512, room: 2000, out: -1488},
		{opcode: wire.Write16, asks: 1024, room: 512, out: 512},
		{opcode: wire.Write16, asks: 512, out: 512},
		{opcode: wire.Write16, asks: 2 * diskSize, room: 512, out: -512, sense: wire.LBAOutOfRange},
	} {
		var buffer srp.Buffer
		if test.room > 0 {
			buffer = p.indirect(make([]byte, test.room), 100, 1)
		}
		response := p.await(p.start(ramLUN, blockCDB(test.opcode, 0, test.asks), buffer))
		sense, _ := wire.ParseSense(response.Sense)
		if response.InResidual != test.in || response.OutResidual != test.out || sense.Code != test.sense {
			t.Errorf("%+v: got %+v", test, response)
		}
	}
}

func TestAMalformedRequestEndsOnlyItsChannel(t *testing.T) {
	write := func(change func(*srp.Buffer)) func(*peer) {
		return func(p *peer) {
			buffer := p.indirect(noise(1, 4096), 1024, 4)
			change(&buffer)
			p.start(ramLUN, blockCDB(wire.Write16, 0, 4096), buffer)
		}
	}
	for words, send := range map[string]func(*peer){
		"is empty":           func(p *peer) { p.Raw(nil) },
		"unknown type":       func(p *peer) { p.Raw([]byte{0x77}) },
		"a command has 20":   func(p *peer) { p.Raw(append([]byte{byte(srp.TypeCommand)}, make([]byte, 19)...)) },
		"request has 1":      func(p *peer) { p.Raw([]byte{byte(srp.TypeTaskManagement)}) },
		"answers no request": func(p *peer) { p.Raw((&srp.Credit{Type: srp.TypeCreditResponse}).Append(nil)) },
		"no room for 4096":   write(func(b *srp.Buffer) { *b = immediate(noise(1, 4096)); b.Data = b.Data[:512] }),
		"add up to 4096":     write(func(b *srp.Buffer) { b.Length = 8192 }),
		"add up to 3072":     write(func(b *srp.Buffer) { b.Inline, b.Table.Len = nil, 48 }),
		"does not fit":       write(func(b *srp.Buffer) { b.Table.Len = 16 }),
		"the limit is":       write(func(b *srp.Buffer) { b.Table.Len = 1 << 30 }),
		"end of memory":      write(func(b *srp.Buffer) { copy(b.Inline, bytes.Repeat([]byte{0xff}, 8)) }),
		"Terminate":          write(func(b *srp.Buffer) { b.Inline[11]++ }),
		"without a credit": func(p *peer) {
			p.rig.Slow.HoldWrite(p.rig)
			for range credits + 1 {
				p.startWrite(slowLUN, 0, immediate(noise(1, 512)))
			}
		},
	} {
		t.Run(words, func(t *testing.T) {
			r := newRig(t)
			sibling, p := r.login(), r.login(addChannel)
			send(p)
			p.awaitDrop(words)
			back := noise(2, 4096)
			if response := sibling.await(sibling.start(ramLUN, blockCDB(wire.Read16, 0, 4096), sibling.direct(back))); !bytes.Equal(back, make([]byte, 4096)) {
				t.Errorf("the other channel then got %+v, or bytes of the bad command", response)
			}
		})
	}
}
