package scsi_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const (
	writeBlock = "2a 00 00000000 00 0001"
	readBlock  = "28 00 00000000 00 0001"
	flush      = "35"
)

var block = bytes.Repeat([]byte{7}, 512)

func TestWhatIsDurableWhenAnswered(t *testing.T) {
	for _, test := range []struct {
		name, write, then string
		writeBack, want   bool
	}{
		{"a plain write", writeBlock, readBlock, true, false},
		{"write-through", writeBlock, readBlock, false, true},
		{"FUA", "2a 08 00000000 00 0001", readBlock, true, true},
		{"a read with FUA", writeBlock, "28 08 00000000 00 0001", true, true},
		{"SYNCHRONIZE CACHE(10)", writeBlock, flush, true, true},
		{"SYNCHRONIZE CACHE(16) with IMMED", writeBlock, "91 02", true, true},
		{"WRITE AND VERIFY", "2e 00 00000000 00 0001", readBlock, true, true},
		{"ORWRITE with FUA", "8b 08 0000000000000000 00000001", readBlock, true, true},
		{"WRITE SAME, write-through", "41 00 00000000 00 0001", readBlock, false, true},
		{"STOP UNIT", writeBlock, "1b", true, true},
	} {
		s := storetest.New(4096)
		h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{WriteBack: test.writeBack})})
		if h.run(0, test.write, block).status != wire.Good || h.run(0, test.then, nil).status != wire.Good {
			t.Errorf("%s failed", test.name)
		}
		if got := bytes.Equal(s.Durable(0, 512), block); got != test.want {
			t.Errorf("%s: durable is %v", test.name, got)
		}
	}
}

func TestStoreErrorsBecomeSenseAndAreReported(t *testing.T) {
	for _, test := range []struct {
		cdb  string
		out  []byte
		err  error
		want wire.Sense
	}{
		{readBlock, nil, syscall.EIO, wire.Sense{Key: wire.NotReady, Code: 0x0800}},
		{writeBlock, block, syscall.ENOLINK, wire.Sense{Key: wire.NotReady, Code: 0x0800}},
		{flush, nil, syscall.EIO, wire.Sense{Key: wire.NotReady, Code: 0x0800}},
		{readBlock, nil, syscall.ENODATA, wire.Sense{Key: wire.MediumError, Code: wire.UnrecoveredReadError}},
		{writeBlock, block, syscall.ENODATA, wire.Sense{Key: wire.MediumError, Code: wire.WriteError}},
		{flush, nil, store.ErrDataLost, wire.Sense{Key: wire.MediumError, Code: wire.WriteError}},
		{writeBlock, block, syscall.ENOSPC, wire.Sense{Key: wire.DataProtect, Code: wire.SpaceAllocationFailed}},
	} {
		s := storetest.New(4096)
		var reported error
		unit := newUnit(t, s, scsi.UnitConfig{OnError: func(err error) { reported = err }})
		s.Fail(test.err)
		o := newHost(t, scsi.LUN{Unit: unit}).run(0, test.cdb, test.out)
		if o.sense != test.want || len(o.data) > 0 || !errors.Is(reported, test.err) || unit.Counts().Errors != 1 {
			t.Errorf("%s with %v: %v, %d bytes, reported %v, %+v", test.cdb, test.err, o.sense, len(o.data), reported, unit.Counts())
		}
	}
}

// stuck reads nothing until it is let go.
type stuck struct {
	*storetest.Store
	entered, letGo chan struct{}
}

func (s stuck) Read([]byte, int64) error {
	s.entered <- struct{}{}
	<-s.letGo
	return nil
}

func TestAbortedReadsDoNotPileUpInAHungStore(t *testing.T) {
	s := stuck{storetest.New(4096), make(chan struct{}), make(chan struct{})}
	h := newHost(t, scsi.LUN{Unit: newUnit(t, s, scsi.UnitConfig{})})
	defer close(s.letGo)
	for retries := 0; h.start(0, readBlock, nil).status != wire.Busy; retries++ {
		if retries == 1000 {
			t.Fatal("the unit never became BUSY")
		}
		select {
		case <-s.entered: // one that is aborted sooner never reaches the store
		case <-time.After(time.Minute):
			t.Fatalf("read %d neither reached the store nor found it BUSY", retries)
		}
		h.queue.Abort(func(*scsi.Task) bool { return true }, func() {})
	}
	if len(h.outcomes) < 10 {
		t.Errorf("%d aborted reads made the unit BUSY", len(h.outcomes)-1)
	}
}

// The disk is larger than all stripes together, so that ranges share shards.
func TestOverlappingWritesLandInOrder(t *testing.T) {
	const size, writes = 70 << 20, 300
	s, want := storetest.New(size), make([]byte, size)
	unit := newUnit(t, s, scsi.UnitConfig{WriteBack: true})
	h := newHost(t, scsi.LUN{Unit: unit})
	hold := s.HoldWrite(t)
	random := rand.New(rand.NewPCG(1, 2))
	total := 0
	for i := range writes {
		blocks := 1 + random.IntN(1<<random.IntN(10))
		lba := []int{1, 64, 65}[random.IntN(3)]<<11 - random.IntN(blocks+1) // astride a stripe's end
		data := bytes.Repeat([]byte{byte(i)}, blocks*512)
		total += copy(want[lba*512:], data)
		h.start(0, fmt.Sprintf("2a 00 %08x 00 %04x", lba, blocks), data)
	}
	hold.Release()
	for _, o := range h.outcomes {
		h.await(o)
	}
	if !bytes.Equal(s.Bytes(0, size), want) {
		t.Error("an older write landed on a newer one")
	}
	if got, want := unit.Counts(), (scsi.Counts{Commands: writes, Writes: writes, WriteBytes: uint64(total)}); got != want {
		t.Errorf("counted %+v, want %+v", got, want)
	}
}
