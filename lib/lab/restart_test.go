package lab_test

// Restarts under mounted filesystems, with a host fenced off.

import (
	"fmt"
	"strings"
	"testing"

	"rdmastor/lab"
)

// holdAndMount fences the disks $2 and $3 without APTPL, and mounts them under $1.
const holdAndMount = `
dir=$1; shift
for disk; do
	sg_turs "$disk" || sg_turs "$disk"
	sg_persist --no-inquiry --out --register --param-sark=a "$disk"
	sg_persist --no-inquiry --out --reserve --param-rk=a --prout-type=1 "$disk"
	mkfs.ext4 -q -F "$disk"
	mkdir "$dir/${disk##*/}"
	mount -o errors=remount-ro "$disk" "$dir/${disk##*/}"
done`

// verifyUntilTold writes and verifies a file on each filesystem, and prints the longest wait in ms.
// After the last round it mounts them anew, and verifies the file that was written first.
const verifyUntilTold = `
dir=$1; shift
job() { fio --verify=crc32c --verify_fatal=1 --verify_state_save=0 --ioengine=libaio --rw=randwrite --direct=1 --size=2M --bs=16K --iodepth=8 "$@"; }
jobs() { for disk in "${disks[@]}"; do echo "--name=$1 --directory=$dir/${disk##*/}"; done; }
disks=("$@")
job $(jobs first) >/dev/null
echo started
for round in {1..1000}; do
	job --loops=8 --rate_iops=100 --randseed=$round --output-format=json $(jobs busy) >>"$dir/figures"
	[[ ! -e $dir/stop ]] || break
done
for disk; do umount "$disk"; e2fsck -fn "$disk" >&2; mount "$disk" "$dir/${disk##*/}"; done
job --verify_only $(jobs first) >/dev/null
awk '/"clat_ns"/ { inside = 1 } inside && /"max"/ { if ($3 + 0 > most) most = $3 + 0; inside = 0 } END { printf "%d\n", most / 1e6 }' "$dir/figures"`

// writeFenced tries until told to stop to write a mark in the first sector, which ext4 leaves alone.
// Only the disk can tell of success: sg3_utils also exits with 0 when the connection breaks.
const writeFenced = `
dir=$1; shift
printf %-512s fenced >"$dir/mark"
for round in {1..10000}; do
	for disk; do
		sg_write_verify --lba=0 --num=1 --ilen=512 --in="$dir/mark" "$disk" 2>/dev/null || (($? != 24)) || echo conflict
	done
	[[ ! -e $dir/stop ]] || break
	sleep 0.2
done`

// checkRestarts takes the guest's devices for a RAM disk and a file, from each of two initiators.
func checkRestarts(t *testing.T, l *lab.Lab, daemon *lab.Daemon, holder, fenced []string) {
	lab.Install(t, "fio", "sg3-utils")
	restarts, dir := 3, l.Guest.TempDir(t)
	if lab.Full() {
		restarts = 20
	}
	defer l.Guest.Try(t, `touch "$1/stop"; shift; umount "$@"`, append([]string{dir}, holder...)...)
	l.Guest.Run(t, holdAndMount, append([]string{dir}, holder...)...)
	load := l.Guest.Start(t, verifyUntilTold, append([]string{dir}, holder...)...)
	victim := l.Guest.Start(t, writeFenced, append([]string{dir}, fenced...)...)
	load.WaitOutput(t, "started")
	for range restarts {
		daemon.Restart(t)
		// Both hosts are back, and have been for the second that iscsid wants between logins.
		before := strings.Count(victim.Output(), "conflict")
		l.Eventually(t, func() error {
			if sessions := daemon.SRPStatus(t).Sessions; len(sessions) < 2 || victim.Running() && strings.Count(victim.Output(), "conflict") < before+4 {
				return fmt.Errorf("the hosts are not back: %+v", sessions)
			}
			return nil
		})
		l.Host.Run(t, "sleep 1")
	}
	l.Guest.Run(t, `touch "$1/stop"`, dir)
	victim.Wait(t)
	t.Logf("the longest stall in %d restarts took %s ms", restarts, strings.Fields(load.Wait(t))[1])
	for _, disk := range holder {
		if strings.Contains(l.Guest.Run(t, `dd if="$1" iflag=direct count=1 status=none`, disk), "fenced") {
			t.Errorf("the fenced host has written to %s", disk)
		}
	}
}

func TestRestartsCostISCSIHostsNothing(t *testing.T) {
	for i, route := range append(threeRoutes[:3:3], overIWARP) {
		iscsid := []lab.Implementation{lab.Ours, lab.Ours, lab.Ours, lab.Stock}[i]
		t.Run(route.name+" with "+string(iscsid), func(t *testing.T) {
			if route.name != overRDMACore.name {
				needFull(t, "the case on rxe runs the same code in iserd")
			}
			r := route.prepare(t)
			const otherInitiator = lab.GuestInitiator + "-2"
			r.flags = []string{"--data-dir", r.dir, "--allow", otherInitiator}
			iserd := r.serveDisks(t, "ram:32M", r.emptyFile(t, "disk", 32*mib).Dev)
			initiator := r.Initiator(t, iscsid)
			const patient = "node.session.timeo.replacement_timeout=120" // the default, which the lab shortens
			holder := initiator.Login(t, r.transport, r.target, patient)
			fenced := initiator.As(t, otherInitiator).Login(t, r.transport, r.target, patient)
			checkRestarts(t, r.Lab, iserd, []string{holder.Disk(t, 0), holder.Disk(t, 1)}, []string{fenced.Disk(t, 0), fenced.Disk(t, 1)})
		})
	}
}

// The guest has another initiator name at each of srptd's two ports.
func TestRestartsCostSRPHostsNothing(t *testing.T) {
	r := prepareSRP(t, overIWARP)
	r.srptd = r.Host.StartDaemon(t, "srptd", "--data-dir", r.dir, "--allow", lab.GuestIP,
		"--listen", r.ports[0].String(), "--listen", r.ports[1].String(), "ram:32M", r.emptyFile(t, "disk", 32*mib).Dev)
	login := lab.SRPLogin{Options: "ch_count=1"}
	holder, fenced := r.login(t, r.ports[0], login), r.login(t, r.ports[1], login)
	r.Guest.Run(t, `for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/reconnect_delay"; done`)
	checkRestarts(t, r.Lab, r.srptd, holder.host.Disks(t, 2), fenced.host.Disks(t, 2))
}
