package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestRecoveryWithAChangedSecret(t *testing.T) {
	l := rxeLab(t)
	disk := lioDisk(t, l, lab.TCP)
	requireCHAP(t, l, disk.Target)
	initiator := l.Initiator(t, lab.Ours)
	session := initiator.Login(t, lab.TCP, disk.Target, append(recoverySettings[:2:2], mutualCHAP...)...)
	for _, keys := range [][2]string{{"password", "password"}, {"password_mutual", "password_in"}} {
		secret := "another " + keys[1]
		initiator.Guest.Run(t, `
			printf %s "$4" >"/sys/kernel/config/target/iscsi/$1/tpgt_1/auth/$2"
			iscsiadm -m node -o update -n "node.session.auth.$3" -v "$4"
			ss -nK dport = :3260 | grep -q 3260`, disk.Name, keys[0], keys[1], secret)
		initiator.Daemon.Until(t, `[[ $(<"$1/$2") == "$3" && $(<"$1/state") == LOGGED_IN ]]`, session.Sysfs(), keys[1], secret)
		l.Guest.Run(t, `dd if="$1" iflag=direct count=1 of=/dev/null`, session.Disk(t, disk.LUN))
		if log := initiator.Daemon.Output(); strings.Contains(log, secret) {
			t.Errorf("the secret is shown:\n%s", log)
		}
	}
}
