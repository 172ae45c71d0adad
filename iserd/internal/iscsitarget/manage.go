package iscsitarget

import (
	"fmt"

	"rdmastor/internal/server/scsi"
	"rdmastor/pdu/iscsi"
)

func everyTask(*scsi.Task) bool { return true }

// handleTaskRequest answers once the affected writes cannot reach the store,
// however long that takes; other commands go on meanwhile.
func (c *conn) handleTaskRequest(request iscsi.TaskRequest) {
	c.managing++
	respond := func(result iscsi.TaskResult) {
		c.managing--
		c.Host.Log.Info("task management", "initiator", c.Initiator,
			"function", request.Function.String(), "result", result.String())
		if c.phase == closing {
			return
		}
		response := iscsi.TaskResponse{Result: result, TaskTag: request.TaskTag, Sequence: c.status()}
		response.Encode(&c.out)
		c.mover.send(&c.out, nil)
	}
	complete := func() { respond(iscsi.TaskComplete) }

	switch function := request.Function; {
	case function == iscsi.TaskReassign:
		respond(iscsi.TaskReassignUnsupported)
	case function == iscsi.TaskClearACA || function < iscsi.TaskAbort || function > iscsi.TaskColdReset:
		respond(iscsi.TaskUnsupported) // NACA is refused, so there never is an ACA
	case c.managing > maxImmediate:
		respond(iscsi.TaskRejected)
	case function == iscsi.TaskWarmReset:
		c.Queue.ResetAll(complete)
	case function == iscsi.TaskColdReset:
		c.Queue.ResetAll(func() {
			complete()
			c.finish(nil)
			c.EndOthers(fmt.Errorf("%s asked for a cold reset of the target", c.Initiator))
		})
	case !c.Queue.Has(request.LUN):
		respond(iscsi.TaskLUNNotFound)
	case function == iscsi.TaskLUNReset:
		c.Queue.Reset(request.LUN, complete)
	case function != iscsi.TaskAbort: // each nexus has its own task set, so clearing it is aborting it
		c.Queue.Abort(func(t *scsi.Task) bool { return t.LUN == request.LUN }, complete)
	case c.Queue.Find(uint64(request.ReferencedTag)) != nil:
		c.Queue.Abort(func(t *scsi.Task) bool { return t.Tag == uint64(request.ReferencedTag) }, complete)
	case request.RefCmdSN == c.expCmdSN && iscsi.Before(request.RefCmdSN, request.CmdSN):
		c.expCmdSN++ // numbered but never sent: it counts as received (RFC 7143 11.5.1)
		complete()
	default:
		respond(iscsi.TaskNotFound)
	}
}
