// Package relay joins two streams, and passes on half-closes and resets.
package relay

import (
	"cmp"
	"context"
	"fmt"
	"io"
)

const (
	// bufferSize lets a busy stream reach the default threshold of zero-copy.
	bufferSize = 256 << 10
	// maxDiscardedBytes is how much an end may send to a disconnected end before it is reset.
	// Until then it can still read what the disconnected end sent. Without this limit,
	// an end that writes and never reads would not be notified of the failure.
	maxDiscardedBytes = 256 << 10
)

// An End is one side of a relay.
type End interface {
	io.ReadWriteCloser
	CloseWrite() error
	// Flush follows CloseWrite; see [link.Conn].
	Flush() error
	// Abort tells the peer, if it can be told, that the stream is not complete.
	Abort()
}

// A copyResult reports that one direction has ended.
type copyResult struct {
	err error
	// disconnected means that err came from a destination whose remaining input is finite.
	disconnected bool
}

// Join copies each way until both ways have ended, and closes the ends. If either
// fails, or ctx ends, both are aborted: a cut stream must not look like a whole one.
// It has no timeout, so an end may stop reading for any length of time.
func Join(ctx context.Context, a, b End) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	results := make(chan copyResult, 2)
	copyDirection := func(from, to End) {
		result := copyStream(from, to)
		results <- result
		if result.disconnected {
			if _, err := io.CopyN(io.Discard, from, maxDiscardedBytes); err == nil {
				cancel(result.err)
			}
		}
	}
	go copyDirection(a, b)
	go copyDirection(b, a)
	if err := awaitResults(ctx, results); err != nil {
		// This ends both goroutines, except one that is blocked on standard input or output.
		a.Abort()
		b.Abort()
		return err
	}
	errA, errB := a.Close(), b.Close()
	return cmp.Or(errA, errB)
}

func awaitResults(ctx context.Context, results <-chan copyResult) (err error) {
	for range 2 {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case result := <-results:
			if err = cmp.Or(err, result.err); result.err != nil && !result.disconnected {
				return err
			}
		}
	}
	return err
}

// copyStream is not io.Copy, which would hide the side that failed and pick its own buffer.
func copyStream(from, to End) copyResult {
	buffer := make([]byte, bufferSize)
	for {
		n, readErr := from.Read(buffer)
		ended := readErr == io.EOF //nolint:errorlint // An error that wraps io.EOF is a cut stream.
		var err error
		if n > 0 {
			_, err = to.Write(buffer[:n])
		}
		if err == nil && ended {
			if err = to.CloseWrite(); err == nil {
				err = to.Flush()
			}
		}
		switch {
		case err != nil:
			_, isStdio := to.(Stdio) // standard input can stay open after standard output has failed
			return copyResult{err: fmt.Errorf("passing data on: %w", err), disconnected: !isStdio}
		case ended:
			return copyResult{}
		case readErr != nil:
			return copyResult{err: readErr}
		}
	}
}
