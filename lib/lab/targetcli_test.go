package lab_test

// iserd cli and Debian's targetcli are given the same lines.

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
)

// callersLines are what targetcli's callers send, mistakes included. They use five loop devices.
const callersLines = `
# A tutorial
cd backstores/fileio
create disk01 $DIR/disk01.img 4M
create name=thru file_or_dev=$DIR/thru.img size=1MiB write_back=false
create old $DIR/old.img 8M
cd ../ramdisk
create rd 1M
create sink 2G nullio=true
cd /iscsi
create iqn.2026-01.test.lab:Tutorial
cd iqn.2026-01.test.lab:tutorial/tpg1/
pwd
acls/ create iqn.2026-01.test.lab:a
luns/ create /backstores/fileio/disk01
luns/ create ../../../../backstores/ramdisk/rd
luns/ create $DIR/direct.img
portals/ create 127.0.0.1
portals/0.0.0.0:3260 enable_iser true
set attribute authentication=1
get parameter AuthMethod MaxBurstLength
set parameter InitialR2T=No MaxBurstLength=131072
cd acls/iqn.2026-01.test.lab:a
set auth userid=alice password=a\b=c#$!secret
set auth mutual_userid=target mutual_password=another-secret
set attribute nopin_timeout=5
get auth userid
status
/iscsi set discovery_auth enable=1 userid=finder password=finder-secret
ls /iscsi

# Proxmox
/iscsi create $T
/backstores/block create name=tank-vm-100-disk-0 dev=$DEV0
/backstores/block/tank-vm-100-disk-0 set attribute emulate_tpu=1
/iscsi/$T/tpg1/acls create iqn.2026-01.test.lab:pve
/iscsi/$T/tpg1/luns/ create /backstores/block/tank-vm-100-disk-0
/backstores/block create name=tank-vm-100-disk-1 dev=$DEV1
/iscsi/$T/tpg1/luns/ create /backstores/block/tank-vm-100-disk-1
/iscsi/$T/tpg1/luns/ delete lun1
/backstores/block delete tank-vm-100-disk-1
/ saveconfig

# democratic-csi, with a retry and a removal
$CSI
$CSI
cd /iscsi
create iqn.2026-01.test.lab:gone
delete iqn.2026-01.test.lab:gone
delete iqn.2026-01.test.lab:gone
cd /backstores/block
delete gone

# Ansible
/backstores/block/tank-vm-100-disk-0 status
/backstores/block/absent status
/iscsi/$T/tpg1/acls/iqn.2026-01.test.lab:pve status
/iscsi/$T/tpg1/portals create ip_address=127.0.0.1 ip_port=3261
/iscsi/$T/tpg1/portals create ip_address=::1 ip_port=3262
/iscsi/$T/tpg1/portals create ip_address=127.0.0.1 ip_port=3261
/iscsi/$T/tpg1/luns ls
/iscsi/$T/tpg1/portals ls
/iscsi/$T/tpg1/portals delete ip_address=::1 ip_port=3262
/iscsi/$T/tpg1/portals delete 127.0.0.1 9

# Pacemaker
/iscsi set global auto_add_default_portal=false
/iscsi create $P
/backstores/block create name=ha dev=$DEV3 wwn=c10e-15-ab
/backstores/block create ro $DEV4 readonly=true
/iscsi/$P/tpg1/luns create /backstores/block/ha 3
/iscsi/$P/tpg1/acls create iqn.2026-01.test.lab:node add_mapped_luns=False
/iscsi/$P/tpg1/acls/iqn.2026-01.test.lab:node create 3 3
/iscsi/$P/tpg1/acls/iqn.2026-01.test.lab:node create 7 /backstores/fileio/thru write_protect=1
/iscsi/$P/tpg1/acls/iqn.2026-01.test.lab:node create 8 lun3
/iscsi/$P/tpg1/acls/iqn.2026-01.test.lab:node delete 8
/iscsi/$P/tpg1/luns create /backstores/fileio/old lun12
/iscsi/$P/tpg1 disable
/iscsi/$P/tpg1 disable
/iscsi/$P create
/iscsi/$P create tpg7
/iscsi/$P delete 2
set global auto_add_default_portal=true

# SRP and ALUA
/srpt create $GID
/srpt/ib.$GID/acls create 0x000000000000000000000000000000a1
/srpt/ib.$GID/luns create /backstores/ramdisk/sink
/srpt/ib.$GID set attribute srp_sq_size=1024
/backstores/ramdisk/rd/alua create far 2
/backstores/ramdisk/rd/alua/far set alua alua_access_state=1

# Mistakes
cd /
frobnicate
/iscsi create bad_name
/iscsi create iqn.nodate
/backstores/fileio create
/backstores/fileio create new $DIR/new.img
/backstores/fileio create new $DIR/new.img 1.5G
/backstores/fileio create new $DIR/old.img
/backstores/fileio create new $DIR
/backstores/fileio create new $DIR/new.img 1M write_back=maybe
/backstores/ramdisk create rd 1M
/backstores/ramdisk create a/b 1M
/backstores/ramdisk create x 1M colour=red
/backstores/block create again $DEV0
/backstores/block create file $DIR/old.img
/backstores/block create none /dev/absent
/backstores/ramdisk/rd set attribute emulate_nothing=1
/backstores/ramdisk/rd set attribute emulate_tpws=x
/backstores/ramdisk/rd set colours a=1
/backstores/ramdisk/rd get attribute emulate_caw nothing
/iscsi/$T/tpg1/luns create /backstores/block/absent
/iscsi/$T/tpg1/luns create /backstores/ramdisk/rd 0
/iscsi/$T/tpg1/luns delete lun9
/iscsi/$T/tpg1/acls create iqn.2026-01.test.lab:pve
/iscsi/$T/tpg1/acls delete iqn.2026-01.test.lab:nobody
/iscsi/$T/tpg1/acls/iqn.2026-01.test.lab:pve create 5 5
pwd 1
clearconfig
restoreconfig $DIR/absent.json
sessions
` + listAll

