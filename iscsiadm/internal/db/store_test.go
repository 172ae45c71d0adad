package db

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"rdmastor/internal/sys/durable"
)

func TestRootChoice(t *testing.T) {
	const etc, state = "etc/iscsi", "var/lib/iscsi"
	for _, c := range []struct{ paths, want string }{
		{"", etc},
		{state + "/", etc},
		{state + "/nodes/", state},
		{state + "/ifaces/iface.example " + etc + "/nodes/t/", etc},
		{state + "/send_targets/a,1/ " + etc + "/nodes/", state},
		{state + "/nodes/t/ " + etc + "/nodes/t/", state},
	} {
		top := t.TempDir()
		for path := range strings.FieldsSeq(c.paths) {
			check(t, os.MkdirAll(filepath.Join(top, path), 0o700))
		}
		if got := Open(top).Root(); got != filepath.Join(top, c.want) {
			t.Errorf("with %q the root is %s, want %s", c.paths, got, c.want)
		}
	}
}

func TestNodeMovesBetweenLayoutsAndOrigins(t *testing.T) {
	const (
		portal = "nodes/" + testTarget + "/192.0.2.1,3260"
		link   = testTarget + ",192.0.2.1,3260,1,default -> " + portal + ",1"
		server = "send_targets/192.0.2.9,3260/"
	)
	s := Open(t.TempDir())
	add(t, s, newNode(testTarget, UnknownTPGT, DefaultIface), nil)
	add(t, s, newNode(testTarget, UnknownTPGT, ISERIface), nil)
	wantFiles(t, s, portal)
	if got := must(s.Node(testTarget, testAddress, 3260, 7, ISERIface)).Transport(); got != "iser" {
		t.Errorf("a session finds transport %q", got)
	}

	add(t, s, newNode(testTarget, 1, DefaultIface), nil)
	wantFiles(t, s, testNode, "static/"+link)
	for path, want := range map[string]os.FileMode{testNode: 0o600, "nodes": 0o700} {
		if got := must(os.Stat(filepath.Join(s.root, path))).Mode().Perm(); got != want {
			t.Errorf("%s has mode %o, want %o", path, got, want)
		}
	}

	from := must(testConfig().NewDiscovery("192.0.2.9", 3260))
	check(t, s.Change(func(tx *Tx) error { return tx.AddNode(newNode(testTarget, 1, DefaultIface), from, false) }))
	wantFiles(t, s, testNode, "static/"+link)
	add(t, s, newNode(testTarget, 1, DefaultIface), from)
	wantFiles(t, s, testNode, server+link, server+discoveryFile)

	add(t, s, newNode("other", UnknownTPGT, DefaultIface), nil)
	check(t, s.Change(func(tx *Tx) error { return tx.Delete(from) }))
	wantFiles(t, s, "nodes/other/192.0.2.1,3260")
	if exists(filepath.Join(s.root, "nodes", testTarget)) {
		t.Error("the target's empty directory remains")
	}
	if _, err := s.Discovery("192.0.2.9", 3260); !errors.Is(err, ErrNotFound) {
		t.Errorf("deleted discovery record: %v", err)
	}
}

func TestOldestDiscoveryLayoutIsConverted(t *testing.T) {
	s := Open(t.TempDir())
	want := contents("testdata/stock/discovery")
	path := plant(t, filepath.Join(s.root, "send_targets/192.0.2.1,3260"), want)
	check(t, s.Change(func(tx *Tx) error { return tx.Put(must(tx.Discoveries()).Records[0]) }))
	wantFiles(t, s, "send_targets/192.0.2.1,3260/st_config")
	wantText(t, "record", contents(path, discoveryFile), want)
}

func TestIfaces(t *testing.T) {
	s := Open(t.TempDir())
	plant(t, s.ifacePath(exampleIface), "# only comments\n")
	plant(t, s.ifacePath("copy"), contents("testdata/stock/lan"))
	lan := must(NewIface("192.0.2.1:3260:vol"))
	check(t, lan.Update([]Setting{{KeyNetdev, "eth1"}}))
	check(t, s.Change(func(tx *Tx) error { return tx.Put(lan) }))
	l := must(s.Ifaces())
	var got strings.Builder
	for _, r := range l.Records {
		fmt.Fprintf(&got, "%s %s %s;", r.IfaceName(), r.Transport(), r.Get(KeyNetdev))
	}
	wantText(t, "ifaces", got.String()+fmt.Sprint(l.Damaged), "192.0.2.1:3260:vol tcp eth1;copy tcp ;default tcp ;iser iser ;[]")
	check(t, s.Change(func(tx *Tx) error {
		builtin := must(tx.Iface(ISERIface))
		for _, err := range []error{tx.Put(builtin), tx.Delete(builtin), builtin.Update(nil)} {
			if _, ok := errors.AsType[*InvalidError](err); !ok {
				t.Errorf("changing a built-in iface: %v", err)
			}
		}
		return tx.Delete(lan)
	}))
	wantFiles(t, s, "ifaces/copy", "ifaces/iface.example")
}

