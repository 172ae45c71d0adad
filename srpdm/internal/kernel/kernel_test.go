package kernel

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"rdmastor/srpdm/internal/login"
)

// FuzzHosts checks that a host passes for a target's only if its id_ext says so.
func FuzzHosts(f *testing.F) {
	f.Add("0x00000000000000ab\n", "fe80:0000:0000:0000:0000:0000:0000:0003\n", "1\n")
	f.Add("0x1000000000000000ab", "fe80", "-1")
	f.Add("", "", "")
	f.Fuzz(func(t *testing.T, idExt, dgid, port string) {
		root := t.TempDir()
		dir := filepath.Join(root, "class/scsi_host/host1")
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
		for name, value := range map[string]string{"id_ext": idExt, "orig_dgid": dgid, "local_ib_port": port} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(value), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		hosts, err := Sysfs(root).Hosts()
		if err != nil || (len(hosts) == 0) != (strings.TrimSpace(idExt) == "") {
			t.Fatalf("got %+v, %v", hosts, err)
		}
		n, _ := strconv.Atoi(strings.TrimSpace(port))
		for _, h := range hosts {
			digits := strings.TrimLeft(strings.TrimPrefix(strings.TrimSpace(idExt), "0x"), "0")
			if h.Reaches(Port{"hca0", n}, login.Login{IDExt: "ab"}) != strings.EqualFold(digits, "ab") {
				t.Errorf("id_ext %q was read as %x", idExt, h.idExt)
			}
		}
	})
}
