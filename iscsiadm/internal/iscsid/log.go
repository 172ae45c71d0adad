package iscsid

import (
	"io"
	"log/slog"
	"log/syslog"
	"strings"
	"time"
)

// A logQueue keeps a stalled logger from stalling recovery: syslog's own disk
// may be the one that is down. It drops lines when it is full.
type logQueue chan string

func (q logQueue) Write(line []byte) (int, error) {
	offer(q, string(line))
	return len(line), nil
}

// newLogger logs through emit. flush waits briefly for the lines so far.
func newLogger(debug bool, emit func(line string)) (log *slog.Logger, flush func()) {
	const backlog, end = 1024, ""
	queue, flushed := make(logQueue, backlog), make(chan struct{})
	go func() {
		for line := <-queue; line != end; line = <-queue {
			emit(line)
		}
		close(flushed)
	}()
	options := &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey { // syslog and the journal add their own.
			return slog.Attr{}
		}
		return a
	}}
	if debug {
		options.Level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(queue, options)), func() {
		offer(queue, end)
		select {
		case <-flushed:
		case <-time.After(time.Second):
		}
	}
}

func toStream(w io.Writer) func(string) {
	return func(line string) { _, _ = io.WriteString(w, "iscsid: "+line) }
}

// toSyslog connects when it can, since the daemon may start before syslog does.
func toSyslog() func(string) {
	var w *syslog.Writer
	return func(line string) {
		if w == nil {
			var err error
			if w, err = syslog.New(syslog.LOG_DAEMON, "iscsid"); err != nil {
				return
			}
		}
		level, text, _ := strings.Cut(line, " ")
		write := w.Debug
		switch level {
		case "level=ERROR":
			write = w.Err
		case "level=WARN":
			write = w.Warning
		case "level=INFO":
			write = w.Info
		}
		_ = write(text) // There is nowhere else to complain.
	}
}
