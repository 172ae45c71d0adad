// Package subnet finds SRP targets on InfiniBand: it asks the subnet
// administrator (SA) for ports, and each port's Device Management agent for
// its controllers.
package subnet

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/verbs/umad"
)

// Patience says how long a query is given.
type Patience struct {
	Timeout time.Duration // of each try
	Tries   int
}

// A Client sends queries from one local port, any number at once.
type Client struct {
	conn     umad.Conn
	patience Patience
	notices  chan mad.Notice
	done     chan struct{}
	err      error // why done was closed

	mu      sync.Mutex // guards the fields below
	lastTID uint32
	waiting map[uint32]chan mad.Packet
}

// NewClient takes over conn.
func NewClient(conn umad.Conn, patience Patience) *Client {
	c := &Client{
		conn: conn, patience: patience,
		notices: make(chan mad.Notice, 256),
		done:    make(chan struct{}), waiting: map[uint32]chan mad.Packet{},
	}
	go c.receive()
	return c
}

// Close fails the queries that are under way.
func (c *Client) Close() error {
	err := c.conn.Close()
	<-c.done
	return err
}

// Port reads the local port's state.
func (c *Client) Port() (umad.Port, error) {
	select {
	case <-c.done:
		return umad.Port{}, c.err
	default:
		return c.conn.Port()
	}
}

// Notices delivers the traps subscribed to, and drops those that find it full.
func (c *Client) Notices() <-chan mad.Notice { return c.notices }

func (c *Client) receive() {
	defer close(c.done)
	for {
		b, from, err := c.conn.Receive(time.Time{})
		if err != nil {
			c.err = fmt.Errorf("receiving datagrams: %w", err)
			return
		}
		packet, err := mad.Parse(b)
		switch {
		case err != nil: // if it was a response, its query times out
		case packet.Method.IsResponse():
			c.deliver(packet)
		case packet.Class == mad.ClassSA && packet.Method == mad.MethodReport && len(b) <= mad.Length:
			_ = c.conn.Send(packet.Response(0, packet.Data).Append(nil), from, 0) // the SA repeats itself otherwise
			if notice, err := mad.ParseNotice(packet.Data); err == nil {
				select {
				case c.notices <- notice:
				default:
				}
			}
		}
	}
}

func (c *Client) deliver(response mad.Packet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case c.waiting[uint32(response.TID)] <- response:
	default: // late, or a duplicate
	}
}

// A statusError is a response that refuses.
type statusError mad.Status

func (e statusError) Error() string {
	meaning := map[mad.Status]string{
		mad.StatusBusy: "busy", mad.StatusBadVersion: "unsupported version", mad.StatusBadMethod: "unsupported method",
		mad.StatusBadAttribute: "unsupported query", mad.StatusBadField: "invalid field", mad.StatusNoRecords: "no such record",
	}[mad.Status(e)]
	if meaning == "" {
		meaning = "refused"
	}
	return fmt.Sprintf("%s (status %#04x)", meaning, uint16(e))
}

// ErrSilent means that no try of a query was answered.
var ErrSilent = errors.New("no answer")

// stalled reports whether a query failed by waiting, so that another try may succeed.
func stalled(err error) bool {
	return errors.Is(err, ErrSilent) || errors.Is(err, statusError(mad.StatusBusy))
}

func (c *Client) query(ctx context.Context, request mad.Packet, to umad.Addr, tries int) (response mad.Packet, err error) {
	for range tries {
		response, err = c.try(ctx, request, to)
		if !stalled(err) {
			return response, err
		}
	}
	if errors.Is(err, ErrSilent) {
		err = fmt.Errorf("%w in %v", err, time.Duration(tries)*c.patience.Timeout)
	}
	return mad.Packet{}, err
}

func (c *Client) try(ctx context.Context, request mad.Packet, to umad.Addr) (mad.Packet, error) {
	answer := make(chan mad.Packet, 1)
	c.mu.Lock()
	c.lastTID++
	tid := c.lastTID
	c.waiting[tid] = answer
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.waiting, tid)
	}()

	request.TID = uint64(tid)
	if err := c.conn.Send(request.Append(nil), to, c.patience.Timeout); err != nil {
		return mad.Packet{}, err
	}
	expired, failure := time.After(c.patience.Timeout), ErrSilent
	for {
		select {
		case response := <-answer:
			switch {
			case response.Class != request.Class || response.Attribute != request.Attribute:
			case response.Status&mad.StatusBusy != 0:
				const pause = 250 * time.Millisecond
				expired, failure = time.After(min(pause, c.patience.Timeout)), statusError(mad.StatusBusy)
			case response.Status != 0:
				return mad.Packet{}, statusError(response.Status)
			default:
				return response, nil
			}
		case <-expired:
			return mad.Packet{}, failure
		case <-ctx.Done():
			return mad.Packet{}, ctx.Err()
		case <-c.done:
			return mad.Packet{}, c.err
		}
	}
}
