package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"
)

// A sample is one measurement.
type sample struct {
	iops, mibPerSecond, p99Micros float64
	targetMicrosPerIO             float64
	targetPercent, clientPercent  float64 // of a CPU: the end that is near 100 is the limit
}

func iops(s sample) float64         { return s.iops }
func mibPerSecond(s sample) float64 { return s.mibPerSecond }
func p99Micros(s sample) float64    { return s.p99Micros }

// A row is one contender on one workload.
type row struct {
	contender string
	samples   []sample
}

func (r row) sorted(figure func(sample) float64) []float64 {
	var values []float64
	for _, s := range r.samples {
		values = append(values, figure(s))
	}
	slices.Sort(values)
	return values
}

func (r row) median(figure func(sample) float64) float64 { return middle(r.sorted(figure)) }

func middle(sorted []float64) float64 { return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2 }

// ratio is the median over the rounds, within each of which a shared machine is more nearly the same.
func (r row) ratio(baseline row) float64 { return middle(r.sortedRatios(baseline)) }

func (r row) sortedRatios(baseline row) (ratios []float64) {
	for i, s := range r.samples {
		ratios = append(ratios, s.iops/baseline.samples[i].iops)
	}
	slices.Sort(ratios)
	return ratios
}

// medianInterval is the sign test's 95% confidence interval for the median.
// With under six values it is their whole range, and less sure.
func medianInterval(sorted []float64) (low, high float64) {
	n := float64(len(sorted))
	outside := max(0, int((n-1.96*math.Sqrt(n)-1)/2))
	return sorted[outside], sorted[len(sorted)-1-outside]
}

// A table is one workload. Ratios refer to its first row.
type table []row

// A column shows the median of one figure.
type column struct {
	heading, format string
	figure          func(sample) float64
}

func (t table) print(w io.Writer, workload string) {
	t.printColumns(w, workload,
		column{"MiB/s", "%.0f", mibPerSecond},
		column{"p99 µs", "%.0f", p99Micros},
		column{"target µs/IO", "%.1f", func(s sample) float64 { return s.targetMicrosPerIO }},
		column{"target CPU", "%.0f%%", func(s sample) float64 { return s.targetPercent }},
		column{"client CPU", "%.0f%%", func(s sample) float64 { return s.clientPercent }})
}

// printWithoutCPU is for targets whose time cannot be told from the initiator's, as in one kernel.
func (t table) printWithoutCPU(w io.Writer, workload string) {
	t.printColumns(w, workload, column{"MiB/s", "%.1f", mibPerSecond}, column{"p99 µs", "%.0f", p99Micros})
}

// printColumns puts the ratio and the IOPS before the given columns.
func (t table) printColumns(w io.Writer, workload string, columns ...column) {
	fmt.Fprintf(w, "\n%s\n", workload)
	aligned := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(aligned, "ratio\tIOPS\tlowest\thighest\t")
	for _, c := range columns {
		fmt.Fprint(aligned, c.heading, "\t")
	}
	fmt.Fprintln(aligned)
	for _, r := range t {
		spread := r.sorted(iops)
		fmt.Fprintf(aligned, "%.2f\t%.0f\t%.0f\t%.0f\t", r.ratio(t[0]), r.median(iops), spread[0], spread[len(spread)-1])
		for _, c := range columns {
			fmt.Fprintf(aligned, c.format+"\t", r.median(c.figure))
		}
		fmt.Fprintf(aligned, "  %s\n", r.contender)
	}
	aligned.Flush()
}

func (t table) row(contender string) row {
	return t[slices.IndexFunc(t, func(r row) bool { return r.contender == contender })]
}

// A goal is the least ratio between two contenders' IOPS.
type goal struct {
	contender string
	times     float64
	baseline  string
}

func (t table) printGoals(w io.Writer, goals ...goal) {
	for _, g := range goals {
		ratios := t.row(g.contender).sortedRatios(t.row(g.baseline))
		low, high := medianInterval(ratios)
		printVerdict(w, middle(ratios) >= g.times,
			fmt.Sprintf("(%s) at %g times (%s); measured %.2f, likely %.2f to %.2f", g.contender, g.times, g.baseline, middle(ratios), low, high))
	}
}

func printVerdict(w io.Writer, met bool, goal string) {
	verdict := "met"
	if !met {
		verdict = "MISSED"
	}
	fmt.Fprintf(w, "  %-6s  %s\n", verdict, goal)
}
