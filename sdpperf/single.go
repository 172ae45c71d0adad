package main

import (
	"cmp"
	"context"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
)

const defaultLength = 10 * time.Second

// testFlags are for every command that measures.
type testFlags struct {
	serverFlags
	Parallel int  `default:"1" placeholder:"N" help:"Use this many connections at once (default: 1)."`
	Verify   bool `help:"Check every byte at its receiver. It takes CPU time."`
	JSON     bool `name:"json" help:"Print JSON."`
}

// singleFlags are for the commands that run one test.
type singleFlags struct {
	testFlags
	Length    length         `short:"l" placeholder:"SECONDS" help:"Send for this long (default: 10)."`
	Count     *int64         `placeholder:"N" help:"Stop after this many messages on each connection."`
	Transport link.Transport `enum:"sdp,tcp" default:"sdp" placeholder:"NAME" help:"sdp (the default) or tcp."`
	thresholdFlag
}

type streamCommand struct {
	Size cli.Size `short:"m" default:"1M" placeholder:"SIZE" help:"The size of each write (default: 1M)."`
	singleFlags
}

func (c streamCommand) run(flags rdmaFlags) error {
	return c.measure(flags, measure.Test{Kind: measure.Stream, Size: int64(c.Size)})
}

type rrCommand struct {
	Size sizePair `short:"r" default:"1" placeholder:"SIZE[,SIZE]" help:"The sizes of a request and of its response (default: 1)."`
	singleFlags
}

func (c rrCommand) run(flags rdmaFlags) error {
	return c.measure(flags, measure.Test{Kind: measure.RR, Size: c.Size.request, ResponseSize: c.Size.response})
}

func (f singleFlags) measure(flags rdmaFlags, test measure.Test) error {
	test.Parallel, test.Verify, test.ZcopyThreshold = f.Parallel, f.Verify, f.ZcopyThreshold.bytes()
	test.Duration = cmp.Or(time.Duration(f.Length), defaultLength)
	if f.Count != nil {
		if *f.Count < 1 {
			return usagef("--count must be at least 1, not %d", *f.Count)
		}
		test.Count, test.Duration = *f.Count, cmp.Or(time.Duration(f.Length), measure.MaxDuration)
	}
	if err := test.Check(); err != nil {
		return usageError{err}
	}
	return f.withServer(flags, func(server link.Target) error {
		server.Transport = f.Transport
		result, err := measure.Run(context.Background(), server, test)
		if err != nil {
			return err
		}
		report := newTestReport(server, test, result)
		if f.JSON {
			return printJSON(report)
		}
		return printText(report.text())
	})
}
