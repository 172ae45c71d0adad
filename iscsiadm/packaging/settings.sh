# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary="iSCSI and iSER initiator with open-iscsi's command line"
description="iscsiadm and iscsid attach disks through the kernel, with the command
line, database and units of open-iscsi. iscsiadm -m io reads, writes and
measures a disk without the kernel."
links='iscsid iscsi-iname'
pages='iscsiadm.8 iscsid.8'
home=sbin

deb_depends=kmod
deb_recommends=udev
deb_provides='open-iscsi (= 2.1.8)'
rpm_depends='kmod, util-linux'
rpm_provides=iscsi-initiator-utils
rpm_conflicts=iscsi-initiator-utils

# Not Conflicts: removing open-iscsi unmounts and logs out every session and takes away the
# initramfs hooks, and purging what is left of it, perhaps months later, deletes /etc/iscsi.
stock=open-iscsi
diverted='sbin/iscsiadm sbin/iscsid sbin/iscsi-iname bin/iscsiadm
lib/systemd/system/iscsid.service lib/systemd/system/iscsid.socket lib/systemd/system/open-iscsi.service
share/man/man8/iscsiadm.8.gz share/man/man8/iscsid.8.gz share/man/man8/iscsi-iname.8.gz
share/bash-completion/completions/iscsiadm'
# The rpm's scripts drop "open-". That unit is never stopped, since it would log out.
enabled='iscsid.socket open-iscsi.service'
stopped='iscsid.socket iscsid.service'
disabled='iscsid.socket iscsid.service open-iscsi.service'

adjust_package() {
	[ "$1" = deb ] || return 0
	# -m io is for every user.
	mkdir -p "$DESTDIR$BINDIR"
	ln -s ../sbin/iscsiadm "$DESTDIR$BINDIR/iscsiadm"
	# open-iscsi's postrm deletes these if they are links.
	for name in $links; do
		cp --remove-destination "$DESTDIR$SBINDIR/iscsiadm" "$DESTDIR$SBINDIR/$name"
	done
}
