package initiator

import (
	"encoding/binary"
	"fmt"
	"math"

	"rdmastor/pdu/scsi"
)

const (
	// maxTransfer bounds one command where the disk states no lower limit.
	maxTransfer  = 16 << 20
	minBlockSize = 512
	maxBlockSize = 1 << 20
)

// A Disk is a LUN that holds blocks.
type Disk struct {
	*Session
	LUN uint16
	Identity
	// Size and BlockSize are in bytes.
	Size      int64
	BlockSize int
	// MaxTransfer is the most bytes that one command may move: whole blocks.
	MaxTransfer int
}

// OpenDisk learns what a LUN is. The error for one that the target lacks
// wraps [ErrNoLUN].
func (s *Session) OpenDisk(lun uint16) (*Disk, error) {
	d := &Disk{Session: s, LUN: lun}
	if err := d.identify(); err != nil {
		return nil, err
	}
	if err := d.readCapacity(); err != nil {
		return nil, fmt.Errorf("reading the size of LUN %d: %w", lun, err)
	}
	if err := d.readVitalData(); err != nil {
		return nil, fmt.Errorf("reading the vital product data of LUN %d: %w", lun, err)
	}
	return d, nil
}

// ask runs a command whose answer has from least to room bytes.
func (d *Disk) ask(cdb [16]byte, least, room int) ([]byte, error) {
	c := Command{LUN: d.LUN, CDB: cdb, Data: make([]byte, room), AllowShort: true}
	if err := d.Do(&c); err != nil {
		return nil, err
	}
	if c.Transferred < least {
		return nil, fmt.Errorf("the answer has %d bytes, and needs %d", c.Transferred, least)
	}
	return c.Data[:c.Transferred], nil
}

// unsupported reports whether the disk does not know a command or a page.
func unsupported(err error) bool {
	sense := senseOf(err)
	return sense.Key == scsi.IllegalRequest && (sense.Code == scsi.InvalidOpcode || sense.Code == scsi.InvalidFieldInCDB)
}

func (d *Disk) readCapacity() error {
	be := binary.BigEndian
	var lastBlock, blockSize uint64
	data, err := d.ask([16]byte{byte(scsi.ServiceActionIn16), scsi.ActionReadCapacity16, 13: 32}, 12, 32)
	if err == nil {
		lastBlock, blockSize = be.Uint64(data), uint64(be.Uint32(data[8:]))
	} else if !unsupported(err) {
		return err
	} else if data, err = d.ask([16]byte{byte(scsi.ReadCapacity10)}, 8, 8); err != nil {
		return err
	} else {
		lastBlock, blockSize = uint64(be.Uint32(data)), uint64(be.Uint32(data[4:]))
	}
	if blockSize < minBlockSize || blockSize > maxBlockSize || lastBlock >= math.MaxInt64/blockSize {
		return fmt.Errorf("the target reports a last block of %d and %d bytes per block, which is no usable disk", lastBlock, blockSize)
	}
	d.Size, d.BlockSize = int64((lastBlock+1)*blockSize), int(blockSize)
	d.MaxTransfer = maxTransfer - maxTransfer%d.BlockSize
	return nil
}

// WriteProtected asks whether the disk refuses writes.
func (d *Disk) WriteProtected() (bool, error) {
	const disableDescriptors, allPages, room, protected = 0x08, 0x3f, 252, 0x80
	data, err := d.ask([16]byte{byte(scsi.ModeSense6), disableDescriptors, allPages, 4: room}, 4, room)
	if unsupported(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("reading the mode pages of LUN %d: %w", d.LUN, err)
	}
	return data[2]&protected != 0, nil
}

// PrepareRead makes c a read into data from a byte offset. The offset and the
// length are whole blocks, and the length is at most MaxTransfer.
func (d *Disk) PrepareRead(c *Command, data []byte, offset int64) {
	d.prepare(c, data, offset, scsi.Read10, scsi.Read16)
	c.Write = false
}

// PrepareWrite is like PrepareRead, for a write.
func (d *Disk) PrepareWrite(c *Command, data []byte, offset int64) {
	d.prepare(c, data, offset, scsi.Write10, scsi.Write16)
	c.Write = true
}

func (d *Disk) prepare(c *Command, data []byte, offset int64, short, long scsi.Opcode) {
	be := binary.BigEndian
	c.LUN, c.Data, c.AllowShort = d.LUN, data, false
	// maxTransfer keeps the count within the short form's 16 bits.
	block, count := uint64(offset)/uint64(d.BlockSize), len(data)/d.BlockSize
	if block+uint64(count) <= math.MaxUint32 {
		c.CDB = [16]byte{byte(short)}
		be.PutUint32(c.CDB[2:], uint32(block))
		be.PutUint16(c.CDB[7:], uint16(count))
		return
	}
	c.CDB = [16]byte{byte(long)}
	be.PutUint64(c.CDB[2:], block)
	be.PutUint32(c.CDB[10:], uint32(count))
}

// Sync returns once finished writes are on stable storage. A disk that does not
// know SYNCHRONIZE CACHE has no cache to lose.
func (d *Disk) Sync() error {
	err := d.Do(&Command{LUN: d.LUN, CDB: [16]byte{byte(scsi.SynchronizeCache10)}})
	if err == nil || senseOf(err) == (scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidOpcode}) {
		return nil
	}
	return fmt.Errorf("flushing the disk's cache: %w", err)
}
