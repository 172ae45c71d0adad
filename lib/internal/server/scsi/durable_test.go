package scsi_test

import (
	"bytes"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const compareAndWrite = "89 00 0000000000000000 00000001"

var zeros, otherBlock = make([]byte, 512), bytes.Repeat([]byte{9}, 512)

// filledStore has block and then otherBlock, both durable.
func filledStore(t *testing.T) *storetest.Store {
	s := storetest.New(4096)
	if err := s.Write(slices.Concat(block, otherBlock), 0, true); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestEveryChangeIsDurableUnlessItMayBeCached(t *testing.T) {
	copyCDB, copyList := copyCommand(t, naaOne, naaOne, 1, 0, 1)
	for _, test := range []struct {
		name, cdb string
		out, want []byte
		fua       bool
	}{
		{"COMPARE AND WRITE", compareAndWrite, slices.Concat(block, otherBlock), otherBlock, false},
		{"COMPARE AND WRITE with FUA", "89 08 0000000000000000 00000001", slices.Concat(block, otherBlock), otherBlock, true},
		{"UNMAP", "42 00 0000000000 0018", unhex(t, "0016 0010 00000000 0000000000000000 00000001 00000000"), zeros, false},
		{"EXTENDED COPY", copyCDB, copyList, otherBlock, false},
		{"WRITE SAME with UNMAP", "41 08 00000000 00 0001", zeros, zeros, false},
		{"ORWRITE", "8b 00 0000000000000000 00000001", otherBlock, bytes.Repeat([]byte{7 | 9}, 512), false},
	} {
		t.Run(test.name, func(t *testing.T) {
			for _, writeBack := range []bool{false, true} {
				s := filledStore(t)
				config := scsi.UnitConfig{NAA: naaOne, Unmap: true, WriteSameUnmap: true, WriteBack: writeBack}
				expect(newHost(t, scsi.LUN{Unit: newUnit(t, s, config)}), wire.Good, test.cdb, test.out)
				if !bytes.Equal(s.Bytes(0, 512), test.want) {
					t.Fatal("the block was not changed")
				}
				if durable := bytes.Equal(s.Durable(0, 512), test.want); durable != (test.fua || !writeBack) {
					t.Errorf("with write-back %v, durable is %v", writeBack, durable)
				}
			}
		})
	}
}

func TestACopyIsAsDurableAsItsDestinationRequires(t *testing.T) {
	destination := storetest.New(4096)
	h := newHost(t,
		scsi.LUN{Unit: newUnit(t, filledStore(t), scsi.UnitConfig{NAA: naaOne, WriteBack: true})},
		scsi.LUN{Number: 1, Unit: newUnit(t, destination, scsi.UnitConfig{NAA: naaTwo})})
	cdb, list := copyCommand(t, naaOne, naaTwo, 0, 0, 1)
	if expect(h, wire.Good, cdb, list); !bytes.Equal(destination.Durable(0, 512), block) {
		t.Error("a copy to a write-through disk, sent to a write-back one, is not durable")
	}
}

func TestACopyWhoseFlushFailsIsReportedAsFailed(t *testing.T) {
	const completedWithErrors = 2
	s := filledStore(t)
	s.FailFlush(syscall.EIO)
	h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{NAA: naaOne})})
	cdb, list := copyCommand(t, naaOne, naaOne, 1, 0, 1)
	expect(h, wire.CommunicationFailure, cdb, list)
	if got := expect(h, wire.Good, "84 00 01 00000000000000 00000100", nil); got[4] != completedWithErrors {
		t.Errorf("the copy's status is %x", got)
	}
}

// keeping returns two hosts of a unit that keeps its reservations under dir.
func keeping(t *testing.T, dir string, config scsi.UnitConfig) (a, c *host) {
	unit := newUnit(t, storetest.New(4096), config)
	if err := unit.KeepReservations(&reservation.File{Path: filepath.Join(dir, "new", "disk.json")}); err != nil {
		t.Fatal(err)
	}
	return newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit}), newHostAt(t, "iqn.c", 1, scsi.LUN{Unit: unit})
}

// reservePersistently gives h the key 1 and a Write Exclusive reservation.
func reservePersistently(h *host) {
	h.Helper()
	cdb, list := reserveOut(register, 0, 0, 1)
	list[20] = 1 // APTPL
	expect(h, wire.Good, cdb, list)
	expectOut(h, wire.Good, reserve, 1, 1, 0)
}

func TestGivingUpPersistenceForgetsWhatThisProcessSaved(t *testing.T) {
	dir := t.TempDir()
	a, _ := keeping(t, dir, scsi.UnitConfig{})
	reservePersistently(a)
	expectOut(a, wire.Good, register, 0, 1, 3)
	_, c := keeping(t, dir, scsi.UnitConfig{})
	expect(c, wire.Good, writeBlock, block)
}

func TestAlwaysPersistKeepsAReservationThatDidNotAsk(t *testing.T) {
	dir := t.TempDir()
	a, _ := keeping(t, dir, scsi.UnitConfig{AlwaysPersist: true})
	expectOut(a, wire.Good, register, 0, 0, 1)
	expectOut(a, wire.Good, reserve, 1, 1, 0)
	_, c := keeping(t, dir, scsi.UnitConfig{})
	expect(c, wire.ReservationConflict, writeBlock, block)
}

func TestAnAnsweredChangeOfReservationsSurvivesAPowerCut(t *testing.T) {
	filesystem := storetest.NewFilesystem(t)
	a, _ := keeping(t, filesystem.Dir, scsi.UnitConfig{})
	reservePersistently(a)
	_, c := keeping(t, filesystem.AfterPowerCut(t), scsi.UnitConfig{})
	expect(c, wire.ReservationConflict, writeBlock, block)

	expectOut(a, wire.Good, register, 0, 1, 3) // without APTPL
	_, c = keeping(t, filesystem.AfterPowerCut(t), scsi.UnitConfig{})
	expect(c, wire.Good, writeBlock, block)
}

// A flakyFlusher has another command's flush fail during each write.
type flakyFlusher struct {
	store.Store
	failures atomic.Uint64
}

func (f *flakyFlusher) FailedFlushes() uint64 { return f.failures.Load() }

func (f *flakyFlusher) Write(p []byte, offset int64, durable bool) error {
	f.failures.Add(1)
	return f.Store.Write(p, offset, durable)
}

func TestAFlushCannotVouchForWhatAnEarlierOneMayHaveLost(t *testing.T) {
	unit := newUnit(t, &flakyFlusher{Store: storetest.New(4096)}, scsi.UnitConfig{})
	expect(newHost(t, scsi.LUN{Unit: unit}), wire.CommunicationFailure, "41 00 00000000 00 0002", otherBlock)
}
