package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestSuggestedExportServesDiskInsideImage(t *testing.T) {
	lab.Install(t, "qemu-utils", "qemu-system-common", "fuse3")
	l := hostLab(t)
	directory := l.Host.TempDir(t)
	image := directory + "/it's a,b.qcow2"
	l.Host.Run(t, `qemu-img create -q -f qcow2 "$1" 8M; qemu-io -c 'write -P 65 0 4k' "$1"`, image)
	refusal := l.Host.Try(t, `"$1" "$2" --data-dir "$3"`, l.Build(t, "rdmastor/iserd"), image, directory)
	_, command, found := strings.Cut(strings.TrimSpace(refusal.Stderr), " after: ")
	if refusal.Status != 1 || !found {
		t.Fatalf("expected a refusal with a command: %v", refusal)
	}
	l.Host.Run(t, command+` --pidfile "$1/pid" >/dev/null 2>&1`, directory)
	t.Cleanup(func() {
		l.Host.Run(t, `kill "$(<"$1/pid")"; while mountpoint -q "$2.raw"; do sleep 0.05; done`, directory, image)
	})

	l.Host.StartDaemon(t, "iserd", image+".raw", "--name", targetName, "--data-dir", directory)
	const url = "iscsi://127.0.0.1/" + targetName + "/0"
	content := l.Host.Run(t, `"$1" -m io -o read "$2" | tr -d '\0'`, l.Build(t, "rdmastor/iscsiadm"), url)
	if content != strings.Repeat("A", 4096) {
		t.Errorf("the disk has %d bytes that are not zero, expected the 4096 that were written", len(content))
	}
}
