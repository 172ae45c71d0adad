package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/diskio"
	"rdmastor/iscsiadm/internal/exit"
)

// jsonVersion changes when a field goes or changes its meaning.
const jsonVersion = 1

// A report is what every JSON result starts with.
type report struct {
	Version   int    `json:"version"`
	Portal    string `json:"portal"`
	Transport string `json:"transport"`
	Provider  string `json:"provider,omitempty"`
	Device    string `json:"device,omitempty"`
	CRC       bool   `json:"crc"`
}

func newReport(info initiator.Info) report {
	r := report{jsonVersion, info.Portal.String(), "tcp", info.Provider, info.Device, info.CRC}
	if info.Provider != "" {
		r.Transport = "iser"
	}
	return r
}

func (r report) transportInWords() string {
	switch {
	case r.Provider == "":
		return "TCP"
	case r.Device != "":
		return fmt.Sprintf("iSER (%s, %s)", r.Provider, r.Device)
	case r.CRC:
		return fmt.Sprintf("iSER (%s, CRC on)", r.Provider)
	}
	return fmt.Sprintf("iSER (%s, CRC off)", r.Provider)
}

func printJSON[T any](out io.Writer, value T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// printFields prints labels and values, leaving out the values that are empty.
func printFields(out io.Writer, fields [][2]string) error {
	var text strings.Builder
	for _, field := range fields {
		if field[1] != "" {
			fmt.Fprintf(&text, "%-17s%s\n", field[0]+":", cli.Printable(field[1]))
		}
	}
	_, err := io.WriteString(out, text.String())
	return err
}

type discoveryReport struct {
	report
	Targets []targetReport `json:"targets"`
}

type targetReport struct {
	Name      string   `json:"name"`
	Addresses []string `json:"addresses"`
}

func (c *commandLine) listTargets(options initiator.Options, out io.Writer) error {
	targets, info, err := initiator.Discover(c.url, options)
	if err != nil {
		return err
	}
	if len(targets) == 0 {
		return exit.Errorf(exit.NotFound, "the portal shows no target to %s", c.InitiatorName)
	}
	r := discoveryReport{report: newReport(info)}
	var text strings.Builder
	for _, target := range targets {
		if len(target.Addresses) == 0 {
			target.Addresses = []string{r.Portal}
		}
		r.Targets = append(r.Targets, targetReport(target))
		for _, address := range target.Addresses {
			fmt.Fprintln(&text, cli.Printable(address), cli.Printable(target.Name))
		}
	}
	if c.JSON {
		return printJSON(out, r)
	}
	_, err = io.WriteString(out, text.String())
	return err
}

type diskReport struct {
	report
	Target         string            `json:"target"`
	Alias          string            `json:"alias"`
	LUN            uint16            `json:"lun"`
	Vendor         string            `json:"vendor"`
	Product        string            `json:"product"`
	Revision       string            `json:"revision"`
	Serial         string            `json:"serial"`
	WWID           string            `json:"wwid"`
	Size           int64             `json:"size"`
	BlockSize      int               `json:"block_size"`
	MaxTransfer    int               `json:"max_transfer"`
	WriteProtected bool              `json:"write_protected"`
	Parameters     map[string]string `json:"parameters"`
}

func (c *commandLine) info(disk *initiator.Disk, out io.Writer) error {
	protected, err := disk.WriteProtected()
	if err != nil {
		return err
	}
	info := disk.Info()
	r := diskReport{
		report: newReport(info), Target: c.url.Target, Alias: info.TargetAlias, LUN: disk.LUN,
		Vendor: disk.Vendor, Product: disk.Product, Revision: disk.Revision, Serial: disk.Serial, WWID: disk.WWID,
		Size: disk.Size, BlockSize: disk.BlockSize, MaxTransfer: disk.MaxTransfer, WriteProtected: protected,
		Parameters: map[string]string{},
	}
	if c.JSON {
		for _, pair := range info.Params.Pairs() {
			r.Parameters[pair.Key] = pair.Value
		}
		return printJSON(out, r)
	}
	access := "read-write"
	if protected {
		access = "read-only"
	}
	return printFields(out, [][2]string{
		{"Target", r.Target},
		{"Alias", r.Alias},
		{"Portal", r.Portal},
		{"Transport", r.transportInWords()},
		{"LUN", fmt.Sprint(r.LUN)},
		{"Vendor", r.Vendor},
		{"Product", r.Product},
		{"Revision", r.Revision},
		{"Serial", r.Serial},
		{"WWID", r.WWID},
		{"Size", fmt.Sprintf("%s (%d bytes)", cli.FormatSize(r.Size), r.Size)},
		{"Block size", cli.FormatSize(int64(r.BlockSize))},
		{"Max transfer", cli.FormatSize(int64(r.MaxTransfer))},
		{"Access", access},
	})
}

type benchReport struct {
	report
	RW    string `json:"rw"`
	BS    int64  `json:"bs"`
	Depth int    `json:"depth"`
	figures
}

// figures describe one run.
type figures struct {
	Seconds  float64       `json:"seconds"`
	IOs      int64         `json:"ios"`
	IOPS     float64       `json:"iops"`
	MiBPerS  float64       `json:"mib_per_s"`
	Latency  latencyReport `json:"latency_us"`
	CPUPerIO float64       `json:"cpu_us_per_io"`
}

type latencyReport struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

func newFigures(size cli.Size, result diskio.Result) figures {
	const microsecond, mib = float64(time.Microsecond), 1 << 20
	h := result.Latency
	percentile := func(p float64) float64 { return float64(h.ValueAtPercentile(p)) / microsecond }
	f := figures{
		Seconds: result.Elapsed.Seconds(), IOs: h.TotalCount(),
		Latency: latencyReport{
			Min: float64(h.Min()) / microsecond, Mean: h.Mean() / microsecond, Max: float64(h.Max()) / microsecond,
			P50: percentile(50), P90: percentile(90), P99: percentile(99), P999: percentile(99.9),
		},
	}
	f.IOPS = float64(f.IOs) / f.Seconds
	f.MiBPerS = f.IOPS * float64(size) / mib
	f.CPUPerIO = float64(result.CPU) / microsecond / float64(f.IOs)
	return f
}

func (c *commandLine) printBench(out io.Writer, info initiator.Info, result diskio.Result) error {
	r := benchReport{newReport(info), c.RW, int64(c.BS), c.Depth, newFigures(c.BS, result)}
	if c.JSON {
		return printJSON(out, r)
	}
	l := r.Latency
	return printFields(out, [][2]string{
		{"Workload", fmt.Sprintf("%s, %v, depth %d, %.1f s", r.RW, c.BS, r.Depth, r.Seconds)},
		{"Transport", r.transportInWords()},
		{"IOPS", fmt.Sprintf("%.0f", r.IOPS)},
		{"MiB/s", fmt.Sprintf("%.1f", r.MiBPerS)},
		{"Latency (us)", fmt.Sprintf("mean %.0f, p50 %.0f, p90 %.0f, p99 %.0f, p99.9 %.0f, max %.0f", l.Mean, l.P50, l.P90, l.P99, l.P999, l.Max)},
	})
}
