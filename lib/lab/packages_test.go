package lab_test

import (
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/lab"
)

var packagedTools = []string{"ibstat", "iscsiadm", "iserd", "sdpperf", "srpdm", "srptd"}

// makePackages runs "make packages" into dir, with settings such as GOARCH=arm64.
func makePackages(t *testing.T, dir string, settings ...string) {
	t.Helper()
	onThisMachine(t, "../..", `make packages DIST="$1" MAINTAINER='Lab Test <lab@example.org>' "${@:2}"`, append([]string{dir}, settings...)...)
}

func needFullForPackages(t *testing.T) {
	t.Helper()
	needFull(t, "it builds nfpm, which takes minutes")
}

func needFull(t *testing.T, why string) {
	t.Helper()
	if !lab.Full() {
		t.Skip(why + ": make test-full")
	}
}

func TestPackageFiles(t *testing.T) {
	needFullForPackages(t)
	lab.Install(t, "lintian", "rpm", "file", "gcc", "libibverbs-dev", "librdmacm-dev")
	for _, build := range []struct {
		name, setting, debArch, rpmArch, file string
		rdmacore                              bool
	}{
		{"rdmacore", "CGO_ENABLED=1", "amd64", "x86_64", "x86-64", true},
		{"static", "CGO_ENABLED=0", "amd64", "x86_64", "x86-64", false},
		{"arm64", "GOARCH=arm64", "arm64", "aarch64", "aarch64", false},
	} {
		t.Run(build.name, func(t *testing.T) {
			dir := t.TempDir()
			t.Setenv("TAGS", map[bool]string{true: "rdmacore"}[build.rdmacore])
			makePackages(t, dir, build.setting)
			t.Log(onThisMachine(t, dir, `lintian --fail-on error --tag-display-limit 0 ./*.deb`))

			for _, tool := range packagedTools {
				name := "rdmastor-" + tool
				program := onThisMachine(t, dir, `dpkg-deb -x "$1"_*_"$2".deb "$1"; file -L "$1"/usr/*bin/"$3"`, name, build.debArch, tool)
				static := strings.Contains(program, "statically linked")
				if !strings.Contains(program, build.file) || !static && !build.rdmacore {
					t.Errorf("the program is %s", program)
				}
				deb := onThisMachine(t, dir, `dpkg-deb -f "$1"_*.deb Depends`, name)
				rpm := onThisMachine(t, dir, `rpm --dbpath "$PWD/rpmdb" -qp --requires "$1"-*."$2".rpm`, name, build.rpmArch)
				adapters := build.rdmacore && tool != "ibstat" && tool != "srpdm"
				for _, need := range []struct {
					deb, rpm string
					want     bool
				}{
					{"libc6 (>= 2.", "libc.so.6(GLIBC_2.", !static},
					{"libibverbs1", "libibverbs.so.1()(64bit)", adapters},
					{"librdmacm1", "librdmacm.so.1()(64bit)", adapters},
					{"kmod", "kmod", tool == "iscsiadm" || tool == "srpdm"},
				} {
					if strings.Contains(deb, need.deb) != need.want || strings.Contains(rpm, need.rpm) != need.want {
						t.Errorf("%s should depend on %s: %v, but has\n%s%s", name, need.deb, need.want, deb, rpm)
					}
				}
			}

			if shared := onThisMachine(t, dir, `
				for deb in *.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -t | grep -v '/$'; done | sort | uniq -d
				rpm --dbpath "$PWD/rpmdb" -qpl ./*.rpm | sort | uniq -d | sed '\|^/usr/libexec/rdmastor$|d'`); shared != "" {
				t.Errorf("in more than one package:\n%s", shared)
			}
			onThisMachine(t, dir, `dpkg-deb -x rdmastor-targetcli_*.deb alias; [[ $(readlink alias/usr/bin/targetcli) == iserd ]]`)
			copyright := onThisMachine(t, dir, `cat "$1"`, filepath.Join("rdmastor-iserd", "usr/share/doc/rdmastor-iserd/copyright"))
			for _, holder := range []string{"The rdmastor authors", "The Go Authors", "Alec Thomas", "Klaus Post"} {
				if !strings.Contains(copyright, holder) {
					t.Errorf("iserd's copyright file lacks %s", holder)
				}
			}
		})
	}
}

