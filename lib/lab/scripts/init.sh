#!/bin/busybox sh
# The guest's first process. The LAB_ variables come from the kernel's command line.
set -e
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done

mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose root /lower
mount -t tmpfs tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/lib/modules
mount -t tmpfs tmpfs /new/run
mount -t tmpfs tmpfs /new/dev/shm
mkdir /new/run/lock
ln -s /proc/self/fd /new/dev/fd
mount -t 9p -o trans=virtio,msize=512000 share "/new$LAB_SHARE"
mount -t tmpfs tmpfs /new/lib/modules
ln -s "$LAB_KERNEL/lib/modules/$(uname -r)" /new/lib/modules/
cp "/new$LAB_SHARE/agent" /new/run/agent

ip link set lo up
ip addr add "$LAB_DATA/24" dev eth0
ip link set eth0 up
ip addr add "${LAB_CONTROL%:*}/24" dev eth1
ip link set eth1 up

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
ulimit -l unlimited
: >"/new$LAB_SHARE/booted"
# The shell stays as process 1, to reap orphans, until a test leaves a /run/init to follow the agent.
exec switch_root /new /bin/sh -c '/run/agent tcp "$LAB_CONTROL"; [ ! -x /run/init ] || exec /run/init; exit'
