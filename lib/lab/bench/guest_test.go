package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	"rdmastor/lab"
)

const (
	// guestDiskSize is small because it is filled under emulation.
	guestDiskSize = "128M"
	// The emulator's speed can halve within seconds. So a round is split into
	// many short ones, and contenders are compared within each.
	guestSplit, guestShortening = 10, 3
)

const (
	tgtRXE   = "tgt, iSER"
	lioRXE   = "LIO, iSER"
	iserdRXE = "iserd, iSER"
	srptRXE  = "ib_srpt, SRP"
	srptdRXE = "srptd, SRP"
)

// A guestContender is a target in the guest, used by the guest's kernel.
type guestContender struct {
	name, disk string
	daemon     *lab.Daemon // if it is ours
}

// guestContenders serves a file with each target, and logs in. Ratios refer to the first.
func guestContenders(b *testing.B, l *lab.Lab) []guestContender {
	file := func() string {
		file := l.Guest.TempDir(b) + "/disk"
		l.Guest.Run(b, `dd if=/dev/zero of="$1" bs="$2" count=1 iflag=fullblock`, file, guestDiskSize)
		return file
	}
	initiator := l.OpenISCSI(b)
	overISER := func(target lab.Target) string { return initiator.Login(b, lab.ISER, target).Disk(b, target.LUN) }
	overSRP := func(line string) string { return l.LoginSRP(b, lab.SRPLogin{Line: line}).Disks(b, 1)[0] }

	tgt, _ := l.Guest.StartTgt(b, lab.ISER, lab.GuestIP, file())
	lio := l.StartLIOAt(b, lab.GuestIP+":3261", file())
	ours := lab.Target{Portal: lab.GuestIP + ":3263", Name: "iqn.2026-01.test.lab:iserd"}
	iserd := l.Guest.StartDaemon(b, "iserd", "--rdma", "verbs", "--listen", ours.Portal, "--name", ours.Name, "--allow", lab.GuestIP, file())
	const port = lab.GuestIP + ":5556"
	srptd := l.Guest.StartDaemon(b, "srptd", "--rdma", "verbs", "--listen", port, "--allow", lab.GuestIP, file())
	return []guestContender{
		{tgtRXE, overISER(tgt), nil},
		{lioRXE, overISER(lio), nil},
		{iserdRXE, overISER(ours), iserd},
		{srptRXE, overSRP(l.StartSRPT(b, file())), nil},
		{srptdRXE, overSRP(srptd.LoginInfo(b, port)), srptd},
	}
}

// BenchmarkGuestTargets compares targets over Soft-RoCE in one boot. They share
// the guest's emulated CPUs with fio and the driver, so only the ratios count.
func BenchmarkGuestTargets(b *testing.B) {
	if *rounds < 1 {
		b.Fatal("-rounds must be at least 1")
	}
	workloads := chosen(b, smallReads, smallWrites)
	l := lab.New(b, lab.RXE)
	field := guestContenders(b, l)
	fmt.Printf("\nSoft-RoCE within an emulated guest, fio on Linux's initiators, %s files on tmpfs; medians of %d runs of %v.\n",
		guestDiskSize, *rounds*guestSplit, (*each / guestShortening).Round(time.Millisecond))
	for _, w := range workloads {
		before := map[string]cgoCount{}
		for _, c := range field {
			before[c.name] = countCgo(b, l, c.daemon)
		}
		rows := alternateInGuest(b, l.Guest, field, w)
		rows.printWithoutCPU(os.Stdout, w.name)
		rows.printGoals(os.Stdout, goal{iserdRXE, 1.25, tgtRXE}, goal{iserdRXE, 0.9, lioRXE}, goal{srptdRXE, 0.9, srptRXE})
		for _, c := range field {
			if after := countCgo(b, l, c.daemon); c.daemon != nil {
				perIO := (after.calls - before[c.name].calls) / (after.commands - before[c.name].commands)
				printVerdict(os.Stdout, perIO < 1, fmt.Sprintf("(%s) under one cgo call for an I/O; measured %.2f", c.name, perIO))
			}
		}
	}
	fmt.Println()
	l.CheckSRPHealthy(b)
	b.ReportMetric(0, "ns/op") // hides the time of the whole comparison
}

// alternateInGuest has one fio run many rounds, since starting it takes longer than a measurement.
func alternateInGuest(b *testing.B, guest *lab.Machine, field []guestContender, w workload) table {
	rows := make(table, len(field))
	// The ramp lets a target that has been idle get its buffers back.
	jobs := []string{"--thread", "--ramp_time=200ms"}
	for range guestSplit {
		for i, c := range field {
			rows[i].contender = c.name
			jobs = append(jobs, "--name=bench", "--stonewall", "--filename="+c.disk)
		}
	}
	for range *rounds {
		for job, s := range runFio(b, guest, w, *each/guestShortening, guestSplit*len(field), jobs...) {
			r := &rows[job%len(rows)]
			r.samples = append(r.samples, s)
		}
	}
	return rows
}

type cgoCount struct{ calls, commands float64 }

// countCgo reads a daemon's metrics, once they have had time to be current.
func countCgo(b *testing.B, l *lab.Lab, daemon *lab.Daemon) (count cgoCount) {
	if daemon == nil {
		return count
	}
	text := l.Guest.Run(b, `sleep 1.2; awk '/^[a-z]*_(cgo_calls|store_commands)_total/ { print $NF }' "$1/metrics.prom"`, daemon.StateDir)
	if _, err := fmt.Sscan(text, &count.calls, &count.commands); err != nil {
		b.Fatalf("%v in the metrics %q", err, text)
	}
	return count
}