// packageTools are for scripts in the guest, whose $1 is the directory with the packages.
const packageTools = `
debs=$1; shift
export DEBIAN_FRONTEND=noninteractive
apt() { apt-get -y -qq --no-install-recommends -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null -o Dpkg::Use-Pty=0 "$@"; }
listeners() { { ss -Hltn; rdma resource show cm_id state LISTEN; grep -o '@ISCSIADM.*' /proc/net/unix || true; } | sort -u; }
shared_pages() { find /usr/share/man/man[57] -name 'rdmastor*'; }
has_shared_pages() { [[ -s /usr/share/man/man7/rdmastor.7.gz && -s /usr/share/man/man5/rdmastor-config.5.gz ]]; }
install_ours() {
	local before; before=$(listeners)
	apt install "$debs"/rdmastor-"$1"_*.deb
	[[ $(listeners) == "$before" ]]; has_shared_pages
}
purge_ours() {
	apt purge "rdmastor-$1"
	[[ -z $(dpkg-divert --list "rdmastor-$1") && ! -e /usr/libexec/rdmastor && ! -e /usr/share/rdmastor-$1 && -z $(shared_pages) ]]
	[[ -z $(find /etc/systemd/system /usr/bin /usr/sbin -xtype l -name "*${1:0:4}*") ]]
}
# intact fails unless the programs, units and rules of a stock package are as it shipped them.
intact() { (cd /; grep -E 'bin/|lib/(systemd|udev)/' "/var/lib/dpkg/info/$1.md5sums" | md5sum --check --quiet); }
is_ours() { grep -q rdmastor "$1"; }
main_pid() { systemctl show -P MainPID "$1"; }
not() { if "$@"; then return 1; fi; }
set -x
`

// A packageLab is a guest in which packages are installed.
type packageLab struct {
	*lab.Lab
	debs string
}

func (l packageLab) run(t *testing.T, script string, args ...string) {
	t.Helper()
	if result := l.Guest.Try(t, packageTools+script, append([]string{l.debs}, args...)...); result.Status != 0 {
		t.Fatalf("%v\nthe journal:\n%s", result, l.Guest.Try(t, "journalctl -n 40 --no-pager").Stdout)
	}
}

func (l packageLab) until(t *testing.T, script string, args ...string) {
	t.Helper()
	l.Guest.Until(t, packageTools+script, append([]string{l.debs}, args...)...)
}

// TestPackagesInGuest installs each package alone. Its steps build on each other.
func TestPackagesInGuest(t *testing.T) {
	needFullForPackages(t)
	lab.Install(t, "systemd", "srptools", "rpm")
	l := packageLab{Lab: lab.New(t, lab.RXE)}
	l.debs = l.TempDir(t)
	makePackages(t, l.debs)
	onThisMachine(t, l.debs, `apt-get download -qq -o APT::Sandbox::User=root open-iscsi`)

	disk := filepath.Join(l.TempDir(t), "disk")
	l.Host.Run(t, `truncate -s 16M "$1"; mkfs.ext4 -q -L lab "$1"`, disk)
	l.Host.StartDaemon(t, "iserd", disk, "--listen", lab.HostIP+":3260", "--name", targetName, "--allow", "any")
	l.BootSystemd(t, func() {
		l.run(t, `rm -f /var/lib/man-db/auto-update; dpkg --purge open-iscsi; [[ ! -e /etc/iscsi ]]`)
		l.run(t, `
			install_ours iscsiadm
			grep -E '^InitiatorName=iqn\..*:[0-9a-f]{16}$' /etc/iscsi/initiatorname.iscsi
			cp /etc/iscsi/initiatorname.iscsi /run/first-name
			iscsiadm -m discovery -t sendtargets -p "$1"
			iscsiadm -m node -o update -n node.startup -v automatic -n 'node.conn[0].timeo.noop_out_interval' -v 0
			[[ -z $(ls /sys/class/iscsi_session) ]]
			# The daemon must load them itself.
			rmmod ib_iser iscsi_tcp libiscsi_tcp libiscsi scsi_transport_iscsi
			echo 'LABEL=lab /mnt ext4 _netdev,x-systemd.device-timeout=4min 0 0' >/etc/fstab`, lab.HostIP)
	})

	t.Run("iscsiadm", l.initiator)
	t.Run("iserd", l.iserd)
	t.Run("srptd", l.srptd)
	t.Run("srpdm", l.srpdm)
	t.Run("ibstat", func(t *testing.T) {
		l.run(t, `
			install_ours ibstat
			[[ $(/usr/sbin/ibstat --json) == *rxe0* && $(ibstat.distrib -l) == rxe0 && $(ibstatus) == *ACTIVE* ]]
			purge_ours ibstat
			intact infiniband-diags`)
	})
	t.Run("sdpperf", func(t *testing.T) {
		l.run(t, `install_ours sdpperf; /usr/bin/sdpperf stream -l 1 --verify; purge_ours sdpperf`)
	})
	t.Run("rpm", l.rpms)
}

