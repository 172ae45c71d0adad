package srptarget_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"slices"
	"time"

	"rdmastor/internal/testkit/srpclient"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const credits = 128

var initiatorID = srp.PortID{8: 0x00, 0x02, 0xc9, 0x03, 0, 0, 0x1e, 0x79}

type peer struct {
	*srpclient.Channel
	rig      *rig
	lastTag  uint64
	answered map[uint64]srp.Response
}

func (r *rig) linuxLogin() srp.LoginRequest {
	id, err := hex.DecodeString(guid + guid)
	must(r, err)
	return srpclient.LinuxLogin(initiatorID, srp.PortID(id))
}

func addChannel(login *srp.LoginRequest) { login.AddChannel = true }

func (r *rig) dial(changes ...func(*srp.LoginRequest)) (*peer, error) {
	login := r.linuxLogin()
	for _, change := range changes {
		change(&login)
	}
	channel, err := srpclient.Dial(context.Background(), iwarp.Provider{}, verbs.Addr{IP: r.Addr}, login)
	if err != nil {
		return nil, err
	}
	r.Cleanup(func() { _ = channel.Close() })
	p := &peer{Channel: channel, rig: r, answered: map[uint64]srp.Response{}}
	if login.AddChannel {
		p.lastTag = 1 << 16 // as Linux keeps its channels' tags apart
	}
	return p, nil
}

func (r *rig) login(changes ...func(*srp.LoginRequest)) *peer {
	r.Helper()
	p, err := r.dial(changes...)
	if err != nil {
		r.Fatalf("%v; the reports are %+v", err, r.Host.Reports())
	}
	return p
}

func (p *peer) expose(data []byte) srp.Descriptor {
	d, err := p.Expose(data)
	must(p.rig, err)
	return d
}

func (p *peer) direct(data []byte) srp.Buffer {
	return srp.Buffer{Format: srp.FormatDirect, Length: uint32(len(data)), Inline: p.expose(data).Append(nil)}
}

func immediate(data []byte) srp.Buffer {
	return srp.Buffer{Format: srp.FormatImmediate, Length: uint32(len(data)), Data: data}
}

// indirect describes data in pieces of a size, of which some are in the command.
func (p *peer) indirect(data []byte, piece, inline int) srp.Buffer {
	var table []byte
	for part := range slices.Chunk(data, piece) {
		table = p.expose(part).Append(table)
	}
	return srp.Buffer{
		Format: srp.FormatIndirect, Length: uint32(len(data)), Table: p.expose(table),
		Inline: table[:min(len(table), inline*srp.DescriptorLength)],
	}
}

func (p *peer) start(lun uint16, cdb [16]byte, buffer srp.Buffer) uint64 {
	p.lastTag++
	command := srp.Command{Tag: p.lastTag, LUN: wire.EncodeLUN(lun), CDB: cdb, In: buffer}
	if wire.Opcode(cdb[0]) == wire.Write16 {
		command.In, command.Out = srp.Buffer{}, buffer
	}
	p.Command(&command)
	return p.lastTag
}

func (p *peer) startWrite(lun uint16, offset int, buffer srp.Buffer) uint64 {
	return p.start(lun, blockCDB(wire.Write16, offset, int(buffer.Length)), buffer)
}

func (p *peer) write(lun uint16, offset int, buffer srp.Buffer) wire.Status {
	p.rig.Helper()
	return wire.Status(p.await(p.startWrite(lun, offset, buffer)).Status)
}

func (p *peer) manage(function srp.Function, lun uint16, task uint64) uint64 {
	p.lastTag++
	p.Manage(srp.TaskManagement{Tag: p.lastTag, LUN: wire.EncodeLUN(lun), Function: function, TaskTag: task})
	return p.lastTag
}

// until exchanges messages until something holds, or the channel ends.
func (p *peer) until(holds func() bool) error {
	p.rig.Helper()
	for deadline := time.Now().Add(storetest.Patience); !holds(); {
		responses, err := p.Exchange(deadline)
		if err != nil {
			return err
		}
		if time.Now().After(deadline) {
			p.rig.Fatal("the target did not answer")
		}
		for _, response := range responses {
			response.Sense = bytes.Clone(response.Sense)
			p.answered[response.Tag] = response
		}
	}
	return nil
}

func (p *peer) isAnswered(tag uint64) bool {
	_, ok := p.answered[tag]
	return ok
}

func (p *peer) await(tag uint64) srp.Response {
	p.rig.Helper()
	if err := p.until(func() bool { return p.isAnswered(tag) }); err != nil {
		p.rig.Fatalf("%v; the reports are %+v", err, p.rig.Host.Reports())
	}
	return p.answered[tag]
}

// settle returns once the target has handled all that was sent before.
func (p *peer) settle() {
	p.rig.Helper()
	p.await(p.start(ramLUN, [16]byte{byte(wire.TestUnitReady)}, srp.Buffer{}))
}

func (p *peer) awaitDrop(words string) {
	p.rig.Helper()
	_ = p.until(func() bool { return false })
	p.rig.AwaitReport(words)
}
