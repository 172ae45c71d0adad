package lab_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"rdmastor/lab"
)

// Without queueing, the host's writes to a failed map end, and the filesystem can be unmounted.
const failingMultipathConf = `defaults {
	find_multipaths no
	polling_interval 1
	max_polling_interval 1
}
overrides {
	no_path_retry fail
}
`

// These scripts begin with findPaths, which sets paths to the block devices of LUN 0 in every session.
const (
	findPaths = `
paths=()
for block in /sys/class/scsi_device/*:0:0:0/device/block/*; do paths+=("/dev/${block##*/}"); done
`
	// mountDisk takes the number of paths. With two it waits for their multipath device.
	mountDisk = findPaths + `
((${#paths[@]} == $1))
disk=${paths[0]}
if (($1 > 1)); then
	holders=(/sys/block/{"${paths[0]#/dev/}","${paths[1]#/dev/}"}/holders/*)
	[[ ${holders[0]##*/} == "${holders[1]##*/}" ]]
	disk=/dev/${holders[0]##*/}
fi
mkfs.ext4 -qF "$disk"
mkdir -p /run/stale
mount "$disk" /run/stale
echo old >/run/stale/file
sync -f /run/stale`
	// writeAsStaleHost writes through the filesystem and to each path, before and after the rescan in $1.
	writeAsStaleHost = findPaths + `
write_everywhere() {
	{ echo new >/run/stale/file; sync -f /run/stale; } || true
	for path in "${paths[@]}"; do
		if sg_dd if=/dev/urandom of="$path" oflag=sgio bs=512 count=8; then echo "$path accepted a write"; exit 1; fi
	done
}
write_everywhere
sg_inq "${paths[0]}"
eval "$1"
write_everywhere
umount /run/stale`
	deleteAndScan = `
if [[ -e /etc/multipath.conf ]]; then udevadm settle; multipath -F; fi
for device in /sys/class/scsi_device/*:0:0:0; do
	name=${device##*/}
	echo 1 >"$device/device/delete"
	echo '0 0 0' >"/sys/class/scsi_host/host${name%%:*}/scan"
done`
)

// A reuseRig is a target whose LUN 0 the guest has attached.
type reuseRig struct {
	*rig
	target    *lab.Daemon
	pathCount int
	// rescan is a script, and runCLI has iserd cli run lines.
	rescan string
	runCLI func(t *testing.T, lines string)
	// createTarget has the lines that create the target, and tpgPath is its TPG.
	createTarget, deleteTarget, tpgPath string
}

// testEachReuse expects LUN 0 to be the RAM disk named ram.
func (r *reuseRig) testEachReuse(t *testing.T) {
	createLUN := func(name string) string {
		return fmt.Sprintf("/backstores/fileio create %s %s/%[1]s 16M\n%[3]s/luns create /backstores/fileio/%[1]s 0\n", name, r.dir, r.tpgPath)
	}
	for _, c := range []struct {
		name   string
		change func(*testing.T)
	}{
		{"RAM disk emptied", func(t *testing.T) { r.target.StopAndStart(t) }},
		{"LUN reused", func(t *testing.T) { r.runCLI(t, "/backstores/ramdisk delete ram\n"+createLUN("first")) }},
		{"target created again", func(t *testing.T) { r.runCLI(t, r.deleteTarget+r.createTarget+createLUN("second")) }},
	} {
		if !t.Run(c.name, func(t *testing.T) {
			r.Guest.Until(t, mountDisk, fmt.Sprint(r.pathCount))
			t.Cleanup(func() { r.Guest.Run(t, "! mountpoint -q /run/stale || umount /run/stale") })
			c.change(t)
			r.target.Until(t, `[[ $(ls "$1/sessions" | wc -l) == "$2" ]]`, r.target.StateDir, fmt.Sprint(r.pathCount))
			r.Guest.Until(t, findPaths+`for path in "${paths[@]}"; do sg_inq "$path"; done`)
			r.Guest.Run(t, writeAsStaleHost, r.rescan)
			r.Eventually(t, func() error {
				if status := r.target.Command(t, "status").Stdout; strings.Count(status, "\nblocked\t") != r.pathCount {
					return fmt.Errorf("status does not show %d blocked paths:\n%s", r.pathCount, status)
				}
				return nil
			})

			r.Guest.Run(t, deleteAndScan)
			r.Guest.Until(t, findPaths+`
				((${#paths[@]} == $1))
				for path in "${paths[@]}"; do : <"$path"; done
				cmp -n 16M "${paths[0]}" /dev/zero`, fmt.Sprint(r.pathCount))
		}) {
			return
		}
	}
	r.Guest.Until(t, mountDisk, fmt.Sprint(r.pathCount))
	r.Guest.Run(t, "umount /run/stale")
}

func (r *reuseRig) startTarget(t *testing.T, tool, stateFlag string, flags ...string) {
	r.target = r.Host.StartDaemon(t, tool, append(flags, "--start-empty", "--config", r.dir+"/config.json", "--data-dir", r.dir+"/data")...)
	iserd := r.Build(t, "rdmastor/iserd")
	r.runCLI = func(t *testing.T, lines string) {
		t.Helper()
		output := r.Host.Run(t, `TARGETCLI_HOME=$1 "$2" cli --json "$3" "$4" <<<"$5"`, r.dir, iserd, stateFlag, r.target.StateDir, lines)
		if strings.Contains(output, `"ok":false`) {
			t.Fatalf("iserd cli has failed:\n%s", output)
		}
	}
	r.runCLI(t, r.createTarget+"/backstores/ramdisk create ram 16M\n"+r.tpgPath+"/luns create /backstores/ramdisk/ram\n")
}

