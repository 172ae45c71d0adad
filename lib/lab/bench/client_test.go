package bench

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/lab"
)

// A bed is a host with one CPU for targets and another for clients.
type bed struct {
	*lab.Lab
	server, client *lab.Machine
	placement      string
}

func newBed(b *testing.B) *bed {
	if *rounds < 1 {
		b.Fatal("-rounds must be at least 1")
	}
	l := lab.New(b, lab.HostOnly)
	serverCPU, clientCPU := twoCPUs(b)
	b.ReportMetric(0, "ns/op") // hides the time of the whole comparison
	return &bed{l, l.Host.OnCPU(serverCPU), l.Host.OnCPU(clientCPU), fmt.Sprintf("target on CPU %d, client on CPU %d", serverCPU, clientCPU)}
}

func twoCPUs(b *testing.B) (first, second int) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		b.Fatal(err)
	}
	if allowed.Count() < 2 {
		lab.Unavailable(b, "needs two CPUs, for the target and the client")
	}
	var cpus []int
	for cpu := 0; len(cpus) < 2; cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus[0], cpus[1]
}

// A contender is a running target and a way to load it.
type contender struct {
	name   string
	target *lab.Process
	client []string // a command that takes a workload's flags
}

// viaIscsiadm is a contender for iscsiadm -m io, which gets a URL and perhaps flags.
func (d *bed) viaIscsiadm(b *testing.B, name string, target *lab.Process, args ...string) contender {
	return contender{name, target, append([]string{d.Build(b, "rdmastor/iscsiadm"), "-m", "io", "-o", "bench", "--json", "--destroy-data"}, args...)}
}

// fill writes a whole disk. One that never was is a shared page of zeros, which flatters reads.
func (d *bed) fill(b *testing.B, url string) {
	d.client.Run(b, `head -c "$1" /dev/urandom | "$2" -m io -o write "$3"`, diskSize, d.Build(b, "rdmastor/iscsiadm"), url)
}

// A benchReport is the output of iscsiadm -m io -o bench --json.
type benchReport struct {
	IOs     float64 `json:"ios"`
	Seconds float64 `json:"seconds"`
	MiBPerS float64 `json:"mib_per_s"`
	Latency struct {
		P99 float64 `json:"p99"`
	} `json:"latency_us"`
}

func (d *bed) measure(b *testing.B, c contender, w workload) sample {
	args := slices.Concat(c.client, []string{"--rw", w.rw, "--bs", w.blockSize, "--depth", w.depth, "--time", each.String()})
	before := c.target.CPUTime(b)
	output := d.client.Run(b, `TIMEFORMAT=%P; { time "$@" 2>&3; } 3>&2 2>&1`, args...)
	targetTime := c.target.CPUTime(b) - before

	var report benchReport
	var clientPercent float64
	values := json.NewDecoder(strings.NewReader(output))
	if values.Decode(&report) != nil || values.Decode(&clientPercent) != nil || report.IOs == 0 {
		b.Fatalf("%s, %s: the client printed\n%s", c.name, w.name, output)
	}
	return sample{
		iops: report.IOs / report.Seconds, mibPerSecond: report.MiBPerS, p99Micros: report.Latency.P99,
		targetMicrosPerIO: float64(targetTime.Microseconds()) / report.IOs,
		targetPercent:     100 * targetTime.Seconds() / report.Seconds, clientPercent: clientPercent,
	}
}
