package srp

import "fmt"

// A Response ends a command or a task management request.
type Response struct {
	Tag uint64
	// Credits is how many more requests the initiator may send.
	Credits uint32
	Status  uint8
	// A residual is negative by what was left of the buffer, or positive by what
	// did not fit; either way its size has 32 bits.
	OutResidual, InResidual int64
	// HasResult marks the answer to task management.
	HasResult bool
	Result    Result
	Sense     []byte
}

// Result is the outcome of task management.
type Result uint8

// The outcomes.
const (
	ResultComplete    Result = 0
	ResultUnsupported Result = 4
	ResultFailed      Result = 5
)

const (
	responseLength = 36
	resultLength   = 4

	flagResult   = 0x01
	flagSense    = 0x02
	flagOutOver  = 0x04
	flagOutUnder = 0x08
	flagInOver   = 0x10
	flagInUnder  = 0x20
)

// ParseResponse decodes b, into which Sense then points.
func ParseResponse(b []byte) (Response, error) {
	if err := need(b, responseLength, "a response"); err != nil {
		return Response{}, err
	}
	flags, rest := b[18], b[responseLength:]
	residual := func(at int, over, under byte) int64 {
		count := int64(be.Uint32(b[at:]))
		switch {
		case flags&under != 0:
			return -count
		case flags&over != 0:
			return count
		}
		return 0
	}
	r := Response{
		Credits: be.Uint32(b[4:]), Tag: be.Uint64(b[8:]), Status: b[19], HasResult: flags&flagResult != 0,
		OutResidual: residual(20, flagOutOver, flagOutUnder), InResidual: residual(24, flagInOver, flagInUnder),
	}
	if r.HasResult {
		n := be.Uint32(b[32:])
		if n < resultLength || uint64(n) > uint64(len(rest)) {
			return Response{}, fmt.Errorf("srp: a response of %d bytes declares %d of response data", len(b), n)
		}
		r.Result, rest = Result(rest[3]), rest[n:]
	}
	if flags&flagSense != 0 {
		n := be.Uint32(b[28:])
		if uint64(n) > uint64(len(rest)) {
			return Response{}, fmt.Errorf("srp: a response of %d bytes declares %d of sense data", len(b), n)
		}
		r.Sense = rest[:n]
	}
	return r, nil
}

// Append appends the response.
func (r *Response) Append(b []byte) []byte {
	b, iu := begin(b, responseLength, TypeResponse, r.Tag)
	be.PutUint32(iu[4:], r.Credits)
	iu[18] = bit(r.HasResult, flagResult) | bit(len(r.Sense) > 0, flagSense) |
		bit(r.OutResidual > 0, flagOutOver) | bit(r.OutResidual < 0, flagOutUnder) |
		bit(r.InResidual > 0, flagInOver) | bit(r.InResidual < 0, flagInUnder)
	iu[19] = r.Status
	be.PutUint32(iu[20:], uint32(max(r.OutResidual, -r.OutResidual)))
	be.PutUint32(iu[24:], uint32(max(r.InResidual, -r.InResidual)))
	be.PutUint32(iu[28:], uint32(len(r.Sense)))
	if r.HasResult {
		be.PutUint32(iu[32:], resultLength)
		b = append(b, 0, 0, 0, byte(r.Result))
	}
	return append(b, r.Sense...)
}

// Function is a task management function.
type Function uint8

// The functions.
const (
	AbortTask    Function = 0x01
	AbortTaskSet Function = 0x02
	ClearTaskSet Function = 0x04
	ResetLUN     Function = 0x08
	ClearACA     Function = 0x40
)

func (f Function) String() string {
	switch f {
	case AbortTask:
		return "ABORT TASK"
	case AbortTaskSet:
		return "ABORT TASK SET"
	case ClearTaskSet:
		return "CLEAR TASK SET"
	case ResetLUN:
		return "LOGICAL UNIT RESET"
	case ClearACA:
		return "CLEAR ACA"
	}
	return fmt.Sprintf("function 0x%02x", uint8(f))
}

// TaskManagement asks for a function, which a [Response] answers.
type TaskManagement struct {
	Tag, LUN uint64
	Function Function
	// TaskTag names the command that AbortTask is for.
	TaskTag uint64
}

const taskManagementLength = 48

// ParseTaskManagement decodes b.
func ParseTaskManagement(b []byte) (TaskManagement, error) {
	if err := need(b, taskManagementLength, "a task management request"); err != nil {
		return TaskManagement{}, err
	}
	return TaskManagement{Tag: be.Uint64(b[8:]), LUN: be.Uint64(b[20:]), Function: Function(b[30]), TaskTag: be.Uint64(b[32:])}, nil
}

// Append appends the request.
func (m *TaskManagement) Append(b []byte) []byte {
	b, iu := begin(b, taskManagementLength, TypeTaskManagement, m.Tag)
	be.PutUint64(iu[20:], m.LUN)
	iu[30] = byte(m.Function)
	be.PutUint64(iu[32:], m.TaskTag)
	return b
}

// Credit is a target's grant of credits outside a response, or its
// acknowledgement, which carries only the tag.
type Credit struct {
	// Type is TypeCreditRequest or TypeCreditResponse.
	Type    Type
	Tag     uint64
	Credits uint32
}

const creditLength = 16

// ParseCredit decodes b.
func ParseCredit(b []byte) (Credit, error) {
	if err := need(b, creditLength, "a credit message"); err != nil {
		return Credit{}, err
	}
	return Credit{Type: Type(b[0]), Credits: be.Uint32(b[4:]), Tag: be.Uint64(b[8:])}, nil
}

// Append appends the message.
func (c *Credit) Append(b []byte) []byte {
	b, iu := begin(b, creditLength, c.Type, c.Tag)
	be.PutUint32(iu[4:], c.Credits)
	return b
}
