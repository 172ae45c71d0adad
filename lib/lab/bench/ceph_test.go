package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"testing"
	"text/tabwriter"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/lab"
	"rdmastor/pdu/scsi"
)

// createFilledImages uses small objects, since the OSD's store in RAM slows down as random writes fragment one.
func createFilledImages(b *testing.B, ceph *lab.Ceph, names ...string) {
	ceph.Admin.Run(b, `printf '[client]\nrbd cache = false\n' >>"$CEPH_CONF"
		for name; do
			rbd create --image-feature layering --size 64M --object-size 64K "rbd/$name"
			rbd bench --io-type write --io-size 64K --io-total 64M "rbd/$name"
		done`, names...)
}

// startGateway runs iserd on loopback as the gateway with this number, and returns the URL of image.
func startGateway(b *testing.B, ceph *lab.Ceph, number int, image string) (*lab.Daemon, string) {
	target := lab.Target{Portal: fmt.Sprint("127.0.0.1:", 3260+number), Name: "iqn.2026-01.test.lab:iserd"}
	iserd := ceph.Admin.StartDaemon(b, "iserd", "--gateway", strconv.Itoa(number), "--listen", target.Portal, "--name", target.Name, "rbd:rbd/"+image)
	iserd.AwaitReady(b)
	return iserd, target.URL(lab.TCP)
}

// BenchmarkCeph compares ways to one cluster. Its OSD is in RAM, and shares the CPUs with all else, so none is pinned.
func BenchmarkCeph(b *testing.B) {
	const direct, tgt, alone, paired = "fio's rbd engine", "tgt-rbd, TCP", "iserd, TCP, one gateway", "iserd, TCP, one of two gateways"
	workloads := chosen(b, smallReads, smallWrites)
	lab.Install(b, "fio", "tgt-rbd")
	d := newBed(b)
	ceph := d.StartCeph(b)
	d.client = ceph.Admin
	createFilledImages(b, ceph, "direct", "tgt", "alone", "paired")
	theirs := lab.Target{Portal: "127.0.0.1:3260", Name: "iqn.2026-01.test.lab:tgt", LUN: 1}
	tgtd := ceph.Admin.Start(b, `exec tgtd --foreground --iscsi "portal=$1"`, theirs.Portal)
	tgtd.Until(b, "tgtadm -m system -o show")
	ceph.Admin.Run(b, `
		tgtadm --lld iscsi -o new -m target -t 1 -T "$1"
		tgtadm --lld iscsi -o new -m logicalunit -t 1 -l 1 --bstype rbd -b rbd/tgt
		tgtadm --lld iscsi -o bind -m target -t 1 -I ALL`, theirs.Name)
	first, firstURL := startGateway(b, ceph, 1, "alone")
	second, secondURL := startGateway(b, ceph, 2, "paired")
	startGateway(b, ceph, 3, "paired")
	remotes := []contender{
		d.viaIscsiadm(b, tgt, tgtd, theirs.URL(lab.TCP)), d.viaIscsiadm(b, alone, first.Process, firstURL), d.viaIscsiadm(b, paired, second.Process, secondURL),
	}
	fmt.Printf("\nCeph with one OSD in RAM, images of 64 MiB; medians of %d runs of %v.\n", *rounds, *each)
	for _, w := range workloads {
		rows := alternate([]string{direct, tgt, alone, paired}, func(i int) sample {
			if i == 0 {
				return measureWithFio(b, ceph.Admin, "direct", w, "--ioengine=rbd", "--pool=rbd", "--rbdname=direct")
			}
			return d.measure(b, remotes[i-1], w)
		})
		rows.printWithoutCPU(os.Stdout, w.name)
		rows.printGoals(os.Stdout, goal{alone, 0.85, direct}, goal{alone, 1, tgt}, goal{paired, 0.9, alone})
	}
	fmt.Println()
}

// BenchmarkCephTwoHosts has two initiators write one image at once, through its only gateway and through a gateway each.
func BenchmarkCephTwoHosts(b *testing.B) {
	const oneGateway, twoGateways = "two hosts, one gateway", "two hosts, two gateways"
	w := chosen(b, smallWrites)[0]
	d := newBed(b)
	ceph := d.StartCeph(b)
	createFilledImages(b, ceph, "alone", "paired")
	_, onlyURL := startGateway(b, ceph, 1, "alone")
	_, firstURL := startGateway(b, ceph, 2, "paired")
	_, secondURL := startGateway(b, ceph, 3, "paired")
	iscsiadm, urls := d.Build(b, "rdmastor/iscsiadm"), [][]string{{onlyURL, onlyURL}, {firstURL, secondURL}}

	fmt.Printf("\nCeph with one OSD in RAM, images of 64 MiB; both hosts' total, medians of %d runs of %v.\n", *rounds, *each)
	rows := alternate([]string{oneGateway, twoGateways}, func(i int) (total sample) {
		var hosts []*lab.Process
		for index, url := range urls[i] {
			hosts = append(hosts, ceph.Admin.Start(b, `exec "$@"`, iscsiadm, "-m", "io", "-o", "bench", "--json", "--destroy-data", url,
				"--initiator-name", fmt.Sprint("iqn.2026-01.test.lab:host", index),
				"--rw", w.rw, "--bs", w.blockSize, "--depth", w.depth, "--time", each.String()))
		}
		for _, host := range hosts {
			var report benchReport
			if output := host.Wait(b); json.Unmarshal([]byte(output), &report) != nil || report.IOs == 0 {
				b.Fatalf("%s: the client printed\n%s", w.name, output)
			}
			total.iops += report.IOs / report.Seconds
			total.mibPerSecond += report.MiBPerS
			total.p99Micros = max(total.p99Micros, report.Latency.P99)
		}
		return total
	})
	rows.printWithoutCPU(os.Stdout, w.name)
	rows.printGoals(os.Stdout, goal{twoGateways, 0.9, oneGateway})
	fmt.Println()
}

