package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
	"rdmastor/sdpperf/internal/sweep"
)

const maxRepeats = 100

type sweepCommand struct {
	testFlags
	Length  length       `short:"l" default:"0.25" placeholder:"SECONDS" help:"The length of each run (default: 0.25)."`
	Test    measure.Kind `enum:"stream,rr" default:"stream" placeholder:"NAME" help:"stream (the default) or rr."`
	Sizes   sizeList     `placeholder:"SIZE,..." help:"The sizes to try (default: the powers of two from 1 to 4M)."`
	Repeats int          `default:"3" placeholder:"N" help:"Runs of each mode at each size (default: 3)."`
	Plot    plotFile     `placeholder:"FILE" help:"Also draw the results, in FILE.png or FILE.svg."`
}

// A sizeList is ascending, and has each size once.
type sizeList struct{ sizes []int64 }

func (l *sizeList) UnmarshalText(text []byte) error {
	for field := range strings.SplitSeq(string(text), ",") {
		size, err := cli.ParseSize(field)
		if err != nil {
			return err
		}
		l.sizes = append(l.sizes, size)
	}
	slices.Sort(l.sizes)
	l.sizes = slices.Compact(l.sizes)
	return nil
}

type plotFile struct {
	path   string
	format sweep.Format
}

func (p *plotFile) UnmarshalText(text []byte) error {
	p.path = string(text)
	p.format = sweep.Format(strings.ToLower(strings.TrimPrefix(filepath.Ext(p.path), ".")))
	if p.format != sweep.PNG && p.format != sweep.SVG {
		return fmt.Errorf("%q does not end in .png or .svg", text)
	}
	return nil
}

// check finds out before the sweep, and not after it, that the plot cannot be saved.
func (p plotFile) check() error {
	if info, err := os.Stat(p.path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	return unix.Access(filepath.Dir(p.path)+"/", unix.W_OK|unix.X_OK)
}

func (p plotFile) save(s *sweep.Sweep) error {
	image, err := s.Plot(p.format)
	if err != nil {
		return err
	}
	return renameio.WriteFile(p.path, image, 0o666)
}

func (c sweepCommand) plan() (sweep.Plan, error) {
	plan := sweep.Plan{
		Test:  measure.Test{Kind: c.Test, Duration: time.Duration(c.Length), Parallel: c.Parallel, Verify: c.Verify},
		Sizes: c.Sizes.sizes, Repeats: c.Repeats,
	}
	if plan.Sizes == nil {
		plan.Sizes = sweep.DefaultSizes()
	}
	if c.Repeats < 1 || c.Repeats > maxRepeats {
		return plan, fmt.Errorf("--repeats must be from 1 to %d, not %d", maxRepeats, c.Repeats)
	}
	for _, size := range plan.Sizes {
		if err := plan.TestAt(size).Check(); err != nil {
			return plan, err
		}
	}
	return plan, nil
}

func (c sweepCommand) run(flags rdmaFlags) error {
	plan, err := c.plan()
	if err != nil {
		return usageError{err}
	}
	if c.Plot.path != "" {
		if err := c.Plot.check(); err != nil {
			return fmt.Errorf("cannot write the plot %s: %w", c.Plot.path, err)
		}
	}
	return c.withServer(flags, func(server link.Target) error {
		s, err := sweep.Run(context.Background(), server, plan, sweep.Observer{Starting: showProgress, Finished: c.printRow})
		setProgress("")
		if err != nil {
			return err
		}
		if err := c.printEnd(server, s); err != nil || c.Plot.path == "" {
			return err
		}
		if err := c.Plot.save(s); err != nil {
			return fmt.Errorf("cannot write the plot %s: %w", c.Plot.path, err)
		}
		return nil
	})
}

func (c sweepCommand) printRow(s *sweep.Sweep) error {
	setProgress("")
	switch {
	case c.JSON:
		return nil
	case cli.IsTerminal(os.Stdout):
		return printText(s.TableRow())
	}
	return printText(s.TSVRow())
}

func (c sweepCommand) printEnd(server link.Target, s *sweep.Sweep) error {
	switch {
	case c.JSON:
		return printJSON(sweepReport{newReport(server, s.Test, s.Path), s.Rows, s.ZcopyWins(), s.SDPWins()})
	case cli.IsTerminal(os.Stdout):
		return printText(s.TableEnd())
	}
	fmt.Fprintln(os.Stderr, strings.Join(s.Verdicts(), "\n"))
	return nil
}

func showProgress(done, all int, what string) {
	setProgress(fmt.Sprintf("run %d of %d: %s", done+1, all, what))
}

// setProgress replaces the last line of a terminal.
func setProgress(line string) {
	const width = 60 // spaces erase on any terminal
	if cli.IsTerminal(os.Stderr) {
		fmt.Fprintf(os.Stderr, "%-*s\r", width, line)
	}
}
