package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/divert"
	"rdmastor/sdpperf/internal/rules"
)

// A shell's statuses for a program that did not start.
const (
	exitCannotRun = 126
	exitNotFound  = 127
)

type runCommand struct {
	Rules   *string `placeholder:"FILE" help:"Choose SDP or TCP by the rules in this libsdp.conf (default: SDP where both ends have it, else TCP)."`
	Verbose bool    `short:"v" help:"Say on standard error which way each connection goes."`
	// A zero-copy write waits for the far supervisor, which is busy passing the last one on.
	ZcopyThreshold threshold `default:"never" placeholder:"SIZE" help:"Send writes of this size or more by zero-copy (default: never)."`
	Program        []string  `arg:"" passthrough:"partial" help:"The program and its arguments."`
}

//nolint:gochecknoinits // Only init can keep main on the first thread, which divert.Run needs.
func init() {
	if slices.Contains(os.Args, "run") {
		runtime.LockOSThread()
	}
}

func (c runCommand) run(flags rdmaFlags) (err error) {
	program := c.Program
	if program[0] == "--" {
		program = program[1:]
	}
	if len(program) == 0 {
		return usagef("run needs a program, as in: sdpperf run -- iperf3 --server")
	}
	if _, builtIn := rdma.Adapter(nil); flags.RDMA == rdma.Verbs && !builtIn {
		return rdma.ErrNotBuiltIn
	}
	settings := divert.Settings{Options: flags.options()}
	settings.ZcopyThreshold = c.ZcopyThreshold.bytes()
	if c.Rules != nil {
		if settings.File, err = readRules(*c.Rules); err != nil {
			return usageError{err}
		}
	}
	settings.Verbose = settings.Verbose || c.Verbose
	path, err := exec.LookPath(program[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // a shell obeys a dot in PATH too
		return err
	}
	status, err := divert.Run(path, program, settings)
	if err == nil && status != 0 {
		return programExitError(status)
	}
	return err
}

// A programExitError is the nonzero exit status of a program that ran as a child.
type programExitError int

func (e programExitError) Error() string {
	return fmt.Sprintf("the program exited with status %d", int(e))
}

func readRules(path string) (rules.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return rules.File{}, fmt.Errorf("--rules: %w", err)
	}
	defer file.Close()
	parsed, err := rules.Parse(file)
	if err != nil {
		return parsed, fmt.Errorf("%s: %w", path, err)
	}
	return parsed, nil
}

func execStatus(err *exec.Error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitNotFound
	}
	return exitCannotRun
}
