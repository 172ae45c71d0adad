package measure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/sys/buffer"
	"rdmastor/sdpperf/internal/link"
)

const (
	maxConnections = 512
	// refusalTime is how long a client has to take a refusal and leave.
	refusalTime = time.Second
	// maxCause keeps an answer within maxControl, however JSON escapes it.
	maxCause = 500
)

// A Server runs the tests that clients ask for.
type Server struct {
	log      *slog.Logger
	patience time.Duration

	mu          sync.Mutex // guards the fields below
	connections int
	buffers     int64
}

// NewServer returns a server that logs each client that it refuses or drops.
func NewServer(log *slog.Logger) *Server {
	return &Server{log: log, patience: defaultPatience}
}

// Handle serves conn until its test or ctx ends, and closes it.
func (s *Server) Handle(ctx context.Context, conn link.Conn) {
	defer context.AfterFunc(ctx, conn.Abort)()
	session := session{server: s, conn: conn, watchdog: watchdog{conn: conn, patience: s.patience}}
	err := session.run()
	if err != nil && ctx.Err() == nil {
		link.LogDrop(s.log, conn.RemoteAddr().String(), session.explain(err))
	}
	if refused, ok := errors.AsType[refusal](err); ok {
		session.refuse(refused)
	} else if err != nil {
		conn.Abort()
	}
	_ = conn.Close()
}

// reserve takes from the server's limits or, with negative amounts, gives back.
func (s *Server) reserve(connections int, buffers int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.connections+connections > maxConnections:
		return refusal{fmt.Errorf("the server already has its limit of %d connections", maxConnections)}
	case s.buffers+buffers > MaxBuffers:
		return refusal{fmt.Errorf("the tests that are running hold %v of the server's %v of buffers", cli.Size(s.buffers), cli.Size(MaxBuffers))}
	}
	s.connections += connections
	s.buffers += buffers
	return nil
}

func (s *Server) release(connections int, buffers int64) { _ = s.reserve(-connections, -buffers) }

// A refusal is a failure that comes when the client is waiting for an answer.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// A session is the server's end of one connection.
type session struct {
	server *Server
	conn   link.Conn
	watchdog

	test Test
	// cutoff ends a test that its client does not.
	cutoff   time.Time
	received int64
	expected pattern
	// corruption waits for the end of the test, when the client can hear of it.
	corruption error
}

func (s *session) run() error {
	if err := s.server.reserve(1, 0); err != nil {
		return err
	}
	defer s.server.release(1, 0)
	s.feed(time.Now())
	var err error
	if s.test, err = readControl[Test](s.conn); err == nil {
		err = s.test.Check()
	}
	if err != nil {
		return refusal{fmt.Errorf("bad request: %w", s.explain(err))}
	}
	result, err := s.runTest()
	if err != nil {
		return err
	}
	if s.corruption != nil {
		return refusal{s.corruption}
	}
	s.conn.SetZcopyThreshold(-1) // so that only the test's bytes count as zero-copy
	return writeControl(s.conn, answer{Tally: &result})
}

// runTest holds the buffers no longer than it must: the client's next test may need them.
func (s *session) runTest() (tally, error) {
	size := s.test.serverBuffers()
	if err := s.server.reserve(0, size); err != nil {
		return tally{}, err
	}
	defer s.server.release(0, size)
	memory, err := buffer.Map(int(size))
	if err != nil {
		return tally{}, refusal{err}
	}
	defer buffer.Unmap(memory)
	prefill(memory)

	if err := s.awaitStart(); err != nil {
		return tally{}, err
	}
	s.conn.SetZcopyThreshold(s.test.ZcopyThreshold)
	s.expected, s.cutoff = s.test.requests(), time.Now().Add(s.test.Duration+2*s.patience)
	began := cpuTime()
	if s.test.Kind == Stream {
		err = s.drain(memory)
	} else {
		err = s.respond(memory[:s.test.Size], memory[s.test.Size:])
	}
	if err != nil {
		return tally{}, fmt.Errorf("after %d bytes: %w", s.received, err)
	}
	return tally{Bytes: s.received, CPU: span{began, cpuTime()}}, nil
}

func (s *session) awaitStart() error {
	if err := writeControl(s.conn, answer{}); err != nil {
		return err
	}
	var start [1]byte
	if _, err := io.ReadFull(s.conn, start[:]); err != nil {
		return fmt.Errorf("the test never started: %w", err)
	}
	if start[0] != startByte {
		return fmt.Errorf("the client started its test with 0x%02x, not 0x%02x", start[0], startByte)
	}
	return nil
}

func (s *session) drain(into []byte) error {
	for {
		n, err := s.conn.Read(into)
		late := s.take(into[:n])
		switch {
		case err == io.EOF: //nolint:errorlint // An error that wraps io.EOF is a cut stream.
			return nil
		case err != nil:
			return err
		case late != nil:
			return late
		}
	}
}

func (s *session) respond(request, response []byte) error {
	responses := s.test.responses()
	for {
		if _, err := io.ReadFull(s.conn, request); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if err := s.take(request); err != nil {
			return err
		}
		if s.test.Verify {
			responses.fill(response)
		}
		if _, err := s.conn.Write(response); err != nil {
			return err
		}
	}
}

// take accounts for data that has come, and fails once the test has overrun.
func (s *session) take(data []byte) error {
	s.received += int64(len(data))
	if s.test.Verify && s.corruption == nil {
		s.corruption = s.expected.check(data)
	}
	now := time.Now()
	if now.After(s.cutoff) {
		return fmt.Errorf("the client asked for %v and has not stopped", s.test.Duration)
	}
	s.feed(now)
	return nil
}

// refuse reads until the client leaves, since closing on unread data would reset
// the connection and could lose the answer.
func (s *session) refuse(cause error) {
	_ = s.conn.SetDeadline(time.Now().Add(refusalTime))
	s.conn.SetZcopyThreshold(-1)
	if writeControl(s.conn, answer{Error: cli.Clip(cause.Error(), maxCause)}) == nil && s.conn.CloseWrite() == nil {
		if _, err := io.Copy(io.Discard, s.conn); err == nil {
			return
		}
	}
	s.conn.Abort()
}
