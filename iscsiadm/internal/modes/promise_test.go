package modes

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/testkit/promise"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
)

// listings has the options for each command line in record.sh.
var listings = map[string]admin.Options{
	"node -P 1":        {Mode: "node", Print: 1},
	"node -o show -S":  {Mode: "node", Op: admin.OpShow, ShowSecrets: true},
	"discoverydb -P 1": {Mode: "discoverydb", Print: 1},
	"iface":            {Mode: "iface"},
	"iface -I fast":    {Mode: "iface", Ifaces: []string{"fast"}},
	"iface -I lan":     {Mode: "iface", Ifaces: []string{"lan"}},
	"discoverydb -t st -p 127.0.0.1:3260 -o show -S": {
		Mode: "discoverydb", Type: "st", Address: "127.0.0.1", Port: 3260, Op: admin.OpShow, ShowSecrets: true,
	},
}

// unpackRecords writes out the records in a file from record.sh. It returns their root, and the listings by command line.
func unpackRecords(t *testing.T, file string) (root string, printed map[string]string) {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	root, printed = t.TempDir(), map[string]string{}
	for _, part := range strings.Split("\n"+strings.TrimSuffix(string(text), "\n"), "\n-- ")[1:] {
		title, content, _ := strings.Cut(part, "\n")
		if args, ok := strings.CutPrefix(title, "iscsiadm -m "); ok {
			printed[args] = content
			continue
		}
		words := strings.Fields(title)
		path := filepath.Join(root, "etc/iscsi", words[1])
		if err = os.MkdirAll(filepath.Dir(path), 0o700); err == nil && words[0] == "link" {
			err = os.Symlink(root+words[2], path)
		} else if err == nil {
			err = os.WriteFile(path, []byte(content+"\n"), 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return root, printed
}

// runAt fails on any complaint, such as one about a damaged record.
func runAt(t *testing.T, root string, o admin.Options) string {
	t.Helper()
	if o.TPGT = admin.Unset; o.Port == 0 {
		o.Port = admin.Unset
	}
	var out, stderr strings.Builder
	c := &command{Streams: admin.Streams{Out: &out, Err: &stderr}, o: &o, store: db.Open(root), watched: true}
	if err := c.run(); err != nil || stderr.Len() > 0 {
		t.Fatalf("%+v: %v, %s", o, err, &stderr)
	}
	return out.String()
}

// Every line that a release listed must still be listed, in order. Later releases may add keys.
func TestPromisedRecordsOpen(t *testing.T) {
	releases, _ := filepath.Glob("testdata/records/*.txt")
	if len(releases) == 0 {
		t.Fatal("there are no records in testdata")
	}
	for _, release := range releases {
		t.Run(filepath.Base(release), func(t *testing.T) {
			root, printed := unpackRecords(t, release)
			compare := func(when string) {
				for args, o := range listings {
					rest, want := strings.Split(runAt(t, root, o), "\n"), strings.Split(printed[args], "\n")
					if o.Print == 1 { // A tree has the directory's order, as in open-iscsi.
						slices.Sort(rest)
						slices.Sort(want)
					}
					for _, line := range want {
						i := slices.Index(rest, line)
						if i < 0 || printed[args] == "" {
							t.Fatalf("%s, -m %s lacks %q", when, args, line)
						}
						rest = rest[i+1:]
					}
				}
			}
			compare("as saved")
			for _, depth := range []string{"1", "32"} {
				runAt(t, root, admin.Options{Mode: "node", Op: admin.OpUpdate, Settings: []admin.Setting{{Name: "node.session.queue_depth", Value: depth}}})
			}
			compare("after a change and its undoing")
		})
	}
}

func TestPromisedJSON(t *testing.T) {
	root, _ := unpackRecords(t, "testdata/records/be4098c.txt")
	var all []string
	for _, mode := range []string{"node", "discoverydb", "iface"} {
		all = append(all, promise.Keys(t, mode, runAt(t, root, admin.Options{Mode: mode, JSON: true}))...)
	}
	// The settings have the records' keys, which the test above covers.
	promise.Check(t, "json", slices.DeleteFunc(all, func(key string) bool { return strings.Contains(key, ".settings.") }))
}
