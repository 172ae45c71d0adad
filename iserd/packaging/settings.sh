# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary='iSER and iSCSI target in user space'
description="iserd serves files, block devices and RAM over iSER and iSCSI, from
targetcli's saved configuration or from its command line."
pages='iserd.8 iserd-cli.8'
stopped=iserd.service
disabled=iserd.service
