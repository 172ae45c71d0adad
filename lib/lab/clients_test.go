package lab_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

// serveOnLoopback serves a file of the given content on the host, with default settings.
func serveOnLoopback(t *testing.T, l *lab.Lab, content []byte, flags ...string) (target lab.Target, file string) {
	t.Helper()
	file = l.Host.TempDir(t) + "/disk"
	l.Host.WriteFile(t, file, content)
	l.Host.StartDaemon(t, "iserd", append(flags, "--name", targetName, file)...)
	return lab.Target{Portal: "127.0.0.1:3260", Name: targetName}, file
}

func TestLibiscsi(t *testing.T) {
	lab.Install(t, "libiscsi-bin")
	l := hostLab(t)
	target, _ := serveOnLoopback(t, l, noise(6, 16*mib))

	listing := l.Host.Run(t, `iscsi-ls --show-luns "iscsi://$1"`, target.Portal)
	// iscsi-ls takes the last block's address for the size, and rounds down.
	want := fmt.Sprintf("Target:%s Portal:%s,1 Lun:0 Type:DIRECT_ACCESS (Size:15M)", target.Name, target.Portal)
	if got := strings.Join(strings.Fields(listing), " "); got != want {
		t.Errorf("iscsi-ls printed %q, want %q", got, want)
	}

	report := l.Host.Run(t, `iscsi-perf -t 2 -r "$1"`, target.URL(lab.TCP))
	if !regexp.MustCompile(`iops average [1-9]`).MatchString(report) || !strings.Contains(report, "finished.") {
		t.Errorf("iscsi-perf printed:\n%s", report)
	}
}

func TestQemuImg(t *testing.T) {
	lab.Install(t, "qemu-utils", "qemu-block-extra")
	l := hostLab(t)
	before, after := noise(7, 16*mib), noise(8, 16*mib)
	clear(after[3*mib : 9*mib]) // qemu-img writes zeros with other commands than data
	target, file := serveOnLoopback(t, l, before)
	image := l.Host.TempDir(t) + "/image"

	l.Host.Run(t, `qemu-img convert -f raw -O raw "$1" "$2"`, target.URL(lab.TCP), image)
	checkSame(t, "the image", l.Host.ReadFile(t, image), before)

	l.Host.WriteFile(t, image, after)
	l.Host.Run(t, `qemu-img convert -n -f raw -O raw "$2" "$1"`, target.URL(lab.TCP), image)
	checkSame(t, "the backing file", l.Host.ReadFile(t, file), after)
}
