package lab_test

import (
	"os"
	"strings"
	"testing"

	"rdmastor/lab"
)

// The unit is the one that is packaged, with all its restrictions.
func TestRAMDisksOutliveACrashUnderSystemd(t *testing.T) {
	if !lab.Full() {
		t.Skip("it boots a guest of its own; make test-full runs it")
	}
	lab.Install(t, "systemd")
	l := lab.New(t, lab.RXE)
	iserd, iscsiadm := l.Build(t, "rdmastor/iserd"), l.Build(t, "rdmastor/iscsiadm")
	unit, err := os.ReadFile("../../iserd/packaging/iserd.service")
	if err != nil {
		t.Fatal(err)
	}
	l.BootSystemd(t, func() {
		l.Guest.Run(t, `install "$1" /usr/local/bin/iserd; install "$2" /usr/local/bin/iscsiadm`, iserd, iscsiadm)
		l.Guest.WriteFile(t, "/etc/systemd/system/iserd.service", []byte(strings.ReplaceAll(string(unit), "@BINDIR@", "/usr/local/bin")))
	})
	l.Guest.Run(t, `
		PATH=/usr/local/bin:$PATH url=iscsi://127.0.0.1/$1/0
		echo "ISERD_OPTIONS=ram:8M --name $1" >/etc/default/iserd
		holds() { iscsiadm -m io -o read --length 1M "$url" | cmp - "$1"; }
		systemctl start iserd
		head -c 1M /dev/urandom >/run/pattern
		iscsiadm -m io -o write "$url" </run/pattern
		wwid=$(</run/iserd/stores/disk0/wwid) pid=$(</run/iserd/pid)

		iserd restart
		[[ $(systemctl show -P MainPID iserd) == "$pid" ]]; systemctl is-active iserd; holds /run/pattern
		kill -KILL "$pid"
		for _ in {1..300}; do ! iserd status >/dev/null || [[ $(</run/iserd/pid) == "$pid" ]] || break; sleep 0.2; done
		[[ $(</run/iserd/pid) != "$pid" ]]; holds /run/pattern
		systemctl restart iserd
		[[ $(</run/iserd/stores/disk0/wwid) == "$wwid" && $(systemctl show -P NFileDescriptorStore iserd) == 1 ]]; holds /run/pattern

		systemctl stop iserd; systemctl start iserd
		[[ $(</run/iserd/stores/disk0/wwid) != "$wwid" ]]; holds <(head -c 1M /dev/zero)
		systemctl stop iserd`, targetName)
}