// shutDown runs systemd's own transaction for a shutdown, short of unmounting what the lab needs and of the power-off.
const shutDown = `
printf '%s\n' '[Unit]' DefaultDependencies=no {Requires,After}=shutdown.target {Conflicts,After}=mnt.mount >/run/systemd/system/almost-off.target
systemctl start almost-off.target
`

// sessionRecovers breaks the connection, which only a working daemon repairs.
const sessionRecovers = `
ss -nK dport = :3260 | grep -q 3260
date >/mnt/probe; sync /mnt/probe
grep -x LOGGED_IN /sys/class/iscsi_session/*/state
`

func (l packageLab) initiator(t *testing.T) {
	t.Log("an automatic node is attached and mounted at boot")
	l.run(t, `
		[[ $(</proc/1/comm) == systemd ]]
		systemctl is-active remote-fs.target; systemctl is-active mnt.mount; systemctl is-active iscsi.service
		not grep -E 'ordering cycle|iscsid\[.*(WARN|cannot)' <(journalctl -b)
		echo kept >/mnt/file
		systemctl reload iscsid.service open-iscsi.service
		systemctl restart iscsid.service`+sessionRecovers)

	t.Log("a mounted disk is not logged out, except at shutdown, after it is unmounted")
	l.run(t, `
		systemctl stop open-iscsi.service
		iscsiadm -m session; date >/mnt/probe; sync /mnt/probe
		systemctl start open-iscsi.service`+shutDown+`
		not mountpoint -q /mnt
		[[ -z $(ls /sys/class/iscsi_session) ]]
		not pgrep -x iscsid`)

	t.Log("the unit takes over from a daemon that iscsiadm started")
	l.run(t, `
		iscsiadm -m node --login
		systemctl start iscsid.service
		[[ $(pgrep -x iscsid) == "$(main_pid iscsid)" ]]
		systemctl stop iscsid.service
		systemctl start multi-user.target
		[[ $(</mnt/file) == kept ]]`)

	t.Log("open-iscsi comes back beside ours, and takes over when ours goes")
	l.run(t, `apt install "$debs"/open-iscsi_*.deb; is_ours /sbin/iscsiadm; is_ours /sbin/iscsid`)
	l.run(t, `
		purge_ours iscsiadm
		intact open-iscsi
		not is_ours "/proc/$(main_pid iscsid)/exe"
		systemctl is-enabled open-iscsi.service
		cmp /etc/iscsi/initiatorname.iscsi /run/first-name
		[[ $(iscsiadm -m node -T "$1") == *"node.startup = automatic"* ]]`+sessionRecovers, targetName)

	t.Log("installed over open-iscsi, ours takes the session only when told to")
	l.run(t, `
		stock=$(main_pid iscsid) session=$(ls /sys/class/iscsi_session)
		install_ours iscsiadm
		[[ $(main_pid iscsid) == "$stock" ]]
		systemctl restart iscsid.service
		is_ours "/proc/$(main_pid iscsid)/exe"
		[[ $(ls /sys/class/iscsi_session) == "$session" && $(</mnt/file) == kept ]]`+sessionRecovers)

	t.Log("a reinstallation disturbs nothing, and without open-iscsi ours satisfies its dependants")
	l.run(t, `
		ours=$(main_pid iscsid)
		dpkg -i "$debs"/rdmastor-iscsiadm_*.deb
		[[ $(main_pid iscsid) == "$ours" ]]
		systemctl stop mnt.mount; : >/etc/fstab
		systemctl stop open-iscsi.service
		dpkg --remove open-iscsi
		is_ours /usr/sbin/iscsid; is_ours /usr/bin/iscsiadm
		mkdir -p /run/dependant/DEBIAN
		printf '%s\n' 'Package: dependant' 'Version: 1' 'Architecture: all' 'Depends: open-iscsi (>= 2.0)' >/run/dependant/DEBIAN/control
		dpkg-deb -b /run/dependant; dpkg -i /run/dependant.deb; dpkg --purge dependant`)
	l.run(t, `
		purge_ours iscsiadm
		[[ ! -e /usr/sbin/iscsiadm ]]
		apt install "$debs"/open-iscsi_*.deb
		[[ $(iscsiadm -m node) == *"$1" ]]`, targetName)
	// Its installation logs in and restarts its daemon, which refuses a logout until it has reconnected.
	l.until(t, `iscsiadm -m node --logout`)
	l.run(t, `iscsiadm -m node -o delete`)
}

