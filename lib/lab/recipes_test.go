package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

const (
	recipesPage    = "rdmastor-recipes.7"
	maskingRecipe  = "Give each host its own disks and secret"
	gatewaysRecipe = "Serve a Ceph image from two gateways"
)

// recipeTests names the test of each recipe. A test gets its recipes' code blocks, and must take them all.
var recipeTests = []struct {
	name     string
	run      func(t *testing.T, blocks []string)
	headings []string
}{
	{"LUNs and secrets", followLUNRecipes, []string{maskingRecipe, "Add a LUN", "Grow a LUN", "Remove a LUN", "Change a secret"}},
	{"slow host", findSlowHost, []string{"Find a slow host"}},
	{"multipath", useTwoPaths, []string{"Use two paths"}},
	{"Prometheus", alertWithPrometheus, []string{"Alert with Prometheus"}},
	{"boot", bootFromISCSI, []string{"Boot from iSCSI"}},
	{"services", followServiceRecipes, []string{
		"Move from LIO", "Move from open-iscsi", "Upgrade while hosts use their disks", "Attach a disk over iSER",
		"Move from srp_daemon", "Attach a disk over SRP", "Attach SRP disks at boot",
	}},
	{"two gateways", useTwoGateways, []string{gatewaysRecipe}},
	{"kernel rbd", serveCephImage, []string{"Serve a Ceph image through the kernel"}},
}

// recipeExamples follows rdmastor-recipes(7).
func recipeExamples(t *testing.T, page string) {
	var tested []string
	for _, test := range recipeTests {
		var blocks []string
		for _, heading := range test.headings {
			blocks = append(blocks, codeBlocks(t, page, "### "+heading)...)
		}
		tested = append(tested, blocks...)
		t.Run(test.name, func(t *testing.T) { test.run(t, blocks) })
	}
	if all := codeBlocks(t, page, "## EXAMPLES"); len(all) != len(tested) {
		t.Errorf("the page has %d code blocks, but the recipes in recipeTests have %d", len(all), len(tested))
	}
}

// followServiceRecipes runs those that need packages and systemd. The guest is both target and initiator.
func followServiceRecipes(t *testing.T, blocks []string) {
	needFullForPackages(t)
	// An upgrade is to the same version here.
	e := examplesFrom(t, blocks, lab.HostIP, lab.GuestIP, "apt install ./", `apt install --reinstall "$debs"/`)
	lab.Install(t, "systemd", "srptools")
	l := packageLab{Lab: lab.New(t, lab.RXE)}
	l.debs = l.TempDir(t)
	makePackages(t, l.debs)
	l.BootSystemd(t, func() {
		l.run(t, `rm -f /var/lib/man-db/auto-update; apt install "$debs"/rdmastor-{iserd,srptd}_*.deb`)
	})

	t.Log("from LIO, then from open-iscsi, under one session")
	l.run(t, `
		truncate -s 8M /srv/lio.img
		mkdir -p /etc/target/pr
		modprobe -a target_core_file iscsi_target_mod ib_isert
		echo "InitiatorName=$1" >/etc/iscsi/initiatorname.iscsi
		systemctl enable rtslib-fb-targetctl; systemctl start iscsid`, lab.GuestInitiator)
	l.Guest.Run(t, targetcliSession, "/srv/lio.img", targetName, lab.GuestInitiator)
	l.run(t, `
		iscsiadm -m discovery -t sendtargets -p "$1" -I iser
		iscsiadm -m node -o update -n node.session.auth.authmethod -v CHAP \
			-n node.session.auth.username -v alice -n node.session.auth.password -v secret-of-alice
		iscsiadm -m node --login`, lab.GuestIP)
	const writeAndFind = `echo "$1" | dd of="$(echo /dev/disk/by-path/*-lun-3)" conv=sync,fsync oflag=direct; grep -qa "$1" /srv/lio.img`
	l.until(t, `[[ -b $(echo /dev/disk/by-path/*-lun-3) ]]`)
	l.run(t, withSystemBus+e.take("targetcli saveconfig")+e.take("targetctl clear")+writeAndFind, "through iserd")
	l.run(t, e.take("rdmastor-iscsiadm_")+`is_ours "/proc/$(main_pid iscsid)/exe"; systemctl restart iserd; `+writeAndFind, "after our recovery")

	t.Log("an upgrade of both ends, under that session")
	l.run(t, `pid=$(main_pid iserd)`+"\n"+e.take("rdmastor-iserd_")+`[[ $(readlink "/proc/$pid/exe") != /usr/bin/iserd ]]`+"\n"+
		e.take("iserd restart")+`[[ $(readlink "/proc/$pid/exe") == /usr/bin/iserd ]]; `+writeAndFind, "after the target's upgrade")
	l.run(t, e.take("rdmastor-iscsiadm_")+`[[ /proc/$(main_pid iscsid)/exe -ef /usr/sbin/iscsid ]]; `+writeAndFind, "after the host's upgrade")
	l.run(t, `iscsiadm -m node --logout; iscsiadm -m node -o delete; systemctl stop iserd`)

	t.Log("over iSER")
	l.run(t, e.take("ISERD_OPTIONS")+e.take("node.startup")+`grep -x iser /run/iserd/sessions/*/transport`)
	l.run(t, `iscsiadm -m node --logout; iscsiadm -m node -o delete; systemctl stop iserd`)

	t.Log("from srp_daemon")
	l.run(t, "systemctl start srp_daemon\n"+e.take("rdmastor-srpdm_")+`systemctl is-active srp_daemon; is_ours /usr/sbin/srp_daemon`)

	t.Run("over SRP", func(t *testing.T) {
		l.run(t, e.take("SRPTD_OPTIONS")+`ssh() { sh -c "$2"; }`+"\n"+e.take("srpdm -"))
		l.run(t, `[[ $(blockdev --getsize64 "$1") == $((100 << 30)) ]]`, l.AdoptSRPHosts(t)[0].Disks(t, 1)[0])
	})

	t.Run("SRP at boot", func(t *testing.T) {
		l.run(t, `ssh() { sh -c "$2"; }`+"\n"+e.take("/etc/srpdm.conf")+"systemctl is-enabled srpdm")
		l.until(t, `grep -qx $((100 << 21)) /sys/block/sd*/size`)
		l.run(t, `systemctl stop srpdm srp_daemon; systemctl disable srp_daemon`)
		l.AdoptSRPHosts(t)
		// There is no InfiniBand port here, so this shows only that the unit starts.
		l.run(t, e.take("--now srp_daemon")+`systemctl is-enabled srp_daemon; systemctl is-active srp_daemon`)
	})
}

