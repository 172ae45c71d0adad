package soak

import (
	"strings"
	"testing"
)

func TestLedgerAllowsOnlyWhatWasPromised(t *testing.T) {
	// Block 7 has had four writes: flushed, acknowledged twice, and in doubt.
	for name, test := range map[string]struct {
		powerCut bool
		reads    []version
		want     string
	}{
		"acknowledged":            {reads: []version{3, 3}},
		"in doubt":                {reads: []version{4, 4}},
		"lost":                    {reads: []version{2}, want: "gone back"},
		"late":                    {reads: []version{3, 4}, want: "landed after"},
		"seen and then lost":      {reads: []version{4, 3}, want: "gone back"},
		"unflushed, power cut":    {powerCut: true, reads: []version{1}},
		"written back, power cut": {powerCut: true, reads: []version{2}},
		"flushed, power cut":      {powerCut: true, reads: []version{0}, want: "gone back"},
	} {
		l, data := newLedger(), make([]byte, blockSize)
		l.acknowledge(7, 1, l.issue(7, data), false)
		snapshot := l.snapshot()
		l.acknowledge(7, 1, l.issue(7, data), false)
		l.flushed(snapshot)
		l.acknowledge(7, 1, l.issue(7, data), false)
		if l.issue(7, data); test.powerCut {
			l.cutPower()
		}
		var err error
		for _, v := range test.reads {
			stamp(data, 7, v)
			err = l.check(7, data)
		}
		if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestLedgerNoticesTornAndMisplacedBlocks(t *testing.T) {
	l, data := newLedger(), make([]byte, 2*blockSize)
	l.issue(0, data)
	if l.check(1, data[:blockSize]) == nil {
		t.Error("block 0 passed for block 1")
	}
	if data[blockSize-1]++; l.check(0, data) == nil {
		t.Error("a damaged block passed")
	}
}
