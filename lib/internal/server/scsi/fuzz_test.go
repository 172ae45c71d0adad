package scsi_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// A script is a series of steps. Each is a byte of these flags, a CDB of 16
// bytes, the length of the initiator's buffer in two, and any data-out, which
// the script's end fills up with zeros.
const (
	stepHost    = 0x03
	stepLUN     = 0x0c
	stepOut     = 0x10
	stepOrdered = 0x20
	stepNoWait  = 0x40
	stepReset   = 0x80

	stepHeader = 19
)

func step(flags byte, cdb string, out []byte) []byte {
	header := make([]byte, stepHeader)
	for i, digits := 1, strings.ReplaceAll(cdb, " ", ""); digits != ""; i, digits = i+1, digits[2:] {
		_, _ = fmt.Sscanf(digits[:2], "%x", &header[i])
	}
	header[0] = flags
	binary.BigEndian.PutUint16(header[17:], 4096)
	if out != nil {
		header[0] |= stepOut
		binary.BigEndian.PutUint16(header[17:], uint16(len(out)))
	}
	return slices.Concat(header, out)
}

func addScripts(f *testing.F) {
	const second, ramLUN = 1, 1 << 2
	reserving := func(flags, action, kind, key, actionKey byte) []byte {
		cdb, list := reserveOut(action, kind, key, actionKey)
		return step(flags, cdb, list)
	}
	copyCDB, copyList := copyCommand(f, naaOne, naaTwo, 0, 1, 2)
	for _, steps := range [][][]byte{
		{step(stepNoWait, writeBlock, block), step(stepOrdered, readBlock, nil), step(stepReset, flush, nil)},
		{reserving(0, register, 0, 0, 1), reserving(second, register, 0, 0, 2), reserving(0, reserve, 5, 1, 0),
			step(stepNoWait, writeBlock, block), reserving(second, preemptAndAbort, 7, 2, 1), step(0, "5e 03 0000000000 ffff", nil)},
		{step(0, "16", nil), step(second, ready, nil), step(0, "17", nil)},
		{step(0, writeBlock, block), step(0, copyCDB, copyList), step(0, "84 00 01 00000000000000 00000100", nil)},
		{step(ramLUN, "89 00 0000000000000000 00000001", slices.Concat(make([]byte, 512), block)), step(ramLUN, "8f 06 0000000000000000 00000002", block)},
		{step(ramLUN, "93 08 0000000000000001 00000008", block), step(ramLUN, "9e 12 0000000000000001 00001000", nil),
			step(ramLUN, "42 00 0000000000 0018", unhex(f, "0016 0010 00000000 0000000000000001 00000010 00000000"))},
		{step(0, modeSelect, controlPage(f, "08")), step(0, "5a 10 3f 00 000000 1000", nil)},
		{step(0, "a4 0a 00000000 00000008", unhex(f, "00000000 02 00 0000")), step(0, "a3 2a 00000000 00001000", nil)},
		{step(0, "12 01 83 00ff", nil), step(stepLUN, "a0 00 00 000000 00001000", nil), step(0, "a3 0c 80 00 0000 00001000", nil)},
	} {
		f.Add(slices.Concat(steps...))
	}
}

// FuzzCommands has three hosts send anything to a disk that may block, a RAM
// disk, a read-only LUN and a missing one.
func FuzzCommands(f *testing.F) {
	addScripts(f)
	f.Fuzz(func(t *testing.T, script []byte) {
		const size = 64 << 10
		unitOn := func(s store.Store, naa [16]byte) *scsi.Unit {
			groups := []scsi.PortGroup{{Explicit: true, Ports: []uint16{1}}}
			return newUnit(t, s, scsi.UnitConfig{NAA: naa, WriteBack: true, Unmap: true, WriteSameUnmap: true, Groups: groups})
		}
		protected, original := storetest.New(size), bytes.Repeat([]byte{0x5a}, size)
		if err := protected.Write(original, 0, true); err != nil {
			t.Fatal(err)
		}
		guarded := unitOn(protected, [16]byte{0x60, 3})
		luns := []scsi.LUN{
			{Unit: unitOn(storetest.New(size), naaOne)}, {Number: 1, Unit: unitOn(openRAM(t, size), naaTwo)},
			{Number: 2, Unit: guarded, ReadOnly: true},
		}
		hosts := []*host{newHostAt(t, "iqn.a", 1, luns...), newHostAt(t, "iqn.b", 1, luns...), newHostAt(t, "iqn.c", 1, luns...)}
		for steps := 0; len(script) >= stepHeader && steps < 64; steps++ {
			script = hosts[int(script[0]&stepHost)%len(hosts)].play(script)
		}
		for _, h := range hosts {
			for _, o := range h.outcomes {
				h.await(o)
			}
		}
		if !bytes.Equal(protected.Bytes(0, size), original) {
			t.Error("a read-only LUN was changed")
		}
	})
}

// play takes a script's first step and returns the rest.
func (h *host) play(script []byte) []byte {
	flags, length, rest := script[0], int(binary.BigEndian.Uint16(script[17:])), script[stepHeader:]
	lun := uint16(flags & stepLUN >> 2)
	var out []byte
	if flags&stepOut != 0 {
		out = make([]byte, length)
		rest = rest[copy(out, rest):]
	}
	task := h.prepare(lun, fmt.Sprintf("%x", script[1:17]), out)
	task.Expected, task.Ordered = uint32(length), flags&stepOrdered != 0
	o := h.submit(task)
	if flags&stepReset != 0 {
		reset := &outcome{}
		h.queue.Reset(wire.EncodeLUN(lun), func() { reset.done = true })
		h.await(reset)
		for _, older := range h.outcomes {
			older.done = true // or dropped
		}
	} else if flags&stepNoWait == 0 {
		if h.await(o); len(o.data) > length || len(o.data) > 0 && (out != nil || o.status != wire.Good) {
			h.Errorf("%x returned %d bytes with %v", script[:stepHeader], len(o.data), o.status)
		}
	}
	return rest
}

// FuzzSavedReservations checks that whatever is accepted can be reported, and is
// accepted again once the unit has saved it.
func FuzzSavedReservations(f *testing.F) {
	f.Add(savedVersion1)
	f.Add(`{"version":1,"type":7,"registrations":[{"key":"1","initiator":"00112233445566778899aabbccddeeff","port":"p","protocol":4}]}`)
	f.Add("\ufeff{\"version\":1}\r\n")
	file := filepath.Join(f.TempDir(), "disk.json")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		unit := newUnit(t, storetest.New(512), scsi.UnitConfig{AlwaysPersist: true})
		if unit.KeepReservations(&reservation.File{Path: file}) != nil {
			return
		}
		h := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit})
		cdb, list := reserveOut(registerAnyway, 0, 0, 0)
		expect(h, wire.Good, cdb, list)
		again := newUnit(t, storetest.New(512), scsi.UnitConfig{})
		if err := again.KeepReservations(&reservation.File{Path: file}); err != nil {
			t.Fatal(err)
		}
		const fullStatus, generation = "5e 03 0000000000 ffff", 4
		before, after := expect(h, wire.Good, fullStatus, nil), expect(newHost(t, scsi.LUN{Unit: again}), wire.Good, fullStatus, nil)
		if !bytes.Equal(before[generation:], after[generation:]) {
			t.Errorf("saved %x, restored %x", before, after)
		}
	})
}
