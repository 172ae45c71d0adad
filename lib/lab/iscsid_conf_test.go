package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestWrongConfigLinesAreNamedAsStock(t *testing.T) {
	lab.Install(t, "open-iscsi")
	compareOnHost(t, hostLab(t), `
		with() { printf '%s\n' '# first' "$@" >/etc/iscsi/iscsid.conf; iscsiadm -m node -T $T -p $P -o new 2>&1 | awk '!seen[$0]++'; }
		with 'node.session.auth.authmethod = "CHAP"'
		with 'node.startup = automatic # at boot' 'node.session.scan = manaul'
		with 'node.startup' 'node.startup automatic' 'node.startup ='
		with 'node.session.auth.chap_algs = SHA256,SHA512'
		with 'node.session.auth.authmetod = CHAP' 'node.session.iscsi.ERL = 2' 'node.session.queue_depth = 64 # deep'`)
}

func TestHintsAreForPeople(t *testing.T) {
	lab.Install(t, "open-iscsi")
	l := hostLab(t)
	const commands = `
		mount -t tmpfs tmpfs /etc/iscsi
		[[ ! -d /var/lib/iscsi ]] || mount -t tmpfs tmpfs /var/lib/iscsi
		mkdir -p /run/lock /etc/iscsi/isns/127.0.0.1,3205
		echo 'node.session.auth.authmetod = CHAP' >/etc/iscsi/iscsid.conf
		iscsiadm -m node -T iqn.2026-01.test.lab:one -p 127.0.0.1 -o new
		iscsiadm -m node -o update -n node.session.iscsi.ERL -v 2
		iscsiadm -m discoverydb -P 1`
	ours := l.Host.With(t, lab.Ours)
	if piped := ours.Try(t, `unshare --mount bash -ec "$1"`, commands); piped.Status != 0 || piped.Stderr != "" {
		t.Errorf("without a terminal: %v", piped)
	}
	shown := ours.Run(t, `COMMANDS=$1 script -qec 'unshare --mount bash -ec "$COMMANDS"' /dev/null`, commands)
	for _, want := range []string{
		`iscsid.conf: line 1: it is ignored: there is no setting "node.session.auth.authmetod"`,
		"node.session.iscsi.ERL is kept in the record, but has no effect",
		"the iSNS discovery record 127.0.0.1,3205 is not listed",
	} {
		if strings.Count(shown, want) != 1 {
			t.Errorf("want %q once on a terminal, got\n%s", want, shown)
		}
	}
}
