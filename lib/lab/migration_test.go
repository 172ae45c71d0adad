package lab_test

import (
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// What an administrator typed into targetcli once. The initiator's LUN 3 is the TPG's LUN 0.
// targetcli does not start without a system bus, though an empty one will do.
const targetcliSession = `
dbus-run-session -- sh -c 'DBUS_SYSTEM_BUS_ADDRESS=$DBUS_SESSION_BUS_ADDRESS exec targetcli' <<EOF
set global auto_add_mapped_luns=false auto_save_on_exit=false
/backstores/fileio create moved $1
/iscsi create $2
cd /iscsi/$2/tpg1
set attribute authentication=1
portals/0.0.0.0:3260 enable_iser true
luns/ create /backstores/fileio/moved
acls/ create $3
acls/$3 create 3 0
acls/$3 set auth userid=alice password=secret-of-alice
/ saveconfig
exit
EOF
[[ -s /etc/rtslib-fb-target/saveconfig.json ]]`

// identify prints what udev and multipath know a disk by, asking the target anew.
// LIO also names a logical unit group, which identifies nothing; iserd has none.
const identify = `
sg_turs "$1" >&2 || sg_turs "$1" >&2
/lib/udev/scsi_id --whitelisted --export --device "$1" | grep -E '^ID_(VENDOR|MODEL|REVISION|SERIAL|WWN_WITH_EXTENSION|SCSI_SERIAL)='
sg_inq --export --page=0x83 "$1" | grep -E '^SCSI_IDENT_(LUN_NAA|LUN_T10|PORT_NAME|TARGET_NAME)'
sg_readcap --brief "$1"`

// The steps are those of rdmastor-recipes(7), and the host stays logged in throughout.
func TestMoveFromLIO(t *testing.T) {
	r := overRDMACore.prepare(t)
	file := r.emptyFile(t, "disk", 2*mib).Dev
	r.Guest.Run(t, `
		mkdir -p /etc/target/pr
		modprobe -a target_core_file iscsi_target_mod ib_isert
		mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config`)
	t.Cleanup(func() {
		r.Guest.Run(t, `
			[[ ! -e /sys/kernel/config/target/iscsi/$1 ]] || targetctl clear
			rm -rf /etc/rtslib-fb-target/{saveconfig.json,backup} ~/.targetcli`, targetName)
	})
	r.Guest.Run(t, targetcliSession, file, targetName, lab.GuestInitiator)

	initiator := r.OpenISCSI(t)
	session := initiator.Login(t, lab.ISER, r.target, slices.Concat(chapSettings(sessionAuth, "secret-of-alice", ""), recoverySettings)...)
	// The session ends first, while a target still runs.
	defer initiator.Guest.Try(t, "iscsiadm -m node -u")
	disk, scratch, data := session.Disk(t, 3), r.Guest.TempDir(t), noise(11, 2*mib)
	r.Guest.WriteFile(t, scratch+"/data", data)
	const writeMiB = `dd if="$2/data" of="$1" oflag=direct conv=fsync bs=1M count=1 skip="$3" seek="$3"`
	r.Guest.Run(t, writeMiB, disk, scratch, "0")
	underLIO := r.Guest.Run(t, identify, disk)
	_, wwid, _ := strings.Cut(underLIO, "ID_SERIAL=")
	if wwid, _, _ = strings.Cut(wwid, "\n"); !strings.HasPrefix(wwid, "36001405") {
		t.Fatalf("no WWID of LIO's in\n%s", underLIO)
	}

	if report := r.Guest.Run(t, `"$1" check 2>&1`, r.Build(t, "rdmastor/iserd")); !strings.Contains(report, wwid) || strings.Contains(report, "warning") {
		t.Errorf("want the WWID %s and no warning from check, have\n%s", wwid, report)
	}
	r.Guest.Run(t, "targetctl clear")
	iserd := r.Guest.StartDaemon(t, "iserd", "--data-dir", r.dir)
	if got := iserd.Session(t, targetName); got.Transport != "iser" {
		t.Errorf("the session came back as %+v", got)
	}
	awaitSessionState(t, r.Lab, "LOGGED_IN", session)

	if underIserd := r.Guest.Run(t, identify, disk); underIserd != underLIO {
		t.Errorf("the disk was\n%s\nand has become\n%s", underLIO, underIserd)
	}
	r.Guest.Run(t, writeMiB+`; dd if="$1" iflag=direct of="$2/read" bs=1M`, disk, scratch, "1")
	checkSame(t, "what was read", r.Guest.ReadFile(t, scratch+"/read"), data)
	checkSame(t, "the backing file", r.Guest.ReadFile(t, file), data)
	if log := r.KernelLog(t); strings.Contains(log, "I/O error") {
		t.Error("the guest saw an I/O error")
	}
}
