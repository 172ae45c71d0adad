package scsi_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

func contents(t *testing.T, s store.Store) []byte {
	data := make([]byte, s.Size())
	if err := s.Read(data, 0); err != nil {
		t.Fatal(err)
	}
	return data
}

func TestCompareAndWriteLosesNoIncrement(t *testing.T) {
	onBothKinds(t, func(t *testing.T, s store.Store) {
		const hosts, each = 4, 300
		lun := scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{WriteBack: true})}
		var counting sync.WaitGroup
		for range hosts {
			h := newHost(t, lun)
			counting.Go(func() {
				for won := 0; won < each; {
					old := h.run(0, readBlock, nil).data
					next := binary.BigEndian.AppendUint64(nil, binary.BigEndian.Uint64(old)+1)
					if h.run(0, "89 00 0000000000000000 00000001", slices.Concat(old, next, old[8:])).status == wire.Good {
						won++
					}
				}
			})
		}
		counting.Wait()
		if got := binary.BigEndian.Uint64(contents(t, s)); got != hosts*each {
			t.Errorf("counted to %d, want %d", got, hosts*each)
		}
		data := slices.Concat(contents(t, s)[:512], block)
		data[300]++
		if o := newHost(t, lun).run(0, "89 00 0000000000000000 00000001", data); o.sense.Key != wire.Miscompare || o.sense.Information != 300 {
			t.Errorf("a miscompare at 300 gave %+v", o.sense)
		}
	})
}

var naaOne, naaTwo = [16]byte{0x60, 1}, [16]byte{0x60, 2}

func copyCommand(t testing.TB, source, target [16]byte, from, to, blocks int) (string, []byte) {
	descriptor := func(naa [16]byte) string { return fmt.Sprintf("e4 00 0000 01 03 00 10 %x 00000000 00000200", naa) }
	return "83 00 0000000000000000 0000006c", unhex(t, "01 00 0040 00000000 0000001c 00000000"+descriptor(source)+descriptor(target)+
		fmt.Sprintf("02 00 0018 0000 0001 0000 %04x %016x %016x", blocks, from, to))
}

func TestEveryWritingCommandAgainstAModel(t *testing.T) {
	onBothKinds(t, func(t *testing.T, s store.Store) {
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{NAA: naaOne, Unmap: true, WriteSameUnmap: true})})
		model, random := make([]byte, s.Size()), rand.New(rand.NewPCG(7, 7))
		for step := range 150 {
			blocks := 1 + random.IntN(1<<random.IntN(12))
			lba, other := random.IntN(8192-blocks), random.IntN(8192-blocks)
			span, data := model[lba*512:][:blocks*512], make([]byte, blocks*512)
			_, _ = rand.NewChaCha8([32]byte{byte(step)}).Read(data)
			extent := fmt.Sprintf("%016x %08x", lba, blocks)
			switch step % 6 {
			case 0:
				expect(h, wire.Good, "8e 02"+extent, data)
				copy(span, data)
			case 1:
				expect(h, wire.Good, "8b 00"+extent, data)
				for i := range span {
					span[i] |= data[i]
				}
			case 2: // with UNMAP, which data other than zeros overrides
				expect(h, wire.Good, "93 08"+extent, data[:512])
				copy(span, bytes.Repeat(data[:512], blocks))
				expect(h, wire.Good, "8f 06"+extent, data[:512])
			case 3:
				expect(h, wire.Good, "93 08"+extent, make([]byte, 512))
				clear(span)
			case 4:
				expect(h, wire.Good, "42 00 0000000000 0018", unhex(t, "0016 0010 00000000"+extent+"00000000"))
				clear(span)
			case 5:
				if step%4 == 1 {
					other = max(0, lba-3) // overlapping
				}
				cdb, list := copyCommand(t, naaOne, naaOne, other, lba, blocks)
				expect(h, wire.Good, cdb, list)
				copy(span, model[other*512:])
			}
			expect(h, wire.Good, "8f 02"+extent, span)
		}
		if !bytes.Equal(contents(t, s), model) {
			t.Error("the store differs from the model")
		}
	})
}

