package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
	"rdmastor/sdpperf/internal/sweep"
)

// jsonVersion changes when a field goes or changes its meaning.
const jsonVersion = 1

// A report is what every result begins with.
type report struct {
	Version int          `json:"version"`
	Test    measure.Kind `json:"test"`
	Server  string       `json:"server"`
	link.Path
	Parallel int  `json:"parallel"`
	Verified bool `json:"verified"`
}

func newReport(server link.Target, test measure.Test, path link.Path) report {
	return report{jsonVersion, test.Kind, server.Address(), path, test.Parallel, test.Verify}
}

type testReport struct {
	report
	Size           int64 `json:"size"`
	ResponseSize   int64 `json:"response_size,omitempty"`
	ZcopyThreshold *int  `json:"zcopy_threshold"`
	measure.Figures
}

func newTestReport(server link.Target, test measure.Test, result measure.Result) testReport {
	r := testReport{report: newReport(server, test, result.Path), Size: test.Size, ResponseSize: test.ResponseSize, Figures: result.Figures()}
	if r.Transport == link.SDP && test.ZcopyThreshold > 0 {
		r.ZcopyThreshold = &test.ZcopyThreshold
	}
	return r
}

func (r testReport) text() string {
	var text strings.Builder
	field := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "%-16s %s\n", name+":", cli.Printable(fmt.Sprintf(format, args...)))
	}
	round := measure.Round
	sizes, unit, timed := fmt.Sprintf("%v messages", measure.ExactSize(r.Size)), "messages", "Write (us)"
	if r.Test == measure.RR {
		sizes = fmt.Sprintf("%v requests, %v responses", measure.ExactSize(r.Size), measure.ExactSize(r.ResponseSize))
		unit, timed = "round trips", "Round trip (us)"
	}
	if r.Parallel > 1 {
		sizes += fmt.Sprintf(", %d connections", r.Parallel)
	}
	field("Test", "%s, %s, %s s", r.Test, sizes, round(r.Seconds))
	field("Transport", "%v, to %s", r.Path, r.Server)
	received := fmt.Sprintf("%d bytes", r.Bytes)
	if r.Transport == link.SDP {
		received += fmt.Sprintf(", %.0f%% by zero-copy", 100*float64(r.ZcopyBytes)/float64(r.Bytes))
	}
	if r.Verified {
		received += ", all verified"
	}
	field("Received", "%s", received)
	field("Rate", "%s MiB/s, %s %s/s", round(r.MiBPerSecond), round(r.MessagesPerSecond), unit)
	l := r.Latency
	field(timed, "mean %s, p50 %s, p90 %s, p99 %s, p99.9 %s, max %s", round(l.Mean), round(l.P50), round(l.P90), round(l.P99), round(l.P999), round(l.Max))
	field("Client CPU", "%s ns/byte, %.0f%%", round(r.ClientCPU.NanosPerByte), r.ClientCPU.Percent)
	field("Server CPU", "%s ns/byte, %.0f%%", round(r.ServerCPU.NanosPerByte), r.ServerCPU.Percent)
	return text.String()
}

type sweepReport struct {
	report
	Rows      []sweep.Row      `json:"sizes"`
	ZcopyWins *sweep.Crossover `json:"zcopy_beats_bcopy"`
	SDPWins   *sweep.Crossover `json:"sdp_beats_tcp"`
}

func printJSON[R testReport | sweepReport](report R) error {
	text, err := json.MarshalIndent(report, "", "  ")
	if err != nil {
		return err
	}
	return printText(string(text) + "\n")
}

func printText(text string) error {
	_, err := io.WriteString(cli.Stdout(), text)
	return err
}
