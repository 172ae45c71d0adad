package scsi_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// The rival comes after the comparison and before the write. It must take
// effect after both.
func TestNothingComesBetweenCompareAndWriteOnRAM(t *testing.T) {
	copyCDB, copyList := copyCommand(t, naaOne, naaOne, 1, 0, 1)
	for _, rival := range []struct {
		name, cdb string
		out       []byte
		status    wire.Status
		want      []byte
	}{
		{"COMPARE AND WRITE", compareAndWrite, slices.Concat(block, otherBlock), wire.CheckCondition, zeros},
		{"WRITE", writeBlock, otherBlock, wire.Good, otherBlock},
		{"EXTENDED COPY", copyCDB, copyList, wire.Good, otherBlock},
	} {
		t.Run(rival.name, func(t *testing.T) {
			s := filledStore(t)
			lun := scsi.LUN{Unit: newUnit(t, storetest.AsRAM{Store: s}, scsi.UnitConfig{NAA: naaOne})}
			a, b := newHostAt(t, "iqn.a", 1, lun), newHostAt(t, "iqn.b", 1, lun)
			hold := s.HoldWrite(t)
			var first, second *outcome
			firstDone := inBackground(func() { first = a.run(0, compareAndWrite, slices.Concat(block, zeros)) })
			hold.Await(t)
			secondDone := inBackground(func() { second = b.run(0, rival.cdb, rival.out) })
			time.Sleep(storetest.Moment) // synctest cannot see a wait for a mutex
			hold.Release()
			<-firstDone
			<-secondDone
			if got := s.Bytes(0, 512); first.status != wire.Good || second.status != rival.status || !bytes.Equal(got, rival.want) {
				t.Errorf("they gave %v and %v, and left a block of %d", first.status, second.status, got[0])
			}
		})
	}
}

// The copy is long enough to be made in several pieces.
func TestACopyOntoItsOwnSourceMovesTheOldData(t *testing.T) {
	const blocks = 3<<10 + 5
	onBothKinds(t, func(t *testing.T, s store.Store) {
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{NAA: naaOne})})
		for _, lbas := range [][2]int{{0, 1}, {1, 0}, {7, 1500}, {1500, 7}} {
			from, to := lbas[0], lbas[1]
			want := make([]byte, s.Size())
			_, _ = rand.NewChaCha8([32]byte{1}).Read(want)
			if err := s.Write(want, 0, false); err != nil {
				t.Fatal(err)
			}
			cdb, list := copyCommand(t, naaOne, naaOne, from, to, blocks)
			expect(h, wire.Good, cdb, list)
			if copy(want[to*512:][:blocks*512], want[from*512:]); !bytes.Equal(contents(t, s), want) {
				t.Errorf("a copy from block %d to %d read what it had overwritten", from, to)
			}
		}
	})
}

func TestAWriteWaitsForAnOlderOneThatItsLastBlockOverlaps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := storetest.New(2 << 20)
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{WriteBack: true})})
		hold := s.HoldWrite(t)
		h.start(0, "2a 00 00000800 00 0001", block) // the first block of the second MiB
		hold.Await(t)
		newer := h.start(0, "2a 00 000007ff 00 0002", slices.Concat(otherBlock, otherBlock))
		settle(h)
		hold.Release()
		if settle(h); h.await(newer).status != wire.Good || !bytes.Equal(s.Bytes(1<<20, 512), otherBlock) {
			t.Errorf("the newer write gave %v, or the older landed on it", newer.status)
		}
	})
}
