package db

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// testdata/stock holds what open-iscsi 2.1.8 wrote and printed, given testdata/iscsid.conf.
func TestRecordsEqualStock(t *testing.T) {
	for name, r := range map[string]*Record{
		"node":      newNode(testTarget, 1, DefaultIface),
		"discovery": must(testConfig().NewDiscovery(testAddress, 3260)),
		"lan":       must(NewIface("lan")),
		"lan.ipv6":  must(NewIface("lan.ipv6")),
	} {
		file := contents("testdata/stock", name)
		wantText(t, name+" file", string(r.encode()), file)
		wantText(t, name+" printed", shown(r, false), contents("testdata/stock", name+".shown"))
		wantText(t, name+" rewritten", string(must(parseRecord(r.kind, file)).encode()), file)
	}
}

func TestUpdateRefusesAndChangesNothing(t *testing.T) {
	for _, c := range []struct{ key, value, want string }{
		{"node.nonsense", "1", "Cannot modify node.nonsense. Invalid param name."},
		{"discovery.sendtargets.auth.username", "u", "Cannot modify discovery.sendtargets.auth.username. Invalid param name."},
		{"iface.hop_limit", "1", "Cannot modify iface.hop_limit. Invalid param name."},
		{KeyTarget, "x", "Cannot modify node.name. It is used to look up the record and cannot be changed."},
		{KeyStartup, "Manual", "unknown value format 'Manual' for parameter name 'node.startup' Unknown parameter node.startup."},
		{keyPassword, "a\nnode.startup = onboot", "Cannot modify " + keyPassword + ": the value holds a line break or a NUL."},
		{keyPassword, strings.Repeat("p", 256), "Cannot modify " + keyPassword + ": the value has 256 bytes and the limit is 255."},
	} {
		r := newNode(testTarget, 1, DefaultIface)
		err := r.Update([]Setting{{keyUsername, "changed"}, {c.key, c.value}})
		if _, ok := errors.AsType[*InvalidError](err); !ok || err.Error() != c.want {
			t.Errorf("%s: got %v, want %s", c.key, err, c.want)
		}
		if got := r.Get(keyUsername); got != "alice" {
			t.Errorf("%s: a refused update left the user name %q", c.key, got)
		}
	}
}

func TestOtherVersionsLoadAndKeepTheirKeys(t *testing.T) {
	for name, foreign := range map[string]string{
		"node-2.0-869": "node.conn[0].timeo.active_timeout = 5\nnode.conn[0].timeo.ping_timeout = 5\n",
		"node-2.1.11":  "node.session.sess_reopen_log_freq = 1\nnode.conn[0].tcp.congestion_control = bbr\n",
	} {
		s := Open(t.TempDir())
		path := plant(t, filepath.Join(s.root, testNode), contents("testdata", name))
		check(t, s.Change(func(tx *Tx) error {
			r := must(tx.Node(testTarget, testAddress, 3260, 1, DefaultIface))
			return errors.Join(r.Update([]Setting{{keyUsername, "carol"}}), tx.Put(r))
		}))
		for _, want := range []string{"node.startup = automatic\n", keyUsername + " = carol\n", "OFMarker = No\n" + foreign + endMark} {
			if got := contents(path); !strings.Contains(got, want) {
				t.Errorf("%s lacks %q:\n%s", name, want, got)
			}
		}
	}
}

func TestJSONKeepsEveryByte(t *testing.T) {
	r := newNode(testTarget, 1, ISERIface)
	check(t, r.Set(keyPassword, "\xff\xfe not UTF-8"))
	var got Record
	check(t, json.Unmarshal(must(json.Marshal(r)), &got))
	wantText(t, "decoded record", shown(&got, true), shown(r, true))
	for _, bad := range []string{`{"kind":"disk"}`, `{"kind":"node","values":{"node.name":"YQpi"}}`} {
		if json.Unmarshal([]byte(bad), &got) == nil {
			t.Errorf("accepted %s", bad)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	replace := func(from, to string) func(string) string {
		return func(s string) string { return strings.ReplaceAll(s, from, to) }
	}
	for name, save := range map[string]func(string) string{
		"CRLF":             replace("\n", "\r\n"),
		"CR":               replace("\n", "\r"),
		"blank lines":      replace("\n", " \n\n\t"),
		"BOM":              func(s string) string { return "\ufeff" + s },
		"no final newline": strings.TrimSpace,
		"case":             strings.NewReplacer("node.", "Node.", "= CHAP", "=chap", "SHA256", "sha256", "InitiatorName", "initiatorname").Replace,
		"UTF-16":           func(s string) string { return "\xff\xfe" + strings.Join(strings.Split(s, ""), "\x00") + "\x00" },
	} {
		saved := func(file string) string {
			return plant(t, filepath.Join(t.TempDir(), "f"), save(contents("testdata", file)))
		}
		want := contents("testdata/stock/node")
		c := must(ReadConfig(saved("iscsid.conf")))
		if len(c.Warnings) > 0 || c.Get("iscsid.safe_logout") != "Yes" {
			t.Errorf("%s: warnings %q, safe_logout %q", name, c.Warnings, c.Get("iscsid.safe_logout"))
		}
		wantText(t, name+" iscsid.conf", string(must(c.NewNode(testTarget, testAddress, 3260, 1, nil)).encode()), want)
		wantText(t, name+" record", string(must(parseRecord(Node, must(readText(saved("stock/node"))))).encode()), want)
		if got := must(ReadInitiator(saved("initiatorname.iscsi"))); got != (Initiator{"iqn.2026-01.test:host", "rack 4"}) {
			t.Errorf("%s: initiator %q", name, got)
		}
	}
}

func TestConfigNamesBadLines(t *testing.T) {
	var text string
	var want []string
	for i, c := range [][2]string{
		{"node.session.cmds_max = many", `it is ignored: node.session.cmds_max: "many" is not a number`},
		{"nonsense", `it is ignored: it is not "key = value"`},
		{"node.session.queue_depth = 64 # deep", ""},
		{"node.session.timeo.replacement_timeout = 2m", `only the leading digits of "2m" count`},
		{`node.session.auth.authmethod = "CHAP"`, `it is ignored: node.session.auth.authmethod: "\"CHAP\"" is not one of ["None" "CHAP"]`},
		{`node.session.auth.password = "secret"`, "the quotes or the comment are part of the value of node.session.auth.password"},
		{"node.session.auth.pasword secret==", `it is ignored: there is no setting "node.session.auth.pasword"`},
		{"iscsid.safe_logout = Yes # careful", `iscsid.safe_logout is "Yes # careful", which counts as Yes`},
		{"node.session.iscsi.ERL = 2", "node.session.iscsi.ERL has no effect"},
		{"node.session.xmit_thread_priority = -20", ""},
		{"iscsid.startup = /bin/true", ""},
	} {
		if text += c[0] + "\r\n"; c[1] != "" {
			want = append(want, fmt.Sprintf(": line %d: %s", i+1, c[1]))
		}
	}
	path := plant(t, filepath.Join(t.TempDir(), "c"), text)
	c := must(ReadConfig(path))
	if !slices.EqualFunc(c.Warnings, want, func(w Warning, text string) bool { return w.Cause == path+text }) {
		t.Errorf("got %q, want %q", c.Warnings, want)
	}
	if c.node.Int("node.session.cmds_max") != 128 || c.node.Int("node.session.queue_depth") != 64 {
		t.Errorf("seeded %q", c.node.values)
	}
	if _, err := ReadInitiator(path); err == nil || !strings.Contains(err.Error(), "no InitiatorName=") {
		t.Errorf("a file with no name: %v", err)
	}
}
