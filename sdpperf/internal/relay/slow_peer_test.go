package relay

import (
	"bytes"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/sdpperf/internal/link"
)

// A fakeEnd is an End whose peer is the test.
type fakeEnd struct {
	*io.PipeReader
	*io.PipeWriter
}

func newFakeEnd() (end fakeEnd, input *io.PipeWriter, output *io.PipeReader) {
	end.PipeReader, input = io.Pipe()
	output, end.PipeWriter = io.Pipe()
	return end, input, output
}

func (e fakeEnd) CloseWrite() error { return e.PipeWriter.Close() }
func (e fakeEnd) Flush() error      { return nil }
func (e fakeEnd) Close() error      { return e.PipeReader.Close() }
func (e fakeEnd) Abort() {
	e.PipeReader.CloseWithError(syscall.ECONNRESET)
	e.PipeWriter.CloseWithError(syscall.ECONNRESET)
}

// joinDisconnectedEnd returns the peer's side of an end that is joined to one that sent "response" and disconnected.
func joinDisconnectedEnd(t *testing.T) (input *io.PipeWriter, output *io.PipeReader, result <-chan error) {
	disconnected, response, requests := newFakeEnd()
	end, input, output := newFakeEnd()
	joined := make(chan error, 1)
	go func() { joined <- Join(t.Context(), disconnected, end) }()
	_, err := io.WriteString(response, "response")
	must(t, errors.Join(err, response.Close(), requests.Close()))
	return input, output, joined
}

func TestPausedReaderGetsAllDataAfterItsWriteFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		input, output, result := joinDisconnectedEnd(t)
		_, err := io.WriteString(input, "request")
		must(t, err)
		time.Sleep(24 * time.Hour)
		if received, err := io.ReadAll(output); err != nil || string(received) != "response" {
			t.Errorf("read %q, %v; expected the response and EOF", received, err)
		}
		if <-result == nil {
			t.Error("Join did not report the undelivered request")
		}
	})
}

func TestWriterThatNeverReadsIsReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		input, _, result := joinDisconnectedEnd(t)
		if _, err := input.Write(make([]byte, 1<<20)); !errors.Is(err, syscall.ECONNRESET) || <-result == nil {
			t.Errorf("Write returned %v, expected ECONNRESET and an error from Join", err)
		}
	})
}

func connectTCPPair(t *testing.T) (client, server *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	client, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	must(t, err)
	server, err = listener.AcceptTCP()
	must(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func TestResetThatAWriteConsumedIsNotEOF(t *testing.T) {
	client, server := connectTCPPair(t)
	conn := link.NewTCPConn(server)
	must(t, errors.Join(client.SetLinger(0), client.Close()))
	_, writeErr := conn.Write(make([]byte, 16<<20))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("after Write returned %v, Read returned %v; expected ECONNRESET", writeErr, err)
	}
}

func TestJoinKeepsASocketOpenUntilItsDataIsAcknowledged(t *testing.T) {
	client, server := connectTCPPair(t)
	must(t, errors.Join(client.SetReadBuffer(32<<10), server.SetWriteBuffer(1<<20), client.CloseWrite()))
	source, input, _ := newFakeEnd()
	joined := make(chan error, 1)
	go func() { joined <- Join(t.Context(), source, link.NewTCPConn(server)) }()
	payload := bytes.Repeat([]byte("0123456789"), 20000)
	_, err := input.Write(payload)
	must(t, errors.Join(err, input.Close()))
	select {
	case err := <-joined:
		t.Fatalf("Join returned %v with data in the send queue", err)
	case <-time.After(200 * time.Millisecond):
	}
	received, err := io.ReadAll(client)
	if err = errors.Join(err, <-joined); err != nil || !bytes.Equal(received, payload) {
		t.Errorf("read %d of %d bytes, %v", len(received), len(payload), err)
	}
}

func TestAbortResetsATCPSocketOnStandardOutput(t *testing.T) {
	client, server := connectTCPPair(t)
	output, err := server.File()
	must(t, err)
	Stdio{Out: output}.Abort()
	must(t, errors.Join(server.Close(), output.Close())) // as at the exit of the process
	if _, err := io.ReadAll(client); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read returned %v, expected ECONNRESET", err)
	}
}
