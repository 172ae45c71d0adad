package lab_test

// What tshark, with no settings, makes of the daemons' traces of a cable pull.

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

// dissect returns a line for each packet: its protocol, summary and comment. It
// also checks that none is faulty, and that tshark finds all that zstd does.
func dissect(t *testing.T, l *lab.Lab, file string) string {
	t.Helper()
	lines := l.Host.Run(t, `tshark -n -r "$1" -T fields -e _ws.col.Protocol -e _ws.col.Info -e frame.comment -e _ws.malformed -e tcp.analysis.flags`, file)
	if faulty := regexp.MustCompile(`(?m)^([^\t\n]*\t){3}(.*[^\t\n].*)$`).FindAllString(lines, 5); faulty != nil {
		t.Errorf("malformed or out of sequence in %s:\n%s", file, strings.Join(faulty, "\n"))
	}
	counted := strings.Fields(l.Host.Run(t, `zstd -dc "$1" >"$2/plain"; capinfos -TrcM "$2/plain"`, file, l.Host.TempDir(t)))
	if got, want := strings.Count(lines, "\n"), number(t, counted[len(counted)-1]); got != want {
		t.Errorf("tshark reads %d of the %d packets in %s", got, want, file)
	}
	return lines
}

// dissectTraces ends the trace, and reads it and all the daemon's files of last PDUs.
func dissectTraces(t *testing.T, l *lab.Lab, daemon *lab.Daemon) (trace, drops string) {
	t.Helper()
	file := daemon.Trace(t, "off")
	trace = dissect(t, l, file)
	t.Logf("the trace has %d packets in %s", strings.Count(trace, "\n"), l.Host.Run(t, `stat --printf '%s bytes' "$1"`, file))
	for drop := range strings.FieldsSeq(l.Host.Run(t, `ls "$1"/traces/drop-*.pcapng.zst`, daemon.StateDir)) {
		drops += dissect(t, l, drop)
	}
	return trace, drops
}

// checkPackets wants at least so many lines that match each pattern.
func checkPackets(t *testing.T, what, lines string, least map[string]int) {
	t.Helper()
	for pattern, want := range least {
		if found := regexp.MustCompile(pattern).FindAllString(lines, want); len(found) < want {
			t.Errorf("%s has %d packets like %q, want %d or more; it begins\n%.3000s", what, len(found), pattern, want, lines)
		}
	}
}

// Both checks want three logins: the guest's, the other initiator's, and the guest's again.
func checkISCSITraces(t *testing.T, l *lab.Lab, iserd *lab.Daemon, note string) {
	t.Helper()
	const command, response = `iSCSI\tSCSI: Read\(10\) LUN: 0x00 \(LBA: 0x\w+, Len: 8\)`, `iSCSI\t.*SCSI: Response LUN: 0x00 \(Read\(10\)\) \(Good\)`
	trace, drops := dissectTraces(t, l, iserd)
	checkPackets(t, "the trace", trace, map[string]int{
		`iSCSI\tLogin Command`: 3, `iSCSI\tLogin Response \(Success\)`: 3, `iSCSI\tSCSI: Inquiry`: 2,
		command: 800, response: 800, note: 800, "ended: " + silentInitiator: 1,
	})
	checkPackets(t, "the last PDUs", drops, map[string]int{
		command: 1, `iSCSI\t.*SCSI: Response .*\(Good\)`: 1, `iSCSI\tNOP In`: 1, "ended: " + silentInitiator: 1,
	})
}

func checkSRPTraces(t *testing.T, l *lab.Lab, srptd *lab.Daemon) {
	t.Helper()
	const command, response = `SRP_CMD tag=0x\w+ lun=0 cdb=28\w+ in=4096 key=0x\w+ address=0x`, `SRP_RSP tag=0x\w+ credits=\d+ status="GOOD"`
	trace, drops := dissectTraces(t, l, srptd)
	checkPackets(t, "the trace", trace, map[string]int{
		`SRP_LOGIN_REQ initiator=\w{32} target=\w{32} max_iu=\d+ add_channel=false`: 3,
		fmt.Sprint("SRP_LOGIN_RSP credits=", srpCredits):                            3,
		command: 800, response: 800,
	})
	checkPackets(t, "the last PDUs", drops, map[string]int{command: 1, response: 1, "SRP_CRED_REQ": 1, "ended: .*" + silentInitiator: 1})
	if strings.Contains(trace, "malformed unit") {
		t.Error("the trace calls a unit of Linux's malformed")
	}
}
