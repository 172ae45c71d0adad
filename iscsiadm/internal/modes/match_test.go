package modes

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
)

func TestDamageHidesNoRecordFromAProgram(t *testing.T) {
	top := t.TempDir()
	for name, content := range map[string]string{
		"nodes/iqn.good/192.0.2.1,3260": "node.name = iqn.good\nnode.conn[0].address = 192.0.2.1\n",
		"nodes/iqn.good/stray":          "",
		"nodes/iqn.bad/192.0.2.1,3260":  "",
		"send_targets/192.0.2.1,3260":   "discovery.type = sendtargets\n",
		"send_targets/192.0.2.2,3260":   "",
		"ifaces/bad":                    "",
	} {
		path := filepath.Join(top, "etc/iscsi", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		options        admin.Options
		watched, named bool
		listed         string
	}{
		{options: admin.Options{Mode: "node"}, listed: "iqn.good"},
		{options: admin.Options{Mode: "node", Target: "iqn.good"}, listed: "iqn.good"},
		{options: admin.Options{Mode: "discoverydb", Print: 1}, listed: "192.0.2.1"},
		{options: admin.Options{Mode: "iface"}, listed: "default"},
		{options: admin.Options{Mode: "node"}, watched: true, named: true, listed: "iqn.good"},
		{options: admin.Options{Mode: "node", Debug: 1}, named: true, listed: "iqn.good"},
		{options: admin.Options{Mode: "node", Target: "iqn.bad"}, named: true},
	} {
		var out, stderr strings.Builder
		err := (&command{Streams: admin.Streams{Out: &out, Err: &stderr}, o: &c.options, store: db.Open(top), watched: c.watched}).run()
		if (err == nil) != (c.listed != "") || !strings.Contains(out.String(), c.listed) || (stderr.Len() > 0) != c.named {
			t.Errorf("%+v: %v, stdout %q, stderr %q", c, err, &out, &stderr)
		}
	}
}
