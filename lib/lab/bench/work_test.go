package bench

import (
	"fmt"
	"os"
	"testing"
	"text/tabwriter"

	"rdmastor/lab"
)

const countedIOs = 4096

// countInKernel runs fio, and prints the daemon's system calls and the memory
// regions that rxe has registered and invalidated for the initiator.
const countInKernel = `
	cd /sys/kernel/tracing
	mountpoint -q . || { mount -t tracefs none . && cd "$PWD"; }
	echo 16384 >buffer_size_kb
	: >trace
	printf '%s\n' "p:registered rxe_reg_fast_mr" "p:invalidated rxe_invalidate_mr" >kprobe_events
	echo "comm == \"$1\"" >events/raw_syscalls/sys_enter/filter
	switch() { echo "$1" | tee events/kprobes/enable events/raw_syscalls/sys_enter/enable >/dev/null; }
	switch 1
	fio --name=count --ioengine=libaio --direct=1 --filename="$2" --rw="$3" --bs="$4" --iodepth="$5" --number_ios="$6" >/dev/null
	switch 0
	awk '/overrun/ && $NF != 0 { exit 1 }' per_cpu/*/stats
	grep -c sys_enter trace
	awk '{ print $2 }' kprobe_profile
	: >kprobe_events`

// BenchmarkGuestWork counts what an I/O costs at both ends. Unlike speeds, work
// requests and registrations do not depend on the emulator. System calls do a
// little: a slower target finds more in each batch.
func BenchmarkGuestWork(b *testing.B) {
	workloads := chosen(b, smallReads, smallWrites)
	l := lab.New(b, lab.RXE)
	adapter := l.StrictAdapter(b, lab.Profiles[0])
	serve := func(tool, address string, flags ...string) *lab.Daemon {
		file := l.Guest.TempDir(b) + "/disk"
		l.Guest.Run(b, `truncate -s "$2" "$1"`, file, guestDiskSize)
		return adapter.Guest.StartDaemon(b, tool, append(flags, "--rdma", "verbs", "--listen", address, "--allow", lab.GuestIP, file)...)
	}
	target := lab.Target{Portal: lab.GuestIP + ":3260", Name: "iqn.2026-01.test.lab:iserd"}
	serve("iserd", target.Portal, "--name", target.Name)
	const port = lab.GuestIP + ":5555"
	line := serve("srptd", port).LoginInfo(b, port)

	fmt.Printf("\nFor each of %d I/Os from Linux's initiators on Soft-RoCE. The initiator also posts one Send, and each end one receive.\n", countedIOs)
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(columns, "target: Sends\tWrites\tReads\tregistrations\tsystem calls\tinitiator: registrations\tinvalidations\t\n")
	for _, c := range []guestContender{
		{name: "iserd", disk: l.OpenISCSI(b).Login(b, lab.ISER, target).Disk(b, 0)},
		{name: "srptd", disk: l.LoginSRP(b, lab.SRPLogin{Line: line}).Disks(b, 1)[0]},
	} {
		for _, w := range workloads {
			var calls, registered, invalidated int
			counts := adapter.Count(b, func() {
				text := l.Guest.Run(b, countInKernel, c.name, c.disk, w.rw, w.blockSize, w.depth, fmt.Sprint(countedIOs))
				if _, err := fmt.Sscan(text, &calls, &registered, &invalidated); err != nil {
					b.Fatalf("%v in %q", err, text)
				}
			})
			for _, n := range []int{counts.Sends, counts.Writes, counts.Reads, counts.Registrations, calls, registered, invalidated - counts.Invalidations} {
				fmt.Fprintf(columns, "%.2f\t", float64(n)/countedIOs)
			}
			fmt.Fprintf(columns, "  %s, %s\n", c.name, w.name)
		}
	}
	columns.Flush()
	b.ReportMetric(0, "ns/op")
}
