package lab

import (
	"fmt"
	"testing"
)

// A Transport is a way to carry iSCSI, named as open-iscsi names it.
type Transport string

// The transports.
const (
	TCP  Transport = "tcp"
	ISER Transport = "iser"
)

// GuestInitiator is the initiator name of the guest's open-iscsi.
const GuestInitiator = "iqn.2026-01.test.lab:guest"

// A Target is where an initiator finds a disk.
type Target struct {
	Portal string // address and port
	Name   string
	LUN    int
}

// URL names the disk for iscsiadm -m io, libiscsi and qemu-img.
func (d Target) URL(transport Transport) string {
	scheme := "iscsi"
	if transport == ISER {
		scheme = "iser"
	}
	return fmt.Sprintf("%s://%s/%s/%d", scheme, d.Portal, d.Name, d.LUN)
}

// StartTgt serves file with stock tgt until t ends, on ip and port 3260: tgt
// cannot move its iSER port. ISER needs the guest. Besides GuestInitiator it
// admits the initiators named, since over iSER it cannot admit by address.
func (m *Machine) StartTgt(t testing.TB, transport Transport, ip, file string, initiators ...string) (Target, *Process) {
	t.Helper()
	target := Target{Portal: ip + ":3260", Name: "iqn.2026-01.test.lab:tgt", LUN: 1}
	driver, tcpPortal := "iscsi", target.Portal
	if transport == ISER {
		driver, tcpPortal = "iser", ip+":3262" // siw needs the TCP port for itself
	}
	tgtd := m.Start(t, `exec tgtd --foreground --iscsi "portal=$1" --iser pool_sz_mb=128`, tcpPortal)
	tgtd.Until(t, "tgtadm -m system -o show")
	m.Run(t, `
		tgtadm --lld "$1" -o new -m target -t 1 -T "$2"
		tgtadm --lld "$1" -o new -m logicalunit -t 1 -l 1 -b "$3"
		tgtadm --lld "$1" -o bind -m target -t 1 -I ALL
		for name in "${@:4}"; do tgtadm --lld "$1" -o bind -m target -t 1 -Q "$name"; done`,
		append([]string{driver, target.Name, file, GuestInitiator}, initiators...)...)
	return target, tgtd
}

const lioPaths = `
store=/sys/kernel/config/target/core/fileio_0/disk
target=/sys/kernel/config/target/iscsi/$1
tpg=$target/tpgt_1
`

// StartLIO serves file with the guest kernel's own target until t ends, to
// any initiator: over TCP, and on RXE over iSER too. On siw, LIO's iSER cannot
// have the port that its TCP listener holds.
func (l *Lab) StartLIO(t testing.TB, file string) Target {
	t.Helper()
	return l.StartLIOAt(t, GuestIP+":3260", file)
}

// StartLIOAt is StartLIO on another portal.
func (l *Lab) StartLIOAt(t testing.TB, portal, file string) Target {
	t.Helper()
	target := Target{Portal: portal, Name: "iqn.2026-01.test.lab:lio"}
	l.Guest.Run(t, lioPaths+`
		mkdir -p /etc/target/pr
		modprobe -a target_core_file iscsi_target_mod ib_isert
		mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
		mkdir -p "$store" "$tpg/lun/lun_0" "$tpg/np/$2"
		echo "fd_dev_name=$3,fd_dev_size=$(stat -c %s "$3"),fd_buffered_io=1" >"$store/control"
		echo 1 >"$store/enable"
		ln -s "$store" "$tpg/lun/lun_0/disk"
		echo 0 >"$tpg/attrib/authentication"
		echo 0 >"$tpg/attrib/demo_mode_write_protect"
		echo 1 >"$tpg/attrib/generate_node_acls"
		echo 1 >"$tpg/enable"
		[[ $4 != rxe ]] || echo 1 >"$tpg/np/$2/iser"`, target.Name, target.Portal, file, string(l.kind))
	l.cleanup(t, func() {
		l.Guest.Run(t, lioPaths+`
			echo 0 >"$tpg/enable"
			rm "$tpg/lun/lun_0/disk"
			rmdir "$tpg/np/$2" "$tpg/lun/lun_0" "$tpg" "$target" "$store"`, target.Name, target.Portal)
	})
	return target
}
