package attach

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/cli"
)

func manyPorts() (ports []fakePort) {
	for lid := range uint16(40) {
		ports = append(ports, fakePort{lid: 10 + lid})
	}
	return ports
}

func TestAManagerThatDiesFailsTheScanSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, manyPorts()...)
		defer r.client.Close()
		r.subnet.pathless, r.subnet.mortal = true, true
		start := time.Now()
		err := r.Once(t.Context(), r.client, func(Report) {})
		if took := time.Since(start); err == nil || took > 30*time.Second {
			t.Errorf("after %v: %v", took, err)
		}
	})
}

func TestQueriesOfADeadManagerDoNotDelayTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, manyPorts()...)
		f := r.subnet
		f.pathless = true
		defer r.watch()()
		f.locked(func() { f.manager, f.pathless = 7, false })
		pass(r.Poll)
		if got := strings.Count(r.take(&r.stdout), "\n"); got != len(f.ports) {
			t.Errorf("%d targets at the first poll after the move", got)
		}
	})
}

func TestAFaultThatReturnsIsLoggedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3})
		r.Rescan = time.Minute
		defer r.watch()()
		for range 2 {
			r.subnet.locked(func() { r.subnet.pathless = true })
			pass(2 * r.Rescan)
			r.wantOnce(&r.stderr, "the way to LID 3: the subnet manager at LID 1: no answer")
			r.subnet.locked(func() { r.subnet.pathless = false })
			pass(r.Rescan / 2)
		}
	})
}

func TestOneRefusedPartitionHidesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3})
		r.subnet.refusedPKey = 0x8001
		r.scan()
		r.wantOutput(lines(3))
		r.wantOnce(&r.stderr, "P_Key 8001: the subnet manager at LID 1: invalid field")
	})
}

func TestSilentControllersAreGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3, silentSlots: 250})
		start := time.Now()
		if r.scan(); time.Since(start) != 45*time.Second {
			t.Errorf("the scan took %v, want the tries of three controllers", time.Since(start))
		}
		r.wantOutput(lines(3))
		r.wantOnce(&r.stderr, "controller 5: asking", "the controllers from 6 on were not asked")
	})
}

// FuzzServiceName checks that a peer's text stays text, in every format and in add_target.
func FuzzServiceName(f *testing.F) {
	for _, name := range []string{"SRP.T10:Ab", "SRP.T10:1,ch_count=9", "SRP.T10:\x1b[2J\n", "SRP.T10:1 \u009b\x7f\u202e\U000e0001\xff"} {
		f.Add(name)
	}
	plain := regexp.MustCompile(`^(id_ext=[[:xdigit:]]{1,16},ioc_guid=0+cd,dgid=fe80+3,pkey=ffff,service_id=0+ef\n)?$`)
	f.Fuzz(func(t *testing.T, name string) {
		for _, format := range []Format{Verbose, Logins, Explain, JSON} {
			r := newRig(t, fakePort{lid: 3, services: []string{name}})
			r.Format, r.Console.Debug = format, format == Verbose
			r.scan()
			out := r.take(&r.stdout)
			if all := strings.ReplaceAll(out+r.take(&r.stderr), "\n", ""); all != cli.Printable(all) ||
				format == Logins && !plain.MatchString(out) || format == JSON && !json.Valid([]byte(out)) {
				t.Errorf("format %d gave %q", format, all)
			}
		}
	})
}

func TestAPortThatNeedsGlobalRouteHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3})
		r.subnet.needsGID = true
		r.scan()
		r.wantOutput(lines(3))
	})
}
