package scsi

import (
	wire "rdmastor/pdu/scsi"
)

// planRequestSense has only a unit attention to report: all other sense data
// goes out with its command's status.
func planRequestSense(t *Task) {
	const descriptorFormat = 0x01
	sense := wire.Sense{Key: wire.IllegalRequest, Code: wire.LUNNotSupported}
	if t.path != nil {
		sense, _ = t.path.takeAttention()
	}
	if t.CDB[1]&descriptorFormat != 0 {
		t.respond(sense.AppendDescriptor(t.scratch[:0]), uint32(t.CDB[4]))
	} else {
		t.respond(sense.AppendFixed(t.scratch[:0]), uint32(t.CDB[4]))
	}
}

func planReportLUNs(t *Task) {
	const ordinary, wellKnown, both = 0, 1, 2
	data := t.blank(8)
	switch t.CDB[2] {
	case ordinary, both:
		numbers, paths := t.queue.nexus.listLUNs()
		for _, number := range numbers {
			if p := paths[number]; p != nil {
				p.attentions.And(^uint32(lunsChanged))
			}
			data = be.AppendUint64(data, wire.EncodeLUN(number))
		}
	case wellKnown:
	default:
		t.invalidField()
		return
	}
	be.PutUint32(data, uint32(len(data)-8))
	t.respond(data, be.Uint32(t.CDB[6:]))
}

// timeoutsDescriptor specifies no time-out (SPC-4 6.35.4).
var timeoutsDescriptor = [12]byte{1: 10}

func planReportOpcodes(t *Task) {
	const everyCommand, byOpcode, byAction, byEither = 0, 1, 2, 3
	timeouts, option := t.CDB[2]&0x80 != 0, t.CDB[2]&0x07
	opcode, action, allocation := t.CDB[3], be.Uint16(t.CDB[4:]), be.Uint32(t.CDB[6:])
	commands := t.queue.nexus.commands
	rows := commands.byOpcode[opcode]
	switch {
	case option == everyCommand:
		t.respond(appendAllCommands(t.scratch[:0], t.disk, commands.all, timeouts), allocation)
	case option > byEither,
		option == byOpcode && rows != nil && rows[0].hasAction,
		option == byAction && rows != nil && !rows[0].hasAction:
		t.invalidField()
		t.sense.BadByte = 2 // or it would look as if this service action were unknown
	default:
		c := commands.find(opcode, uint8(min(action, 0xff)))
		if c != nil && (!c.isOn(t.disk) || option == byEither && !c.hasAction && action != 0) {
			c = nil
		}
		t.respond(appendOneCommand(t.scratch[:0], c, timeouts), allocation)
	}
}

func appendAllCommands(b []byte, disk *settings, commands []command, timeouts bool) []byte {
	const actionValid, timeoutsPresent = 0x01, 0x02
	b = append(b, 0, 0, 0, 0)
	for _, c := range commands {
		if !c.isOn(disk) {
			continue
		}
		descriptor := [8]byte{0: uint8(c.opcode()), 7: uint8(len(c.usage))}
		if c.hasAction {
			descriptor[3], descriptor[5] = c.action(), actionValid
		}
		if timeouts {
			descriptor[5] |= timeoutsPresent
		}
		b = append(b, descriptor[:]...)
		if timeouts {
			b = append(b, timeoutsDescriptor[:]...)
		}
	}
	be.PutUint32(b, uint32(len(b)-4))
	return b
}

func appendOneCommand(b []byte, c *command, timeouts bool) []byte {
	const unsupported, supported, timeoutsPresent = 1, 3, 0x80
	if c == nil {
		return append(b, 0, unsupported, 0, 0)
	}
	b = append(append(b, 0, supported, 0, uint8(len(c.usage))), c.usage...)
	if timeouts {
		b[1] |= timeoutsPresent
		b = append(b, timeoutsDescriptor[:]...)
	}
	return b
}
