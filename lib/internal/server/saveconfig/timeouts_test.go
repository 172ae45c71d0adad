package saveconfig

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"rdmastor/internal/server/config"
)

func TestTimeoutsComeFromTheACL(t *testing.T) {
	file := filepath.Join(t.TempDir(), "saveconfig.json")
	err := os.WriteFile(file, []byte(`{"storage_objects": [], "targets": [{"fabric": "iscsi", "wwn": "iqn.2026-01.test:t", "tpgs": [{
		"attributes": {"authentication": 0}, "portals": [{"ip_address": "127.0.0.1", "port": 3260}], "node_acls": [
		{"node_wwn": "iqn.2026-01.test:set", "attributes": {"nopin_timeout": 5, "nopin_response_timeout": "7", "dataout_timeout": 4, "dataout_timeout_retries": 2}},
		{"node_wwn": "iqn.2026-01.test:off", "attributes": {"nopin_timeout": 0}}]}]}]}`), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	cfg, problems := Load(config.Options{Fabric: config.ISCSI, File: file})
	if problems.Fatal() {
		t.Fatal(problems)
	}
	for name, want := range map[string]config.Timeouts{
		"iqn.2026-01.test:set":   {Ping: 5 * time.Second, Answer: 7 * time.Second, DataOut: 8 * time.Second},
		"iqn.2026-01.test:off":   {Ping: config.NoPing, Answer: 30 * time.Second, DataOut: 15 * time.Second},
		"iqn.2026-01.test:other": {Ping: 15 * time.Second, Answer: 30 * time.Second, DataOut: 15 * time.Second},
	} {
		if got := cfg.Targets[0].TPGs[0].Timeouts(name).Or(config.DefaultTimeouts()); got != want {
			t.Errorf("%s: %v, want %v", name, got, want)
		}
	}
}
