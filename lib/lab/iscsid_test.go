package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestSecondDaemonRefuses(t *testing.T) {
	for _, pair := range [][2]lab.Implementation{{lab.Stock, lab.Ours}, {lab.Ours, lab.Stock}, {lab.Ours, lab.Ours}} {
		t.Run(string(pair[0]+" then "+pair[1]), func(t *testing.T) {
			l := rxeLab(t)
			disk := tgtDisk(t, l, lab.TCP)
			first := l.Initiator(t, pair[0])
			const timedOut = 124
			second := l.Guest.With(t, pair[1]).Try(t, "timeout 60 iscsid --foreground")
			if second.Status == 0 || second.Status == timedOut || second.Stderr == "" {
				t.Errorf("the second daemon did not refuse with a reason: %v", second)
			}
			first.Login(t, lab.TCP, disk.Target).CheckHealthy(t)
			if !first.Daemon.Running() {
				t.Error("the first daemon has ended")
			}
		})
	}
}

func TestDaemonServesOnlyRoot(t *testing.T) {
	l := rxeLab(t)
	disk := tgtDisk(t, l, lab.TCP)
	initiator := l.Initiator(t, lab.Ours)
	session := initiator.Login(t, lab.TCP, disk.Target)
	// With these capabilities no file's mode stops the caller, so the daemon has to.
	const asNobody = `setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps=+dac_override --ambient-caps=+dac_override iscsiadm `
	// As in open-iscsi, -k exits 0 whatever happens.
	for command, status := range map[string]int{"-m session -u": 13, "-k 0": 0} {
		if result := initiator.Guest.Try(t, asNobody+command); result.Status != status || !strings.Contains(result.Stderr, "daemon access denied") {
			t.Errorf("%s: want a refusal and status %d, got %v", command, status, result)
		}
	}
	session.CheckHealthy(t)
	if !initiator.Daemon.Running() {
		t.Error("the daemon has ended")
	}
}

func TestDaemonStartsOnDemand(t *testing.T) {
	l := rxeLab(t)
	disk := tgtDisk(t, l, lab.TCP)
	initiator := l.Initiator(t, lab.Ours)
	initiator.Kill(t)
	t.Cleanup(func() {
		initiator.Guest.Run(t, "iscsiadm -k 0")
		l.Guest.Until(t, "! grep -qsx iscsid /proc/[0-9]*/comm")
	})
	// The pipe closes only if the daemon has inherited neither stream.
	output := initiator.Guest.Run(t, `
		iscsiadm -m node -p "$1" -T "$2" -o new >/dev/null
		env -i "$(command -v iscsiadm)" -m node -l 2>&1 | cat
		grep -qsx iscsid /proc/[0-9]*/comm
		iscsiadm -m node -u >/dev/null`, disk.Portal, disk.Name)
	if !strings.HasSuffix(output, "] successful.\n") {
		t.Errorf("the login printed %q", output)
	}
}

// libvirtd finds our program at open-iscsi's paths, and loads only its storage driver.
const libvirtd = `
for name in iscsiadm iscsid; do mount --bind "$1" "/usr/sbin/$name"; done
mkdir -p "$2/drivers"
ln -s /usr/lib/*/libvirt/connection-driver/libvirt_driver_{storage,secret}.so "$2/drivers"
echo 'auth_unix_rw = "none"' >"$2/libvirtd.conf"
LIBVIRT_DRIVER_DIR=$2/drivers exec libvirtd --config "$2/libvirtd.conf"`

func TestLibvirtPool(t *testing.T) {
	l := rxeLab(t)
	disk := tgtDisk(t, l, lab.TCP)
	content := noise(7, mib)
	l.Host.WriteFile(t, disk.file+".head", content)
	l.Host.Run(t, `dd if="$1.head" of="$1" conv=notrunc`, disk.file)
	l.StartUdev(t)
	l.Initiator(t, lab.Ours)
	scratch := l.Guest.TempDir(t)
	l.Guest.Start(t, `exec unshare --mount bash -euc "$1" libvirtd "${@:2}"`, libvirtd, l.Build(t, "rdmastor/iscsiadm"), scratch).
		Until(t, "[[ -S /run/libvirt/libvirt-sock ]]")
	t.Cleanup(func() { l.Guest.Run(t, "rm -rf /run/libvirt /run/libvirtd.pid") })

	const virsh = `virsh --quiet --connect storage:///system `
	output := l.Guest.Run(t, virsh+`"
		find-storage-pool-sources-as iscsi $1
		pool-create-as lab iscsi --source-host $1 --source-dev $2 --target /dev/disk/by-path
		pool-refresh lab
		vol-list lab"`, lab.HostIP, disk.Name)
	volume := "/dev/disk/by-path/ip-" + disk.Portal + "-iscsi-" + disk.Name + "-lun-1"
	for _, want := range []string{"<device path='" + disk.Name + "'/>", volume} {
		if !strings.Contains(output, want) {
			t.Errorf("no %q in\n%s", want, output)
		}
	}
	checkSame(t, "the volume", l.Guest.ReadFile(t, volume)[:mib], content)
	l.Guest.Run(t, virsh+"pool-destroy lab") // Initiator checks that no session is left
}
