package lab_test

// Two gateways of one Ceph image, as the guest's kernel sees them.

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/lab"
)

// prepareMultipath loads the modules, and starts udev, until t ends.
func prepareMultipath(t *testing.T, l *lab.Lab) {
	t.Helper()
	const modules = "dm_round_robin dm_service_time dm_multipath scsi_dh_alua"
	l.Guest.Run(t, "modprobe -a "+modules)
	t.Cleanup(func() { l.Guest.Until(t, "modprobe -r "+modules) })
	l.StartUdev(t)
}

// attachBoth follows the host's part of the recipe, and returns the multipath device.
func (r *cephRig) attachBoth(t *testing.T, e *examples) string {
	t.Helper()
	prepareMultipath(t, r.Lab)
	host := r.OpenISCSI(t).Guest
	t.Cleanup(func() { host.Try(t, "iscsiadm -m node --logout") })
	startMultipathd(t, r.Lab, noSystemd+e.take("multipath.conf"))
	host.Run(t, e.take("--login"))
	r.awaitBothPaths(t)
	return strings.TrimSpace(host.Until(t, `disk=/dev/mapper/$(multipath -ll -v 1); : <"$disk"; echo "$disk"`))
}

func (r *cephRig) awaitBothPaths(t *testing.T) {
	t.Helper()
	r.Guest.Until(t, `[[ $(dmsetup status --target multipath | grep -oE '[0-9]+:[0-9]+ A ' | wc -l) == 2 ]] || { dmsetup status; false; }`)
}

func useTwoGateways(t *testing.T, blocks []string) {
	needFull(t, "TestGatewaysUnderMultipath follows the host's part")
	r := prepareCeph(t, siwLab(t))
	keyring := r.Home + "/iserd.keyring"
	e := examplesFrom(t, blocks, "/etc/ceph/ceph.client.iserd.keyring", keyring, "192.0.2.1", r.machines[0].IP, "/etc/default/iserd", r.Home+"/options")
	r.Admin.Run(t, e.take("rbd create"))
	first := e.take("ISERD_OPTIONS")
	second := strings.NewReplacer("--gateway 1", "--gateway 2", r.machines[0].IP, r.machines[1].IP).Replace(first)
	for i, script := range []string{first, second} {
		options := r.Admin.Run(t, noSystemd+script+`. "$1/options"; echo $ISERD_OPTIONS`, r.Home)
		state := r.Host.TempDir(t)
		r.machines[i].Start(t, `CEPH_ARGS=--keyring=$1 exec "$2" --state-dir "$3" --data-dir "$3/data" `+options, keyring, r.Build(t, "rdmastor/iserd"), state).
			Until(t, `grep -x ready "$1/stores/disk0/state"`, state)
	}
	r.Guest.Run(t, `echo through both | dd of="$1" conv=nocreat,sync,fsync oflag=direct`, r.attachBoth(t, e))
	r.expectImage(t, "disk0", "through both")
}

// hostsPart returns the blocks of the recipe that a host runs, for the target of a rig.
func (r *cephRig) hostsPart(t *testing.T, replacements ...string) *examples {
	t.Helper()
	return examplesFrom(t, codeBlocks(t, recipesPage, "### "+gatewaysRecipe)[2:],
		append(replacements, "192.0.2.1", r.machines[0].IP, "iqn.2026-01.com.example:ceph", targetName)...)
}

func TestGatewaysUnderMultipath(t *testing.T) {
	t.Parallel() // with TestCephOnTheHost
	r := prepareCeph(t, siwLab(t))
	t.Run("ALUA", func(t *testing.T) { r.verifyUnderFaults(t, "steered", true) })
	t.Run("round-robin", func(t *testing.T) { r.verifyUnderFaults(t, "alternating", false) })
}