// BenchmarkCephAlternatingHost measures a host that ignores ALUA at its worst: each write moves the ownership.
func BenchmarkCephAlternatingHost(b *testing.B) {
	d := newBed(b)
	ceph := d.StartCeph(b)
	createFilledImages(b, ceph, "paired")
	var sessions [2]*initiator.Session
	for i := range sessions {
		_, text := startGateway(b, ceph, i+1, "paired")
		url, err := initiator.ParseURL(text)
		if err == nil {
			err = d.OnHostNetwork(func() (err error) {
				sessions[i], err = initiator.Dial(url, initiator.Options{InitiatorName: lab.GuestInitiator, Timeout: time.Minute})
				return err
			})
		}
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(sessions[i].Close)
	}
	fmt.Printf("\nCeph with one OSD in RAM; medians of %d runs of %v.\n", *rounds, *each)
	rows := alternate([]string{"one gateway", "the other gateway for each write"}, func(i int) sample {
		const blockCount = 8
		write := initiator.Command{CDB: [16]byte{0: byte(scsi.Write16), 13: blockCount}, Write: true, Data: make([]byte, blockCount*512)}
		startTime, writeCount := time.Now(), 0
		for ; time.Since(startTime) < *each; writeCount++ {
			if err := sessions[writeCount%(i+1)].Do(&write); err != nil {
				b.Fatal(err)
			}
		}
		iops := float64(writeCount) / time.Since(startTime).Seconds()
		return sample{iops: iops, mibPerSecond: iops * float64(len(write.Data)) / (1 << 20)}
	})
	rows.printWithoutCPU(os.Stdout, "4 KiB writes at depth 1")
	fmt.Println()
}

// BenchmarkIdleGateways measures what gateways that share 1,000 images cost while no host uses them.
func BenchmarkIdleGateways(b *testing.B) {
	const images, interval = 1000, 10 * time.Second
	lab.Install(b, "python3-rbd")
	l := lab.New(b, lab.HostOnly)
	ceph := l.StartCeph(b)
	ceph.Admin.Run(b, `/usr/bin/python3 -c '
import rados, rbd, sys
with rados.Rados(conffile="") as cluster, cluster.open_ioctx("rbd") as pool:
    for n in range(int(sys.argv[1])): rbd.RBD().create(pool, str(n), 1 << 30, old_format=False, features=1)' "$1"`, strconv.Itoa(images))
	args := []string{"--listen", "127.0.0.1:0"}
	for n := range images {
		args = append(args, fmt.Sprint("rbd:rbd/", n))
	}

	fmt.Printf("\nFor one of several idle gateways that share %d images:\n", images)
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(columns, "gateways\tseconds to open all\tMiB resident\tKiB/s to and from Ceph\t% of a CPU\t\n")
	for number := 1; number <= 8; number++ {
		machine, began := ceph.Gateway(b, number), time.Now()
		iserd := machine.StartDaemon(b, "iserd", append(args, "--gateway", strconv.Itoa(number))...)
		iserd.AwaitReady(b)
		if opened := time.Since(began); number == 2 || number == 4 || number == 8 {
			traffic := func() (bytes float64) {
				if _, err := fmt.Sscan(machine.Run(b, `awk '/eth0/ { print $2 + $10 }' /proc/net/dev`), &bytes); err != nil {
					b.Fatal(err)
				}
				return bytes
			}
			bytes, cpu := traffic(), iserd.CPUTime(b)
			time.Sleep(interval)
			fmt.Fprintf(columns, "%d\t%.1f\t%d\t%.0f\t%.1f\t\n", number, opened.Seconds(), iserd.PeakMemory(b)>>20,
				(traffic()-bytes)/1024/interval.Seconds(), 100*(iserd.CPUTime(b)-cpu).Seconds()/interval.Seconds())
		}
	}
	columns.Flush()
	b.ReportMetric(0, "ns/op")
}
