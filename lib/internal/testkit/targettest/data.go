package targettest

import (
	"errors"
	"slices"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
	"rdmastor/verbs"
)

// RDMA reads or writes the initiator's memory, and waits until that is done.
func (c *Conn) RDMA(op verbs.Op, key uint32, address uint64, data []byte) error {
	l, ok := c.link.(*iserLink)
	if !ok {
		return errors.ErrUnsupported
	}
	return l.run(verbs.Work{Op: op, Data: data, RemoteKey: key, RemoteAddr: address})
}

// Fail ends a command with a status, and with sense unless that is zero.
func (c *Conn) Fail(command PDU, status scsi.Status, sense scsi.Sense) {
	var data []byte
	if sense != (scsi.Sense{}) {
		data = sense.AppendFixed([]byte{0, scsi.FixedSenseLength})
	}
	c.Send(&iscsi.SCSIResponse{Status: uint8(status), DataLength: len(data), TaskTag: command.Header.TaskTag()}, data)
}

// Succeed ends a command that is not a write, with data and an exact residual.
func (c *Conn) Succeed(command PDU, data []byte) {
	request := iscsi.ParseSCSICommand(&command.Header)
	missing := int(request.ExpectedLength) - len(data)
	response := iscsi.SCSIResponse{
		TaskTag: request.TaskTag, Underflow: missing > 0, Overflow: missing < 0, Residual: uint32(max(missing, -missing)),
	}
	data = data[:min(len(data), int(request.ExpectedLength))]
	if c.target.config.ISER && len(data) > 0 {
		c.require(command.Control.ReadValid && !command.Control.WriteValid, "a read advertises %+v", command.Control)
		if c.RDMA(verbs.OpWrite, command.Control.ReadSTag, command.Control.ReadAddr, data) != nil {
			return
		}
	} else if len(data) > 0 {
		for offset := 0; offset < len(data); offset += segment {
			part := data[offset:min(offset+segment, len(data))]
			last := offset+len(part) == len(data)
			c.Send(&iscsi.DataIn{
				Final: last, HasStatus: last && missing == 0, DataLength: len(part), TaskTag: request.TaskTag,
				TransferTag: iscsi.NoTag, DataSN: uint32(offset / segment), Offset: uint32(offset),
			}, part)
		}
		if missing == 0 {
			return
		}
	}
	c.Send(&response, nil)
}

// collect gathers a write's data. It reports false if the connection has ended.
func (c *Conn) collect(command PDU) (data []byte, ok bool) {
	request := iscsi.ParseSCSICommand(&command.Header)
	total, firstBurst := int(request.ExpectedLength), c.number("FirstBurstLength")
	data, ok = command.Data, true
	c.require(len(data) == 0 || c.keys["ImmediateData"] == "Yes", "immediate data was not agreed")
	if !request.Final {
		c.require(c.keys["InitialR2T"] == "No", "unsolicited Data-Out was not agreed")
		data, ok = c.sequence(request.TaskTag, iscsi.NoTag, data, min(total, firstBurst))
	}
	c.require(len(data) <= firstBurst, "%d unsolicited bytes", len(data))
	if c.target.config.ISER && ok && len(data) < total {
		c.require(command.Control.WriteValid && !command.Control.ReadValid, "a write advertises %+v", command.Control)
		address, rest := command.Control.WriteAddr, make([]byte, total-len(data))
		if !c.target.config.LinuxAddressing {
			address += uint64(len(data))
		}
		err := c.RDMA(verbs.OpRead, command.Control.WriteSTag, address, rest)
		return slices.Concat(data, rest), err == nil
	}
	for sn := uint32(0); ok && len(data) < total; sn++ {
		length := min(total-len(data), c.number("MaxBurstLength"))
		c.Send(&iscsi.R2T{TaskTag: request.TaskTag, TransferTag: sn, R2TSN: sn, Offset: uint32(len(data)), Length: uint32(length)}, nil)
		data, ok = c.sequence(request.TaskTag, sn, data, len(data)+length)
	}
	return data, ok
}

// sequence appends one sequence of Data-Out PDUs, which must reach end exactly.
func (c *Conn) sequence(taskTag, transferTag uint32, data []byte, end int) ([]byte, bool) {
	belongs := func(p PDU) bool { return p.Header.Opcode() == iscsi.OpDataOut && p.Header.TaskTag() == taskTag }
	for sn := uint32(0); len(data) < end; sn++ {
		for !slices.ContainsFunc(c.deferred, belongs) {
			p, err := c.receive()
			if err != nil {
				return nil, false
			}
			c.deferred = append(c.deferred, p)
		}
		i := slices.IndexFunc(c.deferred, belongs)
		out, offset := iscsi.ParseDataOut(&c.deferred[i].Header), len(data)
		data = append(data, c.deferred[i].Data...)
		c.deferred = slices.Delete(c.deferred, i, i+1)
		c.require(out.TransferTag == transferTag && out.DataSN == sn && int(out.Offset) == offset && out.Final == (len(data) == end) && len(data) <= end,
			"Data-Out %+v is not number %d at %d of a sequence with tag %d up to %d", out, sn, offset, transferTag, end)
	}
	return data, true
}