// verifyUnderFaults follows the recipe if followsALUA, and otherwise that of release 81c1b36, with fewer faults.
func (r *cephRig) verifyUnderFaults(t *testing.T, image string, followsALUA bool) {
	const size, longestStall = "8M", 15 * time.Second
	pair := r.servePair(t, r.Create(t, image, size))
	var replacements []string
	if !followsALUA {
		replacements = []string{"group_by_prio", "multibus", "prio alua", `path_selector "round-robin 0"`, "detect_prio no", "", "failback immediate", "", "fast_io_fail_tmo 1", "fast_io_fail_tmo 5"}
	}
	disk := r.attachBoth(t, r.hostsPart(t, replacements...))
	// A gateway that was started again stops before the map is removed, and udev's reads would be queued forever.
	defer r.Guest.Run(t, "multipathd disablequeueing maps; udevadm settle")
	if followsALUA {
		r.Guest.Until(t, `[[ $(cat /sys/block/sd*/device/access_state | sort | xargs) == "active/non-optimized active/optimized" ]]`)
	}
	fio := r.Guest.Start(t, "exec "+fioVerify+`--name=paths --bsrange=4K-64K --iodepth=8 --direct=1 --rate_iops=40 \
		--verify_backlog=64 --time_based --runtime=200 --output-format=json`, disk)
	const count = `awk '$1 == "write_bytes" { print $2 }' "$1/stores/disk0/stat"`
	getWrittenBytes := func(g *gateway) string { return strings.TrimSpace(r.Host.Run(t, count, g.StateDir)) }
	// awaitWrites returns once a gateway has stored some more.
	awaitWrites := func(g *gateway) {
		t.Helper()
		r.Host.Until(t, `(($(`+count+`) > $2))`, g.StateDir, getWrittenBytes(g))
	}
	var standby *gateway // which gets writes only while the other has failed
	if followsALUA {
		r.Host.Until(t, `cat "$1/stores/disk0/stat" "$2/stores/disk0/stat" | grep -E '^write_bytes [0-9]{7}'`, pair[0].StateDir, pair[1].StateDir)
		i := slices.IndexFunc(pair[:], func(g *gateway) bool { return getWrittenBytes(g) == "0" })
		if i < 0 {
			t.Fatal("the host writes through both gateways, expected one")
		}
		standby = pair[i]
	}
	for _, fault := range []struct {
		name   string
		strike func(*gateway) (mend func())
	}{
		{"killed", func(g *gateway) func() { g.Kill(t); return func() { g.start(t) } }},
		{"frozen", func(g *gateway) func() { g.Signal(syscall.SIGSTOP); return func() { g.Signal(syscall.SIGCONT) } }},
		{"cut off", func(g *gateway) func() { return g.machine.CutOff(t) }},
		{"restarted", func(g *gateway) func() { g.Restart(t); return nil }},
	} {
		if !followsALUA && fault.name != "frozen" {
			continue
		}
		for i, g := range pair {
			if g == standby {
				awaitWrites(pair[1-i])
			} else {
				awaitWrites(g)
			}
			began := time.Now()
			if mend := fault.strike(g); mend != nil {
				r.awaitHealth(t, pair[1-i], []string{"2 self", "1 self"}[i])
				r.Guest.Until(t, `dmsetup status --target multipath | grep ' F '`)
				awaitWrites(pair[1-i])
				mend()
			}
			g.AwaitReady(t)
			r.awaitBothPaths(t)
			if t.Logf("gateway %d was %s, and back after %v", i+1, fault.name, time.Since(began).Round(time.Second)); !fio.Running() {
				t.Fatalf("fio has ended: %v", fio.Result(t))
			}
		}
	}
	r.Guest.Run(t, `kill -INT "$1"`, strings.TrimSpace(r.Guest.Run(t, "pgrep -ox fio")))
	type direction struct {
		Count   int `json:"total_ios"`
		Latency struct {
			Max time.Duration `json:"max"`
		} `json:"lat_ns"`
	}
	var report struct {
		Jobs []struct {
			Error       int `json:"error"`
			Read, Write direction
		} `json:"jobs"`
	}
	output := fio.Result(t).Stdout
	if err := json.Unmarshal([]byte(output[max(0, strings.Index(output, "{")):]), &report); err != nil || len(report.Jobs) != 1 {
		t.Fatalf("%v in fio's report:\n%s", err, fio.Output())
	}
	job := report.Jobs[0]
	stall := max(job.Read.Latency.Max, job.Write.Latency.Max)
	t.Logf("%d writes, %d verified, and the longest took %v", job.Write.Count, job.Read.Count, stall)
	if job.Error != 0 || job.Read.Count == 0 || stall > longestStall {
		t.Errorf("want no error, and no I/O longer than %v:\n%s", longestStall, fio.Output())
	}
	exported := r.Admin.Run(t, `rbd export --no-progress "rbd/$1" - | sha256sum`, image)
	if read := r.Guest.Run(t, `dd if="$1" iflag=direct bs=1M | sha256sum`, disk); read != exported {
		t.Errorf("rbd export has %s, and the disk %s", exported, read)
	}
}

