// Package srpclient is one channel of an SRP initiator, for tests and
// benchmarks. It sends whatever it is given, and keeps only the count of credits.
package srpclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"rdmastor/pdu/srp"
	"rdmastor/verbs"
)

const (
	inboxCount = 256
	inboxSize  = 256
	// ImmediateOffset is where Linux puts immediate data.
	ImmediateOffset = 68
)

// LinuxLogin returns the request that Linux makes by default.
func LinuxLogin(initiator, target srp.PortID) srp.LoginRequest {
	return srp.LoginRequest{
		MaxIU: ImmediateOffset + 8192, Formats: srp.DirectBuffers | srp.IndirectBuffers,
		Immediate: true, ImmediateOffset: ImmediateOffset, Initiator: initiator, Target: target,
	}
}

// RejectedError is a target's refusal of a login.
type RejectedError struct{ srp.LoginReject }

func (e *RejectedError) Error() string {
	return fmt.Sprintf("login rejected: reason %#x", uint32(e.Reason))
}

// A Channel is for one goroutine.
type Channel struct {
	verbs.Conn
	Login srp.LoginResponse
	// Credits is how many requests may be sent now.
	Credits int

	inboxes, reposts []verbs.Receive
	out              []byte
	work             []verbs.Work
	completions      [inboxCount]verbs.Completion
	responses        []srp.Response
}

// Dial logs in through a provider that takes inline work of any size.
func Dial(ctx context.Context, provider verbs.Provider, addr verbs.Addr, login srp.LoginRequest) (*Channel, error) {
	c := &Channel{}
	var err error
	c.Conn, err = provider.Dial(ctx, addr, verbs.Config{
		PrivateData: login.Append(nil, srp.LayoutRDMACM),
		SendDepth:   inboxCount, ReceiveDepth: inboxCount, InboundReads: 16, Prepare: c.postInboxes,
	})
	if rejected, ok := errors.AsType[*verbs.RejectedError](err); ok {
		if reject, err := srp.ParseLoginReject(rejected.PrivateData); err == nil {
			return nil, &RejectedError{reject}
		}
	}
	if err != nil {
		return nil, err
	}
	if c.Login, err = srp.ParseLoginResponse(c.Info().PrivateData); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.Credits = int(c.Login.Credits)
	return c, nil
}

func (c *Channel) postInboxes(conn verbs.Conn) error {
	memory := make([]byte, inboxCount*inboxSize)
	region, err := conn.Register(memory, 0)
	if err != nil {
		return err
	}
	for i := range inboxCount {
		c.inboxes = append(c.inboxes, verbs.Receive{ID: uint64(i), Data: memory[i*inboxSize:][:inboxSize], LocalKey: region.LocalKey})
	}
	return conn.PostReceive(c.inboxes)
}

// Expose lets the target read and write data, until Close.
func (c *Channel) Expose(data []byte) (srp.Descriptor, error) {
	region, err := c.Register(data, verbs.RemoteRead|verbs.RemoteWrite)
	return srp.Descriptor{Addr: region.Addr, Key: region.RemoteKey, Len: uint32(len(data))}, err
}

// Command adds a command to the batch, and spends a credit.
func (c *Channel) Command(command *srp.Command) {
	c.Credits--
	c.add(command.Append(c.out, ImmediateOffset))
}

// Manage adds a task management request to the batch, and spends a credit.
func (c *Channel) Manage(request srp.TaskManagement) {
	c.Credits--
	c.add(request.Append(c.out))
}

// Raw adds any bytes to the batch, as one message.
func (c *Channel) Raw(iu []byte) { c.add(append(c.out, iu...)) }

// add takes c.out with one more message at its end.
func (c *Channel) add(out []byte) {
	c.work = append(c.work, verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: out[len(c.out):]})
	c.out = out
}

// Flush sends the batch.
func (c *Channel) Flush() error {
	err := errors.Join(c.PostReceive(c.reposts), c.Post(c.work))
	c.reposts, c.work, c.out = c.reposts[:0], c.work[:0], c.out[:0]
	return err
}

// Exchange sends the batch, waits as Poll does, and returns the responses that
// came. They are valid until the next call.
func (c *Channel) Exchange(deadline time.Time) ([]srp.Response, error) {
	if err := c.Flush(); err != nil {
		return nil, err
	}
	n, err := c.Poll(c.completions[:], deadline)
	c.responses = c.responses[:0]
	for _, done := range c.completions[:n] {
		c.reposts = append(c.reposts, c.inboxes[done.ID])
		if err := c.take(c.inboxes[done.ID].Data[:done.Len]); err != nil {
			return nil, err
		}
	}
	return c.responses, err
}

func (c *Channel) take(iu []byte) error {
	if len(iu) > 0 && srp.Type(iu[0]) == srp.TypeCreditRequest {
		request, err := srp.ParseCredit(iu)
		c.Credits += int(request.Credits)
		answer := srp.Credit{Type: srp.TypeCreditResponse, Tag: request.Tag}
		c.add(answer.Append(c.out))
		return err
	}
	response, err := srp.ParseResponse(iu)
	c.Credits += int(response.Credits)
	c.responses = append(c.responses, response)
	return err
}
