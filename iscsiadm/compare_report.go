package main

import (
	"fmt"
	"slices"
	"strings"

	"rdmastor/internal/cli"
)

// leastGain is the smallest ratio that counts as faster.
const leastGain = 1.05

type compareReport struct {
	Version    int          `json:"version"`
	TCP        report       `json:"tcp"`
	ISER       report       `json:"iser"`
	RW         string       `json:"rw"`
	Runs       int          `json:"runs"`
	RunSeconds float64      `json:"run_seconds"`
	Rows       []compareRow `json:"workloads"`
	Conclusion string       `json:"conclusion"`
}

type compareRow struct {
	BS    int64   `json:"bs"`
	Depth int     `json:"depth"`
	TCP   summary `json:"tcp"`
	ISER  summary `json:"iser"`
	// Ratio is iSER's IOPS over TCP's.
	Ratio float64 `json:"ratio"`
	// Faster is tcp, iser or neither.
	Faster string `json:"faster"`
}

// A summary has the medians of one transport's runs.
type summary struct {
	IOPS     float64   `json:"iops"`
	Lowest   float64   `json:"lowest_iops"`
	Highest  float64   `json:"highest_iops"`
	MiBPerS  float64   `json:"mib_per_s"`
	P50      float64   `json:"p50_us"`
	P99      float64   `json:"p99_us"`
	CPUPerIO float64   `json:"cpu_us_per_io"`
	Runs     []figures `json:"runs"`
}

// summarize takes an odd number of runs.
func summarize(runs []figures) summary {
	sorted := func(figure func(figures) float64) (values []float64) {
		for _, run := range runs {
			values = append(values, figure(run))
		}
		slices.Sort(values)
		return values
	}
	iops, middle := sorted(func(f figures) float64 { return f.IOPS }), len(runs)/2
	return summary{
		IOPS: iops[middle], Lowest: iops[0], Highest: iops[len(runs)-1], Runs: runs,
		MiBPerS:  sorted(func(f figures) float64 { return f.MiBPerS })[middle],
		P50:      sorted(func(f figures) float64 { return f.Latency.P50 })[middle],
		P99:      sorted(func(f figures) float64 { return f.Latency.P99 })[middle],
		CPUPerIO: sorted(func(f figures) float64 { return f.CPUPerIO })[middle],
	}
}

func (s summary) beats(other summary) bool {
	return s.Lowest > other.Highest && s.IOPS >= leastGain*other.IOPS
}

func newCompareRow(size cli.Size, depth int, tcp, iser []figures) compareRow {
	row := compareRow{BS: int64(size), Depth: depth, TCP: summarize(tcp), ISER: summarize(iser), Faster: "neither"}
	row.Ratio = row.ISER.IOPS / row.TCP.IOPS
	if row.ISER.beats(row.TCP) {
		row.Faster = "iser"
	} else if row.TCP.beats(row.ISER) {
		row.Faster = "tcp"
	}
	return row
}

func (r compareReport) iserInWords() string {
	if r.ISER.Device == "" {
		return "iSER on software iWARP"
	}
	return fmt.Sprintf("iSER on %s (%s)", cli.Printable(r.ISER.Device), r.ISER.Provider)
}

// latestRow returns the last row of the table, after the heading if it is the first.
func (r compareReport) latestRow() string {
	const layout = "%9s %5s %-4s %8s %5s %8s %8s %8s %7s %7s"
	var text strings.Builder
	line := func(cells ...any) { fmt.Fprintln(&text, strings.TrimRight(fmt.Sprintf(layout, cells...), " ")) }
	if len(r.Rows) == 1 {
		fmt.Fprintln(&text, cli.Wrap(fmt.Sprintf("TCP beside %s, to %s", cli.Printable(r.ISER.transportInWords()), cli.Printable(r.ISER.Portal))))
		fmt.Fprintln(&text, cli.Wrap(fmt.Sprintf("%s; medians of %d runs of %g s; ± is half their range", r.RW, r.Runs, r.RunSeconds)))
		text.WriteString("CPU is this program's, for each I/O; * marks a clear difference\n\n")
		line("size", "depth", "", "IOPS", "±", "MiB/s", "p50 us", "p99 us", "CPU us", "ratio ")
	}
	side := func(size, depth, name string, s summary, ratio string) {
		line(size, depth, name, fmt.Sprintf("%.0f", s.IOPS), fmt.Sprintf("%.0f%%", 50*(s.Highest-s.Lowest)/s.IOPS),
			fmt.Sprintf("%.1f", s.MiBPerS), fmt.Sprintf("%.0f", s.P50), fmt.Sprintf("%.0f", s.P99), fmt.Sprintf("%.1f", s.CPUPerIO), ratio)
	}
	row, mark := r.Rows[len(r.Rows)-1], "*"
	if row.Faster == "neither" {
		mark = " "
	}
	side(cli.FormatSize(row.BS), fmt.Sprint(row.Depth), "TCP", row.TCP, "")
	side("", "", "iSER", row.ISER, fmt.Sprintf("%.2f%s", row.Ratio, mark))
	return text.String()
}

func (r compareReport) conclude() string {
	wins := map[string]int{}
	var rates, costs []float64
	for _, row := range r.Rows {
		wins[row.Faster]++
		rates, costs = append(rates, row.Ratio), append(costs, row.ISER.CPUPerIO/row.TCP.CPUPerIO)
	}
	var verdict string
	switch all := len(r.Rows); {
	case wins["neither"] == all:
		verdict = "is not clearly faster or slower than TCP"
	case wins["tcp"] == 0:
		verdict = fmt.Sprintf("is faster than TCP in %d of %d workloads, and slower in none", wins["iser"], all)
	case wins["iser"] == 0:
		verdict = fmt.Sprintf("is slower than TCP in %d of %d workloads, and faster in none", wins["tcp"], all)
	default:
		verdict = fmt.Sprintf("is faster than TCP in %d of %d workloads, and slower in %d", wins["iser"], all, wins["tcp"])
	}
	conclusion := fmt.Sprintf("%s %s. It gives %s times TCP's IOPS, and takes %s times TCP's CPU for each I/O on this host.",
		r.iserInWords(), verdict, span(rates), span(costs))
	if r.ISER.Device == "" {
		conclusion += " Software iWARP itself runs over TCP, so this does not show what an RDMA adapter would gain."
	}
	return conclusion
}

func span(ratios []float64) string {
	return strings.Join(slices.Compact([]string{fmt.Sprintf("%.2f", slices.Min(ratios)), fmt.Sprintf("%.2f", slices.Max(ratios))}), " to ")
}
