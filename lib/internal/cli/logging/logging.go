// Package logging is the log of a tool that serves. It limits repeats, and never
// blocks its caller.
package logging

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A message is logged at most logBurst times in each logWindow.
	logBurst  = 20
	logWindow = 10 * time.Second
	// maxLogBacklog is how many bytes may wait for a slow reader of the log.
	maxLogBacklog = 1 << 20
)

// A Logger must be closed.
type Logger struct {
	*slog.Logger
	limiter *limiter
	queue   *logQueue
}

// New returns a logger that writes to w.
func New(w io.Writer, level slog.Leveler) *Logger {
	queue := newLogQueue(w)
	text := slog.NewTextHandler(queue, &slog.HandlerOptions{Level: level})
	limiter := &limiter{out: text, seen: map[logKey]int{}}
	return &Logger{Logger: slog.New(limitedHandler{text, limiter}), limiter: limiter, queue: queue}
}

// Write adds a whole line to the log, as it is.
func (l *Logger) Write(line []byte) (int, error) { return l.queue.Write(line) }

// Flush waits until what is pending has been written, or for limit.
func (l *Logger) Flush(limit time.Duration) {
	for began := time.Now(); l.queue.unwritten.Load() > 0 && time.Since(began) < limit; {
		time.Sleep(time.Millisecond)
	}
}

// Close writes what is pending, unless that takes longer than limit.
func (l *Logger) Close(limit time.Duration) {
	l.limiter.endWindow()
	l.queue.close(limit)
}

// A limitedHandler drops messages that its limiter refuses.
type limitedHandler struct {
	slog.Handler
	limiter *limiter
}

func (h limitedHandler) Handle(ctx context.Context, record slog.Record) error {
	if !h.limiter.allow(logKey{record.Level, record.Message}) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

func (h limitedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return limitedHandler{h.Handler.WithAttrs(attrs), h.limiter}
}

func (h limitedHandler) WithGroup(name string) slog.Handler {
	return limitedHandler{h.Handler.WithGroup(name), h.limiter}
}

// A logKey leaves out the attributes, which a peer could vary without end.
type logKey struct {
	level   slog.Level
	message string
}

type limiter struct {
	out slog.Handler

	mu     sync.Mutex // guards the fields below
	seen   map[logKey]int
	window *time.Timer // nil while nothing is being logged
}

func (l *limiter) allow(key logKey) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.window == nil {
		l.window = time.AfterFunc(logWindow, l.endWindow)
	}
	l.seen[key]++
	return l.seen[key] <= logBurst
}

// endWindow says what was held back, and starts counting afresh.
func (l *limiter) endWindow() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.window != nil {
		l.window.Stop()
		l.window = nil
	}
	for key, count := range l.seen {
		if count > logBurst {
			slog.New(l.out).Log(context.Background(), key.level, "repeats were not logged",
				"message", key.message, "count", count-logBurst)
		}
	}
	clear(l.seen)
}

// A logQueue keeps a stalled reader of the log from stalling disks or shutdown.
type logQueue struct {
	wake, done chan struct{}
	unwritten  atomic.Int64 // bytes

	mu      sync.Mutex // guards the fields below
	pending bytes.Buffer
	lost    int
	closed  bool
}

func newLogQueue(w io.Writer) *logQueue {
	q := &logQueue{wake: make(chan struct{}, 1), done: make(chan struct{})}
	go func() {
		defer close(q.done)
		for range q.wake {
			lines := q.take()
			_, _ = w.Write(lines) // There is nowhere left to report a failure.
			q.unwritten.Add(-int64(len(lines)))
		}
	}()
	return q
}

// Write takes one whole line.
func (q *logQueue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || q.pending.Len()+len(line) > maxLogBacklog {
		q.lost++
		return len(line), nil
	}
	q.pending.Write(line)
	q.unwritten.Add(int64(len(line)))
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return len(line), nil
}

func (q *logQueue) take() []byte {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lost > 0 {
		n, _ := fmt.Fprintf(&q.pending, "level=WARN msg=\"the log was read too slowly\" lost=%d\n", q.lost)
		q.unwritten.Add(int64(n))
	}
	lines := q.pending.Bytes()
	q.pending, q.lost = bytes.Buffer{}, 0
	return lines
}

func (q *logQueue) close(limit time.Duration) {
	q.mu.Lock()
	q.closed = true
	close(q.wake)
	q.mu.Unlock()
	select {
	case <-q.done:
	case <-time.After(limit):
	}
}
