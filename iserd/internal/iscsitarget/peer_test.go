package iscsitarget_test

import (
	"slices"
	"strconv"
	"strings"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	wire "rdmastor/pdu/scsi"
	"rdmastor/verbs"
)

// A peer is an initiator written from RFC 7143 and RFC 7145, which shares
// nothing with ours but the codecs, and can break any rule.
type peer struct {
	*cable
	isid            byte
	cmdSN, maxCmdSN uint32
	lastTag         uint32
	keys            map[string]string // as the target answered
	// linuxRule makes the write address that of the first solicited byte.
	linuxRule bool
	withholds withholding
	// advertised lists the keys that commands have named.
	advertised []uint32
	open       map[uint32]*exchange
	// r2ts and dataIns count the PDUs of each kind so far.
	r2ts, dataIns int
}

// A withholding is a way of not using immediate data that was agreed on.
type withholding uint8

const (
	sendsNone withholding = iota + 1
	declaresOnly
)

// An exchange is a command and its outcome.
type exchange struct {
	tag      uint32
	data     []byte
	done     bool
	status   wire.Status
	sense    wire.Sense
	residual int // negative for an underflow
}

func (r *rig) connect(via transport) *peer {
	return &peer{cable: r.plug(via), cmdSN: 0xffff_fff0, open: map[uint32]*exchange{}}
}

func text(pairs ...string) []byte { return []byte(strings.Join(pairs, "\x00") + "\x00") }

// loginWith goes to the full feature phase in one request with just these keys.
func (p *peer) loginWith(pairs ...string) iscsi.LoginStatus {
	p.rig.Helper()
	data := text(pairs...)
	p.send(&iscsi.LoginRequest{
		Transit: true, CurrentStage: iscsi.StageOperational, NextStage: iscsi.StageFullFeature,
		DataLength: len(data), ISID: [6]byte{0x80, 5: p.isid}, CmdSN: p.cmdSN,
	}, data)
	h, reply := p.receive(iscsi.OpLoginResponse)
	answers, err := iscsi.ParsePairs(reply)
	must(p.rig, err)
	p.keys, p.maxCmdSN = map[string]string{}, h.Sequence().MaxCmdSN
	for _, answer := range answers {
		p.keys[answer.Key] = answer.Value
	}
	return iscsi.ParseLoginResponse(h).Status
}

func (p *peer) names() []string {
	names := []string{"InitiatorName=iqn.2026-01.test:host", "TargetName=" + targetName}
	if p.rdma != nil {
		names = append(names, "RDMAExtensions=Yes")
	}
	return names
}

func (p *peer) login(pairs ...string) *peer {
	p.rig.Helper()
	if status := p.loginWith(append(p.names(), pairs...)...); status != iscsi.LoginSuccess {
		p.rig.Fatalf("login: %v; the reports are %+v", status, p.rig.Host.Reports())
	}
	return p
}

func (p *peer) number(key string, otherwise int) int {
	if n, err := strconv.Atoi(p.keys[key]); err == nil {
		return n
	}
	return otherwise
}

func (p *peer) segment() int {
	return p.number("TargetRecvDataSegmentLength", p.number("MaxRecvDataSegmentLength", 8192))
}

func (p *peer) newCommand(lun uint16, cdb [16]byte, length int, write bool) iscsi.SCSICommand {
	p.lastTag++
	p.cmdSN++
	return iscsi.SCSICommand{
		Final: true, Read: !write && length > 0, Write: write, Attribute: iscsi.AttributeSimple, LUN: wire.EncodeLUN(lun),
		TaskTag: p.lastTag, ExpectedLength: uint32(length), CmdSN: p.cmdSN - 1, CDB: cdb,
	}
}

// start sends a command with all the unsolicited data that the keys allow.
func (p *peer) start(command iscsi.SCSICommand, data []byte) *exchange {
	x := &exchange{tag: command.TaskTag, data: data}
	p.open[x.tag] = x
	unsolicited := 0
	if command.Write && p.withholds == 0 {
		firstBurst := min(len(data), p.number("FirstBurstLength", 65536))
		if p.keys["ImmediateData"] != "No" {
			command.DataLength = min(firstBurst, p.segment())
		}
		if unsolicited = command.DataLength; p.keys["InitialR2T"] == "No" {
			unsolicited = firstBurst
		}
		command.Final = unsolicited == command.DataLength
	}
	var control iser.Control
	if p.rdma != nil && len(data) > unsolicited {
		region, err := p.rdma.Register(data, verbs.RemoteRead|verbs.RemoteWrite|verbs.RemoteInvalidate)
		must(p.rig, err)
		p.advertised = append(p.advertised, region.RemoteKey)
		control = iser.Control{ReadValid: true, ReadSTag: region.RemoteKey, ReadAddr: region.Addr}
		if command.Write {
			control = iser.Control{WriteValid: true, WriteSTag: region.RemoteKey, WriteAddr: region.Addr}
		}
		if p.linuxRule {
			control.WriteAddr += uint64(unsolicited)
		}
	}
	immediate := command.DataLength
	if command.Write && p.withholds == declaresOnly {
		command.DataLength = min(len(data), p.segment())
	}
	p.sendWith(control, &command, data[:immediate])
	p.sendBurst(x, iscsi.NoTag, immediate, unsolicited)
	return x
}