const csiLines = `cd /iscsi
create iqn.2026-01.test.lab:pvc-1
cd /iscsi/iqn.2026-01.test.lab:pvc-1/tpg1
set attribute authentication=0
set attribute generate_node_acls=1
set attribute cache_dynamic_acls=1
set attribute demo_mode_write_protect=0
set auth userid=csi
cd /backstores/block
create pvc-1 $DEV2
cd /backstores/block/pvc-1
set attribute emulate_tpu=0
cd /iscsi/iqn.2026-01.test.lab:pvc-1/tpg1/luns
create /backstores/block/pvc-1`

const listAll = "ls /backstores/block\nls /backstores/fileio\nls /backstores/ramdisk\nls /iscsi\nls /srpt\n"

// stockTargetcli defines a function that runs it.
const stockTargetcli = `
mkdir -p /etc/target/pr
modprobe -a target_core_file target_core_iblock iscsi_target_mod ib_isert ib_srpt
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
targetcli() { dbus-run-session -- sh -c 'DBUS_SYSTEM_BUS_ADDRESS=$DBUS_SESSION_BUS_ADDRESS exec /usr/bin/targetcli "$@"' - "$@"; }
`

const forgetTargets = `rm -rf /etc/rtslib-fb-target/{saveconfig.json,backup} ~/.targetcli /var/lib/rdmastor/{running,served}`

// makeDisks prepares the directory $1, which has the same name on both machines.
const makeDisks = `
mkdir "$1"; cd "$1"
truncate -s 2M old.img direct.img
[[ -e /dev/loop-control ]] || modprobe loop
for i in {0..4}; do truncate -s 8M "loop$i"; ln -s "$(losetup --show -f "loop$i")" "dev$i"; done`

// askStatus gives targetcli lines as arguments, as Ansible does.
const askStatus = `
for line in '/backstores/block/ha status' '/backstores/block/absent status'; do
	targetcli "$line" 2>"$1/errors" && echo 'status 0' || echo "status $?"
	sed 's/^/stderr: /' "$1/errors"
done
stat -c %a "$2"`

// sortedFile prints a saved file without what is drawn at random.
const sortedFile = `/usr/bin/python3 -c '
import json, re, sys
def order(v):
    if isinstance(v, list):
        return sorted(map(order, v), key=json.dumps)
    if isinstance(v, dict):
        return {k: order(v[k]) for k in sorted(v) if k != "alias"}
    return re.sub("^[0-9a-f-]{36}$", "random", v) if isinstance(v, str) else v
print(json.dumps(order(json.load(open(sys.argv[1]))), indent=1))' "$1"`

// ourTargetcli starts both daemons, and returns a script's beginning that defines targetcli.
func ourTargetcli(t *testing.T, l *lab.Lab, m *lab.Machine, flags ...string) (script string, srptd *lab.Daemon) {
	flags = append(flags, "--start-empty")
	iserd, srptd := m.StartDaemon(t, "iserd", flags...), m.StartDaemon(t, "srptd", flags...)
	link := m.TempDir(t) + "/targetcli"
	m.Run(t, `ln -s "$1" "$2"`, l.Build(t, "rdmastor/iserd"), link)
	return fmt.Sprintf("targetcli() { TARGETCLI_HOME=%[1]s.home %[1]s --state-dir %s --srptd-state-dir %s \"$@\"; }\n", link, iserd.StateDir, srptd.StateDir), srptd
}

func checkSameLines(t *testing.T, what, stock, ours string) {
	t.Helper()
	if diff := onThisMachine(t, t.TempDir(), `diff <(echo "$1") <(echo "$2") || true`, stock, ours); diff != "" {
		t.Errorf("%s differs (< is targetcli's):\n%s", what, diff)
	}
}

