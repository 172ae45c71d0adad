package lab_test

// Our iscsiadm and iscsid attach disks through the guest's kernel.

import (
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// A servedDisk is a target and the file behind it.
type servedDisk struct {
	lab.Target
	transport lab.Transport
	server    *lab.Machine
	file      string
}

func newDisk(t *testing.T, server *lab.Machine, transport lab.Transport) servedDisk {
	t.Helper()
	d := servedDisk{transport: transport, server: server, file: server.TempDir(t) + "/disk"}
	server.Run(t, `truncate -s 8M "$1"`, d.file)
	return d
}

func lioDisk(t *testing.T, l *lab.Lab, transport lab.Transport) servedDisk {
	t.Helper()
	d := newDisk(t, l.Guest, transport)
	d.Target = l.StartLIO(t, d.file)
	return d
}

func tgtDisk(t *testing.T, l *lab.Lab, transport lab.Transport) servedDisk {
	t.Helper()
	d := newDisk(t, l.Host, transport)
	d.Target, _ = l.Host.StartTgt(t, transport, lab.HostIP, d.file)
	return d
}

func iserdDisk(t *testing.T, l *lab.Lab, transport lab.Transport) servedDisk {
	t.Helper()
	d := newDisk(t, l.Host, transport)
	d.Target = lab.Target{Portal: lab.HostIP + ":3260", Name: targetName}
	l.Host.StartDaemon(t, "iserd", "--listen", d.Portal, "--name", d.Name, "--allow", lab.GuestInitiator, d.file)
	return d
}

// verify writes and reads back through the session, and then checks the backing file.
func (d servedDisk) verify(t *testing.T, l *lab.Lab, session *lab.Session) {
	t.Helper()
	const job = "--name=short --size=4M --bsrange=512-512K --iodepth=8"
	l.Guest.Run(t, fioVerify+job+" --direct=1", session.Disk(t, d.LUN))
	d.server.Run(t, fioVerify+job+" --verify_only", d.file)
	session.CheckHealthy(t)
}

// sessionFiles returns what the kernel shows of a session, its connection, its
// host and its disks, but for the values that differ from login to login.
func sessionFiles(t *testing.T, l *lab.Lab, session *lab.Session) string {
	t.Helper()
	return l.Guest.Run(t, `
		show() { (cd "$1"; grep -sH '' "${@:2}" || true) | sed "s/^/$label /"; }
		shopt -s extglob
		cd -P "$1/device"
		label=session show "$1" "$1"/!(creator|uevent) | sed "s#$1/##"
		cd connection*/iscsi_connection/*
		label=connection show . !(exp_statsn|local_port|uevent)
		cd -P "$1/device/.."
		label=host show iscsi_host/* hwaddress initiatorname ipaddress netdev
		label=host show scsi_host/* can_queue cmd_per_lun proc_name state
		for disk in session*/target*/*:*; do label="LUN ${disk##*:}" show "$disk" queue_depth state; done`, session.Sysfs())
}

func TestAttach(t *testing.T) {
	for _, c := range []struct {
		name      string
		lab       func(*testing.T) *lab.Lab
		serve     func(*testing.T, *lab.Lab, lab.Transport) servedDisk
		transport lab.Transport
	}{
		{"LIO over tcp", rxeLab, lioDisk, lab.TCP},
		{"LIO over iser", rxeLab, lioDisk, lab.ISER},
		{"tgt over tcp", rxeLab, tgtDisk, lab.TCP},
		{"iserd over tcp", siwLab, iserdDisk, lab.TCP},
		{"iserd over iser", siwLab, iserdDisk, lab.ISER},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.name == "LIO over tcp" || c.name == "iserd over tcp" {
				needFull(t, "the other cases cover each target and each transport")
			}
			l := c.lab(t)
			disk := c.serve(t, l, c.transport)
			files := map[lab.Implementation]string{}
			for _, impl := range []lab.Implementation{lab.Stock, lab.Ours} {
				t.Run(string(impl), func(t *testing.T) {
					initiator := l.Initiator(t, impl)
					session := initiator.Login(t, c.transport, disk.Target)
					session.Disk(t, disk.LUN)
					files[impl] = sessionFiles(t, l, session)
					if impl == lab.Stock {
						l.Guest.Run(t, "dmesg --clear")
						return
					}
					disk.verify(t, l, session)
					found := initiator.Discover(t, c.transport, disk.Portal)
					if len(found) != 1 || found[0].Name != disk.Name || found[0].Portal != disk.Portal {
						t.Errorf("discovered %v, want %v", found, disk.Target)
					}
				})
			}
			for _, want := range []string{"session targetname:" + disk.Name, "connection max_xmit_dlength:", "host can_queue:", " queue_depth:"} {
				if !strings.Contains(files[lab.Stock], want) {
					t.Errorf("no %q among the files:\n%s", want, files[lab.Stock])
				}
			}
			// LIO leaves these offers unanswered, which means Yes (RFC 7143 section 6.2.2); open-iscsi shows No.
			stock := strings.ReplaceAll(files[lab.Stock], "_in_order:0", "_in_order:1")
			if report := difference("sysfs", stock, files[lab.Ours]); report != "" {
				t.Error(report)
			}
		})
	}
}

