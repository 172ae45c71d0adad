// Package measure times transfers between a client and a server.
//
// Each connection runs one test, and carries its own control messages:
//
//	client                server
//	Test         ->
//	             <-       answer, which may refuse
//	start byte   ->       once every connection of the test has its answer
//	messages     ->       in RR, each gets a response
//	half-close   ->
//	             <-       answer, with a tally
//
// A control message is the magic, a version (2 bytes), a length (2 bytes) and so
// many bytes of JSON. That much, and an answer's "error", is the same in every version.
package measure

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"rdmastor/internal/cli"
)

const (
	// The magic must not begin with the M by which a listener knows iWARP.
	magic           = "sdpp"
	protocolVersion = 1
	headerSize      = 8
	maxControl      = 4096
	startByte       = 'S'
)

// The limits of a test.
const (
	MaxMessage  = 64 << 20
	MaxParallel = 128
	MaxDuration = time.Hour
	// MaxBuffers bounds the buffers of one test, and of all that a server is running.
	MaxBuffers = 1 << 30
)

// minReadSize lets a stream's receiver take many small messages at once.
const minReadSize = 128 << 10

// A Kind is a pattern of traffic.
type Kind string

// The kinds, after netperf's TCP_STREAM and TCP_RR.
const (
	Stream Kind = "stream"
	RR     Kind = "rr"
)

// A Test is what a client asks of a server.
type Test struct {
	Kind Kind `json:"kind"`
	// Size is of the client's messages. ResponseSize is of the server's, and 0 in a Stream.
	Size         int64 `json:"size"`
	ResponseSize int64 `json:"response_size"`
	// A connection stops after Duration, or after Count messages if that is not 0.
	Duration time.Duration `json:"duration_ns"`
	Count    int64         `json:"count"`
	Parallel int           `json:"parallel"`
	// ZcopyThreshold is for both ends, as in sdp.Config.
	ZcopyThreshold int    `json:"zcopy_threshold"`
	Verify         bool   `json:"verify"`
	Seed           uint64 `json:"seed"`
}

// Check reports the first way in which t is past the limits.
func (t Test) Check() error {
	switch {
	case t.Kind != Stream && t.Kind != RR:
		return fmt.Errorf("%q is not a test: want stream or rr", cli.Clip(string(t.Kind), 40))
	case t.Size < 1 || t.Size > MaxMessage:
		return fmt.Errorf("a message must have from 1 byte to %v, not %d bytes", cli.Size(MaxMessage), t.Size)
	case t.Kind == RR && (t.ResponseSize < 1 || t.ResponseSize > MaxMessage):
		return fmt.Errorf("a response must have from 1 byte to %v, not %d bytes", cli.Size(MaxMessage), t.ResponseSize)
	case t.Kind == Stream && t.ResponseSize != 0:
		return errors.New("a stream has no responses")
	case t.Duration <= 0 || t.Duration > MaxDuration:
		return fmt.Errorf("a test must last more than 0s and at most %v, not %v", MaxDuration, t.Duration)
	case t.Count < 0:
		return fmt.Errorf("the count of messages cannot be %d", t.Count)
	case t.Parallel < 1 || t.Parallel > MaxParallel:
		return fmt.Errorf("a test must have from 1 to %d parallel connections, not %d", MaxParallel, t.Parallel)
	case int64(t.Parallel)*t.serverBuffers() > MaxBuffers:
		return fmt.Errorf("%d connections need %v of buffers, and the limit is %v",
			t.Parallel, cli.Size(int64(t.Parallel)*t.serverBuffers()), cli.Size(MaxBuffers))
	}
	return nil
}

// serverBuffers returns the bytes that the server needs for one connection.
func (t Test) serverBuffers() int64 {
	if t.Kind == Stream {
		return max(t.Size, minReadSize)
	}
	return t.Size + t.ResponseSize
}

type answer struct {
	Error string `json:"error,omitempty"`
	Tally *tally `json:"tally,omitempty"`
}

// A tally is what one end of a connection received, and its process's CPU time meanwhile.
type tally struct {
	Bytes int64 `json:"bytes"`
	CPU   span  `json:"cpu"`
}

func writeControl[M Test | answer](w io.Writer, message M) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	frame := binary.BigEndian.AppendUint16([]byte(magic), protocolVersion)
	frame = binary.BigEndian.AppendUint16(frame, uint16(len(body)))
	_, err = w.Write(append(frame, body...))
	return err
}

// readControl takes no byte beyond the message.
func readControl[M Test | answer](r io.Reader) (message M, err error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return message, err
	}
	version, length := binary.BigEndian.Uint16(header[4:]), binary.BigEndian.Uint16(header[6:])
	switch {
	case string(header[:4]) != magic:
		return message, fmt.Errorf("the peer is not sdpperf: it sent %q", header)
	case version != protocolVersion:
		return message, fmt.Errorf("the peer speaks version %d of sdpperf's protocol, and this program version %d", version, protocolVersion)
	case length > maxControl:
		return message, fmt.Errorf("a control message may have %d bytes, not %d", maxControl, length)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return message, fmt.Errorf("a control message was cut short: %w", err)
	}
	if err := json.Unmarshal(body, &message); err != nil {
		return message, fmt.Errorf("a control message is malformed: %w", err)
	}
	return message, nil
}
