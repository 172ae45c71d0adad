// Package sweep repeats a test at many sizes over TCP, buffer copy and zero-copy,
// and presents the outcome.
package sweep

import (
	"context"
	"fmt"
	"slices"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
)

// A Mode is a way to move bytes.
type Mode string

// The modes, in the order in which they are run and shown.
const (
	TCP   Mode = "tcp"
	Bcopy Mode = "bcopy"
	Zcopy Mode = "zcopy"
)

var modes = []Mode{TCP, Bcopy, Zcopy}

func (m Mode) title() string {
	switch m {
	case Bcopy:
		return "buffer copy"
	case Zcopy:
		return "zero-copy"
	}
	return "TCP"
}

// DefaultSizes returns the powers of two from 1 byte to 4 MiB.
func DefaultSizes() (sizes []int64) {
	for size := int64(1); size <= 4<<20; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

// A Plan is a sweep to be run.
type Plan struct {
	// Test is run with each size and mode.
	Test    measure.Test
	Sizes   []int64 // ascending
	Repeats int
}

// TestAt returns the test of one size.
func (p Plan) TestAt(size int64) measure.Test {
	test := p.Test
	test.Size = size
	if test.Kind == measure.RR {
		test.ResponseSize = size
	}
	return test
}

// A Point is the runs of one mode at one size. Its figures are their medians.
type Point struct {
	MiBPerSecond float64           `json:"mib_per_s"`
	Lowest       float64           `json:"lowest_mib_per_s"`
	Highest      float64           `json:"highest_mib_per_s"`
	P50          float64           `json:"p50_us"`
	P99          float64           `json:"p99_us"`
	ClientCPU    float64           `json:"client_ns_per_byte"`
	ServerCPU    float64           `json:"server_ns_per_byte"`
	ZcopyShare   float64           `json:"zcopy_share"`
	Runs         []measure.Figures `json:"runs"`
}

func newPoint(runs []measure.Figures) Point {
	type figures = measure.Figures
	sorted := func(figure func(figures) float64) (values []float64) {
		for _, run := range runs {
			values = append(values, figure(run))
		}
		slices.Sort(values)
		return values
	}
	median := func(figure func(figures) float64) float64 {
		values := sorted(figure)
		return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
	}
	rate := func(f figures) float64 { return f.MiBPerSecond }
	return Point{
		MiBPerSecond: median(rate), Lowest: sorted(rate)[0], Highest: sorted(rate)[len(runs)-1],
		P50:        median(func(f figures) float64 { return f.Latency.P50 }),
		P99:        median(func(f figures) float64 { return f.Latency.P99 }),
		ClientCPU:  median(func(f figures) float64 { return f.ClientCPU.NanosPerByte }),
		ServerCPU:  median(func(f figures) float64 { return f.ServerCPU.NanosPerByte }),
		ZcopyShare: median(func(f figures) float64 { return float64(f.ZcopyBytes) / float64(f.Bytes) }),
		Runs:       runs,
	}
}

// A Row is every mode at one size.
type Row struct {
	Size  int64          `json:"size"`
	Modes map[Mode]Point `json:"modes"`
}

// A Sweep is the rows so far.
type Sweep struct {
	Plan
	// Path carried the SDP connections.
	Path link.Path
	Rows []Row
}

// An Observer hears how a sweep goes.
type Observer struct {
	// Starting is called before each run, with the number that are done.
	Starting func(done, all int, what string)
	// Finished is called after each row. An error ends the sweep.
	Finished func(*Sweep) error
}

// Run lets the modes take turns, so that a disturbance falls on all alike.
func Run(ctx context.Context, server link.Target, plan Plan, observer Observer) (*Sweep, error) {
	s := &Sweep{Plan: plan}
	done := 0
	for _, size := range plan.Sizes {
		runs := map[Mode][]measure.Figures{}
		for range plan.Repeats {
			for _, mode := range modes {
				what := fmt.Sprintf("%v, %s", measure.ExactSize(size), mode.title())
				observer.Starting(done, len(plan.Sizes)*plan.Repeats*len(modes), what)
				result, err := runMode(ctx, server, plan.TestAt(size), mode)
				if err != nil {
					return nil, fmt.Errorf("%s: %w", what, err)
				}
				if mode != TCP {
					s.Path = result.Path
				}
				runs[mode] = append(runs[mode], result.Figures())
				done++
			}
		}
		row := Row{Size: size, Modes: map[Mode]Point{}}
		for _, mode := range modes {
			row.Modes[mode] = newPoint(runs[mode])
		}
		s.Rows = append(s.Rows, row)
		if err := observer.Finished(s); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func runMode(ctx context.Context, server link.Target, test measure.Test, mode Mode) (measure.Result, error) {
	server.Transport, test.ZcopyThreshold = link.SDP, -1
	switch mode {
	case TCP:
		server.Transport = link.TCP
	case Zcopy:
		test.ZcopyThreshold = 1
	}
	return measure.Run(ctx, server, test)
}
