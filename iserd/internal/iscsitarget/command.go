package iscsitarget

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"rdmastor/internal/server/scsi"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

func (c *conn) handleCommand(h *iscsi.Header, data []byte) error {
	command := iscsi.ParseSCSICommand(h)
	unsolicited, err := c.unsolicitedLength(&command)
	if err != nil {
		return err
	}
	// Acknowledging a status that followed the ping answers it too. Boot firmware sends no NOP-Out.
	if iscsi.Before(c.lastPing.StatSN, command.ExpStatSN) && !iscsi.Before(c.statSN, command.ExpStatSN) {
		c.PingAnswered(c.lastPing.TransferTag)
	}
	if command.Immediate && c.Queue.Occupied() >= c.window+maxImmediate/2 {
		c.reject(h, iscsi.RejectTooManyImmediate)
		return nil
	}
	t, err := c.Queue.NewTask()
	if err != nil {
		return err
	}
	t.Request = scsi.Request{
		Tag: uint64(command.TaskTag), LUN: command.LUN, CDB: command.CDB, Expected: command.ExpectedLength,
		Ordered: command.Attribute == iscsi.AttributeOrdered, HeadOfQueue: command.Attribute == iscsi.AttributeHeadOfQueue,
		Immediate: data, Unsolicited: unsolicited,
	}
	if command.Read {
		t.Direction |= scsi.In
	}
	if command.Write {
		t.Direction |= scsi.Out
	}
	*scsi.SlotOf(&c.dataSNs, t) = 0
	if err := c.mover.begin(t); err != nil {
		return err
	}
	c.Queue.Submit(t)
	return nil
}

// unsolicitedLength returns the most data that may come unasked for a command.
func (c *conn) unsolicitedLength(command *iscsi.SCSICommand) (int, error) {
	limit := int(min(command.ExpectedLength, c.params.FirstBurstLength))
	switch {
	case command.DataLength == 0 && (command.Final || !command.Write):
		return 0, nil
	case !command.Write:
		return 0, errors.New("a command that does not write has data")
	case command.DataLength > 0 && !c.params.ImmediateData:
		return 0, errors.New("a command has immediate data although ImmediateData=No")
	case command.DataLength > limit:
		return 0, fmt.Errorf("a command has %d bytes of immediate data where %d may be", command.DataLength, limit)
	case command.Final:
		return command.DataLength, nil
	case c.params.InitialR2T:
		return 0, errors.New("a command announces unsolicited Data-Out although InitialR2T=Yes")
	}
	return limit, nil
}

func (c *conn) handleUnsolicited(out iscsi.DataOut, data []byte) error {
	t := c.Queue.Find(uint64(out.TaskTag))
	switch {
	case out.TransferTag != iscsi.NoTag:
		return errors.New("solicited Data-Out came, which iSER does not have")
	case t == nil:
		return nil // its task was aborted
	case !t.Collecting():
		return errors.New("unsolicited Data-Out came for a command that announced none")
	}
	if err := c.checkDataOut(t, &out, t.Unsolicited); err != nil {
		return err
	}
	c.countDataOut(t, out.DataSN)
	if t.Place(data); out.Final || t.Arrived() == t.Unsolicited {
		c.Queue.Received(t)
	}
	return nil
}

// checkDataOut checks that out has the next bytes of a sequence that ends at end.
func (c *conn) checkDataOut(t *scsi.Task, out *iscsi.DataOut, end int) error {
	switch {
	case int64(out.Offset) != int64(t.Arrived()):
		return fmt.Errorf("a Data-Out has offset %d where %d is due", out.Offset, t.Arrived())
	case t.Arrived()+out.DataLength > end:
		return fmt.Errorf("a Data-Out runs to byte %d of a burst that ends at %d", t.Arrived()+out.DataLength, end)
	}
	return nil
}

// countDataOut fails the task, not the connection, if a PDU is out of sequence:
// that stands for a digest error in an earlier one (RFC 7143 7.9).
func (c *conn) countDataOut(t *scsi.Task, dataSN uint32) {
	if due := c.dataSNs[t.Slot()]; dataSN != due && t.Status() == wire.Good {
		c.Report("request", fmt.Errorf("failed a write whose Data-Out has DataSN %d where %d is due", dataSN, due))
		t.FailDataOut()
	}
	c.dataSNs[t.Slot()]++
}

func residual(t *scsi.Task) (overflow, underflow bool, count uint32) {
	r := t.Residual()
	return r > 0, r < 0, uint32(min(max(r, -r), math.MaxUint32))
}

// senseSegment holds sense data after its length (RFC 7143 11.4.7).
type senseSegment [2 + wire.FixedSenseLength]byte

func (s *senseSegment) encode(sense wire.Sense) []byte {
	return sense.AppendFixed(binary.BigEndian.AppendUint16(s[:0], wire.FixedSenseLength))
}

// encodeResponse puts t's SCSI Response in c.out and returns its data, in sense.
func (c *conn) encodeResponse(t *scsi.Task, sense *senseSegment) []byte {
	var data []byte
	if t.Status() == wire.CheckCondition {
		data = sense.encode(t.Sense())
	}
	response := iscsi.SCSIResponse{
		Status: uint8(t.Status()), DataLength: len(data), TaskTag: uint32(t.Tag), Sequence: c.status(),
	}
	response.Overflow, response.Underflow, response.Residual = residual(t)
	response.Encode(&c.out)
	return data
}
