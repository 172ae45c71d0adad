package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"

	"rdmastor/lab"
)

const (
	sdpWorkload = "1 MiB messages"
	sdpTCP      = "sdpperf, TCP"
	sdpZcopy    = "sdpperf, SDP"
	sdpBcopy    = "sdpperf, SDP by buffer copy"

	softwareIWARP = "software iWARP, which itself runs over TCP"
)

// A streamer moves 1 MiB messages for one measurement. Its sample's iops count messages.
type streamer struct {
	name    string
	measure func() sample
}

func skipUnlessStreamsChosen(b *testing.B) {
	if *rounds < 1 {
		b.Fatal("-rounds must be at least 1")
	}
	if !strings.Contains(sdpWorkload, *only) {
		b.Skipf("no workload's name contains %q", *only)
	}
}

// compareStreamers prints a table whose ratios refer to the first.
func compareStreamers(b *testing.B, provider string, field ...streamer) table {
	var names []string
	for _, s := range field {
		names = append(names, s.name)
	}
	rows := alternate(names, func(i int) sample { return field[i].measure() })
	fmt.Printf("\n%s, with SDP on %s\n", sdpWorkload, provider)
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(columns, "ratio\tMiB/s\tlowest\thighest\tCPU in\tCPU out\t\n")
	for _, r := range rows {
		percent := func(figure func(sample) float64) string {
			if r.median(figure) == 0 { // the contender does not say
				return "-"
			}
			return fmt.Sprintf("%.0f%%", r.median(figure))
		}
		spread := r.sorted(iops)
		fmt.Fprintf(columns, "%.2f\t%.1f\t%.1f\t%.1f\t%s\t%s\t  %s\n",
			r.ratio(rows[0]), r.median(iops), spread[0], spread[len(spread)-1],
			percent(func(s sample) float64 { return s.targetPercent }), percent(func(s sample) float64 { return s.clientPercent }),
			r.contender)
	}
	columns.Flush()
	b.ReportMetric(0, "ns/op") // hides the time of the whole comparison
	return rows
}

// An sdpClient runs sdpperf stream against a server that lasts as long as the benchmark.
type sdpClient struct {
	b             *testing.B
	machine       *lab.Machine
	sdpperf, host string
}

func startSdpperf(b *testing.B, l *lab.Lab, server, client *lab.Machine, host string) sdpClient {
	sdpperf := l.Build(b, "rdmastor/sdpperf")
	server.Start(b, `exec "$1" serve --listen "$2"`, sdpperf, host).WaitOutput(b, "listening on ")
	return sdpClient{b, client, sdpperf, host}
}

func (c sdpClient) streamer(name, options string) streamer {
	return streamer{name, func() sample {
		output := c.machine.Run(c.b, `"$1" stream -H "$2" -m 1M -l "$3" --json $4`, c.sdpperf, c.host, each.String(), options)
		type cpu struct {
			Percent float64 `json:"percent"`
		}
		var report struct {
			MiBPerS float64 `json:"mib_per_s"`
			Client  cpu     `json:"client_cpu"`
			Server  cpu     `json:"server_cpu"`
		}
		if json.Unmarshal([]byte(output), &report) != nil || report.MiBPerS == 0 {
			c.b.Fatalf("%s: sdpperf printed\n%s", name, output)
		}
		return sample{iops: report.MiBPerS, targetPercent: report.Server.Percent, clientPercent: report.Client.Percent}
	}}
}

// BenchmarkSDP compares SDP on software iWARP with the TCP that carries it.
func BenchmarkSDP(b *testing.B) {
	skipUnlessStreamsChosen(b)
	l := lab.New(b, lab.HostOnly)
	serverCPU, clientCPU := twoCPUs(b)
	client := startSdpperf(b, l, l.Host.OnCPU(serverCPU), l.Host.OnCPU(clientCPU), "127.0.0.1")
	fmt.Printf("\nLoopback, receiver on CPU %d, sender on CPU %d; medians of %d runs of %v.\n",
		serverCPU, clientCPU, *rounds, *each)
	rows := compareStreamers(b, softwareIWARP,
		client.streamer(sdpTCP, "--transport tcp"),
		client.streamer(sdpZcopy, ""),
		client.streamer(sdpBcopy, "--zcopy-threshold never"),
		client.streamer(sdpZcopy+" with CRC", "--crc"))
	rows.printGoals(os.Stdout, goal{sdpZcopy, 0.8, sdpTCP})
}

// BenchmarkGuestSDP puts SDP beside bare RDMA Reads on Soft-RoCE, in one boot. Only the ratios count.
func BenchmarkGuestSDP(b *testing.B) {
	skipUnlessStreamsChosen(b)
	lab.Install(b, "perftest") // before the guest boots
	l := lab.New(b, lab.RXE)
	client := startSdpperf(b, l, l.Guest, l.Guest, lab.GuestIP)
	fmt.Printf("\nSoft-RoCE within an emulated guest; medians of %d runs of %v.\n", *rounds, *each)
	compareStreamers(b, "Soft-RoCE (rdmacore)",
		streamer{"ib_read_bw", func() sample { return measureReadBandwidth(b, l.Guest) }},
		client.streamer(sdpZcopy, "--rdma verbs"),
		client.streamer(sdpBcopy, "--rdma verbs --zcopy-threshold never"))
	fmt.Println()
}

func measureReadBandwidth(b *testing.B, guest *lab.Machine) sample {
	// It counts whole seconds, and leaves out a margin at each end. Its default of
	// 128 Reads in flight would outlast the measurement here.
	const port, margin = 18515, 1
	const script = `exec ib_read_bw --ib-dev rxe0 --rdma_cm --CPU-freq --size 1048576 --tx-depth 4 --cq-mod 1 --port "$1" --margin "$2" --duration "$3" "${@:4}"`
	args := []string{strconv.Itoa(port), strconv.Itoa(margin), strconv.Itoa(max(1, int(each.Seconds())) + 2*margin)}
	server := guest.Start(b, script, args...)
	guest.WaitListening(b, port)
	output := guest.Run(b, script, append(args, lab.GuestIP)...)
	server.Wait(b)
	// The columns are bytes, iterations, peak and average. Its MB is 2^20 bytes.
	for line := range strings.Lines(output) {
		var size, iterations, peak, average float64
		if _, err := fmt.Sscan(line, &size, &iterations, &peak, &average); err == nil && size == 1<<20 && average > 0 {
			return sample{iops: average}
		}
	}
	b.Fatalf("ib_read_bw printed\n%s", output)
	return sample{}
}
