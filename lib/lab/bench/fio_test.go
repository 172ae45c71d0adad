package bench

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"rdmastor/lab"
)

func measureWithFio(b *testing.B, m *lab.Machine, disk string, w workload, flags ...string) sample {
	return runFio(b, m, w, *each, 1, append([]string{"--name=bench", "--ramp_time=1", "--filename=" + disk}, flags...)...)[0]
}

// runFio returns a sample for each of the count jobs that the flags name.
func runFio(b *testing.B, m *lab.Machine, w workload, length time.Duration, count int, jobs ...string) (samples []sample) {
	output := m.Run(b, `fio --ioengine=libaio --direct=1 --time_based --output-format=json --unified_rw_reporting=mixed \
		--rw="$1" --bs="$2" --iodepth="$3" --runtime="$4" "${@:5}"`,
		append([]string{w.rw, w.blockSize, w.depth, fmt.Sprint(length.Milliseconds(), "ms")}, jobs...)...)
	var report struct {
		Jobs []struct {
			Mixed struct {
				IOPS           float64 `json:"iops"`
				BytesPerSecond float64 `json:"bw_bytes"`
				Latency        struct {
					Percentile map[string]float64 `json:"percentile"`
				} `json:"clat_ns"`
			} `json:"mixed"`
		} `json:"jobs"`
	}
	if json.Unmarshal([]byte(output), &report) != nil || len(report.Jobs) != count {
		b.Fatalf("%s: fio printed\n%s", w.name, output)
	}
	for i, job := range report.Jobs {
		done := job.Mixed
		if done.IOPS == 0 {
			b.Fatalf("%s: job %d of %q did no I/O", w.name, i+1, jobs)
		}
		samples = append(samples, sample{iops: done.IOPS, mibPerSecond: done.BytesPerSecond / (1 << 20), p99Micros: done.Latency.Percentile["99.000000"] / 1000})
	}
	return samples
}
