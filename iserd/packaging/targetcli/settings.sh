# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary="iserd's command line under the name targetcli"
description="With this package, people and programs that run targetcli configure iserd
and srptd instead of the kernel's target."
deb_depends="rdmastor-iserd (>= ${VERSION:-0})"
rpm_depends="rdmastor-iserd >= ${VERSION:-0}"
# It does not provide targetcli, whose dependants may use configfs.
rpm_conflicts=targetcli
stock=targetcli-fb
diverted='bin/targetcli share/man/man8/targetcli.8.gz'
