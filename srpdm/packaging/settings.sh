# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary='discovery of SRP targets, and a daemon that connects them'
description="srpdm finds SRP targets and keeps them connected. It is also ibsrpdm and
srp_daemon, with the command lines and units of rdma-core's programs."
links='ibsrpdm srp_daemon run_srp_daemon'
pages=srpdm.8

deb_depends=kmod
deb_recommends=udev
deb_provides=srptools
rpm_depends=kmod
rpm_provides='srp_daemon, srptools'
rpm_conflicts=srp_daemon

# Not Conflicts: srptools would be left to be purged, which deletes /etc/srp_daemon.conf.
stock=srptools
diverted='sbin/ibsrpdm sbin/srp_daemon lib/udev/rules.d/60-srp_daemon.rules
lib/systemd/system/srp_daemon.service lib/systemd/system/srp_daemon_port@.service
share/man/man8/ibsrpdm.8.gz share/man/man8/srp_daemon.8.gz'
stopped='srp_daemon.service srpdm.service'
disabled='srp_daemon.service srpdm.service'
