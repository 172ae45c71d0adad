package bench

import (
	"flag"
	"fmt"
	"os"
	"testing"

	"rdmastor/lab"
)

var (
	storageDir  = flag.String("storage", "/var/tmp", "a directory on real storage, for a scratch file")
	storageSize = flag.String("storage-size", "4G", "the size of that file")
)

// timesFio is what iserd is to reach over TCP.
var timesFio = map[workload]float64{singleReads: 0.7, smallReads: 0.7, smallWrites: 0.85, deepReads: 0.9}

// BenchmarkRealStorage compares iserd with fio on the same scratch
// file, and on a loop device over it.
func BenchmarkRealStorage(b *testing.B) {
	workloads := chosen(b, singleReads, smallReads, smallWrites, deepReads)
	lab.Install(b, "fio")
	dir, err := os.MkdirTemp(*storageDir, "rdmastor-bench-")
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = os.RemoveAll(dir) })
	d, file := newBed(b), dir+"/disk"
	d.client.Run(b, `fio --name=fill --filename="$1" --size="$2" --rw=write --bs=4M --direct=1`, file, *storageSize)
	fmt.Printf("\nA %s file in %s, %s; medians of %d runs of %v.\n", *storageSize, *storageDir, d.placement, *rounds, *each)
	d.raceFio(b, "a file", file, workloads)

	// Detaching a loop device that is open only marks it, so it goes with this process.
	loop := d.client.Start(b, `
		device=$(losetup --find --show --direct-io=on "$1")
		exec 3<"$device"
		losetup --detach "$device"
		echo "$device"
		exec sleep infinity`, file)
	loop.WaitOutput(b, "/dev/loop")
	var device string
	if _, err := fmt.Sscan(loop.Output(), &device); err != nil {
		b.Fatal(err)
	}
	d.raceFio(b, "a loop device with direct I/O", device, workloads)
	fmt.Println()
}

func (d *bed) raceFio(b *testing.B, what, path string, workloads []workload) {
	// A disk with one queue interrupts one core, and fio is faster on that one.
	const local, beside = "fio on the client's core", "fio on the target's core"
	disk := lab.Target{Portal: "127.0.0.1:3261", Name: "iqn.2026-01.test.lab:iserd"}
	iserd := d.server.StartDaemon(b, "iserd", "--listen", disk.Portal, "--name", disk.Name, path)
	defer iserd.Stop(b)
	remotes := []contender{
		d.viaIscsiadm(b, iserdTCP, iserd.Process, disk.URL(lab.TCP)), d.viaIscsiadm(b, iserdISER, iserd.Process, disk.URL(lab.ISER)),
	}
	for _, w := range workloads {
		rows := alternate([]string{local, beside, iserdTCP, iserdISER}, func(i int) sample {
			switch i {
			case 0:
				return measureWithFio(b, d.client, path, w)
			case 1:
				return measureWithFio(b, d.server, path, w)
			}
			return d.measure(b, remotes[i-2], w)
		})
		rows.printWithoutCPU(os.Stdout, w.name+", "+what)
		rows.printGoals(os.Stdout, goal{iserdTCP, timesFio[w], local}, goal{iserdTCP, timesFio[w], beside}, goal{iserdISER, 0.9, iserdTCP})
	}
}
