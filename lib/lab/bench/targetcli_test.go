package bench

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
)

var configuredLUNs = flag.Int("luns", 30, "how many LUNs are configured while targetcli makes a change; with 1000, the stock one takes many minutes")

const manyTarget = "iqn.2026-01.test.lab:many"

// manyLUNsInLIO goes straight to configfs, since a restore of so many takes far longer.
const manyLUNsInLIO = `
mkdir -p /etc/target/pr
modprobe -a target_core_mod iscsi_target_mod
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
/usr/bin/python3 -c '
import os, sys
top = "/sys/kernel/config/target"
for i in range(int(sys.argv[2])):
    store, lun = f"{top}/core/rd_mcp_{i}/r{i}", f"{top}/iscsi/{sys.argv[1]}/tpgt_1/lun/lun_{i}"
    os.makedirs(store)
    for name, text in ("control", "rd_pages=1"), ("enable", "1"):
        with open(f"{store}/{name}", "w") as f:
            f.write(text)
    os.makedirs(lun)
    os.symlink(store, lun + "/disk")
' "$@"`

// BenchmarkGuestTargetcli has both command lines make one change. The guest's CPUs are emulated, so only the ratio counts.
func BenchmarkGuestTargetcli(b *testing.B) {
	l := lab.New(b, lab.RXE)
	var objects, luns []string
	for i := range *configuredLUNs {
		objects = append(objects, fmt.Sprintf(`{"plugin": "ramdisk", "name": "r%d", "size": 4096}`, i))
		luns = append(luns, fmt.Sprintf(`{"index": %d, "storage_object": "/backstores/ramdisk/r%[1]d"}`, i))
	}
	file := l.Guest.TempDir(b) + "/saveconfig.json"
	l.Guest.WriteFile(b, file, fmt.Appendf(nil, `{"storage_objects": [%s], "targets": [{"fabric": "iscsi", "wwn": %q, "tpgs": [{"luns": [%s]}]}]}`,
		strings.Join(objects, ","), manyTarget, strings.Join(luns, ",")))
	change := func(name string, command ...string) {
		began := time.Now()
		p := l.Guest.Start(b, `"$@"`, append(command, "/iscsi/"+manyTarget+"/tpg1/luns delete lun0")...)
		for p.Running() && time.Since(began) < time.Hour { // targetcli can take longer than the lab waits.
			time.Sleep(10 * time.Millisecond)
		}
		b.ReportMetric(time.Since(began).Seconds(), name+"-s")
		if out := p.Wait(b); !strings.HasSuffix(out, "Deleted LUN 0.\n") {
			b.Fatalf("%s has printed %q", name, out)
		}
	}
	iserd := l.Guest.StartDaemon(b, "iserd", "--config", file)
	change("iserd-cli", l.Build(b, "rdmastor/iserd"), "cli", "--state-dir", iserd.StateDir)
	iserd.Stop(b)
	l.Guest.Run(b, manyLUNsInLIO, manyTarget, fmt.Sprint(*configuredLUNs))
	change("targetcli", "dbus-run-session", "--", "sh", "-c", `DBUS_SYSTEM_BUS_ADDRESS=$DBUS_SESSION_BUS_ADDRESS exec /usr/bin/targetcli "$1"`, "-")
	b.ReportMetric(0, "ns/op")
}
