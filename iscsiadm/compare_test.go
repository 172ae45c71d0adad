package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"unicode/utf8"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/scsi"
)

// onePortal puts two targets behind one port, by the first byte as iserd does, and returns their URL.
func onePortal(t *testing.T, tcp, iser *targettest.Target) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var copying sync.WaitGroup
	t.Cleanup(func() { listener.Close(); copying.Wait() })
	pass := func(to net.Conn, from io.Reader) { _, _ = io.Copy(to, from); to.Close() }
	copying.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			first, target := make([]byte, 1), tcp
			if _, _ = client.Read(first); first[0] == 'M' {
				target = iser
			}
			server, err := net.Dial("tcp", target.Addr)
			if err != nil {
				t.Error(err)
				return
			}
			copying.Go(func() { pass(server, io.MultiReader(bytes.NewReader(first), client)) })
			copying.Go(func() { pass(client, server) })
		}
	})
	return strings.Replace(tcp.URL(), tcp.Addr, listener.Addr().String(), 1)
}

func reads(target *targettest.Target) (n int64) {
	for _, op := range target.History() {
		if op == scsi.Read10 {
			n++
		}
	}
	return n
}

func TestCompareCountsWhatEachTransportSaw(t *testing.T) {
	tcp, iser := targettest.Start(t, targettest.Config{}), targettest.Start(t, targettest.Config{ISER: true, MaxBlocks: 64})
	url := onePortal(t, tcp, iser)
	out := iscsiadm(nil, "-m io -o bench --time 1ms --json --compare %s", url).want(t, 0, "").out
	var r compareReport
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		t.Fatal(err)
	}
	var workloads string
	var overTCP, overISER int64
	for _, row := range r.Rows {
		workloads += fmt.Sprintf("%d/%d ", row.BS, row.Depth)
		for i := range compareRuns {
			overTCP, overISER = overTCP+row.TCP.Runs[i].IOs, overISER+row.ISER.Runs[i].IOs
		}
		if row.TCP.CPUPerIO <= 0 || row.ISER.P99 < row.ISER.P50 {
			t.Errorf("got %+v", row)
		}
	}
	if workloads != "4096/1 4096/32 32768/1 32768/32 " || overTCP != reads(tcp) || overISER != reads(iser) || r.ISER.Provider != "iwarp" {
		t.Errorf("the targets saw %d and %d reads, and the report is %s", reads(tcp), reads(iser), out)
	}

	out = iscsiadm(nil, "-m io -o bench --time 1ms --bs 8K --depth 2 --compare %s", url).want(t, 0, "").out
	if !strings.HasPrefix(out, "TCP beside iSER (iwarp") || strings.Count(out, " KiB ") != 1 || !strings.Contains(out, "8 KiB     2 TCP") {
		t.Errorf("got\n%s", out)
	}
	for line := range strings.SplitSeq(out, "\n") {
		if utf8.RuneCountInString(line) > 80 {
			t.Errorf("too wide: %q", line)
		}
	}
}

func TestCompareRefuses(t *testing.T) {
	before := noise(1, 1<<20)
	tcp, other := targettest.Start(t, targettest.Config{Disk: before}), targettest.Start(t, targettest.Config{ISER: true, Disk: noise(2, 1<<19)})
	url := onePortal(t, tcp, other)
	iscsiadm(nil, "-m io -o info --compare %s", url).want(t, 7, "--compare does not apply to -o info")
	iscsiadm(nil, "-m io -o bench --rw write --compare %s", url).want(t, 7, "--destroy-data")
	iscsiadm(nil, "-m io -o bench --rw write --destroy-data --time 1ms --compare %s", url).want(t, 1, "over iSER: the disk is")
	if !bytes.Equal(tcp.Disk(), before) {
		t.Error("the disk was written before both transports were checked")
	}
}

func TestCompareConclusions(t *testing.T) {
	runs := func(rates ...float64) (all []figures) {
		for _, rate := range rates {
			all = append(all, figures{IOPS: rate, CPUPerIO: 1 / rate})
		}
		return all
	}
	row := func(iser ...float64) compareRow { return newCompareRow(4096, 1, runs(101, 99, 100), runs(iser...)) }
	faster, slower, overlapping, barely := row(190, 200, 210), row(50, 49, 51), row(100, 200, 210), row(102, 103, 104)
	for want, rows := range map[string][]compareRow{
		"iSER on mlx5_0 (rdmacore) is not clearly faster or slower than TCP. It gives 1.03 to 2.00 times":                  {overlapping, barely},
		"is faster than TCP in 1 of 2 workloads, and slower in none. It gives 2.00 times TCP's IOPS, and takes 0.50 times": {faster, overlapping},
		"is slower than TCP in 1 of 1 workloads, and faster in none":                                                       {slower},
		"is faster than TCP in 2 of 3 workloads, and slower in 1":                                                          {faster, slower, faster},
	} {
		r := compareReport{ISER: report{Provider: "rdmacore", Device: "mlx5_0"}, Rows: rows}
		if got := r.conclude(); !strings.Contains(got, want) || strings.Contains(got, "iWARP") {
			t.Errorf("got %q, want %q", got, want)
		}
		if r.ISER.Device = ""; !strings.Contains(r.conclude(), "Software iWARP itself runs over TCP") {
			t.Errorf("got %q", r.conclude())
		}
	}
}
