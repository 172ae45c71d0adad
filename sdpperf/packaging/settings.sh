# shellcheck shell=sh disable=SC2034
# See lib/packaging/defaults.sh.
summary='benchmark and relay for the Sockets Direct Protocol'
description='sdpperf measures SDP beside TCP, on RDMA adapters or over software iWARP,
and carries the connections of unmodified programs over it.'
pages=sdpperf.1
