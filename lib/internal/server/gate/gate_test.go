package gate_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/server/gate"
)

var flooder, modest, third = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::3")

func TestAFloodOfConnectionsKeepsNobodyOut(t *testing.T) {
	g := gate.New(gate.Limits{Anonymous: 4, LoggedIn: 10})
	var evicted []int
	var passes []*gate.Pass
	enter := func(from netip.Addr) error {
		number := len(passes)
		pass, err := g.Enter(from, func(error) { evicted = append(evicted, number) })
		if err == nil {
			passes = append(passes, pass)
		}
		return err
	}
	for i, step := range []struct {
		from     netip.Addr
		admitted bool
	}{{flooder, true}, {flooder, true}, {flooder, true}, {flooder, true}, {flooder, false}, {modest, true}, {modest, true}, {modest, false}} {
		if err := enter(step.from); step.admitted != (err == nil) {
			t.Fatalf("step %d: %v", i, err)
		}
	}
	if !slices.Equal(evicted, []int{0, 1}) {
		t.Errorf("evicted %v, want the flooder's oldest two", evicted)
	}
	passes[0].Leave() // which has no place left to free
	if enter(flooder) == nil {
		t.Error("an evicted connection's place was counted twice")
	}
	if err := passes[2].LogIn(); err != nil || enter(flooder) != nil {
		t.Errorf("a login made no room: %v", err)
	}
}

func TestOneHostGetsHalfOfTheLogins(t *testing.T) {
	g := gate.New(gate.Limits{Anonymous: 100, LoggedIn: 4})
	var last *gate.Pass
	logIn := func(from netip.Addr, refusal string) {
		t.Helper()
		pass, err := g.Enter(from, nil)
		if err != nil {
			t.Fatal(err)
		}
		if err = pass.LogIn(); err == nil {
			last = pass
		}
		if (err == nil) != (refusal == "") || err != nil && !strings.Contains(err.Error(), refusal) {
			t.Fatalf("got %v, want %q", err, refusal)
		}
	}
	logIn(flooder, "")
	logIn(flooder, "")
	logIn(flooder, "half of --max-connections")
	logIn(modest, "")
	logIn(modest, "")
	logIn(third, "all that --max-connections allows")
	last.Leave()
	logIn(third, "")
}
