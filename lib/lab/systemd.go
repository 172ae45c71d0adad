package lab

import (
	"os"
	"path/filepath"
	"testing"
)

// The guest has this machine's /etc, whose services are none of the test's business.
const clearServices = `
rm -rf /etc/systemd/system/* /.dockerenv /usr/sbin/policy-rc.d
: >/etc/fstab
ln -s /lib/systemd/system/multi-user.target /etc/systemd/system/default.target
systemctl --root=/ --quiet enable remote-fs.target
systemctl --root=/ --quiet mask getty.target timers.target systemd-{logind,firstboot,sysusers,journal-flush}.service \
	systemd-tmpfiles-setup{,-dev}.service systemd-{udev-trigger,binfmt,journal-catalog-update}.service ldconfig.service`

// Process 1 runs /run/init once the agent has ended, which must be after this script has reported.
const handOver = `
cat >/run/init <<END
#!/bin/sh
: >"$1"
sleep infinity | setsid /run/agent tcp "$LAB_CONTROL" >/dev/null 2>&1 &
exec /lib/systemd/systemd
END
chmod +x /run/init
setsid -f sh -c 'until [ -e "$1" ]; do sleep 0.1; done; kill "$2"' - "$2" $PPID </dev/null >/dev/null 2>&1`

// BootSystemd calls prepare in a guest that has no service enabled, then makes
// systemd its process 1 and waits for the boot to end. There is no way back, so
// the lab must be the test's own, with no script running in the guest.
func (l *Lab) BootSystemd(t testing.TB, prepare func()) {
	t.Helper()
	l.Guest.Run(t, clearServices)
	prepare()
	begun, proceed := filepath.Join(l.Dir, "systemd-begun"), filepath.Join(l.Dir, "systemd-proceed")
	l.Guest.Run(t, handOver, begun, proceed)
	check(t, os.WriteFile(proceed, nil, 0o600))
	l.Eventually(t, func() error {
		_, err := os.Stat(begun)
		return err
	})
	l.Guest.Until(t, `sleep 1; [[ -S /run/systemd/private ]] && systemctl --quiet is-active multi-user.target`)
}
