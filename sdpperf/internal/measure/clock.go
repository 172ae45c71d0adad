package measure

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// defaultPatience is how long either end waits for the other to take or send a message.
const defaultPatience = 30 * time.Second

// A span is two readings of one of a process's clocks. Spans are joined and not
// added, so that the time and CPU that parallel connections share count once.
type span struct {
	Began time.Duration `json:"began_ns"`
	Ended time.Duration `json:"ended_ns"`
}

func (s span) join(other span) span {
	return span{min(s.Began, other.Began), max(s.Ended, other.Ended)}
}

func (s span) length() time.Duration { return s.Ended - s.Began }

func cpuTime() time.Duration {
	var cpu unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &cpu) // every Linux has this clock
	return time.Duration(cpu.Nano())
}

// A watchdog keeps a connection's deadline ahead of a peer that makes progress.
// Moving a deadline costs too much to do it for each message.
type watchdog struct {
	conn     net.Conn
	patience time.Duration
	fed      time.Time
}

func (w *watchdog) feed(now time.Time) {
	if now.Sub(w.fed) > w.patience/32 {
		w.fed = now
		_ = w.conn.SetDeadline(now.Add(w.patience)) // the next call reports a broken connection
	}
}

func (w *watchdog) explain(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("the peer made no progress for %v", w.patience)
	}
	return err
}
