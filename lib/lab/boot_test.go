package lab_test

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
)

// inScratchSystem runs the script $3 in a throwaway copy of this machine that has the guest's kernel, from $2.
// The copy sees the directory $1.
const inScratchSystem = `
top=$(mktemp -d -p /dev/shm)
mount -t tmpfs tmpfs "$top"
mkdir "$top"/{upper,work,root}
root=$top/root
mount -t overlay -o "lowerdir=/,upperdir=$top/upper,workdir=$top/work" overlay "$root"
mkdir -p "$root/lib/modules" "$root$1"
mount --bind "$2/lib/modules" "$root/lib/modules"
mount -o remount,bind,ro "$root/lib/modules"
mount --bind "$1" "$root$1"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs tmpfs "$root/run"
chroot "$root" bash -euo pipefail -c "cd '$1'; release=$(<"$2/release"); $3" scratch "${@:4}"`

// makeBootDisks runs once our package is installed and its files are listed in "files". It makes
// the initramfs, and a root file system with systemd, that package, and a unit that runs the script $1.
// $3 is the recipe's call of dracut, which gets further options that keep the initramfs small.
const makeBootDisks = `
dracut() {
	command dracut "$@" --quiet --no-compress --nostrip --no-early-microcode --kver "$release" \
		--modules 'bash systemd systemd-initrd dracut-systemd kernel-network-modules network-legacy network rootfs-block udev-rules base fs-lib' \
		--drivers 'virtio_pci virtio_net sd_mod iscsi_tcp iscsi_ibft ext4 crc32c_generic' initrd
}
eval "$3"
chmod a+r initrd

tree=$(mktemp -d)
mkdir -p "$tree"/{usr/{bin,sbin,lib,lib64},etc/systemd/system,proc,sys,dev,run,tmp,var}
ln -s usr/{bin,sbin,lib,lib64} "$tree"
{ dpkg -L systemd | grep '^/lib/systemd/system/'; grep -v ^/usr/share files; } | while read -r file; do [[ -d $file ]] || echo "$file"; done |
	xargs /usr/lib/dracut/dracut-install -D "$tree" -l -a -o
/usr/lib/dracut/dracut-install -D "$tree" -l -a /lib/systemd/systemd{,-journald} /etc/{os-release,passwd,group} /etc/iscsi/initiatorname.iscsi \
	systemctl journalctl bash sh cat grep sleep sync findmnt mount umount lsblk
ln -s ../lib/systemd/systemd "$tree/usr/sbin/init"
printf %s "$1" >"$tree/proof"
systemd-id128 new >"$tree/etc/machine-id"
cd "$tree/etc/systemd/system"
printf '%s\n' [Unit] DefaultDependencies=no AllowIsolate=yes 'Wants=proof.service systemd-journald.service' >default.target
printf '%s\n' [Unit] DefaultDependencies=no {Wants,After}="$2 iscsid.socket" SuccessAction=poweroff-immediate FailureAction=poweroff-immediate \
	[Service] Type=oneshot 'ExecStart=/bin/bash -eux /proof' StandardOutput=tty >proof.service
cd -
truncate -s 256M root
mkfs.ext4 -q -L root -d "$tree" root`

// bootProof runs in the booted system. The test restarts the target while it waits.
const bootProof = `
trap 'journalctl --no-pager | grep -i iscsid' ERR
[[ $(findmnt -no FSTYPE /) == ext4 && ! -e /etc/initrd-release ]]
systemctl is-active iscsid.service
iscsiadm -m session -P 1 | grep 'Iface Initiatorname: iqn.2026-01.test.lab:booted'
iscsiadm -m fw | grep -x 'node.session.auth.username = guest'
iscsiadm -m fw -l
[[ $(iscsiadm -m session | grep -c .) == 1 ]]
/usr/libexec/rdmastor/iscsi-service logout
sync
echo READY FOR THE OUTAGE
until journalctl -u iscsid.service | grep 'recovered the connection'; do sleep 1; done
echo written after the outage >/proven
mount -o remount,ro / || sync
`

// QEMU's own network has a DHCP server, and shows the host's loopback as 10.0.2.2.
const bootGuest = `exec qemu-system-x86_64 -accel tcg -cpu max,-la57,-erms,-fsrm -m 1G -nodefaults -display none -no-reboot -serial stdio \
	-netdev user,id=net,ipv6=off,bootfile=http://10.0.2.2:8080/script -device virtio-net-pci,netdev=net,bootindex=0 "$@" </dev/null`

// bootNames turns the names in the recipe's iPXE script into those of bootTarget.
var bootNames = []string{
	"iqn.2026-01.com.example:host1", "iqn.2026-01.test.lab:booted", "iqn.2026-01.com.example:store", targetName,
	"secret-of-host1", "the-guests-secret", "host1", "guest", "192.0.2.1", "10.0.2.2",
	"kernel vmlinuz", "kernel vmlinuz console=ttyS0 loglevel=4 panic=-1 mitigations=off rd.shell=0 rd.emergency=poweroff",
}

// bootSector has the BIOS read the disk's second sector, prints that on the serial port, and ends QEMU.
const bootSector = "\x31\xc0\x8e\xd8\x8e\xc0" + // ds = es = 0
	"\xb8\x01\x02\xb9\x02\x00\xb6\x00\xbb\x00\x7e\xcd\x13" + // int 13h: read sector 2 to 7e00
	"\xbe\x00\x7e\xba\xf8\x03\xfc" + // si = 7e00, dx = 3f8
	"\xac\x84\xc0\x74\x03\xee\xeb\xf8" + // send bytes up to a zero
	"\xe6\xf4" // isa-debug-exit

