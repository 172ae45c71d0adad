package lab_test

// Persistent reservations as a cluster uses them, through sg_persist.

import (
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// The first command after a preemption or a restart gets a unit attention instead of an answer.
const takeAttentions = `for disk in "$1" "$2"; do sg_turs "$disk" || sg_turs "$disk" || sg_turs "$disk"; done >&2
`

// checkFencing takes the guest's two devices for one empty disk, each from
// another initiator. restart kills the target and waits until both are back.
func checkFencing(t *testing.T, r *rig, survivor, victim, file string, restart func()) {
	t.Helper()
	const (
		block               = 4 * kib
		reservationConflict = 24 // sg3_utils' exit status
	)
	scratch, data := r.Guest.TempDir(t), noise(10, 4*block)
	r.Guest.WriteFile(t, scratch+"/data", data)
	// Type 5 is Write Exclusive, Registrants Only, as fence_scsi takes it.
	r.Guest.Run(t, takeAttentions+`
		out() { sg_persist --no-inquiry --out "$@"; }
		out --register --param-sark=a --param-aptpl "$1"
		out --register --param-sark=b --param-aptpl "$2"
		out --reserve --param-rk=b --prout-type=5 "$2"
		dd if="$3/data" of="$2" oflag=direct bs=4K count=1
		out --preempt-abort --param-rk=a --param-sark=b --prout-type=5 "$1"`, survivor, victim, scratch)

	checkFence := func(when, nextBlock string) {
		t.Helper()
		r.Guest.Run(t, takeAttentions+`dd if="$3/data" of="$1" oflag=direct bs=4K count=1 skip="$4" seek="$4"`, survivor, victim, scratch, nextBlock)
		write := r.Guest.Try(t, `sg_write_verify --lba=24 --num=8 --ilen=4096 --in="$2/data" "$1"`, victim, scratch)
		if write.Status != reservationConflict {
			t.Errorf("%s, want a reservation conflict for the fenced host, have %v", when, write)
		}
		if write := r.Guest.Try(t, `dd if="$2/data" of="$1" oflag=direct bs=4K count=1 seek=3`, victim, scratch); write.Status == 0 {
			t.Errorf("%s, the fenced host can write", when)
		}
		state := r.Guest.Run(t, `sg_persist -n --read-keys "$1"; sg_persist -n --read-reservation "$1"`, victim)
		for _, want := range []string{"1 registered reservation key", "Key=0xa", "Write Exclusive, registrants only"} {
			if !strings.Contains(state, want) {
				t.Errorf("%s, no %q in\n%s", when, want, state)
			}
		}
	}
	checkFence("after the preemption", "1")
	restart()
	checkFence("after kill -9", "2")
	checkSame(t, "the backing file", r.server.ReadFile(t, file), slices.Concat(data[:3*block], make([]byte, mib-3*block)))
}

func TestFencingOverISCSI(t *testing.T) {
	r := overIWARP.prepare(t)
	const otherInitiator = lab.GuestInitiator + "-2"
	r.flags = []string{"--data-dir", r.dir, "--allow", otherInitiator}
	file := r.emptyFile(t, "disk", mib).Dev
	iserd := r.serveDisks(t, file)
	initiator := r.OpenISCSI(t)
	survivor := initiator.As(t, otherInitiator).Login(t, lab.TCP, r.target, recoverySettings...)
	victim := initiator.Login(t, lab.ISER, r.target, recoverySettings...)
	if name := survivor.Attribute(t, "initiatorname"); name != otherInitiator {
		t.Fatalf("the second initiator is %s", name)
	}
	// The sessions end first, while the restarted target still runs.
	defer initiator.Guest.Try(t, "iscsiadm -m node -u")
	checkFencing(t, r, survivor.Disk(t, 0), victim.Disk(t, 0), file, func() {
		iserd.Kill(t)
		awaitSessionState(t, r.Lab, "FAILED", survivor, victim)
		r.serveDisks(t, file)
		awaitSessionState(t, r.Lab, "LOGGED_IN", survivor, victim)
	})
}

func awaitSessionState(t *testing.T, l *lab.Lab, state string, sessions ...*lab.Session) {
	t.Helper()
	for _, s := range sessions {
		l.Guest.Until(t, `[[ $(<"$1/state") == "$2" ]] && { [[ $2 != LOGGED_IN ]] || ! grep -vx running "$1"/device/target*/*:*/state; }`, s.Sysfs(), state)
	}
}

// The guest has another initiator name at each of srptd's two ports.
func TestFencingOverSRP(t *testing.T) {
	r := prepareSRP(t, overIWARP)
	file := r.emptyFile(t, "disk", mib).Dev
	serve := func() {
		r.srptd = r.Host.StartDaemon(t, "srptd", "--data-dir", r.dir, "--allow", lab.GuestIP,
			"--listen", r.ports[0].String(), "--listen", r.ports[1].String(), file)
	}
	serve()
	// A subtest, so that the logins end while the restarted target still runs.
	t.Run("two ports", func(t *testing.T) {
		login := lab.SRPLogin{Options: "ch_count=1"}
		paths := []srpPath{r.login(t, r.ports[0], login), r.login(t, r.ports[1], login)}
		checkFencing(t, r.rig, paths[0].host.Disks(t, 1)[0], paths[1].host.Disks(t, 1)[0], file, func() {
			r.Guest.Run(t, `for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/reconnect_delay"; done`)
			r.srptd.Kill(t)
			serve()
			for _, path := range paths {
				path.awaitCredits(t)
			}
			r.Guest.Until(t, `! grep -vx running /sys/class/srp_remote_ports/*/state`)
		})
	})
}
