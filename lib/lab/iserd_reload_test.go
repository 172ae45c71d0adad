package lab_test

import (
	"strings"
	"testing"
)

// The job starts again until the file $2 appears, and writes other data each time.
const busyUntil = `
for ((round = 1; ; round++)); do
	` + fioVerify + `--name=busy --size=1M --bs=16K --iodepth=4 --direct=1 --rate_iops=200 --loops=4 --randseed=$round >/dev/null
	echo "round $round"
	[[ ! -e $2 ]] || break
done`

func TestReloadUnderALiveSession(t *testing.T) {
	r := overIWARP.prepare(t)
	content := noise(14, 2*mib)
	busy, extra := r.emptyFile(t, "busy", mib), r.file(t, "extra", content[:mib])
	config := saveconfig(t, r.Lab, []string{targetName}, busy)
	iserd := r.Host.StartDaemon(t, "iserd", "--config", config)
	reload := func(objects ...storageObject) {
		t.Helper()
		r.Host.Run(t, `cp "$1" "$2"`, saveconfig(t, r.Lab, []string{targetName}, objects...), config)
		iserd.Reload(t)
	}
	session := r.login(t, iserd, r.OpenISCSI(t))
	busyDisk, stop := session.Disk(t, 0), r.Guest.TempDir(t)+"/stop"
	load := r.Guest.Start(t, busyUntil, busyDisk, stop)
	load.Until(t, `read -ra stat <"/sys/block/${1#/dev/}/stat"; ((stat[4] > 0))`, busyDisk)

	// Nobody asks for a scan: iscsid makes one when the asynchronous message comes.
	reload(busy, extra)
	disk := session.Disk(t, 1)
	checkSame(t, "the added disk", r.Guest.ReadFile(t, disk), content[:mib])

	extra = r.file(t, "extra", content)
	reload(busy, extra)
	// The kernel only reports the unit attention, and leaves the rescan to a udev rule.
	r.Guest.Run(t, `dd if="$1" iflag=direct of=/dev/null count=1; echo 1 >"/sys/block/${1#/dev/}/device/rescan"`, disk)
	if !strings.Contains(r.KernelLog(t), "Capacity data has changed") {
		t.Error("the guest was not told that the disk has grown")
	}
	checkSame(t, "the grown disk", r.Guest.ReadFile(t, disk), content)

	reload(busy)
	if result := r.Guest.Try(t, `sg_turs -v "$1"`, disk); !strings.Contains(result.Stderr, "Logical unit not supported") {
		t.Errorf("the removed disk answers with %v", result)
	}
	if luns := r.Guest.Run(t, `sg_luns -q "$1"`, busyDisk); len(strings.Fields(luns)) != 1 {
		t.Errorf("want one LUN, have\n%s", luns)
	}

	r.Guest.Run(t, `touch "$1"`, stop)
	load.Wait(t)
}
