package lab_test

import (
	"regexp"
	"testing"

	"rdmastor/lab"
)

// The kernel numbers sessions and hosts anew for each login.
var (
	kernelNumber = regexp.MustCompile(`(\b(?:tcp|iser): \[|sid: |SID: |[sS]ession|Host Number: |\bscsi|\bhost)\d+`)
	statistic    = regexp.MustCompile(`(?m)^(\t\w+_(?:octets|pdus): )[1-9]\d*$`)
)

func withoutKernelNumbers(output string) string {
	return statistic.ReplaceAllString(kernelNumber.ReplaceAllString(output, "${1}N"), "${1}N")
}

const kernelPrelude = `
T=iqn.2026-01.test.lab:lio IP=192.0.2.2 P=192.0.2.2:3260
printf 'node.conn[0].timeo.noop_out_%s = 0\n' interval timeout >/etc/iscsi/iscsid.conf
sid() { local path=(/sys/class/iscsi_session/*); echo "${path##*session}"; }
host() { local path=(/sys/class/iscsi_host/*); echo "${path##*host}"; }
until_true() { for _ in {1..600}; do "$@" && return; sleep 0.1; done; false; }
has_disk() { compgen -G '/sys/class/iscsi_session/*/device/target*/*/block/sd*' >/dev/null; }
no_session() { ! compgen -G '/sys/class/iscsi_session/*' >/dev/null; }
logged_in() { iscsiadm -m session -P 1 2>&1 | grep -q 'Connection State: LOGGED IN'; }
`

const sessionShapes = `
	iscsiadm -m session
	iscsiadm -m session -P 3
	iscsiadm -m session -R
	iscsiadm -m session -u
	iscsiadm -m host
	iscsiadm -m node -T $T -p $P --login
	iscsiadm -m node --loginall=automatic
	iscsiadm -m discovery -t sendtargets -p $IP
	iscsiadm -m node -T $T -p $P --logout
	iscsiadm -m node -T $T -p $P -R
	iscsiadm --mode node --portal $P --targetname $T --login --interface default; until_true has_disk
	iscsiadm -m node -T $T -p $P -l
	iscsiadm -m session
	iscsiadm -m session -P 0
	iscsiadm -m session -P 1
	iscsiadm -m session -P 2
	iscsiadm -m session -P 3
	iscsiadm -m session -r $(sid) -P 3 -S
	iscsiadm -m session -r $(sid)
	iscsiadm -m session -r 9999 -u
	iscsiadm --mode session -r $(sid) -R
	iscsiadm --mode session --sid $(sid) --rescan
	iscsiadm --mode session --rescan
	iscsiadm --mode node --rescan -T $T
	iscsiadm -m node -T $T -p $IP -R
	iscsiadm -m session -s
	iscsiadm -m session -r $(sid) -s
	iscsiadm -m node -T $T -s
	iscsiadm -m host
	iscsiadm -m host -P 1
	iscsiadm -m host -H $(host) -P 3
	iscsiadm -m iface
	iscsiadm -m iface -P 1
	iscsiadm -m node -T $T -p $P -o delete
	iscsiadm -m node -T $T -p $P -o update -n iface.transport_name -v iser
	iscsiadm -m node -T $T -p $P -o update -n node.startup -v automatic
	iscsiadm -m node --loginall=automatic
	iscsiadm -m node -U manual
	iscsiadm -m node -U automatic
	iscsiadm -m node -L manual
	iscsiadm -m node -L all
	iscsiadm -m session -r $(sid) -u
	iscsiadm -m node --loginall=automatic -W; until_true logged_in; until_true has_disk
	iscsiadm -m node -T $T -p $IP -u
	iscsiadm -m node -T $T -o update -n node.session.scan -v manual
	iscsiadm -m node -T $T -l; has_disk
	iscsiadm -m session -R; until_true has_disk
	iscsiadm -m node -U all
	iscsiadm -m node -o delete
	iscsiadm -m iface -I $P:volume -o new
	iscsiadm -m iface -I $P:volume -o update -n iface.transport_name -v tcp
	iscsiadm -m iface -I $P:volume -o update -n iface.initiatorname -v iqn.2026-01.test.lab:other
	iscsiadm -m discoverydb -t sendtargets -p $P -I $P:volume -o new
	iscsiadm -m discoverydb -t sendtargets -p $P -I $P:volume --discover
	iscsiadm -m node -p $P -T $T -I $P:volume --login
	iscsiadm -m session -P 1
	iscsiadm -m iface -I $P:volume -o new
	iscsiadm -m iface -I $P:volume -o delete
	iscsiadm -m node -p $P -T $T -I $P:volume --logout
	iscsiadm -m iface -I $P:volume -o delete
	iscsiadm -m discovery -t sendtargets -I iser -p $P
	iscsiadm -m node -T $T -I iser -p $P -l; until_true has_disk
	iscsiadm -m session
	iscsiadm -m session -P 3
	iscsiadm -m host
	iscsiadm -m session -u
	iscsiadm -m node -T $T:absent -p $P -o new
	iscsiadm -m node -T $T:absent -p $P -o update -n node.session.initial_login_retry_max -v 0
	iscsiadm -m node -T $T:absent -p $P -l
	iscsiadm -m node -T $T -p $IP:3999 -o new
	iscsiadm -m node -T $T -p $IP:3999 -o update -n node.session.initial_login_retry_max -v 0
	iscsiadm -m node -T $T -p $IP:3999 -l
	until_true no_session`

func TestSessionCommandsMatchStock(t *testing.T) {
	l := rxeLab(t)
	lioDisk(t, l, lab.TCP)
	compareWithStock(t, l, l.Guest, differential{
		script: sessionShapes, prelude: kernelPrelude, normalize: withoutKernelNumbers,
		prepare: func(t *testing.T, side string) { l.Initiator(t, lab.Implementation(side)) },
	})
}
