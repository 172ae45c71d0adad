package lab_test

import (
	"bytes"
	"testing"

	"rdmastor/lab"
)

// A write that has failed must not wait in a dropped connection for the cable to come back.
// Only kernels before 5.14 leave that to the daemon.
func TestFailedWriteStaysFailed(t *testing.T) {
	if !lab.Full() {
		t.Skip("make test-full runs it")
	}
	for name, first := range map[string]lab.Implementation{"our login": lab.Ours, "taken over from open-iscsi": lab.Stock} {
		t.Run(name, func(t *testing.T) {
			l := siwLab(t)
			disk := iserdDisk(t, l, lab.TCP)
			initiator := l.Initiator(t, first)
			session := initiator.Login(t, lab.TCP, disk.Target, "node.session.timeo.replacement_timeout=3",
				"node.conn[0].timeo.noop_out_interval=2", "node.conn[0].timeo.noop_out_timeout=4")
			device := session.Disk(t, disk.LUN)
			if first != lab.Ours {
				initiator.Switch(t, lab.Ours)
			}
			initiator.Guest.Until(t, `[[ $(iscsiadm -m session -P 1) == *'Connection State: LOGGED IN'* ]]`)

			// The writer is ready before the cable is pulled, so its write enters the connection before the kernel gives up.
			signal := l.Guest.TempDir(t) + "/data"
			l.Guest.Run(t, `mkfifo "$1"`, signal)
			writer := l.Guest.Start(t, `exec dd if="$2" of="$1" bs=4K count=1 iflag=fullblock oflag=direct`, device, signal)
			plug := l.PullCable(t)
			l.Guest.Run(t, `printf 'old!%.0s' {1..1024} >"$1"`, signal)
			writer.Until(t, `ss -Htn dport = :3260 | awk '$3 >= 4096 { found = 1 } END { exit !found }'`)
			if result := writer.Result(t); result.Status == 0 {
				t.Fatalf("the write did not fail: %v", result)
			}
			// A new login could overtake the old connection, and hide it.
			initiator.Guest.Run(t, "iscsiadm -m node -u")

			newer := bytes.Repeat([]byte("new!"), kib)
			l.Host.Run(t, `printf %s "$2" | dd of="$1" conv=notrunc,fsync`, disk.file, string(newer))
			plug()
			l.Guest.Until(t, `[[ -z $(ss -Htn exclude time-wait dport = :3260) ]]`)
			checkSame(t, "the block", l.Host.ReadFile(t, disk.file)[:len(newer)], newer)
		})
	}
}
