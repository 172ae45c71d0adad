package saveconfig

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

const testMachine machineID = "00112233445566778899aabbccddeeff"

const (
	fixture  = "testdata/saveconfig.json"
	kim      = "iqn.2020-01.com.example:kim"
	stranger = "iqn.2020-01.com.example:stranger"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func scratchFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// loadWanting loads and compares the problems, in order, with patterns of the
// form "SEVERITY PATH: PART OF THE MESSAGE".
func loadWanting(t *testing.T, opts config.Options, want ...string) *config.Config {
	t.Helper()
	if opts.Fabric == "" {
		opts.Fabric = config.ISCSI
	}
	c, problems := load(opts, testMachine, nil)
	ok := len(problems) == len(want) && (c == nil) == problems.Fatal()
	for i := 0; ok && i < len(want); i++ {
		where, part, _ := strings.Cut(want[i], ": ")
		p := problems[i]
		ok = where == strings.TrimSpace(string(p.Severity)+" "+p.Path) && strings.Contains(p.Message, part)
	}
	if !ok {
		t.Fatalf("got problems\n%#v\nwant\n%q", problems, want)
	}
	return c
}

// withTPG is a file with the RAM disk "d", and a target whose TPG has these members.
func withTPG(t *testing.T, members string) config.Options {
	return withStores(t, `{"plugin":"ramdisk","name":"d","size":4096}`, members)
}

func withStores(t *testing.T, stores, members string) config.Options {
	return config.Options{File: scratchFile(t, fmt.Sprintf(
		`{"storage_objects":[%s],"targets":[{"fabric":"iscsi","wwn":"iqn.2020-01.a.b","tpgs":[{%s}]}]}`, stores, members))}
}

// demoOf opens a TPG to everyone, with the objects as LUNs 0, 1 and so on.
func demoOf(objects ...string) string {
	var luns []string
	for i, object := range objects {
		luns = append(luns, fmt.Sprintf(`{"index":%d,"storage_object":"/backstores/%s"}`, i, object))
	}
	return `"attributes":{"authentication":0,"generate_node_acls":1,"demo_mode_write_protect":0},` +
		`"luns":[` + strings.Join(luns, ",") + `]`
}

// admitted words the outcome of a login as "0=name 1=name(ro)", or as the error.
func admitted(tpg *config.TPG, initiator, from string) string {
	addr, _ := netip.ParseAddr(from)
	luns, err := tpg.Admit(initiator, addr)
	if err != nil {
		return err.Error()
	}
	var words []string
	for _, m := range luns {
		words = append(words, fmt.Sprintf("%d=%s", m.LUN, m.Store.Name)+map[bool]string{true: "(ro)"}[m.ReadOnly])
	}
	return strings.Join(words, " ")
}

func wantEqual[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}
