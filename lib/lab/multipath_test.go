package lab_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// multipathd knows the disk as LIO's, and takes the rest from its own table: ALUA above all.
const multipathConf = `defaults {
	find_multipaths no
	polling_interval 1
	max_polling_interval 1
}
overrides {
	path_selector "round-robin 0"
}
`

// startMultipathd runs Debian's daemon in the guest until t ends, once the script has written its configuration.
// Its maps go before the sessions do.
func startMultipathd(t *testing.T, l *lab.Lab, configure string) {
	t.Helper()
	t.Cleanup(func() {
		l.Guest.Run(t, `
			udevadm settle
			multipath -F
			rm -rf /etc/multipath.conf /etc/multipath /run/multipath /run/multipathd.pid`)
	})
	l.Guest.Run(t, configure+"udevadm settle")
	l.Guest.Start(t, "exec multipathd -d")
}

// The job is slow enough to be still writing when the path goes.
const multipathJob = "--name=multipath --size=8M --bsrange=4K-64K --iodepth=8"

// losePath runs the job on $1. Once the path $2 has carried some of it, packets to $3 vanish.
const losePath = `
writes() { read -ra stat <"/sys/block/${1#/dev/}/stat"; echo "${stat[4]}"; }
` + fioVerify + multipathJob + ` --direct=1 --rate=,2m &
while (($(writes "$2") < 8)); do kill -0 $!; sleep 0.05; done
ip neighbour replace "$3" lladdr 02:00:00:00:00:01 dev eth0
before=$(writes "$4")
wait $!
echo $(($(writes "$4") - before))`

func TestMultipath(t *testing.T) {
	r := overIWARP.prepare(t)
	const secondIP = "192.0.2.3"
	r.Host.Run(t, `ip addr add "$1/24" dev data`, secondIP)
	t.Cleanup(func() { r.Host.Run(t, `ip addr del "$1/24" dev data`, secondIP) })
	prepareMultipath(t, r.Lab)

	disk := r.emptyFile(t, "disk", 8*mib)
	disk.WWN = hugeRAMDisk.WWN
	wwid := "3" + strings.TrimPrefix(hugeRAMDiskWWID, "naa.")
	second := lab.Target{Portal: secondIP + ":3260", Name: targetName}
	r.Host.StartDaemon(t, "iserd", "--config", saveconfig(t, r.Lab, []string{targetName}, disk), "--listen", r.target.Portal, "--listen", second.Portal)
	initiator := r.OpenISCSI(t)
	kept := initiator.Login(t, lab.ISER, r.target).Disk(t, 0)
	lost := initiator.Login(t, lab.ISER, second, "node.conn[0].timeo.noop_out_interval=2", "node.conn[0].timeo.noop_out_timeout=5").Disk(t, 0)
	startMultipathd(t, r.Lab, "cat >/etc/multipath.conf <<EOF\n"+multipathConf+"EOF\n")

	// A line for each path: its map, the kernel's view, the checker's, and the priority of ALUA's "active/optimized".
	awaitPaths := func(stateOfLost string) {
		t.Helper()
		want := []string{kept[len("/dev/"):] + " " + wwid + " active 50", lost[len("/dev/"):] + " " + wwid + " " + stateOfLost + " 50"}
		r.Eventually(t, func() error {
			result := r.Guest.Try(t, `multipathd show paths raw format "%d %m %t %p"`)
			if got := strings.Split(strings.TrimSpace(result.Stdout), "\n"); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
				return fmt.Errorf("want the paths %q, have %v", want, result)
			}
			return nil
		})
	}
	awaitPaths("active")
	mapped := "/dev/mapper/" + wwid
	r.Guest.Until(t, `: <"$1"`, mapped)
	if topology := r.Guest.Run(t, "multipath -ll"); strings.Count(topology, "LIO-ORG") != 1 || !strings.Contains(topology, "hwhandler='1 alua'") {
		t.Errorf("want one disk with the ALUA handler, have\n%s", topology)
	}

	mend := func() { r.Guest.Run(t, `ip neighbour flush dev eth0 to "$1" nud all`, secondIP) }
	t.Cleanup(mend)
	if later := strings.TrimSpace(r.Guest.Run(t, losePath, mapped, lost, secondIP, kept)); later == "0" {
		t.Error("fio had written everything before the path was lost")
	}
	r.Host.Run(t, fioVerify+multipathJob+" --verify_only", disk.Dev)
	awaitPaths("failed")
	mend()
	awaitPaths("active")
	r.Guest.Run(t, fioVerify+multipathJob+" --direct=1 --verify_only", lost)
}
