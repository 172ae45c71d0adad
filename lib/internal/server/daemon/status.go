package daemon

import (
	"rdmastor/internal/cli"
	"rdmastor/internal/server/statetree"
)

// exitNotRunning is what systemctl and init scripts return for the same.
const exitNotRunning = 3

// Status shows what the daemon is doing. It returns 0 only if it is running.
func (p Program) Status(global GlobalFlags, output OutputFlags) int {
	status, err := statetree.Read(global.stateDir(p.Name), p.Name)
	if err == nil && status.State == statetree.Stopped && global.StateDir == "" {
		// A user with no daemon of their own is asking about the system's.
		if system, err := statetree.Read(statetree.SystemDir(p.Name), p.Name); err == nil && system.State != statetree.Stopped {
			status = system
		}
	}
	switch {
	case err != nil:
	case output.JSON:
		err = writeJSON(p.Stdout, status)
	case cli.IsTerminal(p.Stdout):
		err = status.WriteTable(p.Stdout)
	default:
		err = status.WriteLines(p.Stdout)
	}
	if err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	if status.State != statetree.Running {
		return exitNotRunning
	}
	return 0
}
