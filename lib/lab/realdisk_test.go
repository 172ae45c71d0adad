package lab_test

import (
	"maps"
	"strconv"
	"strings"
	"testing"

	"rdmastor/lab"
)

// makeSCSIDisk makes a thin 512e disk with a write cache. Its arguments are further options of the module.
const makeSCSIDisk = `
modprobe scsi_debug dev_size_mb=64 physblk_exp=3 lbpu=1 opt_blks=2048 delay=0 "$@"
until block=$(ls /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*/block) && : <"/dev/$block"; do sleep 0.1; done 2>/dev/null
printf %s "$block"`

const serveBlockByLIO = `
mkdir -p /etc/target/pr
modprobe -a target_core_iblock iscsi_target_mod
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
dbus-run-session -- sh -c 'DBUS_SYSTEM_BUS_ADDRESS=$DBUS_SESSION_BUS_ADDRESS exec targetcli' <<EOF
/backstores/block create disk /dev/$1
/backstores/block/disk set attribute emulate_tpu=1
/iscsi create $2
/iscsi/$2/tpg1/luns create /backstores/block/disk
/iscsi/$2/tpg1/acls create $3
saveconfig $4
exit
EOF`

// observeDisk prints what a host sees of its disk $1, and what that does to the disk $2 behind it.
const observeDisk = `
seen=/sys/block/${1#/dev/} behind=/sys/block/$2
for name in size alignment_offset discard_alignment queue/{{logical,physical}_block_size,{minimum,optimal}_io_size,discard_granularity,rotational,write_cache,fua}; do
	echo "$name $(<"$seen/$name")"
done
sg_readcap --long "$1" | grep -o 'lbpme=.*'

flushes() { awk '{ print $16 }' "$behind/stat"; }
before=$(flushes)
dd if=/dev/zero of="$1" bs=4k count=100 oflag=direct status=none
echo "flushes for 100 writes $(($(flushes) - before))"
before=$(flushes)
sg_write_same --16 --lba=0 --num=32768 "$1"
echo "flushes for WRITE SAME $(($(flushes) - before))"
before=$(flushes)
sg_sync "$1"
echo "flushes for SYNCHRONIZE CACHE $(($(flushes) - before))"

mkfs.ext4 -q -F "$1" >&2
tr , '\n' </sys/bus/pseudo/drivers/scsi_debug/map | awk -F- '{ n += NF == 2 ? $2 - $1 + 1 : 1 } END { print "allocated after mkfs", n }'

sense() { sg_raw "$@" 2>&1 | grep -E -o 'Status: Good|Sense key: .*|Additional sense: .*' | paste -s || true; }
io() {
	echo "$2 read $(sense -r 512 "$1" 28 00 00 00 10 00 00 00 01 00)"
	echo "$2 write $(sense -s 512 -i /dev/zero "$1" 2a 00 00 00 10 00 00 00 01 00)"
	echo "$2 flush $(sense "$1" 35 00 00 00 00 00 00 00 00 00)"
}
echo offline >"$behind/device/state"
io "$1" "in an outage"
echo running >"$behind/device/state"
io "$1" "after it"
for cdb in "01 00 00 00 00 00" "0b 00 00 00 00 00" "2b 00 00 00 00 00 00 00 00 00" {56,57}" 00 00 00 00 00 00 00 00 00"; do
	echo "$cdb $(sense "$1" $cdb)"
done
sg_vpd --page=ei "$1" | grep -E -o '\b(HEADSUP|ORDSUP|SIMPSUP|V_SUP)=.'
sg_persist --in --report-capabilities "$1" | grep ATP_C`

func TestADeviceLooksAsItDoesThroughLIO(t *testing.T) {
	l := rxeLab(t)
	// It can discard, but allocates what it zeroes.
	device, saved := l.Guest.Run(t, makeSCSIDisk, "lbprz=0", "unmap_granularity=128"), l.Guest.TempDir(t)+"/saveconfig.json"
	t.Cleanup(func() { l.Guest.Until(t, "modprobe -r scsi_debug") })
	observe := func(t *testing.T) string {
		session := l.OpenISCSI(t).Login(t, lab.TCP, lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName})
		return l.Guest.Run(t, observeDisk, session.Disk(t, 0), device)
	}
	var want, got string
	t.Run("LIO", func(t *testing.T) {
		t.Cleanup(func() {
			l.Guest.Run(t, "targetctl clear; rm -rf /etc/rtslib-fb-target/{saveconfig.json,backup} ~/.targetcli")
		})
		l.Guest.Run(t, serveBlockByLIO, device, targetName, lab.GuestInitiator, saved)
		want = observe(t)
	})
	t.Run("iserd", func(t *testing.T) {
		l.Guest.StartDaemon(t, "iserd", "--config", saved, "--data-dir", l.Guest.TempDir(t))
		got = observe(t)
	})
	if t.Logf("through iserd:\n%s", got); got != want {
		t.Errorf("through LIO:\n%s", want)
	}
	// Two targets that were both wrong would agree too.
	const granules = 1024
	_, rest, _ := strings.Cut(got, "allocated after mkfs ")
	if allocated, err := strconv.Atoi(strings.Fields(rest + " .")[0]); err != nil || allocated > granules/4 {
		t.Errorf("mkfs has allocated %d of %d granules", allocated, granules)
	}
	for _, line := range []string{"queue/physical_block_size 4096", "flushes for 100 writes 0", "Logical unit communication failure"} {
		if !strings.Contains(got, line) {
			t.Errorf("want %q", line)
		}
	}
}

func TestConformanceOnA512eDisk(t *testing.T) {
	if !lab.Full() {
		t.Skip("it takes minutes; make test-full runs it")
	}
	lab.Install(t, "libiscsi-bin")
	l := rxeLab(t)
	device := l.Guest.Run(t, makeSCSIDisk, "lbprz=1", "lbpws=1", "lbpws10=1", "unmap_granularity=8")
	t.Cleanup(func() { l.Guest.Until(t, "modprobe -r scsi_debug") })
	target := lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName}
	l.Guest.StartDaemon(t, "iserd", "--listen", target.Portal, "--allow", "any", "--name", targetName, "--data-dir", l.Guest.TempDir(t), "/dev/"+device)

	cases, suites := conformanceCases(t, l, "SCSI", "iSCSI")
	var output strings.Builder
	for _, suite := range suites {
		output.WriteString(l.Host.Run(t, runSuites, suite, target.URL(lab.TCP), target.URL(lab.TCP)))
	}
	excuses := maps.Clone(wrongCases)
	excuses["SCSI.GetLBAStatus.UnmapSingle"] = excuse{
		"test_get_lba_status_unmap_single.c:135", "it asks about the next logical block, and expects an answer about the next physical one",
	}
	checkConformance(t, cases, output.String(), 197, excuses)
}
