package measure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"rdmastor/internal/cli"
	"rdmastor/internal/sys/buffer"
	"rdmastor/sdpperf/internal/link"
)

const latencyDigits = 3

// A Dialer connects to a server. [link.Target] is one.
type Dialer interface {
	Dial(ctx context.Context) (link.Conn, link.Path, error)
}

// A Result covers all the connections of a test.
type Result struct {
	Path link.Path
	// Bytes were received: by the server, and in RR by the client too.
	Bytes int64
	// ZeroCopied is how many of them RDMA Reads moved.
	ZeroCopied int64
	// Elapsed lasts until the client knows that the last byte has been received. By the
	// server's clock a late start, and then a backlog read at once, would look fast.
	Elapsed time.Duration
	// ClientCPU and ServerCPU are of the whole processes.
	ClientCPU, ServerCPU time.Duration
	// Latency holds the nanoseconds of each round trip, or of each write of a Stream.
	Latency *hdrhistogram.Histogram
}

// Run makes the test's connections, and runs it on all at once.
func Run(ctx context.Context, server Dialer, test Test) (Result, error) {
	if err := test.Check(); err != nil {
		return Result{}, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var path link.Path
	flows := make([]*flow, test.Parallel)
	for i := range flows {
		conn, p, err := server.Dial(ctx)
		if err != nil {
			return Result{}, err
		}
		stop := context.AfterFunc(ctx, conn.Abort)
		test.Seed, path = rand.Uint64(), p
		f := &flow{conn: conn, test: test, watchdog: watchdog{conn: conn, patience: defaultPatience}}
		defer func() { stop(); f.close() }()
		if err := f.prepare(); err != nil {
			return Result{}, f.explain(err)
		}
		flows[i] = f
	}

	epoch := time.Now()
	var running sync.WaitGroup
	for _, f := range flows {
		running.Go(func() {
			if err := f.run(epoch); err != nil {
				fail(f.explain(err))
			}
		})
	}
	running.Wait()
	if err := context.Cause(ctx); err != nil {
		return Result{}, err
	}
	return total(flows, path), nil
}

func total(flows []*flow, path link.Path) Result {
	result := Result{Path: path, Latency: newHistogram()}
	wall, client, server := flows[0].wall, flows[0].client.CPU, flows[0].server.CPU
	for _, f := range flows {
		result.Bytes += f.server.Bytes + f.client.Bytes
		result.ZeroCopied += f.conn.ZeroCopied()
		result.Latency.Merge(f.latency)
		wall, client, server = wall.join(f.wall), client.join(f.client.CPU), server.join(f.server.CPU)
	}
	result.Elapsed, result.ClientCPU, result.ServerCPU = wall.length(), client.length(), server.length()
	return result
}

func newHistogram() *hdrhistogram.Histogram {
	return hdrhistogram.New(1, int64(MaxDuration), latencyDigits)
}

// A flow is the client's end of one connection.
type flow struct {
	conn link.Conn
	test Test
	watchdog
	memory []byte

	sent           int64
	latency        *hdrhistogram.Histogram
	wall           span
	client, server tally
	finished       bool
}

func (f *flow) close() {
	if !f.finished {
		f.conn.Abort()
	}
	_ = f.conn.Close()
	if f.memory != nil {
		buffer.Unmap(f.memory)
	}
}

func (f *flow) prepare() (err error) {
	f.feed(time.Now())
	f.conn.SetZcopyThreshold(-1) // so that only the test's bytes count as zero-copy
	if err := writeControl(f.conn, f.test); err != nil {
		return fmt.Errorf("asking for the test: %w", err)
	}
	if _, err := f.readAnswer(); err != nil {
		return err
	}
	if f.memory, err = buffer.Map(int(f.test.Size + f.test.ResponseSize)); err != nil {
		return err
	}
	prefill(f.memory)
	f.latency = newHistogram()
	return nil
}

func (f *flow) readAnswer() (*tally, error) {
	a, err := readControl[answer](f.conn)
	if err != nil {
		return nil, fmt.Errorf("no answer from the server: %w", f.explain(err))
	}
	if a.Error != "" {
		return nil, errors.New("the server says: " + cli.Printable(a.Error))
	}
	return a.Tally, nil
}

func (f *flow) run(epoch time.Time) error {
	f.feed(time.Now())
	f.wall.Began, f.client.CPU.Began = time.Since(epoch), cpuTime()
	if _, err := f.conn.Write([]byte{startByte}); err != nil {
		return fmt.Errorf("starting the test: %w", err)
	}
	f.conn.SetZcopyThreshold(f.test.ZcopyThreshold)
	err := f.exchange()
	if err == nil {
		err = f.conn.CloseWrite()
	}
	if err != nil {
		return fmt.Errorf("the test failed after %d bytes were sent: %w", f.sent, err)
	}
	f.wall.Ended, f.client.CPU.Ended = time.Since(epoch), cpuTime()
	server, err := f.readAnswer()
	switch {
	case err != nil:
		return err
	case server == nil || server.CPU.Began < 0 || server.CPU.Ended < server.CPU.Began:
		return errors.New("the server's tally is missing or impossible")
	case server.Bytes != f.sent:
		return fmt.Errorf("%d bytes were sent, and the server received %d", f.sent, server.Bytes)
	}
	if f.test.Kind == Stream { // until the answer, data may have been in a buffer
		f.wall.Ended, f.client.CPU.Ended = time.Since(epoch), cpuTime()
	}
	f.server, f.finished = *server, true
	return nil
}

// exchange sends at least one message.
func (f *flow) exchange() error {
	request, response := f.memory[:f.test.Size], f.memory[f.test.Size:]
	requests, responses := f.test.requests(), f.test.responses()
	now := time.Now()
	end := now.Add(f.test.Duration)
	for count := int64(1); ; count++ {
		if f.test.Verify {
			requests.fill(request)
			now = time.Now()
		}
		began := now
		n, err := f.conn.Write(request)
		if f.sent += int64(n); err != nil {
			return err
		}
		if _, err := io.ReadFull(f.conn, response); err != nil { // reads nothing in a Stream
			return fmt.Errorf("no response: %w", err)
		}
		now = time.Now()
		_ = f.latency.RecordValue(int64(min(now.Sub(began), MaxDuration))) // always in range
		f.client.Bytes += int64(len(response))
		if f.test.Verify {
			if err := responses.check(response); err != nil {
				return fmt.Errorf("in the responses: %w", err)
			}
		}
		f.feed(now)
		if count == f.test.Count || now.After(end) {
			return nil
		}
	}
}
