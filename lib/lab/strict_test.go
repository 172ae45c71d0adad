package lab_test

import (
	"fmt"
	"strings"
	"testing"

	"rdmastor/lab"
)

func labFor(t *testing.T, p lab.Profile) *lab.Lab {
	t.Helper()
	if p.Over == lab.SIW {
		return siwLab(t)
	}
	return rxeLab(t)
}

func onEachProfile(t *testing.T, test func(*testing.T, *lab.Lab, lab.Profile)) {
	for _, p := range lab.Profiles {
		t.Run(p.Name, func(t *testing.T) {
			if !lab.Full() && (p.Name == "mlx4" || p.Name == "cxgb4") {
				t.Skip("make test-full runs it; a profile with lower limits runs on the same transport")
			}
			test(t, labFor(t, p), p)
		})
	}
}

func runConformance(t *testing.T, l *lab.Lab, p lab.Profile, flags ...string) lab.Result {
	t.Helper()
	return l.StrictAdapter(t, p).Guest.Try(t, `RDMASTOR_TEST_RDMA_ADDR=$2 exec "$1" -test.v -test.timeout 200s "${@:3}"`,
		append([]string{l.BuildTest(t, "rdmastor/verbs/rdmacore"), lab.GuestIP}, flags...)...)
}

func TestConformanceOnStrictAdapters(t *testing.T) {
	onEachProfile(t, func(t *testing.T, l *lab.Lab, p lab.Profile) {
		result := runConformance(t, l, p, "-test.run", "^TestConformance$|^TestDepthsAreClamped$")
		if result.Status != 0 || !strings.Contains(result.Stdout, "--- PASS: TestConformance ") {
			t.Errorf("status %d\n%s\n%.2000s", result.Status, result.Stdout, result.Stderr)
		}
	})
}

func TestTooSmallALimitFailsConformance(t *testing.T) {
	for _, c := range []struct {
		test, words string
		shrink      func(*lab.Profile)
	}{
		{"Info", "agreed Reads", func(p *lab.Profile) { p.MaxORD = 1 }},
		{"Sizes", "cannot register", func(p *lab.Profile) { p.MaxRegion = 64 * kib }},
	} {
		p := lab.Profiles[0]
		c.shrink(&p)
		if result := runConformance(t, labFor(t, p), p, "-test.run", "^TestConformance$/^"+c.test+"$"); result.Status == 0 || !strings.Contains(result.Stdout, c.words) {
			t.Errorf("%s with %+v: %v", c.test, p, result)
		}
	}
}

// A strictRig has a target on a strict adapter, and a disk of the guest's kernel on that.
type strictRig struct {
	*lab.Lab
	adapter    *lab.StrictAdapter
	profile    lab.Profile
	daemon     *lab.Daemon
	disk, file string
	content    []byte
}

func serveStrictly(t *testing.T, l *lab.Lab, p lab.Profile, tool string, flags ...string) *strictRig {
	t.Helper()
	r := &strictRig{Lab: l, adapter: l.StrictAdapter(t, p), profile: p, file: l.Guest.TempDir(t) + "/disk", content: noise(12, knownContentSize)}
	l.Guest.WriteFile(t, r.file, r.content)
	r.daemon = r.adapter.Guest.StartDaemon(t, tool, append(flags, "--rdma", "verbs", "--allow", "any", r.file)...)
	return r
}

const countedIOs = 200

// count runs the same I/O twice, and counts the second, steady, run.
func (r *strictRig) count(t *testing.T, operands string) lab.AdapterCounts {
	t.Helper()
	dd := func(count int) { r.Guest.Run(t, fmt.Sprintf(`dd %s count=%d`, operands, count), r.disk) }
	dd(2)
	return r.adapter.Count(t, func() { dd(countedIOs) })
}

// checkWork wants each I/O to take the least work that its protocol allows.
func (r *strictRig) checkWork(t *testing.T, reply int, invalidates bool) {
	t.Helper()
	for _, c := range []struct {
		operands      string
		writes, reads int
	}{
		{`if=/dev/zero of="$1" oflag=direct bs=4K`, 0, 0},
		{`if=/dev/zero of="$1" oflag=direct bs=16K`, 0, countedIOs},
		{`if="$1" of=/dev/null iflag=direct bs=4K`, countedIOs, 0},
	} {
		want := lab.AdapterCounts{Sends: countedIOs, Writes: c.writes, Reads: c.reads}
		if reply <= r.profile.MaxInline {
			want.Inline = countedIOs
		}
		if invalidates {
			want.Invalidations = c.writes + c.reads
		}
		if got := r.count(t, c.operands); got != want {
			t.Errorf("dd %s: got %+v, want %+v", c.operands, got, want)
		}
	}
}