func TestIPXEBootsFromIserd(t *testing.T) {
	needFull(t, "it starts a machine of its own")
	lab.Install(t, "qemu-system-x86", "ipxe-qemu")
	const proof = "read from the second sector"
	l := hostLab(t)
	dir := l.TempDir(t)
	login, _, _ := strings.Cut(codeBlocks(t, recipesPage, "### Boot from iSCSI")[1], "kernel ")
	script := strings.NewReplacer(append(bootNames, "sanhook", "sanboot")...).Replace(login)
	l.Host.WriteFile(t, dir+"/script", []byte(script))
	l.Host.WriteFile(t, dir+"/root", []byte(bootSector+strings.Repeat("\x00", 510-len(bootSector))+"\x55\xaa"+proof))
	l.Host.WriteFile(t, dir+"/target.json", fmt.Appendf(nil, bootTarget, dir+"/root", targetName))
	l.Host.Run(t, `truncate -s 256M "$1/root"`, dir)
	serveFiles(t, l, dir)
	iserd := l.Host.StartDaemon(t, "iserd", "--config", dir+"/target.json", "--data-dir", dir+"/data", "--rdma", "off")
	// iPXE never logs out, so its second boot meets the record of another disk.
	for range 2 {
		if result := l.Host.Try(t, bootGuest, "-device", "isa-debug-exit,iobase=0xf4"); !strings.Contains(result.Stdout, proof) {
			t.Errorf("the boot sector has not printed %q: %v", proof, result)
		}
		l.Host.Run(t, `cd "$1"; cp --sparse=always root copy; mv copy root`, dir)
		iserd.StopAndStart(t)
	}
}

// bootFromISCSI follows the recipe, with each kind of package.
func bootFromISCSI(t *testing.T, blocks []string) {
	needFullForPackages(t)
	e := examplesFrom(t, blocks, bootNames...)
	dracut, bootScript := e.take("dracut"), e.take("#!ipxe")
	lab.Install(t, "dracut-core", "dracut-network", "ipxe-qemu", "systemd", "rpm", "cpio")
	kernel, l := lab.GuestKernel(t), hostLab(t)
	packages := l.TempDir(t)
	makePackages(t, packages, "TOOLS=iscsiadm")
	for _, c := range []struct{ format, install, loginUnit string }{
		{"deb", `dpkg -i ./*.deb; dpkg -L rdmastor-iscsiadm | grep ^/ >files`, "open-iscsi.service"},
		{"rpm", `dpkg --purge --force-depends open-iscsi; rpm --nodeps -i ./*.rpm; rpm -ql rdmastor-iscsiadm >files`, "iscsi.service"},
	} {
		t.Run(c.format, func(t *testing.T) {
			dir := l.TempDir(t)
			l.Host.Run(t, `cd "$1"; cp "$2"/rdmastor-iscsiadm* "$3/vmlinuz" .; printf %s "$4" >script`, dir, packages, kernel, bootScript)
			l.Host.Run(t, `exec unshare --mount bash -euc "$@"`, inScratchSystem, "scratch", dir, kernel,
				"rm -f /var/lib/man-db/auto-update; export INITRD=No; "+c.install+makeBootDisks, bootProof, c.loginUnit, dracut)
			serveFiles(t, l, dir)
			config := fmt.Sprintf(bootTarget, dir+"/root", targetName)
			if err := os.WriteFile(dir+"/target.json", []byte(config), 0o600); err != nil {
				t.Fatal(err)
			}
			serve := func() *lab.Daemon {
				return l.Host.StartDaemon(t, "iserd", "--config", dir+"/target.json", "--data-dir", dir+"/data", "--rdma", "off")
			}
			iserd := serve()

			guest := l.Host.Start(t, bootGuest)
			guest.WaitOutput(t, "dracut")
			guest.WaitOutput(t, "\nREADY FOR THE OUTAGE")
			iserd.Kill(t)
			iserd = serve()
			console := guest.Wait(t)
			iserd.Stop(t)
			if got := l.Host.Run(t, `e2fsck -p "$1" >&2 || (($? == 1)); debugfs -R 'cat /proven' "$1"`, dir+"/root"); got != "written after the outage\n" {
				t.Errorf("the disk has %q", got)
			}
			if strings.Contains(console, "I/O error") {
				t.Error("the guest failed I/O")
			}
		})
	}
}

const bootTarget = `{
	"storage_objects": [{"plugin": "fileio", "name": "root", "dev": %q, "size": 268435456, "wwn": "0b5e1f00-0000-4000-8000-000000000001"}],
	"targets": [{"fabric": "iscsi", "wwn": %q, "tpgs": [{
		"tag": 1, "enable": true, "attributes": {"authentication": 1},
		"portals": [{"ip_address": "127.0.0.1", "port": 3260}],
		"luns": [{"index": 0, "storage_object": "/backstores/fileio/root"}],
		"node_acls": [{
			"node_wwn": "iqn.2026-01.test.lab:booted", "chap_userid": "guest", "chap_password": "the-guests-secret",
			"mapped_luns": [{"index": 0, "tpg_lun": 0}]
		}]
	}]}]
}`

// serveFiles offers dir over HTTP on the host's loopback until t ends.
func serveFiles(t *testing.T, l *lab.Lab, dir string) {
	t.Helper()
	var listener net.Listener
	if err := l.OnHostNetwork(func() (err error) {
		listener, err = net.Listen("tcp", "127.0.0.1:8080")
		return err
	}); err != nil {
		t.Fatal(err)
	}
	server, ended := http.Server{Handler: http.FileServer(http.Dir(dir)), ReadHeaderTimeout: time.Minute}, make(chan error)
	go func() { ended <- server.Serve(listener) }()
	t.Cleanup(func() {
		if server.Close(); !errors.Is(<-ended, http.ErrServerClosed) {
			t.Error("the file server failed")
		}
	})
}
