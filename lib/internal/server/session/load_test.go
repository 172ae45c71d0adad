package session

import (
	"fmt"
	"testing"
)

func TestInitiatorsOutliveTheirSessionsWithinABound(t *testing.T) {
	var l loads
	stays, returns := l.arrive("iqn.stays"), l.arrive("iqn.returns")
	l.depart(l.arrive("IQN.stays"))
	if l.depart(returns); l.arrive("iqn.returns") != returns {
		t.Error("an initiator was forgotten with its session")
	}
	for i := range maxAbsent + 10 {
		l.depart(l.arrive(fmt.Sprint("iqn.", i)))
	}
	for name, want := range map[string]bool{stays.name: true, returns.name: true, "iqn.9": false, "iqn.10": true} {
		if _, kept := l.search(name); kept != want {
			t.Errorf("%s: kept is %v", name, kept)
		}
	}
	if len(l.initiators) != maxAbsent+2 {
		t.Errorf("%d initiators are kept", len(l.initiators))
	}
	if l.arrive("a\n") != l.arrive(`a\n`) {
		t.Error("two initiators would have one label")
	}
}