func TestKernelDigests(t *testing.T) {
	l := rxeLab(t)
	disk := lioDisk(t, l, lab.TCP)
	l.Guest.Run(t, "modprobe crc32c_generic")
	session := l.Initiator(t, lab.Ours).Login(t, lab.TCP, disk.Target,
		"node.conn[0].iscsi.HeaderDigest=CRC32C", "node.conn[0].iscsi.DataDigest=CRC32C")
	checkSessionFiles(t, l, session, "connection header_digest:1", "connection data_digest:1")
	disk.verify(t, l, session)
}

func checkSessionFiles(t *testing.T, l *lab.Lab, session *lab.Session, lines ...string) {
	t.Helper()
	files := sessionFiles(t, l, session)
	for _, line := range lines {
		if !strings.Contains(files, line+"\n") {
			t.Errorf("no %q in\n%s", line, files)
		}
	}
}

// tgt sends the initiator on to iserd.
func TestRedirect(t *testing.T) {
	l := rxeLab(t)
	disk := newDisk(t, l.Host, lab.TCP)
	disk.Target = tgtDisk(t, l, lab.TCP).Target
	disk.LUN = 0
	l.Host.StartDaemon(t, "iserd", "--listen", lab.HostIP+":3261", "--name", disk.Name, "--allow", lab.GuestInitiator, disk.file)
	l.Host.Run(t, `
		redirect() { tgtadm --lld iscsi -o update -m target -t 1 -n "Redirect$1" -v "$2"; }
		redirect Address "$1"; redirect Port 3261; redirect Reason Temporary`, lab.HostIP)

	initiator := l.Initiator(t, lab.Ours)
	session := initiator.Login(t, lab.TCP, disk.Target)
	l.Guest.Run(t, "dmesg --clear") // tgt hangs up after redirecting, which the kernel logs as an error
	checkSessionFiles(t, l, session, "connection port:3261", "connection persistent_port:3260")
	if list := initiator.Guest.Run(t, "iscsiadm -m session"); !strings.Contains(list, "] "+disk.Portal+",") {
		t.Errorf("the session is not listed under its persistent portal: %s", list)
	}
	disk.verify(t, l, session)
}

const (
	initiatorSecret = "the initiator's secret"
	targetSecret    = "the target's secret"
)

var (
	oneWayCHAP = []string{"node.session.auth.authmethod=CHAP", "node.session.auth.username=guest", "node.session.auth.password=" + initiatorSecret}
	mutualCHAP = append([]string{"node.session.auth.username_in=target", "node.session.auth.password_in=" + targetSecret}, oneWayCHAP...)
)

