package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"

	"rdmastor/lab"
)

var implementations = []lab.Implementation{lab.Stock, lab.Ours}

// timeCommand returns the seconds that command takes, and checks that it prints
// so many lines with text.
func timeCommand(b *testing.B, m *lab.Machine, command string, lines int, text string) float64 {
	result := m.Try(b, `began=$EPOCHREALTIME; output=$(`+command+`); echo "$began $EPOCHREALTIME"; echo "$output"`)
	var began, ended float64
	if _, err := fmt.Sscan(result.Stdout, &began, &ended); err != nil || result.Status != 0 || strings.Count(result.Stdout, text) != lines {
		b.Fatalf("%s: want %d times %q, got %v", command, lines, text, result)
	}
	return ended - began
}

// raceStock measures each implementation in turn, and prints the times and the verdict.
func raceStock(b *testing.B, task string, seconds func(lab.Implementation) float64) {
	if *rounds < 1 {
		b.Fatal("-rounds must be at least 1")
	}
	times := map[lab.Implementation][]float64{}
	for range *rounds {
		for _, impl := range implementations {
			times[impl] = append(times[impl], seconds(impl))
		}
	}
	fmt.Printf("\n%s; medians of %d runs\n", task, *rounds)
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(columns, "seconds\tlowest\thighest\t\n")
	medians := map[lab.Implementation]float64{}
	for _, impl := range implementations {
		sorted := slices.Sorted(slices.Values(times[impl]))
		medians[impl] = (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
		fmt.Fprintf(columns, "%.3f\t%.3f\t%.3f\t  %s\n", medians[impl], sorted[0], sorted[len(sorted)-1], impl)
	}
	columns.Flush()
	verdict, ratio := "met", medians[lab.Ours]/medians[lab.Stock]
	if ratio > 1 {
		verdict = "MISSED"
	}
	fmt.Printf("\nGoals\n  %-7s  %s: no slower than open-iscsi; measured %.2f of its time\n\n", verdict, task, ratio)
	b.ReportMetric(0, "ns/op")
}

func BenchmarkListNodes(b *testing.B) {
	const records = 1000
	lab.Install(b, "open-iscsi")
	l := lab.New(b, lab.HostOnly)
	// The mounts are the lab's own, and hide this machine's database.
	l.Host.With(b, lab.Ours).Run(b, `
		for root in /etc/iscsi /var/lib/iscsi; do [[ ! -d $root ]] || mount -t tmpfs tmpfs $root; done
		mkdir -p /run/lock
		touch /etc/iscsi/iscsid.conf
		for ((i = 0; i < $1; i++)); do iscsiadm -m node -o new -p 127.0.0.1:3260,1 -T "iqn.2026-01.test.lab:$i"; done`,
		strconv.Itoa(records))
	raceStock(b, "listing 1,000 node records", func(impl lab.Implementation) float64 {
		return timeCommand(b, l.Host.With(b, impl), "iscsiadm -m node", records, "iqn.")
	})
}

func BenchmarkLogins(b *testing.B) {
	const targets = 50
	l := lab.New(b, lab.RXE)
	dir := l.Host.TempDir(b)
	l.Host.Run(b, `truncate -s 8M "$1/1"`, dir)
	first, _ := l.Host.StartTgt(b, lab.TCP, lab.HostIP, dir+"/1")
	l.Host.Run(b, `
		for ((i = 2; i <= $3; i++)); do
			truncate -s 8M "$1/$i"
			tgtadm --lld iscsi -o new -m target -t $i -T "$2-$i"
			tgtadm --lld iscsi -o new -m logicalunit -t $i -l 1 -b "$1/$i"
			tgtadm --lld iscsi -o bind -m target -t $i -I ALL
		done`, dir, first.Name, strconv.Itoa(targets))
	initiator := l.Initiator(b, lab.Stock)
	initiator.Guest.Run(b, `iscsiadm -m discovery -t sendtargets -p "$1"`, first.Portal)
	raceStock(b, "logging in to 50 targets, in the guest", func(impl lab.Implementation) float64 {
		initiator.Switch(b, impl)
		seconds := timeCommand(b, initiator.Guest, "iscsiadm -m node -l", targets, "successful.")
		initiator.Guest.Run(b, "iscsiadm -m node -u")
		return seconds
	})
}
