package main

import (
	"io"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
)

func TestOurLongFlagsSpoilNoPrefix(t *testing.T) {
	flags := newStockParser(admin.Streams{Out: io.Discard, Err: io.Discard}).kong.Model.Flags
	for _, ours := range flags {
		for _, stock := range flags {
			if ours.Short == 0 && stock.Short != 0 && ours.Name[0] == stock.Name[0] {
				t.Errorf("--%s shares a prefix with open-iscsi's --%s", ours.Name, stock.Name)
			}
		}
	}
}

func TestValuesArriveVerbatim(t *testing.T) {
	for _, value := range []string{"", "-", "--", "--help", "-m", "a,b", `a\,b`, "=x=", "\xff\xfe", " ${x} "} {
		parser := newStockParser(admin.Streams{Out: io.Discard, Err: io.Discard})
		if _, err := parser.parse(parser.split([]string{"-v", value, "-n", "key", "-T", value, "-mnode"})); err != nil {
			t.Fatalf("%q: %v", value, err)
		}
		o, err := parser.flags.options()
		if err != nil || o.Target != value || len(o.Settings) != 1 || o.Settings[0] != (admin.Setting{Name: "key", Value: value}) {
			t.Errorf("%q became %+v, %v", value, o, err)
		}
	}
}
