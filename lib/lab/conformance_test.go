package lab_test

// libiscsi's conformance suite, iscsi-test-cu. It reports a skipped test as
// passed, so each test's own log is read to count what really passed.

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

type conformanceOutcome string

const (
	casePassed  conformanceOutcome = "passed"
	caseSkipped conformanceOutcome = "skipped"
	caseFailed  conformanceOutcome = "failed"
	caseExcused conformanceOutcome = "excused"
)

var (
	suiteStart = regexp.MustCompile(`(?m)^=== (\S+)$`)
	caseStart  = regexp.MustCompile(`(?m)^  Test: (\S+) \.\.\.`)
	// The tool indents its own messages; only CUnit's verdict starts a line.
	caseVerdict = regexp.MustCompile(`(?m)^(passed|FAILED)`)
	// Two MODE SENSE tests give up without the usual marker.
	caseSkip = regexp.MustCompile(`\[SKIPPED\].*|SWP is not changeable|CONTROL page was not returned`)
)

// judgeCase takes what the tool printed from a test's name to the next test's.
func judgeCase(log string) (outcome conformanceOutcome, reason string) {
	verdict := caseVerdict.FindStringIndex(log)
	if verdict == nil {
		return caseFailed, "no verdict after\n" + log[max(0, len(log)-1000):]
	}
	body, rest := log[:verdict[0]], log[verdict[0]:] // rest includes the suite's clean-up
	switch {
	case strings.HasPrefix(rest, "FAILED"):
		return caseFailed, body[max(0, len(body)-1000):] + rest[:min(len(rest), 300)]
	case caseSkip.MatchString(body):
		return caseSkipped, caseSkip.FindString(body)
	case strings.TrimSpace(body) == "":
		return caseSkipped, "returned without testing anything"
	}
	return casePassed, ""
}

// sections splits text at each heading, and returns the parts by the heading's first group.
func sections(heading *regexp.Regexp, text string) map[string]string {
	parts := map[string]string{}
	bodies := heading.Split(text, -1)[1:]
	for i, match := range heading.FindAllStringSubmatch(text, -1) {
		parts[match[1]] = bodies[i]
	}
	return parts
}

// conformanceCases lists the tests of the families, as FAMILY.Suite.Test, and their suites.
func conformanceCases(t *testing.T, l *lab.Lab, families ...string) (cases, suites []string) {
	t.Helper()
	for _, name := range strings.Fields(l.Host.Run(t, "iscsi-test-cu --list")) {
		if parts := strings.Split(name, "."); len(parts) == 3 && slices.Contains(families, parts[0]) {
			cases, suites = append(cases, name), append(suites, parts[0]+"."+parts[1])
		}
	}
	return cases, slices.Compact(suites)
}

// runSuites runs the suites in $1 on the disk $2, whose data it destroys. A second path to it,
// $3, enables the multipath tests. Each suite has a process, so that a crash or a hang spoils no other.
// The tool writes its log in tiny pieces, which the agent would pass on one by one.
const runSuites = `
log=$(mktemp -p /dev/shm)
for suite in $1; do
	printf '\n=== %s\n' "$suite"
	timeout 200 iscsi-test-cu --dataloss --Verbose-scsi --test "$suite" "${@:2}" 2>/dev/null || echo "exit status $?"
done >"$log"
cat "$log"
rm "$log"`

// An excuse is a failure that the target does not cause.
type excuse struct {
	where string // what the failure prints, so that no other hides behind it
	why   string
}

var wrongCases = map[string]excuse{
	"SCSI.WriteSame10.UnmapUntilEnd": {
		"test_writesame10_unmap_until_end.c:71",
		"it sends a block of 0xff with UNMAP and expects to read zeros, but SBC-4 4.7.3.4.4 has such a block written; " +
			"its twin for WRITE SAME(16) sends zeros",
	},
}

