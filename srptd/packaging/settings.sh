# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary='SCSI RDMA Protocol target in user space'
description="srptd serves files, block devices and RAM over SRP, from targetcli's saved
configuration or from its command line."
pages=srptd.8
stopped=srptd.service
disabled=srptd.service