func TestCopyReachesOnlyWhatTheInitiatorMay(t *testing.T) {
	file, ram := storetest.New(4096), openRAM(t, 4096)
	one, two := newUnit(t, file, scsi.UnitConfig{NAA: naaOne}), newUnit(t, ram, scsi.UnitConfig{NAA: naaTwo})
	owner := newHostAt(t, "iqn.o", 1, scsi.LUN{Unit: two}, scsi.LUN{Number: 1, Unit: one})
	owner.run(1, writeBlock, block)
	into, list := copyCommand(t, naaOne, naaTwo, 0, 1, 1)
	_, outOf := copyCommand(t, naaTwo, naaOne, 0, 0, 1)

	stranger := newHost(t, scsi.LUN{Unit: one})
	expect(stranger, wire.CopyTargetNotReachable, into, list)
	expect(stranger, wire.CopyTargetNotReachable, into, outOf)
	expect(newHost(t, scsi.LUN{Unit: one}, scsi.LUN{Number: 1, Unit: two, ReadOnly: true}), wire.WriteProtected, into, list)
	expect(owner, wire.Good, "16", nil)
	both := newHost(t, scsi.LUN{Unit: one}, scsi.LUN{Number: 1, Unit: two})
	expect(both, wire.ReservationConflict, into, list)
	expect(both, wire.ReservationConflict, into, outOf)
	if !bytes.Equal(contents(t, ram), make([]byte, 4096)) || !bytes.Equal(file.Bytes(0, 512), block) {
		t.Fatal("a refused copy changed a disk")
	}
	if expect(owner, wire.Good, into, list); !bytes.Equal(contents(t, ram)[512:1024], block) {
		t.Error("the owner's copy did not arrive")
	}
}

func TestARefusedCopyDoesNotShowAnEarlierSuccess(t *testing.T) {
	const status = "84 00 01 00000000000000 00000100"
	h := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{NAA: naaOne})})
	cdb, list := copyCommand(t, naaOne, naaOne, 0, 1, 1)
	expect(h, wire.Good, cdb, list)
	if got := expect(h, wire.Good, status, nil); !bytes.Equal(got, unhex(t, "00000008 01 0001 00 00000200")) {
		t.Errorf("the status is %x", got)
	}
	cdb, list = copyCommand(t, naaOne, naaTwo, 0, 1, 1)
	expect(h, wire.CopyTargetNotReachable, cdb, list)
	expect(h, wire.InvalidFieldInCDB, status, nil)
}

func TestZerosArePromisedOnlyWhereUnmapGivesThem(t *testing.T) {
	h := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{Unmap: true, WriteSameUnmap: true, UnmapLeavesData: true})})
	capacity, provisioning := expect(h, wire.Good, "9e 10 0000000000000000 00000020", nil), expect(h, wire.Good, "12 01 b2 0040", nil)
	if capacity[14] != 0x80 || provisioning[5] != 0x80 {
		t.Errorf("READ CAPACITY says %#x and the provisioning page %#x", capacity[14], provisioning[5])
	}
	expect(h, wire.InvalidFieldInCDB, "41 08 00000000 00 0001", make([]byte, 512))
}

func TestLBAStatusShowsRealHoles(t *testing.T) {
	h := newHost(t, scsi.LUN{Unit: newUnit(t, openRAM(t, 1<<20), scsi.UnitConfig{Unmap: true})})
	expect(h, wire.Good, "2a 00 00000080 00 0180", bytes.Repeat(block, 0x180))
	expect(h, wire.Good, "42 00 0000000000 0018", unhex(t, "0016 0010 00000000 0000000000000100 00000080 00000000"))
	want := unhex(t, "00000054 00000000 0000000000000001 0000007f 01000000 0000000000000080 00000080 00000000"+
		"0000000000000100 00000080 01000000 0000000000000180 00000080 00000000 0000000000000200 00000600 01000000")
	if got := expect(h, wire.Good, "9e 12 0000000000000001 00001000", nil); !bytes.Equal(got, want) {
		t.Errorf("got %x", got)
	}
}

func TestSwitchedOffCommandsAreNeitherAdvertisedNorDone(t *testing.T) {
	h := newHost(t, scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{NoCompareAndWrite: true, NoCopy: true, NoReservations: true})})
	for _, opcode := range []string{"16", "42", "5e", "5f", "83", "84", "89", "a4"} {
		expect(h, wire.InvalidOpcode, opcode, nil)
		if got := expect(h, wire.Good, "a3 0c 03"+opcode+"0000 00000100", nil); got[1] != 1 {
			t.Errorf("opcode %s is reported as supported", opcode)
		}
	}
	expect(h, wire.InvalidFieldInCDB, "41 08 00000000 00 0001", block)
	if expect(h, wire.Good, "12 00 00 0024", nil)[5] != 0 || expect(h, wire.Good, "12 01 b0 0040", nil)[5] != 0 || expect(h, wire.Good, "12 01 b2 0040", nil)[5] != 0 {
		t.Error("INQUIRY advertises one of them")
	}
}
