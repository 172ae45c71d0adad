package targetcli

import (
	"slices"
	"testing"

	"rdmastor/internal/server/running"
	"rdmastor/internal/server/saveconfig"
)

func TestCompletion(t *testing.T) {
	doc, err := saveconfig.Parse([]byte(`{"storage_objects": [{"plugin": "ramdisk", "name": "r"}],
		"targets": [{"fabric": "iscsi", "wwn": "iqn.2026-01.a.b", "tpgs": [{"portals": [{"ip_address": "[::1]", "port": 1}]}]}]}`))
	if err != nil {
		t.Fatal(err)
	}
	c := &call{shell: &shell{cwd: "/iscsi/iqn.2026-01.a.b/tpg1", prefs: &preferences{}}, turn: &running.Turn{}, doc: doc}
	c.root = c.rootNode()
	for _, test := range [][3]string{
		{"", "/back", "/backstores/"}, {"", "dis", "disable"}, {"cd", "lu", "luns/"}, {"luns/", "cr", "create"},
		{"luns/ create", "/", "/backstores/ramdisk/r"}, {"luns/ create x", "add", "add_mapped_luns="},
		{"luns/ create x", "add_mapped_luns=f", "add_mapped_luns=false"}, {"set", "au", "auth"}, {"set auth", "user", "userid="},
		{"/iscsi delete", "", "iqn.2026-01.a.b"}, {"portals/ delete", "", "[::1]"},
	} {
		l, _ := parseLine(test[0])
		if words := c.candidates(l, test[1]); !slices.Contains(words, test[2]) {
			t.Errorf("%q %q: %q lacks %q", test[0], test[1], words, test[2])
		}
	}
}
