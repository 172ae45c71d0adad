// Srpdm finds SRP targets and connects to them. It is also ibsrpdm, srp_daemon
// and run_srp_daemon. See srpdm(8).
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/syslog"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/srpdm/internal/attach"
	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/rules"
)

const listSummary = `List the SRP targets of an InfiniBand subnet, or attach targets that you name.

List every target, find out why one is missing, or attach the disks of a RoCE or iWARP target that runs srptd:

	srpdm -c --all-ports --probe
	srpdm --explain -n
	ssh TARGET 'cat /run/srptd/ports/*/login_info' | srpdm -

The manual is srpdm(8).`

const daemonSummary = `Find SRP targets and keep them connected. For every target of one port:

	%s -e -n -i mlx5_0 -p 1 -R 60

The manual is srpdm(8).`

const (
	pollInterval   = 2 * time.Second
	defaultRecheck = 20 * time.Second
)

// A job is what the command line asks for, under whichever name.
type job struct {
	attach.Options
	flags commonFlags
	stay  bool
	// announce, if set, is told of each local port before it is used.
	announce func(kernel.Port)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	console := &attach.Console{Name: filepath.Base(os.Args[0]), Stdout: cli.Stdout(), Stderr: os.Stderr}
	j := &job{Options: attach.Options{
		Console: console, Kernel: kernel.Sysfs(cmp.Or(os.Getenv("SYSFS_PATH"), "/sys")), Rules: &rules.Set{},
		Poll: pollInterval, Recheck: defaultRecheck,
	}}
	run := j.asLister
	if strings.Contains(console.Name, "srp_daemon") {
		run = j.asDaemon
	}
	err := cmp.Or(run(ctx, os.Args[1:]), console.Err())
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		console.Error(err)
	}
	os.Exit(cli.ExitFailure) // for a wrong command line too, as rdma-core's tools do
}

// errReported is a failure whose causes have been printed.
var errReported = errors.New("failed")

func (j *job) asLister(ctx context.Context, args []string) error {
	var flags listFlags
	tool := cli.Tool{Name: j.Console.Name, Summary: listSummary}
	var notes []string
	var err error
	isStock := strings.HasSuffix(j.Console.Name, "ibsrpdm")
	if isStock {
		notes, err = parseAsStock(tool, &flags, args)
	} else {
		_, err = tool.Parse(&flags, args)
	}
	j.note(notes)
	if err := cmp.Or(err, flags.Common.check()); err != nil {
		return err
	}
	j.flags, j.stay, j.ListConnected, j.Console.Debug = flags.Common, flags.Keep, true, flags.Debug
	if f := &j.flags; !isStock && !f.namesTargets() &&
		!f.Logins && !f.Probe && !f.AllPorts && len(f.Umad) == 0 {
		logins, err := j.offeredLogins(ctx)
		if err != nil {
			return err
		}
		if len(logins) > 0 {
			return j.connect(ctx, logins)
		}
	}
	if flags.Keep && !j.flags.namesTargets() {
		return errors.New("--keep needs --dest or login_info lines (srp_daemon -e keeps discovered targets connected)")
	}
	return j.run(ctx, false)
}

func (j *job) asDaemon(ctx context.Context, args []string) error {
	var flags daemonFlags
	tool := cli.Tool{Name: j.Console.Name, Summary: fmt.Sprintf(daemonSummary, j.Console.Name)}
	notes, err := parseAsStock(tool, &flags, args)
	if !flags.Systemd {
		j.Console.Syslog, _ = syslog.New(syslog.LOG_DAEMON, j.Console.Name) // a machine may have none
	}
	j.note(notes)
	if err := cmp.Or(err, flags.check()); err != nil {
		return err
	}
	j.flags, j.stay, j.Console.Debug = flags.Common, !flags.Once, flags.Debug
	j.Connect, j.ListConnected, j.RetryCount = flags.Execute, flags.All, int(flags.RetryCount)
	j.Rescan, j.Recheck = time.Duration(flags.Rescan)*time.Second, time.Duration(flags.Recheck)*time.Second
	if j.Rules, err = interruptibly(ctx, func() (*rules.Set, error) { return j.readRules(flags.Rules) }); err != nil {
		return err
	}
	j.note(j.Rules.Warnings)
	if flags.Verbose {
		j.announce = func(port kernel.Port) {
			if !j.flags.JSON {
				j.Console.Print(flags.report(port))
			}
		}
	}
	return j.run(ctx, flags.Verbose)
}

func (j *job) note(notes []string) {
	for _, note := range notes {
		j.Console.Notef("%s", note)
	}
}

func (j *job) readRules(path string) (*rules.Set, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if path != defaultRules {
			j.Console.Notef("there is no rules file %s, so every target is allowed", path)
		}
		return &rules.Set{}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("reading the rules: %w", err)
	}
	defer file.Close()
	return rules.Read(path, file)
}

func (j *job) run(ctx context.Context, slots bool) error {
	if j.flags.Port != 1 && j.flags.Device == "" {
		j.Console.Notef("-p has no effect without -i")
	}
	if j.flags.namesTargets() {
		return j.runNamed(ctx)
	}
	j.chooseFormat(slots)
	return j.discover(ctx)
}

func (j *job) chooseFormat(slots bool) {
	j.InitiatorExt, j.Timeouts = j.flags.Extend, j.flags.timeouts()
	j.Rules.ProbeAll = j.Rules.ProbeAll || j.flags.Probe
	switch {
	case j.flags.JSON:
		j.Format, j.Console.Debug = attach.JSON, false
	case j.flags.Explain:
		j.Format = attach.Explain
	case j.flags.Logins:
		j.Format = attach.Logins
	case j.Connect:
		j.Format = attach.Silent
	case slots:
		j.Format = attach.Verbose
	default:
		j.Format = attach.Long
	}
}