func TestCallersGetWhatTargetcliGives(t *testing.T) {
	needFull(t, "targetcli is slow under emulation")
	const dir, stockPath, ourPath = "/run/cli", "/etc/rtslib-fb-target", "/run/cli/etc"
	l := rxeLab(t)
	for _, m := range []*lab.Machine{l.Host, l.Guest} {
		m.Run(t, makeDisks, dir)
		t.Cleanup(func() { m.Run(t, `losetup -d $(readlink "$1"/dev?); rm -r "$1"`, dir) })
	}
	t.Cleanup(func() { l.Guest.Run(t, "targetctl clear; "+forgetTargets) })
	names := strings.NewReplacer("$DIR", dir, "$DEV", dir+"/dev", "$T", "iqn.2026-01.test.lab:zfs", "$P", "iqn.2026-01.test.lab:ha", "$GID", l.PortGID(t))
	lines := names.Replace(strings.ReplaceAll(callersLines, "$CSI", csiLines))
	// pipe leaves out the banner, which names the program.
	pipe := func(m *lab.Machine, targetcli, lines string) string {
		p := m.Start(t, targetcli+`printf %s "$1" | targetcli 2>&1 | sed '1,/^For help/d'`, lines)
		for began := time.Now(); p.Running() && time.Since(began) < 10*time.Minute; { // Python is slow under emulation.
			time.Sleep(100 * time.Millisecond)
		}
		return p.Wait(t)
	}
	// trade has a side restore the other's file, and returns its tree and the file that it then saves.
	trade := func(m *lab.Machine, targetcli string, file []byte) (tree, saved string) {
		m.WriteFile(t, dir+"/other.json", file)
		out := pipe(m, targetcli, names.Replace("cd /\nrestoreconfig $DIR/other.json clear_existing=true\n"+listAll+"saveconfig $DIR/again.json\n"))
		_, tree, _ = strings.Cut(out, "Configuration restored")
		tree, _, _ = strings.Cut(tree, "Configuration saved")
		return tree, string(m.ReadFile(t, dir+"/again.json"))
	}
	ourCLI, _ := ourTargetcli(t, l, l.Host, "--config", ourPath+"/saveconfig.json", "--data-dir", dir+"/data")
	ours := pipe(l.Host, ourCLI, lines) + l.Host.Run(t, ourCLI+askStatus, dir, ourPath+"/saveconfig.json")
	stock := pipe(l.Guest, stockTargetcli, lines) + l.Guest.Run(t, stockTargetcli+askStatus, dir, stockPath+"/saveconfig.json")
	checkSameLines(t, "the output", stock, strings.ReplaceAll(ours, ourPath, stockPath))

	ourFile, stockFile := l.Host.ReadFile(t, ourPath+"/saveconfig.json"), l.Guest.ReadFile(t, stockPath+"/saveconfig.json")
	l.Host.Run(t, ourCLI+"targetcli clearconfig confirm=true") // A disk that is served cannot take another wwn.
	stockRestored, stockByUs := trade(l.Host, ourCLI, stockFile)
	oursRestored, oursByStock := trade(l.Guest, stockTargetcli, ourFile)
	checkSameLines(t, "the tree of the other's file", oursRestored, stockRestored)
	sorted := func(file string) string {
		l.Host.WriteFile(t, dir+"/sort.json", []byte(file))
		return l.Host.Run(t, sortedFile, dir+"/sort.json")
	}
	want := sorted(string(stockFile))
	checkSameLines(t, "our file, restored and saved by targetcli,", want, sorted(oursByStock))
	checkSameLines(t, "targetcli's file, restored and saved by us,", want, sorted(stockByUs))
	// Two sides that both did nothing would agree too.
	t.Logf("compared %d lines of output and %d of the saved file", strings.Count(stock, "\n"), strings.Count(want, "\n"))
	for _, want := range []string{"Created LUN 0->0 mapping in node ACL", "status 1\nstderr: No such path", "[lun0 ramdisk/sink (rw)]"} {
		if !strings.Contains(stock, want) || !strings.Contains(oursRestored, "mapped_lun7") {
			t.Fatalf("targetcli has not printed %q, or has not restored our file:\n%s\n%s", want, stock, oursRestored)
		}
	}
}

