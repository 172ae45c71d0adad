package lab_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"rdmastor/lab"
)

// What iscsiadm does beyond open-iscsi, or on purpose unlike it.
func TestIscsiadmAdditionsWithoutKernel(t *testing.T) {
	lab.Install(t, "open-iscsi") // For /etc/iscsi to mount on.
	l := hostLab(t)
	l.Host.StartDaemon(t, "iserd", "ram:1M", "--listen", "127.0.0.1:3260", "--name", "iqn.2026-01.test.lab:one")
	binary, bin := l.Build(t, "rdmastor/iscsiadm"), l.TempDir(t)
	l.Host.Run(t, `ln -s "$1" "$2/iscsiadm"; grep -q node.session.scan "$1"`, binary, bin)

	steps := []struct{ line, status, stdout, stderr string }{
		{`iscsiadm --help`, "0", "--targetname", ""},
		{`iscsiadm -m io --version`, "0", "RDMA providers", ""},
		{`iscsiadm -m node --json`, "21", `{"version":1,"nodes":[]}`, "No records found"},
		{`iscsiadm -m discovery -t st -p $P --json`, "0", `"target":"iqn.2026-01.test.lab:one","address":"127.0.0.1","port":3260,"tpgt":1,"iface":"default"`, ""},
		{`iscsiadm -m node -T $T -o update -n node.session.auth.password -v hidden`, "0", "", ""},
		{`iscsiadm -m node --json`, "0", `"node.session.auth.password":"********"`, ""},
		{`iscsiadm -m node -T $T --json -S`, "0", `"node.session.auth.password":"hidden"`, ""},
		{`iscsiadm -m discoverydb --json`, "0", `"discoveries":[{"type":"sendtargets","address":"127.0.0.1","port":3260`, ""},
		{`iscsiadm -m iface -I default --json`, "0", `"node.session.auth.password":"********"`, ""},
		{`iscsiadm -m node -o delete --json`, "7", "", "only to listings"},
		{`iscsiadm -m node -p :3260 -o delete`, "7", "", "Invalid portal"},
		{`iscsiadm -m node -T $U -o new`, "7", "", "needs both"},
		{`iscsiadm -m node >/dev/full`, "1", "", "no space"},
		{`iscsiadm -m iface -I default -o delete`, "7", "", "special interface"},
		{`iscsiadm -m node -T $U -p $Q -o new && : >/etc/iscsi/nodes/$U/127.0.0.2,3261`, "0", "added", ""},
		{`iscsiadm -m node`, "0", "lab:one", ""},
		{`iscsiadm -m node -d 1`, "0", "lab:one", "lab:two/127.0.0.2,3261"},
		{`iscsiadm -m node -T $T -o update -n node.startup -v automatic`, "0", "", ""},
		{`iscsiadm -m node -o update -n node.startup -v onboot`, "6", "", "lab:two/127.0.0.2,3261"},
		{`iscsiadm -m node -T $U -o delete && iscsiadm -m node -o show`, "0", "node.startup = onboot", ""},
		{`iscsiadm -m discovery -t isns -p $P`, "17", "", "not supported"},
		{`iscsiadm -m iface -I card -o new -n iface.transport_name -v bnx2i`, "0", "added", ""},
		{`iscsiadm -m iface -I card -o apply`, "27", "", "not supported"},
		{`iscsiadm -m discovery -t st -p $P -I card`, "27", "", "not supported"},
		{`iscsiadm -m node -T $U -p $Q -I card -o new && iscsiadm -m node -T $U -l`, "27", "Logging in", "offload card"},
	}
	var lines []string
	for _, step := range steps {
		lines = append(lines, step.line)
	}
	seen := differential{prelude: withoutKernel}.observe(t, l.Host, "ours", bin, lines)
	if len(seen) != len(steps) {
		t.Fatalf("%d of %d lines ran", len(seen), len(steps))
	}
	holds := func(text, part string) bool { return strings.Contains(text, part) && (part != "" || text == "") }
	for i, want := range steps {
		got := seen[i]
		if compact := new(bytes.Buffer); json.Compact(compact, []byte(got.stdout)) == nil {
			got.stdout = compact.String()
		}
		if got.status != want.status || !holds(got.stdout, want.stdout) || !holds(got.stderr, want.stderr) {
			t.Errorf("%s: status %s, stdout %.400q, stderr %q; want %+v", want.line, got.status, got.stdout, got.stderr, want)
		}
	}
}
