package iscsi

const functionMask = 0x7f

// TaskFunction is a task management function.
type TaskFunction uint8

// The functions of section 11.5.1.
const (
	TaskAbort     TaskFunction = 0x01
	TaskAbortSet  TaskFunction = 0x02
	TaskClearACA  TaskFunction = 0x03
	TaskClearSet  TaskFunction = 0x04
	TaskLUNReset  TaskFunction = 0x05
	TaskWarmReset TaskFunction = 0x06
	TaskColdReset TaskFunction = 0x07
	TaskReassign  TaskFunction = 0x08
)

var taskFunctionNames = map[TaskFunction]string{
	TaskAbort:     "ABORT TASK",
	TaskAbortSet:  "ABORT TASK SET",
	TaskClearACA:  "CLEAR ACA",
	TaskClearSet:  "CLEAR TASK SET",
	TaskLUNReset:  "LOGICAL UNIT RESET",
	TaskWarmReset: "TARGET WARM RESET",
	TaskColdReset: "TARGET COLD RESET",
	TaskReassign:  "TASK REASSIGN",
}

func (v TaskFunction) String() string {
	return nameOf(taskFunctionNames, v, "task management function")
}

// TaskResult is the outcome of a task management function.
type TaskResult uint8

// The responses of section 11.6.1.
const (
	TaskComplete            TaskResult = 0x00
	TaskNotFound            TaskResult = 0x01
	TaskLUNNotFound         TaskResult = 0x02
	TaskStillAllegiant      TaskResult = 0x03
	TaskReassignUnsupported TaskResult = 0x04
	TaskUnsupported         TaskResult = 0x05
	TaskNotAuthorized       TaskResult = 0x06
	TaskRejected            TaskResult = 0xff
)

var taskResultNames = map[TaskResult]string{
	TaskComplete:            "function complete",
	TaskNotFound:            "task does not exist",
	TaskLUNNotFound:         "LUN does not exist",
	TaskStillAllegiant:      "task still allegiant",
	TaskReassignUnsupported: "task reassignment not supported",
	TaskUnsupported:         "function not supported",
	TaskNotAuthorized:       "function authorization failed",
	TaskRejected:            "function rejected",
}

func (v TaskResult) String() string { return nameOf(taskResultNames, v, "task management response") }

// TaskRequest is a Task Management Function Request (section 11.5).
type TaskRequest struct {
	Immediate     bool
	Function      TaskFunction
	LUN           uint64
	TaskTag       uint32
	ReferencedTag uint32
	CmdSN         uint32
	ExpStatSN     uint32
	RefCmdSN      uint32
	ExpDataSN     uint32
}

// ParseTaskRequest decodes h.
func ParseTaskRequest(h *Header) TaskRequest {
	return TaskRequest{
		Immediate:     h.Immediate(),
		Function:      TaskFunction(h[1] & functionMask),
		LUN:           h.u64(8),
		TaskTag:       h.TaskTag(),
		ReferencedTag: h.u32(20),
		CmdSN:         h.u32(24),
		ExpStatSN:     h.u32(28),
		RefCmdSN:      h.u32(32),
		ExpDataSN:     h.u32(36),
	}
}

// Encode overwrites h with the PDU.
func (p *TaskRequest) Encode(h *Header) {
	flags := flagFinal | byte(p.Function)&functionMask
	h.start(OpTaskRequest, p.Immediate, flags, 0, p.TaskTag)
	h.put64(8, p.LUN)
	h.put32(20, p.ReferencedTag)
	h.put32(24, p.CmdSN)
	h.put32(28, p.ExpStatSN)
	h.put32(32, p.RefCmdSN)
	h.put32(36, p.ExpDataSN)
}

// TaskResponse is a Task Management Function Response (section 11.6).
type TaskResponse struct {
	Result  TaskResult
	TaskTag uint32
	Sequence
}

// ParseTaskResponse decodes h.
func ParseTaskResponse(h *Header) TaskResponse {
	return TaskResponse{
		Result:   TaskResult(h[2]),
		TaskTag:  h.TaskTag(),
		Sequence: h.Sequence(),
	}
}

// Encode overwrites h with the PDU.
func (p *TaskResponse) Encode(h *Header) {
	h.start(OpTaskResponse, false, flagFinal, 0, p.TaskTag)
	h[2] = byte(p.Result)
	h.SetSequence(p.Sequence)
}