func TestCommandsAloneServeLinux(t *testing.T) {
	l := rxeLab(t)
	dir, gid := l.Guest.TempDir(t), l.PortGID(t)
	t.Cleanup(func() { l.Guest.Run(t, forgetTargets) })
	script, srptd := ourTargetcli(t, l, l.Guest)
	names := strings.NewReplacer("$DIR", dir, "$ISER", "/iscsi/"+targetName+"/tpg1", "$SRP", "/srpt/ib."+gid, "$HOST", lab.GuestInitiator)
	run := func(lines ...string) string {
		t.Helper()
		out := l.Guest.Run(t, script+`targetcli --json <<<"$1"`, names.Replace(strings.Join(lines, "\n")))
		if strings.Count(out, `"ok":true`) != len(lines)+1 { // The last is the save.
			t.Fatalf("%q:\n%s", lines, out)
		}
		return out
	}
	const extension = "00000000000000a1"
	run("/iscsi create "+targetName, "$ISER/portals/0.0.0.0:3260 enable_iser true", "$ISER set attribute authentication=1",
		"$ISER/acls create $HOST", "$ISER/acls/$HOST set auth userid=alice password=initiator-secret",
		"/srpt create "+gid, "$SRP/acls create "+extension+gid[16:])
	for i, tpg := range []string{"$ISER", "$SRP"} {
		run(fmt.Sprintf(`/backstores/fileio create busy%d "$DIR/it's busy %[1]d" 1M`, i), fmt.Sprint(tpg, "/luns create /backstores/fileio/busy", i),
			fmt.Sprint("/backstores/ramdisk create hidden", i, " 1M"), fmt.Sprint(tpg, "/luns create /backstores/ramdisk/hidden", i, " 9 add_mapped_luns=false"))
	}

	initiator, target := l.OpenISCSI(t), lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName}
	chap := func(secret string) []string {
		return []string{"node.session.auth.authmethod=CHAP", "node.session.auth.username=alice", "node.session.auth.password=" + secret}
	}
	t.Run("refusals", func(t *testing.T) {
		if initiator.TryLogin(t, lab.ISER, target, chap("not-the-secret")...).Status == 0 {
			t.Error("a wrong secret was admitted")
		}
	})
	line := regexp.MustCompile(`initiator_ext=\w+,?`).ReplaceAllString(strings.TrimSpace(srptd.LoginInfo(t, lab.GuestIP+":5555")), "")
	line = strings.TrimSuffix(line, ",")
	if host, _ := l.TrySRP(t, lab.SRPLogin{Line: line, Options: "initiator_ext=00000000000000b2"}); host != nil {
		t.Error("an SRP initiator without an ACL was admitted")
	}
	session := initiator.Login(t, lab.ISER, target, chap("initiator-secret")...)
	srp := l.LoginSRP(t, lab.SRPLogin{Line: line, Options: "initiator_ext=" + extension})
	disks, stop := []string{session.Disk(t, 0), srp.Disks(t, 1)[0]}, dir+"/stop"
	var loads []*lab.Process
	for _, disk := range disks {
		loads = append(loads, l.Guest.Start(t, busyUntil, disk, stop))
		loads[len(loads)-1].Until(t, `read -ra stat <"/sys/block/${1#/dev/}/stat"; ((stat[4] > 0))`, disk)
	}
	listed := run("sessions detail")
	for _, want := range []string{"type: SRP", "(ISER)", "backstore: fileio/busy0 mode: rw", "backstore: fileio/busy1 mode: rw"} {
		if !strings.Contains(listed, want) {
			t.Errorf("sessions lacks %q:\n%s", want, listed)
		}
	}
	ids := regexp.MustCompile(`sid: \d+ type: \w+`)
	before := ids.FindAllString(listed, -1)

	for i, tpg := range []string{"$ISER", "$SRP"} {
		checkLUNs := func(want int) {
			t.Helper()
			if luns := l.Guest.Run(t, `sg_luns -q "$1"`, disks[i]); len(strings.Fields(luns)) != want {
				t.Errorf("%s: want %d LUNs, have\n%s", tpg, want, luns)
			}
		}
		checkLUNs(1)
		run("/backstores/fileio create extra $DIR/extra"+fmt.Sprint(i)+" 1M", tpg+"/luns create /backstores/fileio/extra")
		checkLUNs(2)
		extra := l.Guest.Until(t, `
			device=$(realpath "/sys/block/${1#/dev/}/device"); address=${device##*/}
			echo '- - 1' >"/sys/class/scsi_host/host${address%%:*}/scan"
			disk=/dev/$(ls "${device%:0}:1/block"); : <"$disk"; printf %s "$disk"`, disks[i])
		run("/backstores/fileio/extra resize 3M")
		l.Guest.Until(t, `[[ $(sg_readcap --brief "$1") == '0x1800 0x200' ]]`, extra)
		run("/backstores/fileio delete extra")
		checkLUNs(1)
	}
	l.Guest.Run(t, `touch "$1"`, stop)
	for _, load := range loads {
		load.Wait(t)
	}
	if after := ids.FindAllString(run("sessions"), -1); len(before) != 2 || !slices.Equal(before, after) {
		t.Errorf("the sessions %q have become %q", before, after)
	}
}
