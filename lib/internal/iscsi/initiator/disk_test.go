package initiator

import (
	"encoding/hex"
	"testing"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/scsi"
)

func refuse(op scsi.Opcode, code scsi.SenseCode) targettest.Config {
	return targettest.Config{Intercept: on(op, func(c *targettest.Conn, p targettest.PDU) {
		c.Fail(p, scsi.CheckCondition, scsi.Sense{Key: scsi.IllegalRequest, Code: code})
	})}
}

func TestOpenDisk(t *testing.T) {
	bothTransports(t, func(t *testing.T, iser bool) {
		d, _ := open(t, targettest.Config{ISER: iser, BlockSize: 4096, MaxBlocks: 3}, 1)
		want := Disk{
			Session: d.Session, Size: 1 << 20, BlockSize: 4096, MaxTransfer: 12288,
			Identity: Identity{"TEST", "Mock disk", "1.0", "serial\x1b[2J", targettest.WWID},
		}
		if *d != want {
			t.Errorf("got %+v, want %+v", *d, want)
		}
		_, err := d.OpenDisk(3)
		wantError(t, err, ErrNoLUN, "3 (the target lists LUN 0)")
	})
}

func TestOldDisks(t *testing.T) {
	if d, _ := open(t, refuse(scsi.ServiceActionIn16, scsi.InvalidOpcode), 1); d.Size != 1<<20 {
		t.Errorf("READ CAPACITY (10) gave a size of %d", d.Size)
	}
	d, _ := open(t, refuse(scsi.SynchronizeCache10, scsi.InvalidOpcode), 1)
	if err := d.Sync(); err != nil {
		t.Errorf("flushing a disk with no cache: %v", err)
	}
	d, _ = open(t, refuse(scsi.SynchronizeCache10, scsi.InvalidFieldInCDB), 1)
	wantError(t, d.Sync(), nil, "flushing")
}

func TestImpossibleCapacity(t *testing.T) {
	for answer, words := range map[string]string{
		"000000000000000100000000": "no usable disk",
		"ffffffffffffffff00000200": "no usable disk",
		"0000000000000001":         "has 8 bytes",
	} {
		data, _ := hex.DecodeString(answer)
		target := targettest.Start(t, targettest.Config{Intercept: on(scsi.ServiceActionIn16, func(c *targettest.Conn, p targettest.PDU) {
			c.Succeed(p, data)
		})})
		s, err := dial(t, target.URL(), 1)
		if err == nil {
			_, err = s.OpenDisk(0)
		}
		wantError(t, err, nil, words)
	}
}

func TestLongAddressesUseLongCommands(t *testing.T) {
	d := Disk{BlockSize: 512}
	for block, want := range map[int64]string{
		0x01020304: "2a000102030400000200000000000000",
		0xffffffff: "8a0000000000ffffffff000000020000",
		1 << 40:    "8a000000010000000000000000020000",
	} {
		var c Command
		d.PrepareWrite(&c, make([]byte, 1024), block*512)
		if got := hex.EncodeToString(c.CDB[:]); got != want {
			t.Errorf("block %#x: CDB %s, want %s", block, got, want)
		}
	}
}
