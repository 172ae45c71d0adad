package lab_test

import (
	"regexp"
	"testing"

	"rdmastor/lab"
)

// bootTable makes an iBFT with two cards and three targets, of which one is not valid.
const bootTable = `
table() {
	put() { mkdir -p "/sys/firmware/ibft/$1"; for pair in "${@:2}"; do echo "${pair#*=}" >"/sys/firmware/ibft/$1/${pair%%=*}"; done; }
	put initiator flags=3 initiator-name=iqn.2026-01.test.lab:firmware
	put ethernet0 flags=3 index=0 mac=02:00:00:00:00:01 ip-addr=127.0.0.5 subnet-mask=255.0.0.0 prefix-len=8 origin=3 vlan=0 gateway=127.0.0.9 primary-dns=127.0.0.53
	put ethernet1 flags=1 index=1 mac=02:00:00:00:00:02 ip-addr=127.0.0.6 prefix-len=0 origin=1 dhcp=0.0.0.0 vlan=7
	mkdir -p /sys/firmware/ibft/ethernet0/device/net/lo
	put target0 flags=3 nic-assoc=0 target-name=$T ip-addr=127.0.0.1 port=3260 lun=00000000 chap-name=me 'chap-secret=a long secret' rev-chap-name=you rev-chap-name-secret=another-secret
	put target2 flags=0 nic-assoc=0 target-name=$U ip-addr=127.0.0.3 port=3260
}
second() { put target1 flags=1 nic-assoc=1 target-name=$U ip-addr=127.0.0.2 port=3261 lun=01000000; }
mount -t tmpfs tmpfs /sys/firmware`

func TestFirmwareModeMatchesStock(t *testing.T) {
	lab.Install(t, "open-iscsi")
	compareOnHost(t, hostLab(t), `
		iscsiadm -m fw
		iscsiadm -m fw -l
		iscsiadm -m discovery -t fw >/dev/null 2>&1
		table
		iscsiadm -m fw
		iscsiadm -m fw -T $T
		iscsiadm -m fw -l -n iface.transport_name -v iser
		iscsiadm -m discoverydb -t fw
		iscsiadm -m discovery -t fw -o nonpersistent
		iscsiadm -m discovery -t fw
		iscsiadm -m discoverydb -t fw -D -P 1
		iscsiadm -m discoverydb -P 1
		second
		iscsiadm -m fw | sort
		iscsiadm -m discovery -t fw -o new | sort
		rm -r /sys/firmware/ibft/target0
		iscsiadm -m discovery -t fw -o delete
		iscsiadm -m node -o delete`, bootTable)
}

func TestInameMatchesStock(t *testing.T) {
	lab.Install(t, "open-iscsi")
	l := hostLab(t)
	ours := l.Build(t, "rdmastor/iscsiadm")
	random := regexp.MustCompile(`(iqn\.20\d\d-\d\d\.[a-z.-]+)?:[0-9a-f]{6,12}\n$`)
	for _, args := range []string{"", "-g", "-p eui", "--gen --pre=eui", "-h", "-x", "-p", "stray", "-p $(printf %0210d)", "-p $(printf %0211d)"} {
		got, want := l.Host.Try(t, `exec -a iscsi-iname "$1" `+args, ours), l.Host.Try(t, "iscsi-iname "+args)
		if got.Status != want.Status || random.ReplaceAllString(got.Stdout, ":N") != random.ReplaceAllString(want.Stdout, ":N") || (got.Stderr == "") != (want.Stderr == "") {
			t.Errorf("iscsi-iname %s\nours: %v\nstock: %v", args, got, want)
		}
	}
	first := l.Host.Run(t, `exec -a iscsi-iname "$1"`, ours)
	if first == l.Host.Run(t, `exec -a iscsi-iname "$1"`, ours) {
		t.Error("two runs gave one name")
	}
}
