package daemon

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
)

const (
	// tracesDir is in the state directory, and outlasts the daemon.
	tracesDir = "traces"
	// How long a command waits for the daemon.
	reloadPatience, commandPatience = 2 * time.Minute, 10 * time.Second
)

// ControlCommands are those that ask the running daemon for something.
type ControlCommands struct {
	Reload struct {
		DryRun bool `help:"Show what would change, and every warning. Change nothing."`
	} `cmd:"" help:"Have the running daemon read its configuration again, and apply the difference."`
	Restart    struct{} `cmd:"" help:"Have the running daemon reload, and become the program that is installed now. RAM disks and reservations stay."`
	Disconnect struct {
		ID uint64 `arg:"" name:"id" help:"A session's number, as status shows it."`
	} `cmd:"" help:"End a session. Its initiator may log in again."`
	ClearReservations struct {
		Store string `arg:"" help:"A store's name, as status shows it."`
	} `cmd:"" help:"Drop a store's reservations and registrations. Hosts that were fenced can write again."`
	Unblock struct {
		Store string `arg:"" help:"A store's name, as status shows it."`
	} `cmd:"" help:"Let hosts that know a store's LUN as another disk use the store."`
	Trace struct {
		Switch string `arg:"" name:"on|off" enum:"on,off" help:"Start a trace, or complete it."`
	} `cmd:"" help:"Have the running daemon write every PDU to a file for Wireshark, or stop."`
}

// Control runs the one of the commands that has the given name.
func (p Program) Control(name string, global GlobalFlags, c ControlCommands) int {
	dir := global.stateDir(p.Name)
	switch name {
	case "reload":
		if c.Reload.DryRun {
			return p.command(dir, "reload --dry-run", reloadPatience, true)
		}
		fallthrough
	case "restart":
		return p.command(dir, name, reloadPatience, cli.IsTerminal(p.Stdout))
	case "disconnect":
		return p.command(dir, fmt.Sprint("disconnect ", c.Disconnect.ID), commandPatience, false)
	case "clear-reservations", "unblock":
		storeName := cmp.Or(c.ClearReservations.Store, c.Unblock.Store)
		if len(strings.Fields(storeName)) != 1 || cli.Printable(storeName) != storeName {
			return p.Fail(cli.ExitUsage, fmt.Errorf("%q is not a store's name", storeName))
		}
		return p.command(dir, name+" "+storeName, commandPatience, false)
	}
	if status := p.command(dir, "trace "+c.Trace.Switch, commandPatience, false); status != 0 {
		return status
	}
	if _, err := fmt.Fprintln(p.Stdout, filepath.Join(dir, tracesDir, trace.FileName)); err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	return 0
}

// command sends the running daemon a command, prints its remarks, and returns an exit status.
func (p Program) command(dir, command string, patience time.Duration, showChanges bool) int {
	status, err := statetree.Read(dir, p.Name)
	if err == nil && status.State == statetree.Stopped {
		return p.Fail(exitNotRunning, fmt.Errorf("%s is not running (state directory %s)", p.Name, dir))
	}
	var remarks []statetree.Remark
	if err == nil {
		remarks, err = statetree.Send(dir, command, patience)
	}
	for _, remark := range remarks {
		if remark.Kind != statetree.Change {
			p.say(remark.Kind, remark.Text)
		} else if showChanges {
			_, _ = fmt.Fprintln(p.Stdout, cli.Printable(remark.Text)) // The command has had its effect in any case.
		}
	}
	if err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	return 0
}
