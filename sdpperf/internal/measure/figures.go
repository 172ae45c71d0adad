package measure

import (
	"strconv"
	"strings"
	"time"

	"rdmastor/internal/cli"
)

// Figures are a Result as it is reported.
type Figures struct {
	Seconds           float64 `json:"seconds"`
	Bytes             int64   `json:"bytes"`
	ZcopyBytes        int64   `json:"zcopy_bytes"`
	Messages          int64   `json:"messages"`
	MiBPerSecond      float64 `json:"mib_per_s"`
	MessagesPerSecond float64 `json:"messages_per_s"`
	Latency           Latency `json:"latency_us"`
	ClientCPU         CPU     `json:"client_cpu"`
	ServerCPU         CPU     `json:"server_cpu"`
}

// Latency is in microseconds.
type Latency struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

// CPU is what one end spent. Percent is of one CPU.
type CPU struct {
	NanosPerByte float64 `json:"ns_per_byte"`
	Percent      float64 `json:"percent"`
}

// Figures works out the rates.
func (r Result) Figures() Figures {
	const microsecond, mib = float64(time.Microsecond), 1 << 20
	h, seconds := r.Latency, r.Elapsed.Seconds()
	percentile := func(p float64) float64 { return float64(h.ValueAtPercentile(p)) / microsecond }
	cpu := func(spent time.Duration) CPU {
		return CPU{NanosPerByte: float64(spent) / float64(r.Bytes), Percent: 100 * spent.Seconds() / seconds}
	}
	return Figures{
		Seconds: seconds, Bytes: r.Bytes, ZcopyBytes: r.ZeroCopied, Messages: h.TotalCount(),
		MiBPerSecond: float64(r.Bytes) / mib / seconds, MessagesPerSecond: float64(h.TotalCount()) / seconds,
		Latency: Latency{
			Min: float64(h.Min()) / microsecond, Mean: h.Mean() / microsecond, Max: float64(h.Max()) / microsecond,
			P50: percentile(50), P90: percentile(90), P99: percentile(99), P999: percentile(99.9),
		},
		ClientCPU: cpu(r.ClientCPU), ServerCPU: cpu(r.ServerCPU),
	}
}

// Round writes a figure with about three significant digits, and no exponent.
func Round(figure float64) string {
	decimals := 0
	for scaled := figure; scaled > 0 && scaled < 100 && decimals < 6; scaled *= 10 {
		decimals++
	}
	return strconv.FormatFloat(figure, 'f', decimals, 64)
}

// ExactSize writes a size so that it cannot be taken for its neighbour: "64 KiB", but "65537 B".
func ExactSize(bytes int64) string {
	if text := cli.FormatSize(bytes); !strings.Contains(text, ".") {
		return text
	}
	return strconv.FormatInt(bytes, 10) + " B"
}
