package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestWWID(t *testing.T) {
	for serial, want := range map[string]string{
		"afb0ba8d-3a3c-413b-8cc2-cca03e63ef42": "36001405afb0ba8d3a3c413b8cc2cca03",
		"7486ed41-585e-400f-8799-ac605485b221": "360014057486ed41585e400f8799ac605",
		"50CFD3766CC33A70":                     "3600140550cfd3766cc33a70000000000",
		"disk one":                             "36001405de00000000000000000000000",
	} {
		if got := (Identity{Serial: serial}).WWID(); got != want {
			t.Errorf("%q has the WWID %s, want %s", serial, got, want)
		}
	}
}

func TestPortsKeepTheirNumbers(t *testing.T) {
	var known PortIDs
	for _, step := range [][2]string{{"a b", "[1 2]"}, {"new b", "[3 2]"}, {"c b a", "[4 2 1]"}} {
		c := &Config{}
		for name := range strings.FieldsSeq(step[0]) {
			c.Targets = append(c.Targets, &Target{TPGs: []*TPG{{PortName: name}}})
		}
		known = c.NumberPorts(known)
		var ids []uint16
		for _, tpg := range c.TPGs() {
			ids = append(ids, tpg.PortID)
		}
		if fmt.Sprint(ids) != step[1] {
			t.Errorf("%s have the IDs %v, want %s", step[0], ids, step[1])
		}
	}
}
