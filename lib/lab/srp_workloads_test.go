package lab_test

// What the guest does with an SRP disk, beyond workloads_test.go.

import (
	"fmt"
	"strings"
	"testing"

	"rdmastor/lab"
)

// smallWrites is how many writes of 512 bytes checkOnBothCPUs makes from each CPU.
const smallWrites = 128

// checkOnBothCPUs loads two channels at once: Linux picks one by the CPU.
func checkOnBothCPUs(t *testing.T, r *srpRig, disk, file string) {
	t.Helper()
	jobs := "--thread --iodepth=32"
	for cpu := range 2 {
		jobs += fmt.Sprintf(" --name=small --cpus_allowed=%d --offset=%dM --size=%d --bs=512", cpu, 16+16*cpu, smallWrites*512)
		jobs += fmt.Sprintf(" --name=mixed --cpus_allowed=%d --offset=%dM --size=2M --bsrange=512-32K", cpu, 17+16*cpu)
		jobs += fmt.Sprintf(" --name=large --cpus_allowed=%d --offset=%dM --size=4M --bsrange=512-1M", cpu, 20+16*cpu)
	}
	r.Guest.Run(t, fioVerify+"--direct=1 "+jobs, disk)
	// The host may not have those CPUs.
	unpinned := strings.NewReplacer(" --cpus_allowed=0", "", " --cpus_allowed=1", "").Replace(jobs)
	r.server.Run(t, fioVerify+"--verify_only "+unpinned, file)
}

// checkManyLUNs gives each LUN a range of its own, so that a write to the wrong one is missed in the right one.
func checkManyLUNs(t *testing.T, r *srpRig, disks []string, objects []storageObject) {
	t.Helper()
	const common = "--thread --iodepth=32 --size=256K --bsrange=512-32K"
	var onDisks, onFiles string
	for i, disk := range disks {
		job := fmt.Sprintf(" --name=lun --offset=%dM --filename=", i)
		onDisks += job + disk
		onFiles += job + objects[i].Dev
	}
	fio := strings.Replace(fioVerify, `--filename="$1"`, common, 1)
	r.Guest.Run(t, fio+"--direct=1"+onDisks)
	r.server.Run(t, fio+"--verify_only"+onFiles)
}

// checkLargestCommands moves 16 MiB each way in one command, on a disk that
// nothing has written. Only huge pages keep the block layer from splitting it.
func checkLargestCommands(t *testing.T, r *srpRig, disk string, object storageObject) {
	t.Helper()
	var want lab.StoreCount
	r.Eventually(t, func() error { // the partition scan has read a little
		want = r.store(t, object.Name).Stat
		sectors := strings.Fields(r.Guest.Run(t, `cat "/sys/block/${1#/dev/}/stat"`, disk))[2]
		if fmt.Sprint(want.ReadBytes/512) != sectors {
			return fmt.Errorf("the guest has read %s sectors, and srptd shows %+v", sectors, want)
		}
		return nil
	})
	const job = "--name=largest --offset=512 --size=16M --bs=16M"
	r.Guest.Run(t, `
		trap 'echo 0 >/proc/sys/vm/nr_hugepages' EXIT
		echo 32 >/proc/sys/vm/nr_hugepages
		echo 16384 >"/sys/block/${1#/dev/}/queue/max_sectors_kb"
		`+fioVerify+job+" --direct=1 --iomem=shmhuge --hugepage-size=2M", disk)
	r.server.Run(t, fioVerify+job+" --verify_only", object.Dev)

	want = lab.StoreCount{Reads: want.Reads + 1, ReadBytes: want.ReadBytes + 16*mib, Writes: 1, WriteBytes: 16 * mib}
	var got lab.StoreCount
	r.Eventually(t, func() error {
		if got = r.store(t, object.Name).Stat; got.ReadBytes < want.ReadBytes {
			return fmt.Errorf("srptd shows %+v, want %+v", got, want)
		}
		return nil
	})
	if got != want {
		t.Errorf("srptd shows %+v, want %+v: one command each way", got, want)
	}
}

// checkScatteredMemory uses a buffer whose pages were allocated in random order, so that few are adjacent.
func checkScatteredMemory(t *testing.T, r *srpRig, disk, file string) {
	t.Helper()
	const job = "--name=scattered --size=8M --bsrange=512-1M"
	r.Guest.Run(t, liftSizeLimit+`
		fio --name=scatter --filename="$2/buffer" --size=2M --bs=4K --rw=randwrite --fallocate=none
		`+fioVerify+job+` --direct=1 --iomem="mmapshared:$2/buffer"`, disk, r.Guest.TempDir(t))
	r.server.Run(t, fioVerify+job+" --verify_only", file)
}

const setTimeout = `timeout() { echo "$1" >"/sys/block/${disk#/dev/}/device/timeout"; }
disk=$1
`

// checkAborts lets writes time out, and ends the stall as soon as the first abort is on its way.
func checkAborts(t *testing.T, p srpPath, disk, file string, stall func(*testing.T, bool)) {
	t.Helper()
	const job = "--name=stalled --size=4M --bsrange=16K-64K --iodepth=32"
	before := p.awaitCredits(t)
	p.Guest.Run(t, setTimeout+"timeout 2", disk)
	load := func() *lab.Process {
		stall(t, true)
		defer stall(t, false)
		load := p.Guest.Start(t, fioVerify+job+" --direct=1", disk)
		load.Until(t, setTimeout+`dmesg | grep "Sending SRP abort"; timeout 120`, disk)
		return load
	}()
	load.Wait(t)
	p.server.Run(t, fioVerify+job+" --verify_only", file)
	p.await(t, "an abort that found its task, in the same session", func(s lab.SRPSession) bool {
		return s.ID == before.ID && s.Channels[0].Aborts+s.Channels[1].Aborts > 0
	})
	p.awaitCredits(t)
}

func checkSRPResets(t *testing.T, p srpPath, disk, file string) {
	t.Helper()
	resetUnderLoad := func(kind, offset string) lab.SRPSession {
		job := "--name=load --size=4M --bsrange=4K-32K --iodepth=32 --offset=" + offset
		// ib_srp retries what a LUN reset has aborted only once it has timed out.
		p.Guest.Run(t, setTimeout+`
			timeout 5
			reset=
			until [[ $reset ]]; do
				`+fioVerify+job+` --direct=1 &
				while [[ ! $reset ]] && kill -0 $! 2>/dev/null; do
					read -r reads writes <"/sys/block/${1#/dev/}/inflight"
					if ((reads + writes > 0)); then
						sg_reset "$2" --no-esc "$1"
						reset=done
					fi
					sleep 0.02
				done
				wait $!
			done
			timeout 120
			dd if="$1" iflag=direct of=/dev/null count=1`, disk, kind)
		p.server.Run(t, fioVerify+job+" --verify_only", file)
		return p.awaitCredits(t)
	}
	attentions := func() int { return strings.Count(p.KernelLog(t), "Power-on or device reset occurred") }

	before, attentionsBefore := p.awaitCredits(t), attentions()
	if after := resetUnderLoad("--device", "0"); after.ID != before.ID {
		t.Errorf("a LUN reset has replaced session %d by %d", before.ID, after.ID)
	}
	if attentions() == attentionsBefore {
		t.Error("the guest saw no unit attention for the LUN reset")
	}
	resetUnderLoad("--host", "8M")
	p.await(t, "a new session after the host reset", func(s lab.SRPSession) bool { return s.ID != before.ID })
	p.awaitCredits(t)
}