// Stock iscsid does not compare WWIDs, so only the target protects the new disk.
func TestStaleLinuxHostOverISCSI(t *testing.T) {
	for pathCount, name := range map[int]string{1: "one path", 2: "multipath"} {
		t.Run(name, func(t *testing.T) {
			r := &reuseRig{
				rig: overIWARP.prepare(t), pathCount: pathCount, rescan: "iscsiadm -m session --rescan",
				tpgPath: "/iscsi/" + targetName + "/tpg1", deleteTarget: "/iscsi delete " + targetName + "\n",
			}
			r.createTarget = fmt.Sprintf("/iscsi create %s\n%s/acls create %s\n", targetName, r.tpgPath, lab.GuestInitiator)
			if pathCount > 1 {
				prepareMultipath(t, r.Lab)
			}
			r.startTarget(t, "iserd", "--state-dir", "--listen", r.rig.target.Portal)
			initiator := r.OpenISCSI(t)
			for _, transport := range []lab.Transport{lab.TCP, lab.ISER}[:pathCount] {
				initiator.Login(t, transport, r.rig.target, "node.session.timeo.replacement_timeout=120").Disk(t, 0)
			}
			if pathCount > 1 {
				startMultipathd(t, r.Lab, "cat >/etc/multipath.conf <<EOF\n"+failingMultipathConf+"EOF\n")
			}
			r.testEachReuse(t)
		})
	}
}

func TestStaleLinuxHostOverSRP(t *testing.T) {
	srp := prepareSRP(t, overIWARP)
	name := "ib." + srp.gid
	r := &reuseRig{
		rig: srp.rig, pathCount: 1, rescan: `for device in /sys/class/scsi_device/*; do echo 1 >"$device/device/rescan"; done`,
		tpgPath: "/srpt/" + name, deleteTarget: "/srpt delete " + name + "\n",
	}
	r.createTarget = fmt.Sprintf("/srpt create %s\n%s/acls create %s\n", name, r.tpgPath, srp.initiatorAt(srp.ports[0]))
	r.startTarget(t, "srptd", "--srptd-state-dir", "--listen", srp.ports[0].String())
	line, _, _ := strings.Cut(r.target.LoginInfo(t, srp.ports[0].String()), ",initiator_ext=")
	r.LoginSRP(t, lab.SRPLogin{Line: line, Options: "ch_count=1,initiator_ext=" + srp.getExtension(srp.ports[0])}).Disks(t, 1)
	r.Guest.Run(t, `for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/reconnect_delay"; done`)
	r.testEachReuse(t)
}

// Each program is killed, so that the target keeps its record of the earlier RAM disk.
func TestFreshAttachIsNotBlocked(t *testing.T) {
	lab.Install(t, "libiscsi-bin", "qemu-utils", "qemu-block-extra")
	l := hostLab(t)
	iserd := l.Host.StartDaemon(t, "iserd", "ram:16M", "--name", targetName, "--data-dir", l.Host.TempDir(t))
	const url = "iscsi://127.0.0.1/" + targetName + "/0"
	for _, script := range []string{
		`exec qemu-io -f raw -c 'write 0 4k' -c 'sleep 60000' "$1"`,
		`exec iscsi-perf -t 60 -m 1 "$1"`,
	} {
		for range 2 {
			program := l.Host.Start(t, script, url)
			program.Until(t, `grep -Eq '^(reads|writes) [1-9]' "$1/stores/disk0/stat"`, iserd.StateDir)
			if errors := iserd.Status(t).Errors; len(errors) > 0 {
				t.Errorf("%s: iserd reports %+v", script, errors)
			}
			program.Signal(syscall.SIGKILL)
			program.Result(t)
			iserd.StopAndStart(t)
		}
	}
}

func TestQemuIsBlockedAfterReconnect(t *testing.T) {
	lab.Install(t, "qemu-utils", "qemu-block-extra")
	l := hostLab(t)
	directory := l.Host.TempDir(t)
	iserd := l.Host.StartDaemon(t, "iserd", "ram:16M", "--name", targetName, "--data-dir", directory)
	qemu := l.Host.Start(t, `
		{ echo 'write 0 4k'; until [[ -e $2/restarted ]]; do sleep 0.05; done; echo 'write 0 4k'; } | qemu-io -f raw "$1" || true`,
		"iscsi://127.0.0.1/"+targetName+"/0", directory)
	qemu.Until(t, `grep -qx 'writes 1' "$1/stores/disk0/stat"`, iserd.StateDir)
	iserd.StopAndStart(t)
	l.Host.Run(t, `touch "$1/restarted"`, directory)
	if output := qemu.Wait(t); strings.Count(output, "wrote 4096") != 1 || !strings.Contains(output, "write failed") {
		t.Errorf("expected one write to succeed and one to fail:\n%s", output)
	}
	iserd.WaitOutput(t, "a host still has another disk")
}