func (l packageLab) iserd(t *testing.T) {
	l.run(t, `
		install_ours iserd
		not systemctl is-enabled iserd
		truncate -s 8M /root/disk /tmp/backing
		modprobe loop
		echo "ISERD_OPTIONS=/root/disk $(losetup --show -f /tmp/backing) --listen $1:3260 --name $2 --allow any" >/etc/default/iserd
		systemctl enable --now iserd
		[[ $(</run/iserd/state) == running ]]
		grep 'locked memory *unlimited' "/proc/$(main_pid iserd)/limits"`, lab.GuestIP, targetName)
	l.run(t, `
		iscsiadm -m node -I iser -p "$1" -T "$2" -o new
		iscsiadm -m node -I iser -p "$1" -T "$2" --login
		grep -x rdmacore /run/iserd/sessions/*/provider`, lab.GuestIP, targetName)
	l.until(t, `for lun in 0 1; do : <"/dev/disk/by-path/ip-$1:3260-iscsi-$2-lun-$lun"; done`, lab.GuestIP, targetName)
	l.run(t, `
		head -c 1M /dev/urandom >/run/pattern
		disks=(/dev/disk/by-path/*-lun-[01])
		for disk in "${disks[@]}"; do dd if=/run/pattern of="$disk" bs=1M oflag=direct conv=fsync; done
		cmp -n 1M /run/pattern /root/disk; cmp -n 1M /run/pattern /tmp/backing
		sg_persist --out --register --param-sark=abc --param-aptpl "${disks[0]}"
		iscsiadm -m node --logout
		truncate -s 16M /root/disk
		systemctl reload iserd
		[[ $(</run/iserd/stores/disk0/size) == 16777216 ]]
		trace=$(iserd trace on)
		systemctl stop iserd
		[[ $(systemctl show -P Result iserd) == success && -s $trace ]]
		systemctl start iserd
		purge_ours iserd
		not pgrep -x iserd
		ls /var/lib/rdmastor/reservations/*.json /etc/default/iserd`)
}

func (l packageLab) srptd(t *testing.T) {
	l.run(t, `
		install_ours srptd
		truncate -s 8M /home/disk
		echo "SRPTD_OPTIONS=/home/disk --listen $1:5555 --allow any" >/etc/default/srptd
		systemctl start srptd`, lab.GuestIP)
	t.Run("login", func(t *testing.T) {
		host := l.LoginSRP(t, lab.SRPLogin{Line: l.Guest.Run(t, "cat /run/srptd/ports/*/login_info")})
		l.run(t, `
			head -c 1M /dev/urandom >/run/pattern
			dd if=/run/pattern of="$1" bs=1M oflag=direct conv=fsync
			cmp -n 1M /run/pattern /home/disk`, host.Disks(t, 1)[0])
	})
	l.run(t, `
		truncate -s 16M /home/disk
		systemctl reload srptd
		[[ $(</run/srptd/stores/disk0/size) == 16777216 ]]
		systemctl stop srptd
		[[ $(systemctl show -P Result srptd) == success ]]
		purge_ours srptd`)
}

