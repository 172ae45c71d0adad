package scsi

import (
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strings"

	wire "rdmastor/pdu/scsi"
)

var be = binary.BigEndian

// A command is one row of the table that drives dispatch, the checks of
// reservations and port states, and REPORT SUPPORTED OPERATION CODES.
type command struct {
	// usage is the CDB with every bit set that the command heeds, after the
	// opcode and, in the second byte, any service action (SPC-4 6.35.3).
	usage     []byte
	hasAction bool
	class     class
	// writes says that write protection forbids it.
	writes bool
	// inStandby allows it through a port in that state.
	inStandby bool
	// on, if set, says whether a disk has the command.
	on func(*settings) bool
	// plan vets the CDB and fills in the task's plan, or fails it.
	plan func(*Task)
}

// A class says what stands in a command's way (SPC-4 table 62, SBC-3 table 13).
type class uint8

const (
	// always commands work even on a LUN that is not mapped, and report no unit attention.
	always     class = iota
	unreserved       // no reservation stops it, or it checks for itself
	harmless         // only another's RESERVE(6) does
	reading          // so does exclusive access
	writing          // so does any persistent reservation
)

func (c *command) isOn(s *settings) bool { return c.on == nil || c.on(s) }
func (c *command) opcode() wire.Opcode   { return wire.Opcode(c.usage[0]) }
func (c *command) action() uint8         { return c.usage[1] & 0x1f }

func cdb(opcode wire.Opcode, usage string) []byte {
	b, err := hex.AppendDecode([]byte{byte(opcode)}, []byte(strings.ReplaceAll(usage, " ", "")))
	if err != nil {
		panic(err)
	}
	return b
}

const naca = 0x04 // in the control byte

// A table is reached through the nexus, since one of its commands reads it.
type table struct {
	all      []command
	byOpcode [256][]command
}

func newTable(commands []command) *table {
	t := &table{all: commands}
	for _, c := range commands {
		t.byOpcode[c.opcode()] = append(t.byOpcode[c.opcode()], c)
	}
	return t
}

func (t *table) find(opcode, action uint8) *command {
	rows := t.byOpcode[opcode]
	for i := range rows {
		if !rows[i].hasAction || rows[i].action() == action {
			return &rows[i]
		}
	}
	return nil
}

// decode plans t, or gives it a failed status.
func (t *Task) decode(p *path) {
	t.path, t.source, t.target, t.plan, t.status = p, p, p, plan{}, wire.Good
	commands := t.queue.nexus.commands
	c := commands.find(t.CDB[0], t.CDB[1]&0x1f)
	if t.command = c; p != nil {
		t.disk, t.epoch = p.unit.settings.Load(), t.currentEpoch()
	}
	if p == nil && t.answerIfOpening() {
		return
	}
	if p != nil && !p.staleCheck.admitCommand(&t.CDB, c) {
		t.illegal(wire.LUNNotSupported) // The disk that the initiator addresses is gone.
		return
	}
	if c == nil || c.class != always {
		if p == nil {
			t.illegal(wire.LUNNotSupported)
			return
		}
		if p.unit.Unreachable() != nil {
			t.fail(wire.NotReady, wire.CommunicationFailure)
			return
		}
		if sense, ok := p.takeAttention(); ok {
			t.fail(sense.Key, sense.Code)
			return
		}
	}
	switch {
	case c == nil || !c.isOn(t.disk):
		if slices.ContainsFunc(commands.byOpcode[t.CDB[0]], func(other command) bool { return other.isOn(t.disk) }) {
			t.invalidField()
			t.sense.BadByte = 1 // the service action
		} else {
			t.illegal(wire.InvalidOpcode)
		}
	case t.CDB[len(c.usage)-1]&naca != 0:
		t.invalidField()
	case c.class != always && (!t.mayPass(p, c) || !t.mayAccess(p, c.class)):
	case c.writes && !t.mayChange(p):
	default:
		c.plan(t)
		t.fitBuffer()
	}
}

// mayChange fails t unless it may write through p now.
func (t *Task) mayChange(p *path) bool {
	switch s := p.unit.settings.Load(); {
	case !t.mayAccess(p, writing):
	case s.ReadOnly || p.readOnly.Load():
		t.fail(wire.DataProtect, wire.WriteProtected)
	case s.protected:
		t.fail(wire.DataProtect, wire.SoftwareWriteProtected)
	default:
		return true
	}
	return false
}

// fitBuffer cuts the transfer to the initiator's buffer; the residual tells it
// so (RFC 7143 11.4.5.2). A plain write is cut at a whole block, and any other
// data-out must come whole.
func (t *Task) fitBuffer() {
	if t.status != wire.Good || t.wanted == 0 {
		return
	}
	if t.moves == In && t.Direction&In == 0 {
		t.Expected = 0
	}
	wanted := t.wanted
	t.length = int(min(wanted, t.Expected))
	switch {
	case t.Expected > 0 && t.Direction != t.moves:
		t.illegal(wire.InvalidFieldInCommand)
	case t.access == accessWrite && t.length%t.disk.BlockSize != 0,
		t.access != accessWrite && t.moves == Out && t.Expected < wanted:
		t.illegal(wire.InvalidFieldInCommand)
		t.wanted = wanted
	case t.length == 0:
		t.access = accessNone
	}
}
