package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestUserspaceCHAPAgainstTgt(t *testing.T) {
	l := hostLab(t)
	iscsiadm := l.Build(t, "rdmastor/iscsiadm")
	file := l.Host.TempDir(t) + "/disk"
	l.Host.WriteFile(t, file, []byte(strings.Repeat("disk", mib/4)))
	target, _ := l.Host.StartTgt(t, lab.TCP, "127.0.0.1", file)

	const (
		user       = "alice%secret-of-alice@"
		targetUser = "?target_user=disks&target_password="
		variables  = "LIBISCSI_CHAP_PASSWORD=secret-of-alice LIBISCSI_CHAP_TARGET_USERNAME=disks LIBISCSI_CHAP_TARGET_PASSWORD=secret-of-disks"
	)
	disk := strings.TrimPrefix(target.URL(lab.TCP), "iscsi://")
	check := func(environment, url string, status int, words string) {
		t.Helper()
		op := "-o read --length 8"
		if !strings.Contains(url, target.Name) {
			op = "-o info"
		}
		result := l.Host.Try(t, `env $1 "$2" -m io $3 "iscsi://$4"`, environment, iscsiadm, op, url)
		if text := result.Stdout + result.Stderr; result.Status != status || !strings.Contains(text, words) || strings.Contains(text, "secret-") {
			t.Errorf("%s %s: status %d and %q, want %d and %q", environment, url, result.Status, text, status, words)
		}
	}

	// A target without accounts will do for one-way CHAP, but not for mutual.
	check("", user+disk, 0, "diskdisk")
	check(variables, "alice@"+disk, 24, "authentication failed")

	l.Host.Run(t, `
		account() { tgtadm --lld iscsi -m account "$@"; }
		account -o new --user alice --password secret-of-alice
		account -o new --user disks --password secret-of-disks
		account -o bind -t 1 --user alice
		account -o bind -t 1 --user disks --outgoing
		account -o bind --user alice
		account -o bind --user disks --outgoing`)
	for url, words := range map[string]string{disk: "diskdisk", target.Portal: target.Name} {
		check("", user+url, 0, words)
		check("", user+url+targetUser+"secret-of-disks", 0, words)
		check(variables, "alice@"+url, 0, words)
		check("", url, 24, "authentication failed")
		check("", "alice%secret-guessed@"+url, 24, "the target answered")
		check("", user+url+targetUser+"secret-guessed", 19, `password for "disks"`)
	}
}