func (r *strictRig) checkContent(t *testing.T) {
	t.Helper()
	if counts := r.adapter.Count(t, func() { checkKnownContent(t, r.Lab, r.disk, r.Guest, r.file, r.content) }); counts.Relaxed == 0 {
		t.Errorf("no buffer had relaxed ordering: %+v", counts)
	}
	r.Guest.Run(t, fioVerify+"--direct=1 --iodepth=128 --name=deep --size=4M --bsrange=4K-32K", r.disk)
}

func TestLinuxOnStrictAdapters(t *testing.T) {
	onEachProfile(t, func(t *testing.T, l *lab.Lab, p lab.Profile) {
		if p.Over == lab.SIW {
			needFull(t, "the conformance suite runs on this profile")
		}
		t.Run("iSER", func(t *testing.T) {
			target := lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName}
			r := serveStrictly(t, l, p, "iserd", "--listen", target.Portal, "--name", targetName, "--ping-after", "1h")
			session := l.OpenISCSI(t).Login(t, lab.ISER, target)
			r.disk = session.Disk(t, 0)
			r.checkContent(t)
			r.checkWork(t, 76, true)
			session.CheckHealthy(t)
		})
		t.Run("SRP", func(t *testing.T) {
			const port = lab.GuestIP + ":5555"
			r := serveStrictly(t, l, p, "srptd", "--listen", port, "--ping-after", "1h")
			r.disk = l.LoginSRP(t, lab.SRPLogin{Line: r.daemon.LoginInfo(t, port), Options: "ch_count=1"}).Disks(t, 1)[0]
			r.checkContent(t)
			r.checkWork(t, 36, false)
			l.CheckSRPHealthy(t)
		})
	})
}

func TestOwnInitiatorOnAStrictAdapter(t *testing.T) {
	p := lab.Profiles[0]
	l := labFor(t, p)
	target := lab.Target{Portal: lab.GuestIP + ":3260", Name: targetName}
	r := serveStrictly(t, l, p, "iserd", "--listen", target.Portal, "--name", targetName)
	client := l.StrictAdapter(t, p)
	const bench = `exec "$1" -m io -o bench --rw randread --bs 4K --depth 8 --time "$3" "$2"`
	iscsiadm := l.Build(t, "rdmastor/iscsiadm")

	// The commands before the run register a buffer each.
	if counts := client.Count(t, func() { client.Guest.Run(t, bench, iscsiadm, target.URL(lab.ISER), "2s") }); counts.Sends < 50 || counts.Registrations > 15 {
		t.Errorf("a benchmark asked for %+v", counts)
	}

	load := client.Guest.Start(t, bench, iscsiadm, target.URL(lab.ISER), "2m")
	r.daemon.Session(t, targetName)
	r.adapter.Fail(t)
	r.daemon.WaitOutput(t, `level=ERROR msg="an RDMA device has failed`)
	r.daemon.Until(t, `grep "the RDMA device has failed" "$1/last_errors"`, r.daemon.StateDir)
	load.Result(t)
}

// ib_srp asks for a channel for each CPU, and each locks its receive buffers.
func TestLockedMemoryIsCounted(t *testing.T) {
	r := &outageRig{Lab: rxeLab(t), ip: lab.GuestIP}
	r.server = r.Guest
	p := r.serveSRP(t)
	r.LoginSRP(t, lab.SRPLogin{Line: p.line, Options: "ch_count=2"}).Disks(t, 1)
	r.Eventually(t, func() error {
		locked := kib * number(t, r.Guest.Run(t, `awk '/^VmPin/ { print $2 }' "/proc/$1/status"`, fmt.Sprint(p.daemon.PID(t))))
		if counted := r.metrics(t, p).buffers; locked == 0 || counted < locked || counted > 3*mib {
			return fmt.Errorf("two idle channels lock %d bytes, and %d are counted", locked, counted)
		}
		return nil
	})
}