// requireCHAP makes LIO demand the credentials of oneWayCHAP, and prove itself when asked.
func requireCHAP(t *testing.T, l *lab.Lab, target lab.Target) {
	t.Helper()
	l.Guest.Run(t, `
		modprobe sha3_generic
		cd "/sys/kernel/config/target/iscsi/$1/tpgt_1"
		printf guest >auth/userid
		printf %s "$2" >auth/password
		printf target >auth/userid_mutual
		printf %s "$3" >auth/password_mutual
		echo 1 >attrib/authentication`, target.Name, initiatorSecret, targetSecret)
}

func TestKernelCHAP(t *testing.T) {
	l := rxeLab(t)
	disk := lioDisk(t, l, lab.TCP)
	requireCHAP(t, l, disk.Target)
	initiator := l.Initiator(t, lab.Ours)
	expect := func(name string, status int, transport lab.Transport, credentials []string, more ...string) {
		t.Run(name, func(t *testing.T) {
			result := initiator.TryLogin(t, transport, disk.Target, slices.Concat(credentials, more)...)
			sessions := strings.Fields(l.Guest.Run(t, "ls /sys/class/iscsi_session"))
			if result.Status != status || (len(sessions) == 1) != (status == 0) {
				t.Errorf("want status %d; got sessions %v and %v", status, sessions, result)
			}
			if output := result.Stdout + result.Stderr + initiator.Daemon.Output(); strings.Contains(output, initiatorSecret) {
				t.Errorf("the secret is shown:\n%s", output)
			}
		})
	}
	// LIO takes the first algorithm that is offered.
	for _, algorithm := range []string{"MD5", "SHA1", "SHA256", "SHA3-256"} {
		only := "node.session.auth.chap_algs=" + algorithm
		expect("one-way "+algorithm, 0, lab.TCP, oneWayCHAP, only)
		expect("mutual "+algorithm, 0, lab.TCP, mutualCHAP, only)
	}
	const fatalLogin, notAuthorized = 19, 24
	expect("mutual over iser", 0, lab.ISER, mutualCHAP)
	expect("no credentials", notAuthorized, lab.TCP, nil)
	expect("wrong secret", notAuthorized, lab.TCP, oneWayCHAP[:2], "node.session.auth.password=a mistaken secret")
	expect("the target has the wrong secret", fatalLogin, lab.TCP, oneWayCHAP,
		"node.session.auth.username_in=target", "node.session.auth.password_in=a mistaken secret")
}

func TestISERFailureNamesItsCause(t *testing.T) {
	l := rxeLab(t)
	target := lioDisk(t, l, lab.TCP).Target
	l.Guest.Run(t, `echo 0 >"/sys/kernel/config/target/iscsi/$1/tpgt_1/np/$2/iser"`, target.Name, target.Portal)
	initiator := l.Initiator(t, lab.Ours)
	expect := func(t *testing.T, ip, cause string) {
		target.Portal = ip + ":3260"
		result := initiator.TryLogin(t, lab.ISER, target, "node.conn[0].timeo.login_timeout=5")
		if result.Status == 0 || !strings.Contains(result.Stderr, "iscsiadm: Could not login to [iface: iser, ") || !strings.Contains(result.Stderr, cause) {
			t.Errorf("want open-iscsi's line and %q; got %v", cause, result)
		}
	}
	t.Run("TCP only", func(t *testing.T) { expect(t, lab.GuestIP, "answers TCP but not RDMA") })
	t.Run("no device", func(t *testing.T) {
		// A network of the guest's own, which rxe0 is not on.
		l.Guest.Run(t, "modprobe dummy numdummies=0; ip link add plain up type dummy; ip address add 203.0.113.1/24 dev plain")
		t.Cleanup(func() { l.Guest.Run(t, "ip link del plain") })
		expect(t, "203.0.113.1", "no RDMA device")
	})
	t.Run("no module", func(t *testing.T) {
		l.Guest.Until(t, "rmmod ib_iser")
		l.Guest.Run(t, "mkdir -p /run/modprobe.d; echo 'install ib_iser /bin/false' >/run/modprobe.d/lab.conf")
		t.Cleanup(func() { l.Guest.Run(t, "rm /run/modprobe.d/lab.conf; modprobe ib_iser") })
		expect(t, lab.GuestIP, "ib_iser")
	})
}
