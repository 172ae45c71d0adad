package srptarget

import (
	"errors"
	"fmt"

	"rdmastor/internal/server/rdmalink"
	"rdmastor/internal/server/scsi"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

// maxDescriptors gives the longest transfer one for every 2 KiB.
const maxDescriptors = scsi.MaxTransfer / 2048

// A buffer is a task's data-in or data-out in the initiator's memory.
type buffer struct {
	descriptors srp.Descriptors // our own copy
	// table is where the descriptors are, until they have been fetched.
	table  srp.Descriptor
	length uint32
}

func (c *channel) handleCommand(iu []byte) error {
	command := &c.command
	if err := command.Parse(iu, c.immediateOffset); err != nil {
		return err
	}
	t, err := c.conn.Queue.NewTask()
	if err != nil {
		return err
	}
	t.Request = scsi.Request{
		Tag: command.Tag, LUN: command.LUN, CDB: command.CDB, Immediate: command.Out.Data,
		Ordered: command.Attribute == srp.AttributeOrdered, HeadOfQueue: command.Attribute == srp.AttributeHeadOfQueue,
	}
	described := &command.In
	if command.In.Format != srp.FormatNone {
		t.Direction = scsi.In
	}
	if command.Out.Format != srp.FormatNone {
		t.Direction, described = t.Direction|scsi.Out, &command.Out
	}
	t.Expected = described.Length

	b := scsi.SlotOf(&c.buffers, t)
	*b = buffer{descriptors: append(b.descriptors[:0], described.Inline...), length: described.Length}
	c.counts.commands.Add(1)
	switch {
	case described.Format == srp.FormatImmediate:
		c.counts.immediate.Add(1)
	case described.Table.Len > maxDescriptors*srp.DescriptorLength:
		return fmt.Errorf("a command has %d descriptors; the limit is %d", described.Table.Len/srp.DescriptorLength, maxDescriptors)
	case described.Table.Len > uint32(len(described.Inline)):
		b.table, t.Deferred = described.Table, true
		c.conn.Queue.Submit(t)
		return c.PullOwn(t, int(b.table.Len), rdmalink.Remote{Addr: b.table.Addr, Key: b.table.Key})
	default:
		if err := b.check(); err != nil {
			return err
		}
	}
	c.conn.Queue.Submit(t)
	return nil
}

func (b *buffer) check() error {
	var total uint64
	for i := range b.descriptors.Len() {
		d := b.descriptors.At(i)
		if total += uint64(d.Len); d.Len > 0 && d.Addr+uint64(d.Len-1) < d.Addr {
			return errors.New("a descriptor runs past the end of memory")
		}
	}
	if total != uint64(b.length) {
		return fmt.Errorf("a command's descriptors add up to %d bytes where it declares %d", total, b.length)
	}
	return nil
}

// Pulled takes a task's data or, if own is set, its table.
func (c *channel) Pulled(t *scsi.Task, own []byte) {
	c.conn.Watch.Heard = true
	if own != nil {
		b := &c.buffers[t.Slot()]
		b.descriptors = append(b.descriptors[:0], own...)
		c.counts.tables.Add(1)
		if err := b.check(); err != nil {
			c.Fail(err)
			return
		}
	}
	c.conn.Queue.Received(t)
}

// pieces yields the part of data that each descriptor takes.
func (b *buffer) pieces(data []byte, yield func([]byte, rdmalink.Remote)) {
	for i := 0; len(data) > 0; i++ {
		d := b.descriptors.At(i)
		n := int(min(int64(len(data)), int64(d.Len)))
		yield(data[:n], rdmalink.Remote{Addr: d.Addr, Key: d.Key})
		data = data[n:]
	}
}

func (c *channel) Fetch(t *scsi.Task) {
	c.buffers[t.Slot()].pieces(t.Data(), func(piece []byte, from rdmalink.Remote) { c.Pull(t, piece, t.Key(), from) })
}

func (c *channel) Reply(t *scsi.Task) {
	c.buffers[t.Slot()].pieces(t.Data(), func(piece []byte, to rdmalink.Remote) { c.Push(t, piece, to) })
	response := srp.Response{Tag: t.Tag, Credits: c.grant(), Status: uint8(t.Status())}
	if t.Moves() == scsi.Out {
		response.OutResidual = t.Residual()
	} else {
		response.InResidual = t.Residual()
	}
	var sense [wire.FixedSenseLength]byte
	if t.Status() == wire.CheckCondition {
		response.Sense = t.Sense().AppendFixed(sense[:0])
	}
	c.send(t, response.Append(c.scratch[:0]))
}

func (c *channel) Sent(t *scsi.Task) { c.conn.Queue.Release(t) }
