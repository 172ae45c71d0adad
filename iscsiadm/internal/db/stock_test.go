package db

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// runStock runs open-iscsi's iscsiadm on s, in namespaces that hide the host's
// database, daemon and sessions.
func runStock(s *Store, args ...string) (string, error) {
	const script = `mount --bind "$0" /etc/iscsi && mount -t tmpfs none /run && mount -t tmpfs none /sys &&
		mkdir /run/lock && exec iscsiadm "$@"`
	out, err := exec.Command("unshare", append([]string{"-mn", "sh", "-c", script, s.root}, args...)...).CombinedOutput()
	return string(out), err
}

// stockStore returns an empty database for runStock, or skips the test.
func stockStore(t *testing.T) *Store {
	t.Helper()
	theirs := Open(t.TempDir())
	check(t, os.MkdirAll(theirs.root, 0o700))
	if out, _ := runStock(theirs, "--version"); out != "iscsiadm version "+Version+"\n" {
		t.Skipf("needs root, unshare and open-iscsi %s: %s", Version, out)
	}
	return theirs
}

func TestEveryKeyUpdatesAsInStock(t *testing.T) {
	theirs := stockStore(t)
	for _, c := range []struct {
		record *Record
		path   string
		mode   string
	}{
		{newNode(testTarget, 1, DefaultIface), testNode, "-m node -T " + testTarget},
		{namedDiscovery(testAddress, 3260), "send_targets/192.0.2.1,3260/st_config", "-m discoverydb -t st -p " + testAddress},
	} {
		path := filepath.Join(theirs.root, c.path)
		for _, value := range []string{"7", "-2", "70000x", "abc", "99999999999", ""} {
			ours := c.record.Clone()
			plant(t, path, string(ours.encode()))
			settings := settingsOf(ours, value)
			check(t, ours.Update(settings))
			args := strings.Fields(c.mode + " -o update")
			for _, s := range settings {
				args = append(args, "-n", s.Key, "-v", s.Value)
			}
			if out, err := runStock(theirs, args...); err != nil {
				t.Fatalf("%s, value %q: %v: %s", c.mode, value, err, out)
			}
			wantText(t, c.mode+" file after "+value, string(ours.encode()), contents(path))
			wantText(t, c.mode+" printed after "+value, shown(ours, true), must(runStock(theirs, strings.Fields(c.mode+" -o show -S")...)))
		}
	}
}

// settingsOf gives every key that users may set the value, or one of its choices.
func settingsOf(r *Record, value string) []Setting {
	var settings []Setting
	for _, f := range r.storedFields() {
		switch {
		case f.identity, strings.HasPrefix(f.key, "iface."):
			// Only iface mode sets iface keys, and it would load a module into the host's kernel.
		case f.choices != nil:
			settings = append(settings, Setting{f.key, f.choices[len(value)%len(f.choices)]})
		default:
			settings = append(settings, Setting{f.key, value})
		}
	}
	return settings
}

func TestIfaceKeysReachNodesAsInStock(t *testing.T) {
	for _, name := range []string{"lan", "lan.ipv6"} {
		theirs := stockStore(t)
		iface := must(NewIface(name))
		for i, f := range iface.storedFields() {
			if f.key != KeyIfaceName && f.key != KeyTransport && f.key != KeyIPAddress {
				check(t, iface.Set(f.key, strconv.Itoa(i)))
			}
		}
		plant(t, theirs.ifacePath(name), string(iface.encode()))
		wantText(t, name, shown(iface, false), must(runStock(theirs, "-m", "iface", "-I", name)))

		must(runStock(theirs, "-m", "node", "-T", testTarget, "-p", "[2001:db8::1]:3261,2", "-I", name, "-o", "new"))
		node := must(must(ReadConfig(filepath.Join(theirs.root, "none"))).NewNode(testTarget, "2001:db8::1", 3261, 2, iface))
		wantText(t, name+" node file", string(node.encode()), contents(theirs.nodePath(node)))
		wantText(t, name+" node printed", shown(node, false), must(runStock(theirs, "-m", "node", "-o", "show")))
		if !exists(theirs.linkPath(node)) {
			t.Errorf("open-iscsi made %q, without %s", files(t, theirs), theirs.linkPath(node))
		}
	}
}
