package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// unread runs a command with its output on a pipe that has no reader any more.
const unread = `unread() { local pipe; exec {pipe}> >(:); wait $!; "$@" >&$pipe; }; `

func TestAReaderMayLeave(t *testing.T) {
	l := hostLab(t)
	iserd := l.Host.StartDaemon(t, "iserd", "ram:64M", "--listen", "127.0.0.1:3260", "--name", targetName)
	url, class := "iscsi://127.0.0.1/"+targetName+"/0", l.TempDir(t)
	ibstatTree(t, class)
	for command, status := range map[string]int{
		"iserd status --state-dir " + iserd.StateDir: 0,
		"iserd --help":                                           0,
		"srptd check ram:1M":                                     0,
		"sdpperf stream -l 10ms":                                 0,
		"ibstat --sysfs " + class:                                0,
		"ibstat --check --sysfs " + class:                        1,
		"iscsiadm -m iface":                                      0,
		"iscsiadm -m io -o info " + url:                          0,
		"iscsiadm -m io -o read " + url:                          141,
		"srpdm -c --dest 127.0.0.1:5555 --id-ext 1 --ioc-guid 1": 0,
	} {
		words := strings.Fields(command)
		words[0] = l.Build(t, "rdmastor/"+words[0])
		if result := l.Host.Try(t, unread+`unread "$@"`, words...); result.Status != status || result.Stderr != "" {
			t.Errorf("%s: want status %d and no message, got %v", command, status, result)
		}
	}
	if status := iserd.Status(t); len(status.Errors) > 0 {
		t.Errorf("a session ended without a logout: %+v", status.Errors)
	}
}

func TestSessionsUnderAReaderThatLeaves(t *testing.T) {
	l := rxeLab(t)
	disk := tgtDisk(t, l, lab.TCP)
	for _, impl := range []lab.Implementation{lab.Stock, lab.Ours} {
		t.Run(string(impl), func(t *testing.T) {
			initiator := l.Initiator(t, impl)
			initiator.Login(t, lab.TCP, disk.Target)
			initiator.Guest.Run(t, `
				iscsiadm -m session -P 3 | grep -q 'Transport Class'
				iscsiadm -m session -u | head -n 1
				[[ -z $(ls /sys/class/iscsi_session) ]]`)
			if impl == lab.Ours { // open-iscsi dies of a reader that was gone from the start, but only as it exits.
				initiator.Guest.Run(t, unread+`
					unread iscsiadm -m node -l
					[[ -n $(ls /sys/class/iscsi_session) ]]
					unread iscsiadm -m node -u
					[[ -z $(ls /sys/class/iscsi_session) ]]`)
			}
		})
	}
}
