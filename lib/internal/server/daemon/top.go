package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/top"
)

// A busy daemon publishes once a second. Top looks for that from topPause after its
// last frame, every topPoll, and takes a daemon that is silent until topPatience for idle.
const topPause, topPoll, topPatience = 900 * time.Millisecond, 150 * time.Millisecond, 1400 * time.Millisecond

// TopFlags are those of the top command.
type TopFlags struct {
	JSON  bool `name:"json" help:"Print a line of JSON for each interval."`
	Count uint `placeholder:"N" help:"Stop after N intervals of about a second (default: never)."`
}

// Top shows the load of each host and store, until it is interrupted or the daemon stops.
func (p Program) Top(global GlobalFlags, flags TopFlags) int {
	dir := global.stateDir(p.Name)
	before, err := statetree.ReadLoads(dir, p.Name)
	if errors.Is(err, statetree.ErrStopped) && global.StateDir == "" { // as in Status
		if system, systemErr := statetree.ReadLoads(statetree.SystemDir(p.Name), p.Name); systemErr == nil {
			dir, before, err = statetree.SystemDir(p.Name), system, nil
		}
	}
	for shown := uint(0); err == nil && (flags.Count == 0 || shown < flags.Count); {
		var after statetree.Loads
		if after, err = p.nextLoads(dir, before); err == nil && after.Began == before.Began {
			err = p.showFrame(top.Between(p.Name, before, after, time.Now()), flags.JSON)
			shown++
		}
		before = after
	}
	switch {
	case errors.Is(err, statetree.ErrStopped):
		return p.Fail(exitNotRunning, fmt.Errorf("%s is not running (state directory %s)", p.Name, dir))
	case err != nil:
		return p.Fail(cli.ExitFailure, err)
	}
	return 0
}

// nextLoads also tries again after a failure, since a restart replaces the files.
func (p Program) nextLoads(dir string, before statetree.Loads) (statetree.Loads, error) {
	began := time.Now()
	for time.Sleep(topPause); ; time.Sleep(topPoll) {
		after, err := statetree.ReadLoads(dir, p.Name)
		if err == nil && after.Clock != before.Clock || time.Since(began) >= topPatience {
			return after, err
		}
	}
}

func (p Program) showFrame(frame top.Frame, asJSON bool) error {
	var text string
	switch {
	case asJSON:
		line, err := json.Marshal(frame)
		if err != nil {
			return err
		}
		text = string(line) + "\n"
	case !cli.IsTerminal(p.Stdout):
		text = frame.Lines()
	case os.Getenv("TERM") == "dumb":
		text = strings.Join(frame.Table(screenSize(p.Stdout)), "\n") + "\n\n"
	default:
		// No mode of the terminal changes, so an interrupt leaves nothing to undo.
		const home, clearLine, clearRest = "\x1b[H", "\x1b[K\n", "\x1b[J"
		text = home + strings.Join(frame.Table(screenSize(p.Stdout)), clearLine) + clearLine + clearRest
	}
	_, err := io.WriteString(p.Stdout, text)
	return err
}

func screenSize(terminal io.Writer) (columns, rows int) {
	if file, ok := terminal.(*os.File); ok {
		if size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ); err == nil && size.Col > 0 && size.Row > 0 {
			return int(size.Col), int(size.Row)
		}
	}
	return 80, 24
}
