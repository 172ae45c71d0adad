package saveconfig

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

// Loading opens none of the paths that the fuzzer makes up.

func FuzzSaveconfig(f *testing.F) {
	data, err := os.ReadFile(fixture)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(data)
	f.Add([]byte("\xff\xfe{\x00}\x00"))
	for _, shape := range shapes {
		f.Add([]byte(shape.text))
	}
	file := filepath.Join(f.TempDir(), "saveconfig.json")
	f.Fuzz(func(t *testing.T, text []byte) {
		must(t, os.WriteFile(file, text, 0o600))
		for _, fabric := range []config.Fabric{config.ISCSI, config.SRPT} {
			c, problems := load(config.Options{Fabric: fabric, File: file}, testMachine, nil)
			wantSound(t, c, problems)
		}
	})
}

func FuzzDiskArguments(f *testing.F) {
	f.Add("ram:1G", "NULL:512 kib", "127.0.0.1:0", "iqn.2020-01.a:b", "192.0.2.0/24")
	f.Add(fixture, "ram:"+fixture, "[::]:3260", "", "any")
	f.Add("ram:8192P", "testdata/../testdata", ":1", "ib.fe80:0000:0000:0000:0002:c903:0000:0a01", "EUI.0123456789ABCDEF")
	f.Fuzz(func(t *testing.T, first, second, listen, name, allow string) {
		for _, fabric := range []config.Fabric{config.ISCSI, config.SRPT} {
			c, problems := load(config.Options{
				Fabric: fabric, Disks: []string{first, second}, Listen: []string{listen}, Name: name, Allow: []string{allow},
			}, testMachine, nil)
			if wantSound(t, c, problems); c != nil {
				wantEqual(t, len(c.Stores), 2)
			}
		}
	})
}

// wantSound checks what the daemons rely on in any configuration that loads.
func wantSound(t *testing.T, c *config.Config, problems config.Problems) {
	t.Helper()
	for _, p := range problems {
		if strings.ContainsAny(p.String(), "\r\n") {
			t.Errorf("%q is more than one line", p)
		}
	}
	if c == nil {
		wantEqual(t, problems.Fatal(), true)
		return
	}
	stores, names, wwids := map[*config.Store]bool{}, map[string]bool{}, map[string]bool{}
	for _, s := range c.Stores {
		if names[s.Name] || wwids[s.Identity.WWID()] || s.Name == "" || strings.Contains(s.Name, "/") || s.Size < 0 {
			t.Errorf("a store is unusable or not distinct: %+v", s)
		}
		stores[s], names[s.Name], wwids[s.Identity.WWID()] = true, true, true
	}
	for _, target := range c.Targets {
		for _, tpg := range target.TPGs {
			for _, acl := range append([]config.ACL{{Initiator: "\x00"}}, tpg.ACLs...) {
				luns, err := tpg.Admit(acl.Initiator, netip.MustParseAddr("127.0.0.1"))
				if err == nil && (!tpg.Enabled || acl.Initiator == "\x00" && !tpg.DemoMode) {
					t.Errorf("%q was admitted", acl.Initiator)
				}
				for i, m := range luns {
					if !stores[m.Store] || m.LUN > MaxLUN || i > 0 && m.LUN <= luns[i-1].LUN || m.Store.ReadOnly && !m.ReadOnly {
						t.Errorf("%q gets %+v", acl.Initiator, luns)
					}
				}
			}
		}
	}
}
