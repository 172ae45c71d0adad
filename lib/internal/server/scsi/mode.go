package scsi

import (
	"bytes"
	"math"
	"slices"

	wire "rdmastor/pdu/scsi"
)

// A modePage has a fixed length. Of all its fields, only the control page's
// software write protection can be changed.
type modePage struct {
	code   uint8
	length uint8 // of the body, which follows the two-byte header
	fill   func(s *settings, body []byte)
}

const (
	controlPage                  = 0x0a
	protectByte, softwareProtect = 2, 0x08 // in its body
)

var modePages = []modePage{
	{0x01, 10, func(*settings, []byte) {}}, // error recovery, of which there is none
	{0x08, 18, fillCaching},
	{controlPage, 10, fillControl},
	{0x1c, 10, fillExceptions},
}

func fillCaching(s *settings, body []byte) {
	const writeCacheEnabled = 0x04
	body[0] = bit(s.WriteBack, writeCacheEnabled)
}

func fillControl(s *settings, body []byte) {
	const taskSetPerNexus, noLogSaving, unrestrictedReordering, taskAbortedStatus = 0x20, 0x02, 0x10, 0x40
	body[0] = taskSetPerNexus | noLogSaving
	body[1] = unrestrictedReordering
	body[protectByte] = bit(s.protected, softwareProtect)
	body[3] = taskAbortedStatus
	be.PutUint16(body[6:], math.MaxUint16) // BUSY may last for any time
}

func fillExceptions(_ *settings, body []byte) {
	const noFailurePrediction = 0x08
	body[0] = noFailurePrediction
}

func planModeSense(t *Task) {
	const (
		noDescriptor, longDescriptor = 0x08, 0x10
		changeable, defaults, saved  = 1, 2, 3
		allPages, allSubpages        = 0x3f, 0xff
		dpoFUA, writeProtected       = 0x10, 0x80
	)
	control, code, subpage := t.CDB[2]>>6, t.CDB[2]&0x3f, t.CDB[3]
	if control == saved {
		t.fail(wire.IllegalRequest, wire.SavingNotSupported)
		return
	}
	ten := wire.Opcode(t.CDB[0]) == wire.ModeSense10
	long := ten && t.CDB[1]&longDescriptor != 0
	headerLength := 4
	if ten {
		headerLength = 8
	}

	data := t.blank(headerLength)
	if t.CDB[1]&noDescriptor == 0 {
		data = appendBlockDescriptor(data, t.disk, long)
	}
	pagesStart, shown := len(data), *t.disk
	shown.protected = shown.protected && control != defaults
	for _, page := range modePages {
		if (code == allPages || code == page.code) && (subpage == 0 || subpage == allSubpages) {
			data = append(append(data, page.code, page.length), make([]byte, page.length)...)
			if body := data[len(data)-int(page.length):]; control != changeable {
				page.fill(&shown, body)
			} else if page.code == controlPage {
				body[protectByte] = softwareProtect
			}
		}
	}
	if len(data) == pagesStart {
		t.invalidField()
		return
	}

	flags := uint8(dpoFUA)
	if t.path.readOnly.Load() || t.disk.ReadOnly || t.disk.protected {
		flags |= writeProtected
	}
	descriptorLength := uint8(pagesStart - headerLength)
	if !ten {
		data[0], data[2], data[3] = uint8(len(data)-1), flags, descriptorLength
		t.respond(data, uint32(t.CDB[4]))
		return
	}
	be.PutUint16(data, uint16(len(data)-2))
	data[3], data[7] = flags, descriptorLength
	if descriptorLength == 16 {
		data[4] = 1 // LONGLBA
	}
	t.respond(data, uint32(be.Uint16(t.CDB[7:])))
}

func appendBlockDescriptor(b []byte, u *settings, long bool) []byte {
	if long {
		b = be.AppendUint32(be.AppendUint64(b, u.blocks), 0)
	} else {
		b = be.AppendUint32(b, uint32(min(u.blocks, math.MaxUint32)))
	}
	return be.AppendUint32(b, uint32(u.BlockSize))
}

func planModeSelect(t *Task) {
	const pageFormat, save = 0x10, 0x01
	length := uint32(t.CDB[4])
	if wire.Opcode(t.CDB[0]) == wire.ModeSelect10 {
		length = uint32(be.Uint16(t.CDB[7:]))
	}
	switch {
	case t.CDB[1]&save != 0 || t.CDB[1]&pageFormat == 0 && length > 0:
		t.invalidField()
	case t.path.readOnly.Load(): // it must not be able to stop others from writing
		t.fail(wire.DataProtect, wire.WriteProtected)
	default:
		t.expect(length, applyModeSelect)
	}
}

func applyModeSelect(t *Task) {
	data, header := bytes.Clone(t.data), 4 // an iWARP adapter lets the peer rewrite t.Data
	if wire.Opcode(t.CDB[0]) == wire.ModeSelect10 {
		header = 8
	}
	if len(data) < header || len(data) < header+int(data[header-1]) {
		t.illegal(wire.ParameterListLength)
		return
	}
	descriptor, pages := data[header:][:data[header-1]], data[header+int(data[header-1]):]
	if n := len(descriptor); n > 0 && (n != 8 && n != 16 || int(be.Uint32(descriptor[n-4:])) != t.disk.BlockSize) {
		t.illegal(wire.InvalidFieldInParameters)
		return
	}
	wanted, selected := *t.disk, false
	for len(pages) > 0 {
		if len(pages) < 2 || len(pages) < 2+int(pages[1]) {
			t.illegal(wire.ParameterListLength)
			return
		}
		code, body := pages[0]&0x7f, pages[2:][:pages[1]]
		i := slices.IndexFunc(modePages, func(p modePage) bool { return p.code == code && int(p.length) == len(body) })
		current := make([]byte, len(body))
		if i >= 0 {
			if code == controlPage {
				wanted.protected, selected = body[protectByte]&softwareProtect != 0, true
			}
			modePages[i].fill(&wanted, current)
		}
		if i < 0 || !bytes.Equal(body, current) {
			t.illegal(wire.InvalidFieldInParameters)
			return
		}
		pages = pages[2+len(body):]
	}
	if selected && t.path.unit.shared != nil { // It has no cache to flush.
		t.access, t.run = accessReserve, func(t *Task) {
			t.changeShared(func(c *sharedChange) bool {
				changed := c.Protected != wanted.protected
				c.Protected = wanted.protected
				return changed
			})
		}
		return
	}
	if selected {
		t.path.unit.change(t.path, func(s *settings) { s.protected = wanted.protected })
	}
	// Whoever protects a disk expects what it wrote to be on it (SPC-4 7.5.8), even
	// if this repeats a command whose flush failed.
	if selected && wanted.protected {
		t.access, t.run = accessInspect, runFlush
	}
}
