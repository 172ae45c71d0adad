package lab_test

import (
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/lab"
)

// Two Soft-RoCE devices stand for the two machines, and a shell for ssh.
func TestTheCommandForHardware(t *testing.T) {
	if !lab.Full() {
		t.Skip("make test-full runs it")
	}
	l := rxeLab(t)
	network := l.Guest.Run(t, describeNetwork)
	l.Guest.Run(t, addAdapterPair, nearIP, farIP)
	t.Cleanup(func() {
		l.Guest.Run(t, removeAdapterPair)
		l.Guest.Until(t, `diff - <(`+describeNetwork+`) <<<"${1%$'\n'}"`, network)
	})
	bin := l.Guest.TempDir(t)
	l.Guest.Run(t, `ln -s "${@:2}" "$1"`, bin,
		l.Build(t, "rdmastor/iserd"), l.Build(t, "rdmastor/iscsiadm"), l.BuildTest(t, "rdmastor/verbs/rdmacore"))
	out := l.Guest.Run(t, `TMPDIR=/dev/shm LOAD_BYTES=4194304 SECONDS_EACH=1 "$@" bash -c`,
		must(filepath.Abs("scripts/hardware.sh"))(t), bin, nearIP, farIP)
	if t.Log(out); strings.Count(out, "\nPASS\n") != 2 || !strings.HasSuffix(out, "== PASSED\n") {
		t.Error("it did not pass")
	}
}
