package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// open-iscsi erases these settings, so this is not a differential test.
func TestRediscoveryKeepsCHAP(t *testing.T) {
	lab.Install(t, "open-iscsi") // It creates /etc/iscsi.
	l := hostLab(t)
	disk := newDisk(t, l.Host, lab.TCP)
	l.Host.StartTgt(t, lab.TCP, "127.0.0.1", disk.file)
	l.Host.Run(t, `
		tgtadm --op new --mode account --user seeker --password discovery-secret
		tgtadm --op bind --mode account --user seeker`)
	output := l.Host.With(t, lab.Ours).Run(t, `exec unshare --mount bash -euo pipefail -c "$1"`, `
		for root in /etc/iscsi /var/lib/iscsi; do [[ ! -d $root ]] || mount -t tmpfs tmpfs $root; done
		mkdir -p /run/lock
		echo InitiatorName=iqn.2026-01.test.lab:host >/etc/iscsi/initiatorname.iscsi
		portal='-t st -p 127.0.0.1' auth=discovery.sendtargets.auth
		iscsiadm -m discoverydb $portal -o new
		iscsiadm -m discoverydb $portal -o update -n $auth.authmethod -v CHAP -n $auth.username -v seeker -n $auth.password -v discovery-secret
		iscsiadm -m discoverydb $portal -D
		iscsiadm -m node -o update -n node.session.auth.username -v host -n node.session.auth.password -v node-secret
		iscsiadm -m discoverydb $portal -D
		iscsiadm -m discovery $portal
		iscsiadm -m discovery -p 127.0.0.1 -D
		iscsiadm -m discoverydb $portal -o show -S
		iscsiadm -m node -o show -S`)
	for _, expected := range []string{"discovery.sendtargets.auth.password = discovery-secret\n", "node.session.auth.password = node-secret\n"} {
		if !strings.Contains(output, expected) {
			t.Errorf("no %q in\n%s", expected, output)
		}
	}
}