// The survivor comes over iSER, and the victim over SRP, to one disk.
func TestFencingAcrossGateways(t *testing.T) {
	const reservationConflict = 24 // sg3_utils' exit status
	r := prepareCeph(t, siwLab(t))
	disk := r.Create(t, "fenced", "1M")
	first := r.serve(t, 0, "--gateway", "1", disk)
	port := r.machines[1].IP + ":5555"
	var second *lab.Daemon
	serveSRP := func() {
		second = r.machines[1].StartDaemon(t, "srptd", "--gateway", "2", "--listen", port, "--allow", lab.GuestIP, disk)
		second.AwaitReady(t)
	}
	serveSRP()
	first.AwaitReady(t)
	initiator := r.OpenISCSI(t)

	// A subtest, so that the logins end while the restarted gateways still run.
	outer := t
	t.Run("iSER and SRP", func(t *testing.T) {
		session := initiator.Login(t, lab.ISER, first.target, recoverySettings...)
		survivor, victim := session.Disk(t, 0), r.LoginSRP(t, lab.SRPLogin{Line: second.LoginInfo(t, port), Options: "ch_count=1"}).Disks(t, 1)[0]
		r.Guest.Run(t, `[[ $(<"/sys/block/${1#/dev/}/device/wwid") == $(<"/sys/block/${2#/dev/}/device/wwid") ]]`, survivor, victim)
		const (
			out    = `out() { sg_persist --no-inquiry --out "$@"; }` + "\n"
			write  = `write() { printf %-512s "$2" >/run/block; sg_write_verify --lba=0 --ilen=512 --in=/run/block "$1"; }` + "\n"
			enlist = takeAttentions + out + write + `out --register-ignore --param-sark=b "$2"; write "$2" victim`
			fence  = out + `out --preempt-abort --param-rk=a --param-sark=b --prout-type=5 "$1"`
		)
		expectFence := func(when string) {
			t.Helper()
			r.Guest.Until(t, takeAttentions+write+`write "$1" "$3"`, survivor, victim, when)
			if result := r.Guest.Try(t, write+`write "$1" late`, victim); result.Status != reservationConflict {
				t.Errorf("%s, want a reservation conflict for the fenced host, have %v", when, result)
			}
			if state := r.Guest.Run(t, `sg_persist -n --read-keys "$1"`, victim); !strings.Contains(state, "1 registered reservation key") {
				t.Errorf("%s, the other gateway shows\n%s", when, state)
			}
			r.expectImage(t, "fenced", when)
		}
		r.Guest.Run(t, takeAttentions+out+`out --register --param-sark=a "$1"; out --reserve --param-rk=a --prout-type=5 "$1"`, survivor, victim)
		r.Guest.Run(t, enlist+"\n"+fence, survivor, victim)
		if attention := r.Guest.Try(t, `sg_turs -v "$1"`, victim); !strings.Contains(attention.Stderr+attention.Stdout, "Registrations preempted") {
			t.Errorf("the victim has not been told: %v", attention)
		}
		expectFence("after the preemption")

		r.Guest.Run(t, enlist, survivor, victim)
		second.Signal(syscall.SIGSTOP)
		defer second.Signal(syscall.SIGCONT)
		r.Guest.Run(t, fence, survivor)
		r.Admin.Run(t, `ceph osd blocklist ls | grep -F "$1:"`, r.machines[1].IP)
		r.awaitHealth(t, first, "1 self")
		second.Signal(syscall.SIGCONT)
		r.awaitHealth(t, first, "1 self, 2 up")
		expectFence("after the frozen gateway thawed")

		r.Guest.Run(t, `for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/reconnect_delay"; done`)
		first.Kill(t)
		second.Kill(t)
		awaitSessionState(t, r.Lab, "FAILED", session)
		first.start(outer)
		serveSRP()
		first.AwaitReady(t)
		awaitSessionState(t, r.Lab, "LOGGED_IN", session)
		r.Guest.Until(t, `! grep -vx running /sys/class/srp_remote_ports/*/state`)
		expectFence("after both were killed")
	})
}
