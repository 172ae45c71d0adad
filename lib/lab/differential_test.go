package lab_test

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// A differential is a script of command lines that must do the same under
// open-iscsi's iscsiadm and under ours.
type differential struct {
	// script has one bash command to a line, in which "iscsiadm" and "iscsid" are
	// those of the side under test. Variables last from line to line.
	script string
	// prelude is bash that runs first on each side, with $side set to stock or
	// ours. It is in a mount namespace of its own, where the database is an empty tmpfs.
	prelude string
	// prepare, if set, runs before each side. What it starts with t ends with that side.
	prepare func(t *testing.T, side string)
	// normalize, if set, removes from both sides' output what may differ, such as session ids.
	normalize func(string) string
}

// An observation is what one command line did.
type observation struct{ stdout, stderr, status, database string }

const differentialRunner = `
side=$1 bin=$2 prelude=$3
for root in /etc/iscsi /var/lib/iscsi; do
	if [ -d $root ]; then mount -t tmpfs tmpfs $root; fi
done
echo "InitiatorName=$4" >/etc/iscsi/initiatorname.iscsi
: >/etc/iscsi/iscsid.conf
mkdir -p /run/lock
PATH=$bin:$PATH
scratch=$(mktemp -d -p /run)
trap 'rm -r "$scratch"' EXIT
eval "$prelude" >&2
set +e
for line in "${@:5}"; do
	eval "$line" >"$scratch/out" 2>"$scratch/err" </dev/null
	status=$?
	IFS= read -rd '' out <"$scratch/out"
	IFS= read -rd '' err <"$scratch/err"
	printf '%s\0' "$out" "$err" $status
	find /etc/iscsi/* -type d -regex '/etc/iscsi/[^/]*' -o ! -name iscsid.conf ! -name initiatorname.iscsi \
		-printf '%p %y %m %l\n' -type f -exec grep -aHn '' {} +
	printf '\0'
done
`

// libraryOrigin is the place in open-iscsi's source that ends some of its messages.
var libraryOrigin = regexp.MustCompile(`(?m) +# \S+\.c:\w+\(\):\d+$`)

// compareWithStock runs d on m once for each side, and compares stdout, stderr,
// exit status and the database after every line.
func compareWithStock(t *testing.T, l *lab.Lab, m *lab.Machine, d differential) {
	t.Helper()
	var lines []string
	for line := range strings.Lines(d.script) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, line)
		}
	}
	ourBin := l.TempDir(t)
	m.Run(t, `ln -s "$1" "$2/iscsiadm"; ln -s "$1" "$2/iscsid"`, l.Build(t, "rdmastor/iscsiadm"), ourBin)
	stockBin := filepath.Dir(m.Run(t, "command -v iscsiadm"))
	stock, ours := d.observe(t, m, "stock", stockBin, lines), d.observe(t, m, "ours", ourBin, lines)
	if len(stock) != len(lines) || len(ours) != len(lines) {
		t.Fatalf("of %d lines, stock ran %d and ours %d", len(lines), len(stock), len(ours))
	}
	lastDatabase := ""
	for i, line := range lines {
		report := difference("stdout", stock[i].stdout, ours[i].stdout) +
			difference("stderr", stock[i].stderr, ours[i].stderr) +
			difference("status", stock[i].status, ours[i].status)
		if database := difference("database", stock[i].database, ours[i].database); database != lastDatabase {
			report, lastDatabase = report+database, database
		}
		if report != "" {
			t.Errorf("%s\n%s", line, report)
		}
	}
}

func (d differential) observe(t *testing.T, m *lab.Machine, side, bin string, lines []string) (seen []observation) {
	t.Helper()
	t.Run(side, func(t *testing.T) {
		if d.prepare != nil {
			d.prepare(t, side)
		}
		output := m.Run(t, `exec unshare --mount bash -euo pipefail -c "$1" differential "${@:2}"`,
			append([]string{differentialRunner, side, bin, d.prelude, lab.GuestInitiator}, lines...)...)
		output = libraryOrigin.ReplaceAllString(output, "")
		if d.normalize != nil {
			output = d.normalize(output)
		}
		for fields := range slices.Chunk(strings.Split(strings.TrimSuffix(output, "\x00"), "\x00"), 4) {
			database := strings.Join(slices.Sorted(strings.Lines(fields[3])), "")
			seen = append(seen, observation{fields[0], fields[1], fields[2], database})
		}
	})
	return seen
}

// difference shows both texts from the first line that differs.
func difference(what, stock, ours string) string {
	if stock == ours {
		return ""
	}
	a, b := strings.SplitAfter(stock, "\n"), strings.SplitAfter(ours, "\n")
	for len(a) > 0 && len(b) > 0 && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	const shown = 4
	return fmt.Sprintf("%s:\n  stock %q\n  ours  %q\n", what, a[:min(len(a), shown)], b[:min(len(b), shown)])
}
