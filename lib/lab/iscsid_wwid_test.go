package lab_test

import (
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// replaceLIODisk disables the TPG, which drops its sessions, and serves a file as LUN 0 with a unit serial number.
const replaceLIODisk = `
store=/sys/kernel/config/target/core/fileio_0/disk
tpg=/sys/kernel/config/target/iscsi/$1/tpgt_1
echo 0 >"$tpg/enable"
rm "$tpg/lun/lun_0/disk"
rmdir "$store"
mkdir "$store"
echo "fd_dev_name=$2,fd_dev_size=$(stat -c %s "$2"),fd_buffered_io=1" >"$store/control"
echo 1 >"$store/enable"
echo "$3" >"$store/wwn/vpd_unit_serial"
ln -s "$store" "$tpg/lun/lun_0/disk"`

const enableLIOTarget = `echo 1 >"/sys/kernel/config/target/iscsi/$1/tpgt_1/enable"`

func waitForSessionState(t *testing.T, l *lab.Lab, session *lab.Session, state string) {
	t.Helper()
	l.Guest.Until(t, `[[ $(<"$1/state") == "$2" ]]`, session.Sysfs(), state)
}

// startQueuedWrite returns once a write to a file is queued on the blocked device.
func startQueuedWrite(t *testing.T, l *lab.Lab, session *lab.Session, path string) *lab.Process {
	t.Helper()
	l.Guest.Until(t, `[[ $(cat "$1"/device/target*/*:*/state) != *running* ]]`, session.Sysfs())
	writer := l.Guest.Start(t, `exec dd if=/dev/urandom of="$1" bs=4K count=1 oflag=direct conv=notrunc,fsync`, path)
	writer.Until(t, `grep -q '^[0-9]* (dd) D' /proc/[0-9]*/stat`)
	return writer
}

func TestIscsidRemovesReplacedDisk(t *testing.T) {
	for _, transport := range []lab.Transport{lab.TCP, lab.ISER} {
		t.Run(string(transport), func(t *testing.T) {
			l := rxeLab(t)
			oldDisk, newFile := lioDisk(t, l, transport), newDisk(t, l.Guest, transport).file
			newContent := noise(3, 8*mib)
			l.Guest.WriteFile(t, newFile, newContent)
			l.Guest.Run(t, replaceLIODisk+"\n"+enableLIOTarget, oldDisk.Name, oldDisk.file, "aaaa")
			settings := slices.Concat(recoverySettings, mutualCHAP)
			requireCHAP(t, l, oldDisk.Target)
			if transport == lab.TCP { // The WWID query must use the session's digests too.
				l.Guest.Run(t, `
					modprobe crc32c_generic
					echo CRC32C | tee "/sys/kernel/config/target/iscsi/$1/tpgt_1/param/"{Header,Data}Digest`, oldDisk.Name)
				settings = append(settings, "node.conn[0].iscsi.HeaderDigest=CRC32C", "node.conn[0].iscsi.DataDigest=CRC32C")
			}
			initiator := l.Initiator(t, lab.Ours)
			session := initiator.Login(t, transport, oldDisk.Target, settings...)
			mountPoint := l.Guest.TempDir(t)
			l.Guest.Run(t, `mkfs.ext4 -q "$1"; mount "$1" "$2"; head -c 4K /dev/zero >"$2/file"; sync`, session.Disk(t, 0), mountPoint)
			t.Cleanup(func() { l.Guest.Run(t, `umount "$1"; dmesg --clear`, mountPoint) })

			l.Guest.Run(t, replaceLIODisk, oldDisk.Name, oldDisk.file, "aaaa")
			writer := startQueuedWrite(t, l, session, mountPoint+"/file")
			l.Guest.Run(t, enableLIOTarget, oldDisk.Name)
			if result := writer.Result(t); result.Status != 0 {
				t.Fatalf("the write to the unchanged disk failed: %v", result)
			}

			l.Guest.Run(t, replaceLIODisk, oldDisk.Name, newFile, "bbbb")
			writer = startQueuedWrite(t, l, session, mountPoint+"/file")
			l.Guest.Run(t, enableLIOTarget, oldDisk.Name)
			if result := writer.Result(t); result.Status == 0 {
				t.Error("the queued write to the replaced disk succeeded")
			}
			waitForSessionState(t, l, session, "LOGGED_IN")
			initiator.Guest.Run(t, "iscsiadm -m session --rescan")
			if result := l.Guest.Try(t, `echo text >"$1/other"; sync -f "$1"`, mountPoint); result.Status == 0 {
				t.Error("the old filesystem is writable after --rescan")
			}
			checkSame(t, "the new backing file", l.Guest.ReadFile(t, newFile), newContent)
			checkSame(t, "the new device", l.Guest.ReadFile(t, session.Disk(t, 0)), newContent)
			if log := initiator.Daemon.Output(); !strings.Contains(log, "the LUN is now a different disk") || !strings.Contains(log, "naa.6001405bbbb") {
				t.Errorf("iscsid did not log the replacement:\n%s", log)
			}
		})
	}
}

// After --rescan, sysfs shows the new WWID, so the next iscsid has only its file to compare with.
func TestIscsidKeepsWWIDAcrossRescanAndRestart(t *testing.T) {
	l := rxeLab(t)
	oldDisk, newFile := tgtDisk(t, l, lab.TCP), newDisk(t, l.Host, lab.TCP).file
	initiator := l.Initiator(t, lab.Ours)
	session := initiator.Login(t, lab.TCP, oldDisk.Target, "node.session.timeo.replacement_timeout=1", "node.session.iscsi.DefaultTime2Wait=0")
	session.Disk(t, 1)
	t.Cleanup(func() { l.Guest.Run(t, "dmesg --clear") })
	const listDevices = `cd "$1"/device/target*; printf '%s\n' *:* | cut -d: -f4`
	reconnect := func() {
		t.Helper()
		initiator.Kill(t)
		l.Host.Run(t, `
			session=$(tgtadm --lld iscsi -o show -m conn -t 1 | awk '/^Session:/ { print $2; exit }')
			tgtadm --lld iscsi -o unbind -m target -t 1 -I ALL
			tgtadm --lld iscsi -o unbind -m target -t 1 -Q "$1"
			tgtadm --lld iscsi -o delete -m conn -t 1 --sid "$session" --cid 0`, lab.GuestInitiator)
		initiator.Switch(t, lab.Ours)
		waitForSessionState(t, l, session, "FREE") // replacement_timeout has expired.
		l.Host.Run(t, `tgtadm --lld iscsi -o bind -m target -t 1 -I ALL; tgtadm --lld iscsi -o bind -m target -t 1 -Q "$1"`, lab.GuestInitiator)
		initiator.Daemon.WaitOutput(t, "recovered the connection")
	}

	// For an absent LUN, tgt returns the designators of LUN 0.
	l.Host.Run(t, `tgtadm --lld iscsi -o delete -m logicalunit -t 1 -l 1`)
	reconnect()
	if luns := l.Guest.Run(t, listDevices, session.Sysfs()); luns != "0\n1\n" {
		t.Fatalf("with LUN 1 absent, the devices are %q; expected LUNs 0 and 1", luns)
	}

	l.Host.Run(t, `
		tgtadm --lld iscsi -o new -m logicalunit -t 1 -l 1 -b "$1"
		tgtadm --lld iscsi -o update -m logicalunit -t 1 -l 1 --params scsi_id=abcdef`, newFile)
	initiator.Kill(t) // Its own rescan must not see the new disk.
	initiator.Guest.Run(t, `iscsiadm -m session --rescan; grep -q abcdef "$1"/device/target*/*:1/vpd_pg83`, session.Sysfs())
	reconnect()
	if luns := l.Guest.Run(t, listDevices, session.Sysfs()); luns != "0\n" {
		t.Errorf("with LUN 1 replaced, the devices are %q; expected only LUN 0", luns)
	}
}
