package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// siw fails an invalidation that is sent inline, as a response otherwise would be.
func TestInvalidationsThroughSIW(t *testing.T) {
	route := overRDMACore
	route.lab, route.flags = siwLab, []string{"--rdma", "verbs"}
	checkRoute(t, route)
}

// Linux drops a connection on which a response invalidates what is not its command's.
func TestInvalidationsUnderAbortsAndResets(t *testing.T) {
	l := rxeLab(t)
	dir := l.Guest.TempDir(t)
	l.Guest.Run(t, `
		cd "$1"
		modprobe -a loop ext4 crc32c_generic
		truncate -s 64M image
		mkfs.ext4 -q image
		mkdir mnt
		mount -o loop image mnt
		truncate -s 16M mnt/disk`, dir)
	t.Cleanup(func() { l.Guest.Run(t, `umount "$1/mnt"`, dir) })
	adapter, file := l.StrictAdapter(t, lab.Profiles[0]), dir+"/mnt/disk"
	target := lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName}
	iserd := adapter.Guest.StartDaemon(t, "iserd", "--listen", target.Portal, "--name", targetName, "--allow", "any",
		"--page-cache", "--debug-level", "1", file)
	session := l.OpenISCSI(t).Login(t, lab.ISER, target)
	disk := session.Disk(t, 0)

	aborts := adapter.Count(t, func() {
		const job = "--name=stalled --size=2M --bsrange=16K-64K --iodepth=8"
		l.Guest.Run(t, setTimeout+`timeout 2; fsfreeze --freeze "$2/mnt"`, disk, dir)
		load := func() *lab.Process {
			defer l.Guest.Run(t, setTimeout+`timeout 120; fsfreeze --unfreeze "$2/mnt"`, disk, dir)
			// The kernel then logs when it sends an abort.
			l.Guest.Run(t, `echo 1 >/sys/module/libiscsi/parameters/debug_libiscsi_eh`)
			defer l.Guest.Run(t, `echo 0 >/sys/module/libiscsi/parameters/debug_libiscsi_eh`)
			load := l.Guest.Start(t, fioVerify+job+" --direct=1", disk)
			load.Until(t, `dmesg | grep "tmf set timeout"`)
			return load
		}()
		load.Wait(t)
		l.Guest.Run(t, fioVerify+job+" --verify_only", file)
	})
	if !strings.Contains(strings.ToLower(iserd.Output()), "abort task") {
		t.Errorf("iserd saw no abort:\n%s", iserd.Output())
	}
	resets := adapter.Count(t, func() { checkResetUnderLoad(t, l, disk, l.Guest, file) })
	if aborts.Invalidations == 0 || resets.Invalidations == 0 {
		t.Errorf("under aborts iserd did %+v, and under resets %+v", aborts, resets)
	}
	session.CheckHealthy(t)
	if drops := iserd.Status(t).Errors; len(drops) != 0 {
		t.Errorf("iserd reports %+v", drops)
	}
}
