package lab_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// asInAContainer gives open-iscsi's iscsiadm, from the directory $1, a database that the daemon cannot see.
const asInAContainer = `
mkdir -p /run/container
cp /etc/iscsi/iscsid.conf /run/container
exec unshare --mount bash -euo pipefail -c 'mount --bind /run/container /etc/iscsi; PATH=$1:$PATH; eval "$2"' - "$@"`

func TestStockIscsiadmDrivesOurDaemon(t *testing.T) {
	clients := map[string]string{"2.1.8": "/usr/sbin"}
	get := rxeLab
	if lab.Full() {
		clients["2.1.3"] = lab.OldISCSIAdm(t)
		get = func(t *testing.T) *lab.Lab { t.Helper(); return lab.New(t, lab.RXE) } // A running guest would not see the new files.
	}
	l := get(t)
	disk := lioDisk(t, l, lab.TCP)
	requireCHAP(t, l, disk.Target)
	initiator := l.Initiator(t, lab.Ours)
	for version, bin := range clients {
		for _, iface := range []string{"default", "iser"} {
			t.Run(version+" "+iface, func(t *testing.T) {
				try := func(script string) lab.Result {
					t.Helper()
					return l.Guest.Try(t, asInAContainer, bin, "I="+iface+" P="+disk.Portal+"; "+script)
				}
				run := func(script string, wants ...string) string {
					t.Helper()
					result := try(script)
					if result.Status != 0 || result.Stderr != "" || slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(result.Stdout, want) }) {
						t.Fatalf("%s: want %q, got %v", script, wants, result)
					}
					return result.Stdout
				}
				t.Cleanup(func() { initiator.Guest.Run(t, "rm -r /run/container; iscsiadm -m session -u || true") })
				run("iscsiadm -V; iscsiadm -m discovery -t st -p $P -I $I", "version "+version, disk.Portal+",1 "+disk.Name)
				if refused := try("iscsiadm -m node -l"); refused.Status != 24 {
					t.Errorf("a login without CHAP: %v", refused)
				}
				update := "iscsiadm -m node -o update -n node.session.queue_depth -v 17"
				for _, setting := range mutualCHAP {
					key, value, _ := strings.Cut(setting, "=")
					update += " -n " + key + ` -v "` + value + `"`
				}
				run(update+"; iscsiadm -m node -l", "successful")
				run("iscsiadm -m session -P 3; cat /sys/class/scsi_disk/*/device/queue_depth",
					"Connection State: LOGGED IN", "Session State: NO CHANGE", "Attached scsi disk", "Timeout: 10\n", "\n17\n")

				stats := run("iscsiadm -m session -s")
				if ours := initiator.Guest.Run(t, "iscsiadm -m session -s"); stats != ours || !regexp.MustCompile(`scsicmd_pdus: [1-9]`).MatchString(stats) {
					t.Errorf("the statistics are\n%s\nand by our iscsiadm\n%s", stats, ours)
				}
				asNobody := "setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps=+dac_override,+sys_admin --ambient-caps=+dac_override,+sys_admin "
				if denied := try(asNobody + "iscsiadm -m session -u"); denied.Status != 13 {
					t.Errorf("a logout by another user: %v", denied)
				}
				run(`iscsiadm -m session -r "$(echo /sys/class/iscsi_session/*)" -o new; [[ $(iscsiadm -m session | wc -l) == 2 ]]`)
				run(`iscsiadm -m node -u; [[ -z $(ls /sys/class/iscsi_session) ]]`, "successful")
			})
		}
	}
	l.Guest.Run(t, "/usr/sbin/iscsiadm -k 0")
	initiator.Daemon.Wait(t)
}
