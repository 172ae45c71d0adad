#!/usr/bin/env bash
# Prints the records that a release's iscsiadm writes, and then its listings of them. As root:
#
#   ./record.sh DIRECTORY_WITH_ITS_PROGRAMS >RELEASE.txt
set -euo pipefail
[[ ${2-} == isolated ]] || exec unshare --mount --net --pid --mount-proc --kill-child "$0" "$(realpath "$1")" isolated
PATH=$1:$PATH
for dir in /etc /run /sys/class; do mount -t tmpfs tmpfs $dir; done
mkdir -p /etc/iscsi /run/lock /sys/class/iscsi_{session,connection,host,transport/{tcp,iser}}
echo 1 | tee /sys/class/iscsi_transport/{tcp,iser}/handle >/dev/null
echo InitiatorName=iqn.2026-01.example:host >/etc/iscsi/initiatorname.iscsi
touch /etc/iscsi/iscsid.conf
ip link set lo up
T=iqn.2026-01.example P=127.0.0.1:3260
iserd ram:1M --listen $P --name $T:found --rdma iwarp >&2 &
until grep -qsx running /run/iserd/state; do kill -0 $!; sleep 0.1; done

{
	iscsiadm -m iface -I fast -o new
	iscsiadm -m iface -I fast -o update -n iface.initiatorname -v $T:other
	iscsiadm -m iface -I lan -o new
	iscsiadm -m iface -I lan -o update -n iface.net_ifacename -v eth1 -n iface.mtu -v 9000 -n iface.ipaddress -v 192.0.2.9
	iscsiadm -m discoverydb -t st -p $P -o new
	iscsiadm -m discoverydb -t st -p $P -I default -I fast --discover
	# Only now, since a discovery over iSER needs the kernel.
	iscsiadm -m iface -I fast -o update -n iface.transport_name -v iser
	auth=discovery.sendtargets.auth
	iscsiadm -m discoverydb -t st -p $P -o update -n $auth.authmethod -v CHAP -n $auth.username -v seeker -n $auth.password -v 'find = me #1'
	auth=node.session.auth
	iscsiadm -m node -T $T:found -I default -o update -n node.startup -v automatic -n $auth.authmethod -v CHAP \
		-n $auth.username -v host -n $auth.password -v 'pass = word #2' -n $auth.username_in -v target -n $auth.password_in -v 'pässword-in'
	iscsiadm -m node -T $T:six -p '[2001:db8::1]:3261,7' -I lan -o new
	iscsiadm -m node -T $T:six -o update -n 'node.conn[0].iscsi.HeaderDigest' -v CRC32C,None -n node.session.timeo.replacement_timeout -v 5
	iscsiadm -m node -T $T:ungrouped -p 192.0.2.1 -o new
	iscsiadm -m node -T $T:rdma -p 192.0.2.2:3260,1 -I fast -o new
} >&2

cd /etc/iscsi
find . -type f ! -name 'i*.iscsi' ! -name iscsid.conf -printf '%P\n' | LC_ALL=C sort | while read -r file; do
	echo "-- file $file"
	cat "$file"
done
find . -type l -printf '-- link %P %l\n' | LC_ALL=C sort
for args in 'node -P 1' 'node -o show -S' 'discoverydb -P 1' "discoverydb -t st -p $P -o show -S" iface 'iface -I fast' 'iface -I lan'; do
	echo "-- iscsiadm -m $args"
	iscsiadm -m $args
done
