// Sdpperf measures the Sockets Direct Protocol beside TCP. See sdpperf(1).
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/divert"
)

type commandLine struct {
	rdmaFlags
	Version kong.VersionFlag `help:"Print the version and the RDMA providers built in."`

	Serve  serveCommand  `cmd:"" help:"Answer tests, over SDP and TCP, until stopped."`
	Stream streamCommand `cmd:"" help:"Measure a one-way stream, like netperf's TCP_STREAM."`
	RR     rrCommand     `cmd:"" name:"rr" help:"Measure requests and responses, like netperf's TCP_RR."`
	Sweep  sweepCommand  `cmd:"" help:"Compare TCP, buffer copy and zero-copy at every size."`
	Relay  relayCommand  `cmd:"" help:"Join SDP to a TCP port, or to standard input and output."`
	Run    runCommand    `cmd:"" help:"Run a program with its TCP connections over SDP."`
}

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() { os.Exit(run(os.Args[1:])) }

const summary = `Measure the Sockets Direct Protocol (SDP) beside TCP, and run programs over it.

Compare SDP with TCP on a link:

    sdpperf serve --listen 192.0.2.1     # on the server
    sdpperf sweep -H 192.0.2.1           # on the client

Run a program over SDP:

    sdpperf run -- iperf3 --server
    sdpperf run -v -- iperf3 --client 192.0.2.1`

func dispatch(args []string) error {
	switch {
	case slices.Equal(args, []string{divert.DetachCommand}):
		return divert.Detach()
	case slices.Equal(args, []string{divert.SuperviseCommand}):
		return divert.Supervise()
	case len(args) > 0 && args[0] == divert.LaunchCommand:
		return divert.Launch(args[1:])
	case len(args) > 0 && args[0] == "help":
		args = append(slices.Clone(args[1:min(2, len(args))]), "--help")
	}
	var line commandLine
	parsed, err := cli.Tool{Name: "sdpperf", Summary: summary, Providers: rdma.Providers()}.Parse(&line, args)
	if err != nil {
		return usageError{err}
	}
	return line.run(parsed.Selected().Name)
}

func run(args []string) int {
	err := dispatch(args)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[programExitError](err); ok {
		return int(status)
	}
	fmt.Fprintf(os.Stderr, "sdpperf: error: %s\n", cli.Printable(err.Error()))
	if notStarted, ok := errors.AsType[*exec.Error](err); ok {
		return execStatus(notStarted)
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return cli.ExitUsage
	}
	return cli.ExitFailure
}

func (c *commandLine) run(command string) error {
	switch command {
	case "serve":
		return c.Serve.run(c.rdmaFlags)
	case "stream":
		return c.Stream.run(c.rdmaFlags)
	case "rr":
		return c.RR.run(c.rdmaFlags)
	case "sweep":
		return c.Sweep.run(c.rdmaFlags)
	case "run":
		return c.Run.run(c.rdmaFlags)
	default:
		return c.Relay.run(c.rdmaFlags)
	}
}