// targetcli does not start without a system bus.
const withSystemBus = `targetcli() { dbus-run-session -- sh -c 'DBUS_SYSTEM_BUS_ADDRESS=$DBUS_SESSION_BUS_ADDRESS exec targetcli "$@"' - "$@"; }
`

func serveCephImage(t *testing.T, blocks []string) {
	needFull(t, "it boots a guest of its own")
	recipe := examplesFrom(t, blocks, lab.HostIP, lab.GuestIP).take("rbd create")
	lab.Install(t, "ceph-common") // before the guest boots
	l := lab.New(t, lab.RXE)
	l.StartUdev(t)
	ceph := l.StartCeph(t)
	ceph.Configure(t)

	openTerminal(t, l, l.Guest, "iserd").leave(t, recipe, iserdRuns)
	initiator := l.OpenISCSI(t)
	session := initiator.Login(t, lab.ISER, lab.Target{Portal: lab.GuestIP + ":3260", Name: "iqn.2026-01.com.example:ceph"})
	disk := session.Disk(t, 0)
	const size = "16M"
	t.Log(l.Guest.Run(t, `cd /run; fio --name=ceph --filename="$1" --size="$2" --rw=randwrite --bsrange=4k-256k --ioengine=libaio --iodepth=8 \
		--direct=1 --verify=crc32c --verify_fatal=1 --end_fsync=1 | grep -E 'err=|READ:|WRITE:'`, disk, size))
	overISER := l.Guest.Run(t, `dd if="$1" iflag=direct bs="$2" count=1 | sha256sum`, disk, size)
	// The rest of the image is a terabyte of zeros.
	exported := ceph.Admin.Run(t, `{ rbd export --no-progress rbd/disk0 - || true; } | head -c "$1" | sha256sum`, size)
	if empty := l.Host.Run(t, `head -c "$1" /dev/zero | sha256sum`, size); exported != overISER || exported == empty {
		t.Errorf("rbd export has %s, and the disk %s", exported, overISER)
	}
	session.CheckHealthy(t)
	if second := l.Guest.Try(t, "rbd device map --exclusive -o noshare rbd/disk0"); second.Status == 0 {
		t.Errorf("a second client mapped the image: %v", second)
	}
	if second := ceph.Admin.Try(t, `exec timeout 10 "$@"`, l.Build(t, "rdmastor/iserd"), "rbd:rbd/disk0"); !strings.Contains(second.Stderr, "keeps its exclusive lock") {
		t.Errorf("want iserd to be refused the image that the kernel has, have %v", second)
	}

	t.Run("librbd on an adapter", func(t *testing.T) {
		target := lab.Target{Portal: lab.GuestIP + ":3261", Name: targetName}
		l.Guest.StartDaemon(t, "iserd", ceph.Create(t, "direct", size), "--gateway", "1", "--rdma", "verbs",
			"--listen", target.Portal, "--name", target.Name, "--allow", "any").AwaitReady(t)
		l.Guest.Run(t, fioVerify+"--name=direct --size=4M --bsrange=4k-256k --iodepth=8 --direct=1", initiator.Login(t, lab.ISER, target).Disk(t, 0))
	})
}
