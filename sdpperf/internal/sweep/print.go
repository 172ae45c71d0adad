package sweep

import (
	"cmp"
	"fmt"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/sdpperf/internal/measure"
)

func (s *Sweep) title() string {
	test := "Stream"
	if s.Test.Kind == measure.RR {
		test = "Request and response"
	}
	return fmt.Sprintf("%s: TCP beside %s", test, cli.Printable(s.Path.String()))
}

func (s *Sweep) method() string {
	method := fmt.Sprintf("Medians of %d runs of %v", s.Repeats, s.Test.Duration)
	if s.Repeats == 1 {
		method = fmt.Sprintf("One run of %v", s.Test.Duration)
	}
	if s.Test.Parallel > 1 {
		method += fmt.Sprintf(" on %d connections", s.Test.Parallel)
	}
	if s.Test.Verify {
		method += ", verified"
	}
	return method
}

// TableRow returns the latest row for a terminal, after the heading if it is the first.
func (s *Sweep) TableRow() string {
	const sizeCell, modeCell = "%10s", " %9s %4s %7s"
	var text strings.Builder
	third := "ns/B"
	if s.Test.Kind == measure.RR {
		third = "p50 us"
	}
	if len(s.Rows) == 1 {
		fmt.Fprintf(&text, "%s\n%s\n± is half their range", s.title(), s.method())
		if s.Test.Kind == measure.Stream {
			text.WriteString("; ns/B is CPU at both ends")
		}
		fmt.Fprintf(&text, "\n\n"+sizeCell, "")
		for _, mode := range modes {
			fmt.Fprintf(&text, " %22s", mode.title())
		}
		fmt.Fprintf(&text, "\n"+sizeCell, "size")
		for range modes {
			fmt.Fprintf(&text, modeCell, "MiB/s", "±", third)
		}
		text.WriteString("\n")
	}
	row := s.Rows[len(s.Rows)-1]
	fmt.Fprintf(&text, sizeCell, measure.ExactSize(row.Size))
	for _, mode := range modes {
		p := row.Modes[mode]
		spread := fmt.Sprintf("%.0f%%", 50*(p.Highest-p.Lowest)/p.MiBPerSecond)
		fmt.Fprintf(&text, modeCell, measure.Round(p.MiBPerSecond), spread, measure.Round(s.cost(p)))
	}
	return text.String() + "\n"
}

// TableEnd returns the verdicts for a terminal.
func (s *Sweep) TableEnd() string {
	var text strings.Builder
	for _, verdict := range s.Verdicts() {
		text.WriteString("\n" + cli.Wrap(verdict))
	}
	return text.String() + "\n"
}

// cost is the figure that is shown beside the rate.
func (s *Sweep) cost(p Point) float64 {
	if s.Test.Kind == measure.RR {
		return p.P50
	}
	return p.ClientCPU + p.ServerCPU
}

// TSVRow is like TableRow for a program. It has a line for each mode.
func (s *Sweep) TSVRow() string {
	var text strings.Builder
	if len(s.Rows) == 1 {
		text.WriteString("size\tmode\tmib_per_s\tlowest_mib_per_s\thighest_mib_per_s\tp50_us\tp99_us\t" +
			"client_ns_per_byte\tserver_ns_per_byte\tzcopy_share\tprovider\tdevice\n")
	}
	row := s.Rows[len(s.Rows)-1]
	for _, mode := range modes {
		p := row.Modes[mode]
		fmt.Fprintf(&text, "%d\t%s", row.Size, mode)
		for _, figure := range []float64{p.MiBPerSecond, p.Lowest, p.Highest, p.P50, p.P99, p.ClientCPU, p.ServerCPU, p.ZcopyShare} {
			text.WriteString("\t" + measure.Round(figure))
		}
		provider, device := s.Path.Provider, cmp.Or(cli.Printable(s.Path.Device), "-")
		if mode == TCP {
			provider, device = "-", "-"
		}
		fmt.Fprintf(&text, "\t%s\t%s\n", provider, device)
	}
	return text.String()
}