func (l packageLab) srpdm(t *testing.T) {
	l.run(t, `install_ours srpdm; not systemctl is-active srp_daemon; is_ours /usr/sbin/ibsrpdm`)
	t.Run("login", func(t *testing.T) {
		port := lab.GuestIP + ":5556"
		srptd := l.Guest.StartDaemon(t, "srptd", "ram:8M", "--listen", port, "--allow", "any")
		l.run(t, `modprobe ib_srp; echo "$1" | /usr/bin/srpdm -`, strings.TrimSpace(srptd.LoginInfo(t, port)))
		hosts := l.AdoptSRPHosts(t)
		if len(hosts) != 1 {
			t.Fatalf("%d SRP hosts, want 1", len(hosts))
		}
		hosts[0].Disks(t, 1)
	})

	const unit, runs = "srp_daemon_port@rxe0:1.service", `systemctl is-active "$1"; [[ $(journalctl _PID="$(main_pid "$1")") == *"waiting for an InfiniBand adapter"* ]]`
	t.Log("a RoCE port gets no daemon, so the test gives it one that waits for InfiniBand")
	l.run(t, `systemctl start srp_daemon`)
	l.until(t, `[[ $(journalctl -u "$1") == *exec-condition* ]]`, unit)
	l.run(t, `
		systemctl stop srp_daemon
		mkdir /run/systemd/system/srp_daemon_port@.service.d
		printf '%s\n' [Service] ExecCondition= ExecStart= 'ExecStart=/usr/sbin/srp_daemon --systemd -e --all-ports' \
			>/run/systemd/system/srp_daemon_port@.service.d/roce.conf
		systemctl daemon-reload
		systemctl start srp_daemon`)
	l.until(t, runs, unit)
	l.run(t, `main_pid "$1" >/run/first-pid; systemctl reload srp_daemon`, unit)
	l.until(t, `[[ $(main_pid "$1") != "$(</run/first-pid)" ]]; `+runs, unit)

	t.Log("udev starts the daemon of a port that appears, but only while srp_daemon.service is active")
	l.run(t, `systemctl stop "$1"; udevadm settle; rmmod ib_umad; udevadm settle; modprobe ib_umad`, unit)
	l.until(t, runs, unit)
	l.run(t, `
		systemctl stop srp_daemon
		not systemctl is-active "$1"
		rmmod ib_umad; udevadm settle; modprobe ib_umad; udevadm settle
		not systemctl is-active "$1"; not systemctl is-active srp_daemon
		purge_ours srpdm
		intact srptools`, unit)
}

// rpms runs the scriptlets. Debian's rpm knows no installed package, so dependencies go unchecked.
func (l packageLab) rpms(t *testing.T) {
	l.run(t, `dpkg --purge open-iscsi srptools`)
	l.run(t, `
		before=$(listeners)
		rpm --nodeps -i "$debs"/*.rpm
		[[ $(listeners) == "$before" && $(rdmastor-ibstat -l) == rxe0 ]]; has_shared_pages
		intact infiniband-diags
		systemctl is-enabled iscsi.service; systemctl is-enabled iscsid.socket; not systemctl is-enabled iserd
		iscsiadm -m discovery -t sendtargets -p "$1"
		iscsiadm -m node -o update -n node.startup -v automatic
		systemctl start open-iscsi.service
		iscsiadm -m session
		systemctl stop iscsi.service
		[[ -z $(ls /sys/class/iscsi_session) ]]`, lab.HostIP)
	l.run(t, `
		rpm -e rdmastor-targetcli "${@/#/rdmastor-}"
		not pgrep -x iscsid
		[[ ! -e /usr/libexec/rdmastor && -z $(shared_pages) && -z $(find /etc/systemd/system -name '*iscsi*') ]]
		ls /etc/iscsi/nodes/* /etc/iscsi/initiatorname.iscsi`, packagedTools...)
}
