package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/srpdm/internal/login"
	"rdmastor/srpdm/internal/subnet"
)

func (r *rig) scan() {
	defer r.client.Close()
	if err := r.Once(r.t.Context(), r.client, func(report Report) { r.Print(report) }); err != nil {
		r.t.Error(err)
	}
}

// background starts work, and returns what stops it.
func background(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var group sync.WaitGroup
	group.Go(func() { work(ctx) })
	synctest.Wait()
	return func() { cancel(); group.Wait() }
}

func (r *rig) watch() (stop func()) {
	return background(func(ctx context.Context) {
		r.Watch(ctx, r.client, func() (*subnet.Client, error) { return nil, errors.New("gone") })
	})
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestDeadPortsDelayNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3, dead: true}, fakePort{lid: 4}, fakePort{lid: 5, dead: true}, fakePort{lid: 6})
		start := time.Now()
		stop := background(func(context.Context) { r.scan() })
		pass(r.Straggle)
		r.wantOutput(lines(4, 6))
		stop()
		if took := time.Since(start); took != 15*time.Second {
			t.Errorf("the scan took %v, want one port's three tries", took)
		}
		r.wantOnce(&r.stderr, "LID 3 (fe800000000000000000000000000003), P_Key ffff: asking for its I/O unit: no answer in 15s", "LID 5")
	})
}

func TestWhichPortsAreListed(t *testing.T) {
	for _, old := range []bool{false, true} {
		for probe, want := range map[string]string{"none": lines(3), "one": lines(3, 4), "all": lines(3, 4, 5)} {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t, fakePort{lid: 3}, fakePort{lid: 4, hidden: true}, fakePort{lid: 5, hidden: true}, fakePort{lid: 6, foreign: true})
				r.subnet.old, r.Rules.ProbeAll = old, probe == "all"
				if probe == "one" {
					r.Rules.Probe = [][16]byte{{0xfe, 0x80, 15: 4}}
				}
				r.scan()
				r.wantOutput(want)
				if probe != "none" {
					r.wantOnce(&r.stderr, "0004), P_Key ffff, probed: it answers but does not advertise")
				}
			})
		}
	}
}

func TestExplain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3}, fakePort{lid: 4, hidden: true}, fakePort{lid: 5, foreign: true}, fakePort{lid: 6, services: []string{"other"}})
		r.Format, r.InitiatorExt = Explain, true
		r.scan()
		r.wantOnce(&r.stdout, "ACL needs ib.00000000000000030000000000000002", "LID 4, from hca0 port 1: skipped: it does not advertise",
			"LID 5, from hca0 port 1: skipped: it shares no partition", "has no SRP service")
	})
}

func TestLongListingKeepsPeersTextAsText(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3, services: []string{"a", "b", "c", "SRP.T10:1,ch_count=9", "SRP.T10:2"}})
		r.Format, r.Connect = Verbose, true
		r.scan()
		r.wantOutput(`IO Unit Info:
    port LID:        0003
    port GID:        fe800000000000000000000000000003
    change ID:       0001
    max controllers: 0x02
    controller[  1]: not installed
    controller[  2]: present

    controller[  2]
        GUID:      00000000000000cd
        vendor ID: 0002c9
        device ID: 000007
        IO class : 0100
        Maximum size of Send Messages in bytes: 4148
        ID:        two\nlines
        service entries: 5
            service[  3]: 00000000000000ef / SRP.T10:1,ch_count=9
            service[  4]: 00000000000000ef / SRP.T10:2

`)
		r.wantOnce(&r.stderr, `service 3: id_ext is "1,ch_count=9"`, "connected hca0 port 1 to", "to id_ext=2,")
	})
}

func TestWatchNoticesChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3}, fakePort{lid: 9, dead: true})
		r.Rescan = time.Minute
		f := r.subnet
		stop := r.watch()
		r.wantOutput(lines(3))

		f.locked(func() { f.ports = append(f.ports, fakePort{lid: 4}) })
		trap := mad.Request(mad.ClassSA, mad.MethodReport, mad.AttrNotice, 0)
		trap.Data = mad.Notice{Generic: true, Trap: mad.TrapCapabilityChanged, LID: 4}.Append(nil)
		f.inbox <- trap.Append(nil)
		synctest.Wait()
		r.wantOutput(lines(4))

		f.locked(func() { f.ports = append(f.ports, fakePort{lid: 5}) })
		pass(r.Poll)
		r.wantOutput(lines(5))
		f.locked(func() {
			if f.unitQueries[3] != 1 || f.acknowledged != 1 {
				t.Errorf("%d queries of a known port and %d acknowledgements, want one each", f.unitQueries[3], f.acknowledged)
			}
			f.ports = f.ports[:2]
		})

		f.locked(func() { f.manager, f.subscriptions = 7, 0 })
		pass(r.Poll)
		r.wantOutput(lines(3))
		f.locked(func() {
			if f.subscriptions != 2 {
				t.Errorf("the new subnet manager has %d subscriptions", f.subscriptions)
			}
		})
		pass(40 * time.Second)
		r.wantOnce(&r.stderr, "moved from LID 1 to LID 7", "no answer")

		f.locked(func() { f.ports[1].dead = false })
		pass(10 * time.Second)
		r.wantOutput(lines(9))
		f.locked(func() { f.ports = f.ports[:1] })
		pass(10 * time.Second)
		r.wantOutput(lines(3))

		f.locked(func() { f.subscriptions = 2 })
		if stop(); f.subscriptions != 0 {
			t.Errorf("%d subscriptions remain", f.subscriptions)
		}
	})
}

func (r *rig) wantKernel(hosts, writes int) {
	r.t.Helper()
	r.kernel.mu.Lock()
	defer r.kernel.mu.Unlock()
	if have, _ := r.kernel.Hosts(); len(have) != hosts || r.kernel.writes != writes {
		r.t.Errorf("%d hosts after %d writes, want %d after %d", len(have), r.kernel.writes, hosts, writes)
	}
}

func (r *rig) dropHost(refusal error) {
	r.kernel.mu.Lock()
	defer r.kernel.mu.Unlock()
	r.kernel.refusal = refusal
	if err := os.RemoveAll(r.kernel.hostDir(login.Login{})); err != nil {
		r.t.Fatal(err)
	}
}

func TestWatchConnectsAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, fakePort{lid: 3})
		r.Connect = true
		defer r.watch()()
		pass(time.Minute + time.Second)
		r.wantKernel(1, 1)
		r.dropHost(errors.New("refused"))
		pass(2 * (r.Recheck + r.Poll))
		r.wantKernel(0, 3)
		r.wantOnce(&r.stderr, "refused")
		r.dropHost(nil)
		pass(r.Recheck + r.Poll)
		r.wantKernel(1, 4)
	})
}

func TestSecondPathNeedsAnExtension(t *testing.T) {
	for _, extend := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, fakePort{lid: 3}, fakePort{lid: 4})
			r.Connect, r.InitiatorExt = true, extend
			defer r.watch()()
			pass(5 * time.Minute)
			if extend {
				r.wantKernel(2, 2)
			} else {
				r.wantKernel(1, 3)
				r.wantOnce(&r.stderr, "srp_daemon -n")
			}
		})
	}
}

func (r *rig) given(ports ...uint16) Given {
	r.Connect = true
	g := Given{Options: r.Options, From: r.Port}
	for _, port := range ports {
		g.Logins = append(g.Logins, login.Login{IDExt: "1", IOCGUID: 1, Dest: netip.AddrPortFrom(netip.IPv6Loopback(), port)})
	}
	return g
}

func TestGivenLinesAttachOnce(t *testing.T) {
	r := newRig(t)
	defer r.client.Close()
	var states []string
	for range 2 {
		for _, report := range r.given(1, 2).Once(t.Context()) {
			states = append(states, fmt.Sprint(report.Targets[0].State))
		}
	}
	if got := strings.Join(states, " "); got != "connected failed already-connected failed" {
		t.Error(got)
	}
	r.wantKernel(1, 2)
	r.wantOnce(&r.stderr, "cannot tell it from the line for [::1]:1")
}

func TestGivenLinesAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		defer r.client.Close()
		defer background(r.given(1).Keep)()
		pass(time.Minute)
		r.wantKernel(1, 1)
		r.dropHost(nil)
		pass(r.Poll)
		r.wantKernel(1, 2)
	})
}
