package bench

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"rdmastor/lab"
)

// The disks are far larger than a CPU's caches.
const diskSize = "1G"

const (
	tgtTCP       = "tgt, TCP"
	iserdTCP     = "iserd, TCP"
	iserdISER    = "iserd, software iSER"
	iserdISERCRC = "iserd, software iSER with CRC"
	srptdSRP     = "srptd, software SRP"
	iserdTmpfs   = "iserd, TCP, a file on tmpfs"
)

// timesTgt is what iserd is to reach over TCP from RAM.
var timesTgt = map[workload]float64{singleReads: 1.6, smallReads: 7.5, smallWrites: 7, largeReads: 3.2, largeWrites: 2.7}

func goalsOf(w workload) []goal {
	goals := []goal{{iserdTCP, timesTgt[w], tgtTCP}, {iserdISER, 0.8, iserdTCP}, {srptdSRP, 0.85, iserdISER}}
	if w == smallReads || w == smallWrites {
		goals = append(goals, goal{iserdTmpfs, 4, tgtTCP})
	}
	return goals
}

// contenders starts the targets. The first is the one that ratios refer to.
func (d *bed) contenders(b *testing.B) []contender {
	dir := d.server.TempDir(b)
	d.server.Run(b, `truncate -s "$2" "$1/theirs" "$1/ours"`, dir, diskSize)
	theirs, tgtd := d.server.StartTgt(b, lab.TCP, "127.0.0.1", dir+"/theirs")

	ram := lab.Target{Portal: "127.0.0.1:3261", Name: "iqn.2026-01.test.lab:iserd"}
	file := lab.Target{Portal: ram.Portal, Name: ram.Name, LUN: 1}
	iserd := d.server.StartDaemon(b, "iserd", "--listen", ram.Portal, "--name", ram.Name, "ram:"+diskSize, dir+"/ours")
	for _, disk := range []lab.Target{theirs, ram, file} {
		d.fill(b, disk.URL(lab.TCP))
	}

	const srpPortal, guid = "127.0.0.1:5555", "0x0000000000000001"
	srptd := d.server.StartDaemon(b, "srptd", "--listen", srpPortal, "--guid", guid, "ram:"+diskSize)
	srpbench := []string{d.Build(b, "rdmastor/internal/testkit/srpclient/srpbench"), "--portal", srpPortal, "--guid", guid, "--length", diskSize}
	d.client.Run(b, `"$@" --rw write --bs 1M --depth 8`, srpbench...)

	return []contender{
		d.viaIscsiadm(b, tgtTCP, tgtd, theirs.URL(lab.TCP)),
		d.viaIscsiadm(b, iserdTCP, iserd.Process, ram.URL(lab.TCP)),
		d.viaIscsiadm(b, iserdISER, iserd.Process, ram.URL(lab.ISER)),
		d.viaIscsiadm(b, iserdISERCRC, iserd.Process, ram.URL(lab.ISER), "--crc"),
		{srptdSRP, srptd.Process, srpbench},
		d.viaIscsiadm(b, iserdTmpfs, iserd.Process, file.URL(lab.TCP)),
	}
}

func BenchmarkTargets(b *testing.B) {
	workloads := chosen(b, singleReads, smallReads, smallWrites, largeReads, largeWrites)
	d := newBed(b)
	field := d.contenders(b)
	var names []string
	for _, c := range field {
		names = append(names, c.name)
	}
	fmt.Printf("\nLoopback, %s disks in RAM, %s; medians of %d runs of %v.\n", diskSize, d.placement, *rounds, *each)
	for _, w := range workloads {
		rows := alternate(names, func(i int) sample { return d.measure(b, field[i], w) })
		rows.print(os.Stdout, w.name)
		rows.printGoals(os.Stdout, goalsOf(w)...)
	}

	const idleTime = 10 * time.Second
	daemons := []*lab.Process{field[slices.Index(names, iserdTCP)].target, field[slices.Index(names, srptdSRP)].target}
	before := []time.Duration{daemons[0].CPUTime(b), daemons[1].CPUTime(b)}
	time.Sleep(idleTime)
	fmt.Printf("\nIdle for %v\n", idleTime)
	for i, name := range []string{"iserd", "srptd"} {
		percent := 100 * (daemons[i].CPUTime(b) - before[i]).Seconds() / idleTime.Seconds()
		printVerdict(os.Stdout, percent < 1, fmt.Sprintf("%s under 1%% of a core; measured %.2f%%", name, percent))
	}
	fmt.Println()
}

// BenchmarkStart times iserd from its start until it serves a 100 GiB RAM
// disk. The figure includes the lab's own polling.
func BenchmarkStart(b *testing.B) {
	l := lab.New(b, lab.HostOnly)
	l.Build(b, "rdmastor/iserd")
	peak := 0
	for b.Loop() {
		iserd := l.Host.StartDaemon(b, "iserd", "ram:100G")
		b.StopTimer()
		peak = max(peak, iserd.PeakMemory(b))
		iserd.Stop(b)
		b.StartTimer()
	}
	b.ReportMetric(float64(peak)/(1<<20), "MiB")
}