// checkConformance reads the output of runSuites. A test without a verdict has failed.
func checkConformance(t *testing.T, cases []string, output string, leastPassed int, excuses map[string]excuse) {
	t.Helper()
	suites := map[string]map[string]string{}
	for name, text := range sections(suiteStart, output) {
		suites[name] = sections(caseStart, text)
	}
	counts := map[conformanceOutcome]int{}
	var skips strings.Builder
	for _, name := range cases {
		dot := strings.LastIndexByte(name, '.')
		outcome, reason := judgeCase(suites[name[:dot]][name[dot+1:]])
		if excuse, ok := excuses[name]; ok && outcome == caseFailed && strings.Contains(reason, excuse.where) {
			outcome = caseExcused
			t.Logf("%s failed: %s", name, excuse.why)
		}
		counts[outcome]++
		switch outcome {
		case caseFailed:
			t.Errorf("%s failed: %s", name, reason)
		case caseSkipped:
			fmt.Fprintf(&skips, "\n%s: %s", name, reason)
		}
	}
	t.Logf("%d passed, %d skipped, %d failed through no fault of the target, %d failed otherwise",
		counts[casePassed], counts[caseSkipped], counts[caseExcused], counts[caseFailed])
	if counts[casePassed] < leastPassed {
		t.Errorf("want at least %d passed; skipped were:%s", leastPassed, &skips)
	}
}

func TestConformanceCounting(t *testing.T) {
	for log, want := range map[string]conformanceOutcome{
		"\n    Send READ10\npassed":                                casePassed,
		"\n    Send READ10\npassed    [SKIPPED] in the clean-up\n": casePassed,
		"\n    [SKIPPED] READ10 is not implemented.\npassed":       caseSkipped,
		"\n    SWP is not changeable. Skip test.\npassed":          caseSkipped,
		"\npassed": caseSkipped,
		"\n    [SKIPPED] one part\nFAILED\n    1. test_read10.c:50 - ": caseFailed,
		"\n    Send READ10, which has not passed\nexit status 124\n":   caseFailed,
		"": caseFailed,
	} {
		if got, _ := judgeCase(log); got != want {
			t.Errorf("%q counts as %s, want %s", log, got, want)
		}
	}
}

// The suite skips a test of READ(6) on a disk that this command cannot address whole.
const conformanceDiskSize = "256M"

func TestConformance(t *testing.T) {
	lab.Install(t, "libiscsi-bin")
	l := hostLab(t)
	cases, suites := conformanceCases(t, l, "SCSI", "iSCSI")
	// These two only sleep, for 12 and 6 seconds, so they run beside the others.
	sleepers := []string{"SCSI.Reserve6", "iSCSI.iSCSIcmdsn"}
	others := slices.DeleteFunc(suites, func(suite string) bool { return slices.Contains(sleepers, suite) })

	runs := map[string][]*lab.Process{}
	for _, lane := range append(sleepers, strings.Join(others, " ")) {
		dir := l.TempDir(t)
		l.Host.Run(t, `truncate -s "$2" "$1/disk"`, dir, conformanceDiskSize)
		for store, disk := range map[string]string{"file": dir + "/disk", "RAM": "ram:" + conformanceDiskSize} {
			// A daemon each, since the suite resets whole targets.
			iserd := l.Host.StartDaemon(t, "iserd", "--listen", "127.0.0.1:0", "--name", targetName, "--data-dir", dir, disk)
			url := lab.Target{Portal: iserd.Status(t).Portals[0], Name: targetName}.URL(lab.TCP)
			runs[store] = append(runs[store], l.Host.Start(t, runSuites, lane, url, url))
		}
	}
	for store, processes := range runs {
		t.Run(store, func(t *testing.T) {
			var output strings.Builder
			for _, process := range processes {
				output.WriteString(process.Wait(t))
			}
			checkConformance(t, cases, output.String(), 190, wrongCases)
		})
	}
}
