package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"testing"

	"rdmastor/lab"
)

// BenchmarkSDPRun measures unmodified programs: on plain TCP, through two relays, and under sdpperf run.
func BenchmarkSDPRun(b *testing.B) {
	const plain, relayed, diverted = "plain TCP", "relays", "sdpperf run"
	skipUnlessStreamsChosen(b)
	lab.Install(b, "iperf3")
	l := lab.New(b, lab.HostOnly)
	serverCPU, clientCPU := twoCPUs(b)
	server, client, sdpperf := l.Host.OnCPU(serverCPU), l.Host.OnCPU(clientCPU), l.Build(b, "rdmastor/sdpperf")
	// With this rule, a connection that is not SDP fails.
	rules := l.Host.TempDir(b) + "/rules"
	l.Host.WriteFile(b, rules, []byte("use sdp server * *:*\nuse sdp client * *:*\n"))
	run := sdpperf + " run --rules " + rules + " --"

	// serve starts a program in all three ways, and returns for each the client's prefix and port.
	serve := func(program string, port int) map[string][]string {
		at := func(offset int) string { return strconv.Itoa(port + offset) }
		server.Start(b, "exec "+program, at(0))
		server.Start(b, "exec "+run+" "+program, at(1))
		server.Start(b, `exec "$1" relay "sdp:$2" "tcp:$3"`, sdpperf, at(2), at(0))
		client.Start(b, `exec "$1" relay "tcp:$2" "sdp:$3"`, sdpperf, at(3), at(2))
		for offset := range 4 {
			l.Host.WaitListening(b, port+offset)
		}
		return map[string][]string{plain: {"", at(0)}, relayed: {"", at(3)}, diverted: {run, at(1)}}
	}
	decode := func(output string, into *programReport) {
		if err := json.Unmarshal([]byte(output), into); err != nil || into.End.Received.Bits+into.Latency.P50 == 0 {
			b.Fatalf("the client printed\n%s", output)
		}
	}

	ways := serve(`iperf3 --server --bind 127.0.0.1 --port "$1"`, 5200)
	iperf3 := func(way string) streamer {
		return streamer{way, func() sample {
			var r programReport
			seconds := strconv.Itoa(max(1, int(each.Seconds())))
			decode(client.Run(b, `$1 iperf3 --client 127.0.0.1 --port "$2" --length 1M --json --time `+seconds, ways[way]...), &r)
			return sample{iops: r.End.Received.Bits / 8 / (1 << 20)}
		}}
	}
	fmt.Printf("\niperf3 on loopback, server on CPU %d, client on CPU %d; medians of %d runs of %v.\n", serverCPU, clientCPU, *rounds, *each)
	compareStreamers(b, softwareIWARP, iperf3(plain), iperf3(relayed), iperf3(diverted)).printGoals(os.Stdout, goal{diverted, 1, relayed})

	ways = serve(sdpperf+` serve --listen "$1"`, 5300)
	names := []string{plain, relayed, diverted}
	rows := alternate(names, func(i int) sample {
		var r programReport
		decode(client.Run(b, `$1 `+sdpperf+` rr --transport tcp -H 127.0.0.1 -p "$2" --json -l `+each.String(), ways[names[i]]...), &r)
		return sample{iops: 1e6 / r.Latency.P50}
	})
	fmt.Printf("\nRound trips of 1 byte, with SDP on %s\n", softwareIWARP)
	for _, r := range rows {
		fmt.Printf("%7.2f  %6.1f µs  %s\n", r.ratio(rows[0]), 1e6/r.median(iops), r.contender)
	}
}

// A programReport is what iperf3 or sdpperf rr prints.
type programReport struct {
	End struct {
		Received struct {
			Bits float64 `json:"bits_per_second"`
		} `json:"sum_received"`
	} `json:"end"`
	Latency struct {
		P50 float64 `json:"p50"`
	} `json:"latency_us"`
}
