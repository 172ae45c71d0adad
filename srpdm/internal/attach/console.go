package attach

import (
	"fmt"
	"io"
	"log/syslog"
	"strings"
	"sync"

	"rdmastor/internal/cli"
)

// A Console is where results and messages go. Any goroutine may use it.
type Console struct {
	Name           string
	Stdout, Stderr io.Writer
	Syslog         *syslog.Writer // or nil
	Debug          bool

	mu       sync.Mutex // guards the writers and the fields below
	standing map[string]string
	writeErr error
}

// Print writes results.
func (c *Console) Print(text string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := io.WriteString(c.Stdout, text); err != nil && text != "" {
		c.writeErr = fmt.Errorf("writing the results: %w", err)
	}
}

// Err reports whether results were lost.
func (c *Console) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.writeErr
}

// Debugf writes to standard output, as srp_daemon's debug text does.
func (c *Console) Debugf(format string, args ...any) {
	if c.Debug {
		c.Print(cli.Printable(fmt.Sprintf(format, args...)) + "\n")
	}
}

// Notef says something that is no error.
func (c *Console) Notef(format string, args ...any) {
	c.say(fmt.Sprintf(format, args...), (*syslog.Writer).Info)
}

// Error reports a failure, which may have several lines.
func (c *Console) Error(err error) {
	for line := range strings.SplitSeq(err.Error(), "\n") {
		c.say(line, (*syslog.Writer).Err)
	}
}

// Trouble reports err unless it is what was last said of the subject, so that a
// lasting fault is logged once. A nil err ends the fault.
func (c *Console) Trouble(subject string, err error) {
	c.mu.Lock()
	if c.standing == nil {
		c.standing = map[string]string{}
	}
	isNews := err != nil && c.standing[subject] != err.Error()
	if err == nil {
		delete(c.standing, subject)
	} else {
		c.standing[subject] = err.Error()
	}
	c.mu.Unlock()
	if isNews {
		c.Error(fmt.Errorf("%s: %w", subject, err))
	}
}

func (c *Console) say(line string, toSyslog func(*syslog.Writer, string) error) {
	line = cli.Printable(line)
	c.mu.Lock()
	defer c.mu.Unlock()
	fmt.Fprintf(c.Stderr, "%s: %s\n", c.Name, line)
	if c.Syslog != nil {
		_ = toSyslog(c.Syslog, line) // standard error has it
	}
}
