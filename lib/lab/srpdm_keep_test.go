package lab_test

import (
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
)

// The kernel refuses any write that leaves its three timeouts at odds, so each of these needs another order.
func TestSrpdmSetsTimeouts(t *testing.T) {
	l := rxeLab(t)
	const port = lab.GuestIP + ":5555"
	line := l.Guest.StartDaemon(t, "srptd", "ram:8M", "--listen", port, "--allow", "any", "--rdma", "verbs").LoginInfo(t, port)
	l.LoginSRP(t, lab.SRPLogin{Line: line})
	for _, want := range []string{"3 120 1000", "3 off 10", "off 500 off", "off off 20", "7 off off", "off 1 2"} {
		got := l.Guest.Run(t, `
			"$1" --reconnect-delay "$3" --fast-io-fail-tmo "$4" --dev-loss-tmo "$5" - <<<"$2"
			echo $(cat /sys/class/srp_remote_ports/*/{reconnect_delay,fast_io_fail_tmo,dev_loss_tmo})`,
			append([]string{l.Build(t, "rdmastor/srpdm"), line}, strings.Fields(want)...)...)
		if got != want+"\n" {
			t.Errorf("the timeouts are %q, want %q", got, want)
		}
	}
}

// TestSRPAtBoot mounts a disk by the unit, and then has its target stay away for longer than the kernel's own patience.
func TestSRPAtBoot(t *testing.T) {
	needFullForPackages(t)
	lab.Install(t, "systemd")
	l := packageLab{Lab: lab.New(t, lab.SIW)}
	l.debs = l.TempDir(t)
	makePackages(t, l.debs, "TOOLS=srpdm")
	const port = lab.HostIP + ":5555"
	disk := l.TempDir(t) + "/disk"
	l.Host.Run(t, `truncate -s 16M "$1"; mkfs.ext4 -q -L srp "$1"`, disk)
	serve := func() *lab.Daemon {
		return l.Host.StartDaemon(t, "srptd", disk, "--listen", port, "--allow", "any", "--guid", fabricGUID)
	}
	srptd := serve()
	l.BootSystemd(t, func() {
		l.run(t, `
			rm -f /var/lib/man-db/auto-update
			install_ours srpdm
			printf '# The lab.\r\n%s' "$1" >/etc/srpdm.conf
			systemctl --root=/ enable srpdm.service
			echo 'LABEL=srp /mnt ext4 _netdev,x-systemd.device-timeout=4min 0 0' >/etc/fstab`, srptd.LoginInfo(t, port))
	})
	l.run(t, `systemctl is-active mnt.mount; not grep 'ordering cycle' <(journalctl -b)`)

	srptd.Kill(t)
	writer := l.Guest.Start(t, `echo kept >/mnt/file; sync /mnt/file`)
	l.until(t, `grep 'lost the connection to `+fabricGUID+`' <(journalctl -u srpdm)`)
	time.Sleep(20 * time.Second)
	serve()
	writer.Wait(t)
	l.until(t, `grep 'recovered the connection to `+fabricGUID+`' <(journalctl -u srpdm)`)
	l.run(t, `
		purge_ours srpdm
		not pgrep -x srpdm
		umount /mnt`)
	l.AdoptSRPHosts(t)
	checkNoFailedIO(t, l.Lab)
	if got := l.Host.Run(t, `debugfs -R 'cat /file' "$1"`, disk); got != "kept\n" {
		t.Errorf("the disk has %q", got)
	}
}
