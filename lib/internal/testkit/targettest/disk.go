package targettest

import (
	"encoding/binary"
	"slices"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

// WWID is LUN 0's.
const WWID = "360014050102030405060708090a0b0c0"

// Execute runs a SCSI command as if it had not been intercepted.
func (c *Conn) Execute(command PDU) {
	request := iscsi.ParseSCSICommand(&command.Header)
	var written []byte
	if request.Write {
		var ok bool
		if written, ok = c.collect(command); !ok {
			return
		}
	}
	answer, refusal := c.target.execute(request.LUN, request.CDB, written)
	switch {
	case refusal != 0:
		c.Fail(command, scsi.CheckCondition, scsi.Sense{Key: scsi.IllegalRequest, Code: refusal})
	case request.Write:
		c.Send(&iscsi.SCSIResponse{TaskTag: request.TaskTag}, nil)
	default:
		c.Succeed(command, answer)
	}
}

func (t *Target) execute(lun uint64, cdb [16]byte, written []byte) (answer []byte, refusal scsi.SenseCode) {
	t.mu.Lock()
	defer t.mu.Unlock()
	be, op, blockSize := binary.BigEndian, scsi.Opcode(cdb[0]), t.config.BlockSize
	t.history = append(t.history, op)
	if lun != 0 {
		return nil, scsi.LUNNotSupported
	}
	switch op {
	case scsi.Inquiry:
		return t.inquiry(cdb)
	case scsi.ServiceActionIn16:
		answer = be.AppendUint64(nil, uint64(len(t.disk)/blockSize-1))
		return append(be.AppendUint32(answer, uint32(blockSize)), make([]byte, 20)...), 0
	case scsi.ReadCapacity10:
		return be.AppendUint32(be.AppendUint32(nil, uint32(len(t.disk)/blockSize-1)), uint32(blockSize)), 0
	case scsi.ReportLUNs:
		return []byte{3: 8, 15: 0}, 0
	case scsi.ModeSense6:
		return []byte{3, 0, 0, 0}, 0
	case scsi.SynchronizeCache10:
		return nil, 0
	case scsi.Read10, scsi.Write10:
		start, blocks := int(be.Uint32(cdb[2:]))*blockSize, int(be.Uint16(cdb[7:]))
		if t.config.MaxBlocks > 0 && blocks > t.config.MaxBlocks {
			return nil, scsi.InvalidFieldInCDB
		}
		if start+blocks*blockSize > len(t.disk) {
			return nil, scsi.LBAOutOfRange
		}
		extent := t.disk[start:][:blocks*blockSize]
		copy(extent, written)
		return slices.Clone(extent), 0
	default:
		return nil, scsi.InvalidOpcode
	}
}

func (t *Target) inquiry(cdb [16]byte) ([]byte, scsi.SenseCode) {
	if cdb[1] == 0 {
		return []byte("\x00\x00\x06\x02\x1f\x00\x00\x02TEST    Mock disk       1.0 "), 0
	}
	page, ok := map[byte][]byte{
		0x00: {0x00, 0x80, 0x83, 0xb0},
		0x80: []byte("  serial\x1b[2J"),
		// The port's NAA name, the LUN's short one, and its long one.
		0x83: []byte("\x01\x13\x00\x08\x50ports!!" + "\x01\x03\x00\x08\x30shorter" +
			"\x01\x03\x00\x10\x60\x01\x40\x50\x10\x20\x30\x40\x50\x60\x70\x80\x90\xa0\xb0\xc0"),
		0xb0: binary.BigEndian.AppendUint32(make([]byte, 4), uint32(t.config.MaxBlocks)),
	}[cdb[2]]
	if !ok {
		return nil, scsi.InvalidFieldInCDB
	}
	return append([]byte{0, cdb[2], 0, byte(len(page))}, page...), 0
}