func TestDamagedRecordIsNamedAndBlocksNoOther(t *testing.T) {
	whole := contents("testdata/stock/node")
	for cause, content := range map[string]string{
		"no settings":        "",
		"cut short":          whole[:len(whole)-30],
		"NUL":                strings.Repeat("\x00", 2000),
		"line 1":             "nonsense\n",
		"no node.name":       "node.tpgt = 1\n",
		"sometimes":          strings.Replace(whole, "automatic", "sometimes", 1),
		"limit":              strings.Repeat("#", maxFileSize+1),
		"not a regular file": "FIFO",
	} {
		s := Open(t.TempDir())
		from := must(testConfig().NewDiscovery(testAddress, 3260))
		add(t, s, newNode(testTarget, 1, DefaultIface), from)
		add(t, s, newNode("sound", UnknownTPGT, DefaultIface), nil)
		path := plant(t, filepath.Join(s.root, testNode), content)
		if content == "FIFO" {
			check(t, errors.Join(os.Remove(path), syscall.Mkfifo(path, 0o600)))
		}
		l := must(s.Nodes())
		if len(l.Records) != 1 || len(l.Damaged) != 1 || l.Damaged[0].Path != path || !strings.Contains(l.Damaged[0].Error(), cause) {
			t.Fatalf("%s: %d records, damage %v", cause, len(l.Records), l.Damaged)
		}
		check(t, s.Change(func(tx *Tx) error { return tx.Delete(l.Damaged[0].Record) }))
		wantFiles(t, s, "nodes/sound/192.0.2.1,3260", "send_targets/192.0.2.1,3260/st_config")
	}
}

func TestDiscoveryReplacesDamagedRecord(t *testing.T) {
	s := Open(t.TempDir())
	path := plant(t, filepath.Join(s.root, testNode), "")
	check(t, s.Change(func(tx *Tx) error { return tx.AddNode(newNode(testTarget, 1, DefaultIface), nil, false) }))
	wantText(t, "record", contents(path), contents("testdata/stock/node"))
}

func TestNamesStayInsideTheRoot(t *testing.T) {
	top := t.TempDir()
	check(t, Open(top).Change(func(tx *Tx) error {
		for _, name := range []string{"", ".", "..", "../../x", "/x", "a\nb", "a\x00", "a ", durable.StagingPrefix, strings.Repeat("n", 256)} {
			_, seeded := testConfig().NewNode(name, testAddress, 3260, 1, nil)
			refusals := []error{seeded}
			for _, r := range []*Record{
				namedNode(name, testAddress, 1, 1, "i"), namedNode("t", name, 1, 1, "i"), namedNode("t", testAddress, 1, 1, name),
				namedDiscovery(name, 1), builtinIface(name),
			} {
				refusals = append(refusals, tx.Put(r), tx.Delete(r))
			}
			refusals = append(refusals, tx.AddNode(newNode("t", 1, DefaultIface), namedDiscovery(name, 1), true))
			for i, err := range refusals {
				if _, ok := errors.AsType[*InvalidError](err); !ok {
					t.Errorf("name %q, use %d: %v", name, i, err)
				}
			}
		}
		return nil
	}))
	wantFiles(t, &Store{root: top}, "run/lock/iscsi/lock")
}

// A name of the 223 bytes that RFC 7143 allows leaves no room in a link's name.
func TestLongNameIsStoredAndDeletedWithoutALink(t *testing.T) {
	s := Open(t.TempDir())
	from := must(testConfig().NewDiscovery(testAddress, 3260))
	add(t, s, must(testConfig().NewNode(strings.Repeat("n", 223), "2001:db8:1111:2222::1", 3260, 1, nil)), from)
	if n := len(must(s.Nodes()).Records); n != 1 {
		t.Fatalf("%d records", n)
	}
	check(t, s.Change(func(tx *Tx) error { return tx.Delete(from) }))
	wantFiles(t, s)
}

func BenchmarkList1000(b *testing.B) {
	s := Open(b.TempDir())
	for i := range 1000 {
		node := newNode(fmt.Sprint(testTarget, i), 1, DefaultIface)
		plant(b, s.nodePath(node), string(node.encode()))
	}
	for b.Loop() {
		if n := len(must(s.Nodes()).Records); n != 1000 {
			b.Fatalf("%d records", n)
		}
	}
}
