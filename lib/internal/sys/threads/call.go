package threads

import (
	"context"
	"fmt"
	"time"
)

// A TimeoutError means that a filesystem call about Path has not returned in time.
type TimeoutError struct{ Path string }

func (e *TimeoutError) Error() string {
	return fmt.Sprintf("the filesystem or device of %q does not answer", e.Path)
}

// Call returns the result of f, or a [TimeoutError] after timeout. In that case f keeps running
// with a canceled context, and until it returns, further calls about path fail without running.
func Call[T any](path string, timeout time.Duration, f func(context.Context) (T, error)) (T, error) {
	var zero T
	surveys.Lock()
	isBlocked := surveys.timedOut[path] > 0
	surveys.Unlock()
	if isBlocked {
		return zero, &TimeoutError{path}
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var result T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		result, err = f(ctx)
	}()
	select {
	case <-done:
		return result, err
	case <-time.After(timeout):
	}
	countTimedOut(path, 1)
	go func() {
		<-done
		countTimedOut(path, -1)
	}()
	return zero, &TimeoutError{path}
}

// Run is [Call] for a function that returns only an error.
func Run(path string, timeout time.Duration, f func(context.Context) error) error {
	_, err := Call(path, timeout, func(ctx context.Context) (struct{}, error) { return struct{}{}, f(ctx) })
	return err
}

func countTimedOut(path string, delta int) {
	surveys.Lock()
	defer surveys.Unlock()
	if surveys.timedOut[path] += delta; surveys.timedOut[path] == 0 {
		delete(surveys.timedOut, path)
	}
}