func (p *peer) sendBurst(x *exchange, transferTag uint32, offset, end int) {
	out := iscsi.DataOut{TaskTag: x.tag, TransferTag: transferTag}
	for data := range slices.Chunk(x.data[offset:end], p.segment()) {
		out.Offset, out.DataLength, out.Final = uint32(offset), len(data), offset+len(data) == end
		p.send(&out, data)
		offset += len(data)
		out.DataSN++
	}
}

func (p *peer) startWrite(lun uint16, offset int, data []byte) *exchange {
	return p.start(p.newCommand(lun, blockCDB(wire.Write16, offset, len(data)), len(data), true), data)
}

func (p *peer) startRead(lun uint16, offset, length int) *exchange {
	return p.start(p.newCommand(lun, blockCDB(wire.Read16, offset, length), length, false), make([]byte, length))
}

func (p *peer) write(lun uint16, offset int, data []byte) *exchange {
	p.rig.Helper()
	return p.await(p.startWrite(lun, offset, data))
}

func (p *peer) read(lun uint16, offset, length int) *exchange {
	p.rig.Helper()
	return p.await(p.startRead(lun, offset, length))
}

func (p *peer) await(x *exchange) *exchange {
	p.rig.Helper()
	for !x.done {
		if h, _ := p.step(); h != nil {
			p.rig.Fatalf("got %v while waiting for a command", h.Opcode())
		}
	}
	return x
}

// step takes one PDU, and returns it unless it belongs to a command.
func (p *peer) step() (*iscsi.Header, []byte) {
	p.rig.Helper()
	h, data := p.receive()
	if iscsi.Before(h.Sequence().MaxCmdSN, p.maxCmdSN) {
		p.rig.Errorf("MaxCmdSN fell from %d to %d", p.maxCmdSN, h.Sequence().MaxCmdSN)
	}
	p.maxCmdSN = h.Sequence().MaxCmdSN
	x := p.open[h.TaskTag()]
	switch h.Opcode() {
	case iscsi.OpR2T:
		r2t := iscsi.ParseR2T(h)
		if p.r2ts++; int(r2t.Length) > p.number("MaxBurstLength", 262144) {
			p.rig.Errorf("an R2T asks for %d bytes", r2t.Length)
		}
		p.sendBurst(x, r2t.TransferTag, int(r2t.Offset), int(r2t.Offset+r2t.Length))
	case iscsi.OpDataIn:
		in := iscsi.ParseDataIn(h)
		p.dataIns++
		copy(x.data[in.Offset:][:len(data)], data)
		if in.HasStatus {
			x.end(in.Status, in.Overflow, in.Underflow, in.Residual)
		}
	case iscsi.OpSCSIResponse:
		response := iscsi.ParseSCSIResponse(h)
		x.end(response.Status, response.Overflow, response.Underflow, response.Residual)
		if x.status == wire.CheckCondition {
			var err error
			x.sense, err = wire.ParseSense(data[2:])
			must(p.rig, err)
		}
	default:
		return h, data
	}
	return nil, nil
}

func (x *exchange) end(status uint8, overflow, underflow bool, residual uint32) {
	x.done, x.status = true, wire.Status(status)
	if overflow {
		x.residual = int(residual)
	} else if underflow {
		x.residual = -int(residual)
	}
}

// expect serves commands until another PDU comes, which must be of this kind.
func (p *peer) expect(opcode iscsi.Opcode) (*iscsi.Header, []byte) {
	p.rig.Helper()
	for {
		if h, data := p.step(); h != nil {
			if h.Opcode() != opcode {
				p.rig.Fatalf("got %v, want %v", h.Opcode(), opcode)
			}
			return h, data
		}
	}
}

// ping returns once the target has handled all that was sent before.
func (p *peer) ping(data []byte) []byte {
	p.rig.Helper()
	p.lastTag++
	p.send(&iscsi.NOPOut{Immediate: true, DataLength: len(data), TaskTag: p.lastTag, TransferTag: iscsi.NoTag, CmdSN: p.cmdSN}, data)
	_, echo := p.expect(iscsi.OpNOPIn)
	return echo
}

// deliver returns once the target has all the data of the last small write.
func (p *peer) deliver() {
	p.rig.Helper()
	p.ping(nil) // an R2T or RDMA Read is on its way by now
	p.ping(nil) // and has come
	p.ping(nil) // and its answer has been handled
}

func (p *peer) manage(function iscsi.TaskFunction, lun uint16, tag uint32) {
	p.lastTag++
	p.send(&iscsi.TaskRequest{
		Immediate: true, Function: function, LUN: wire.EncodeLUN(lun), TaskTag: p.lastTag,
		ReferencedTag: tag, CmdSN: p.cmdSN, RefCmdSN: p.cmdSN - 1,
	}, nil)
}

func (p *peer) awaitManaged(want iscsi.TaskResult) {
	p.rig.Helper()
	h, _ := p.expect(iscsi.OpTaskResponse)
	if got := iscsi.ParseTaskResponse(h).Result; got != want {
		p.rig.Errorf("task management: %v, want %v", got, want)
	}
}

// writeOnceReady retries a write while the LUN is busy.
func (p *peer) writeOnceReady(lun uint16, offset int, data []byte) {
	p.rig.Helper()
	p.rig.Eventually("the LUN to take a write", func() bool {
		return p.write(lun, offset, data).status == wire.Good
	})
}
