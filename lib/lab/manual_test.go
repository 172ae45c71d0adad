package lab_test

// Reading the manual, and holding it to what the tools say of themselves.

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

const manualDir = "../../man"

func readPage(t *testing.T, page string) string {
	t.Helper()
	return string(must(os.ReadFile(filepath.Join(manualDir, page+".md")))(t))
}

// codeBlocks returns the fenced blocks under one heading of a page, such as "## EXAMPLES".
func codeBlocks(t *testing.T, page, heading string) (blocks []string) {
	t.Helper()
	_, text, _ := strings.Cut(readPage(t, page), "\n"+heading+"\n")
	level, _, _ := strings.Cut(heading, " ")
	text, _, _ = strings.Cut(text, "\n## ")
	text, _, _ = strings.Cut(text, "\n"+level+" ")
	for i, part := range strings.Split(text, "```\n") {
		if i%2 == 1 {
			blocks = append(blocks, part)
		}
	}
	if blocks == nil {
		t.Fatalf("%s has no code under %s", page, heading)
	}
	return blocks
}

// examples hands out the blocks under a page's EXAMPLES. The test fails if it leaves one out.
type examples struct {
	t      *testing.T
	unused []string
	adapt  *strings.Replacer
}

// examplesOf takes pairs of a name in the page and the lab's name for that thing.
func examplesOf(t *testing.T, page string, replacements ...string) *examples {
	t.Helper()
	return examplesFrom(t, codeBlocks(t, page, "## EXAMPLES"), replacements...)
}

func examplesFrom(t *testing.T, blocks []string, replacements ...string) *examples {
	t.Helper()
	e := &examples{t, blocks, strings.NewReplacer(replacements...)}
	t.Cleanup(func() {
		if len(e.unused) > 0 && lab.AllPeers() && !t.Failed() && !t.Skipped() {
			t.Errorf("examples that no test runs: %q", e.unused)
		}
	})
	return e
}

// take returns the first unused block that contains text.
func (e *examples) take(text string) string {
	e.t.Helper()
	i := slices.IndexFunc(e.unused, func(block string) bool { return strings.Contains(block, text) })
	if i < 0 {
		e.t.Fatalf("no example has %q", text)
	}
	block := e.unused[i]
	e.unused = slices.Delete(e.unused, i, i+1)
	return e.adapt.Replace(block)
}

// toolPath makes a directory with the tools under all their names, and returns a line that puts it first in PATH.
func toolPath(t *testing.T, l *lab.Lab, m *lab.Machine, tools ...string) string {
	t.Helper()
	dir := m.TempDir(t)
	otherNames := map[string][]string{"iscsiadm": {"iscsid"}, "srpdm": {"ibsrpdm", "srp_daemon", "run_srp_daemon"}}
	for _, tool := range tools {
		m.Run(t, `for name in "${@:3}"; do ln -s "$1" "$2/$name"; done`, append([]string{l.Build(t, "rdmastor/"+tool), dir, tool}, otherNames[tool]...)...)
	}
	return "PATH=" + dir + ":$PATH\n"
}

var (
	flagInHelp    = regexp.MustCompile(`(?m)(?:^|[\s,\[|])(--[a-z][\w-]*|-[a-zA-Z])\b`)
	flagColumn    = regexp.MustCompile(`(?m)^ +-.*?(  |$)`)
	boldText      = regexp.MustCompile(`\*\*[^*]+\*\*`)
	termsAndCells = regexp.MustCompile(`(?m)^.*\n: |^\| \*\*-[^|]*\||^\*\*--.* are as in `)
)

func flagsIn(texts []string) map[string]bool {
	flags := map[string]bool{}
	for _, text := range texts {
		for _, found := range flagInHelp.FindAllStringSubmatch(strings.Trim(text, "*"), -1) {
			flags[found[1]] = true
		}
	}
	// Every tool has these, and a page need not say so.
	delete(flags, "-h")
	delete(flags, "--help")
	return flags
}

func TestHelpAndManualHaveTheSameFlags(t *testing.T) {
	l := hostLab(t)
	path := toolPath(t, l, l.Host, packagedTools...)
	for page, commands := range map[string][]string{
		"iserd.8":     {"iserd serve", "iserd check", "iserd status", "iserd reload", "iserd restart", "iserd disconnect", "iserd clear-reservations", "iserd unblock", "iserd trace", "iserd top"},
		"srptd.8":     {"srptd serve", "srptd check", "srptd status", "srptd reload", "srptd restart", "srptd disconnect", "srptd clear-reservations", "srptd unblock", "srptd trace", "srptd top"},
		"iscsiadm.8":  {"iscsiadm", "iscsiadm -m io"},
		"iserd-cli.8": {"iserd cli"},
		"iscsid.8":    {"iscsid"},
		"srpdm.8":     {"srpdm", "srp_daemon"},
		"ibstat.8":    {"ibstat"},
		"sdpperf.1":   {"sdpperf serve", "sdpperf stream", "sdpperf rr", "sdpperf sweep", "sdpperf relay", "sdpperf run"},
	} {
		t.Run(page, func(t *testing.T) {
			var help string
			for _, command := range commands {
				result := l.Host.Try(t, path+command+" --help")
				help += result.Stdout + result.Stderr
			}
			offered := flagsIn(flagColumn.FindAllString(help, -1))
			definitions := strings.Join(termsAndCells.FindAllString(readPage(t, page), -1), "\n")
			defined := flagsIn(boldText.FindAllString(definitions, -1))
			if len(offered) == 0 {
				t.Fatalf("no flags in\n%s", help)
			}
			for _, flag := range slices.Sorted(maps.Keys(offered)) {
				if !defined[flag] {
					t.Errorf("--help has %s, which the page does not describe", flag)
				}
			}
			for _, flag := range slices.Sorted(maps.Keys(defined)) {
				if !offered[flag] {
					t.Errorf("the page describes %s, which --help lacks", flag)
				}
			}
		})
	}
}

var (
	pageReference    = regexp.MustCompile(`\*\*(rdmastor[a-z-]*|iserd-cli)\*\*\((\d)\)`)
	sectionReference = regexp.MustCompile(`\b([A-Z][A-Z-]+(?: [A-Z][A-Z-]*)*) in \*\*([a-z-]+)\*\*\((\d)\)`)
)

func TestManualPointsToWhatExists(t *testing.T) {
	readme := string(must(os.ReadFile("../../README.md"))(t))
	for _, file := range must(filepath.Glob(manualDir + "/*.md"))(t) {
		page := strings.TrimSuffix(filepath.Base(file), ".md")
		if !strings.Contains(readme, "(man/"+page+".md)") {
			t.Errorf("the README has no link to %s", page)
		}
		text := readPage(t, page)
		for _, found := range pageReference.FindAllStringSubmatch(text, -1) {
			readPage(t, found[1]+"."+found[2])
		}
		for _, found := range sectionReference.FindAllStringSubmatch(text, -1) {
			if !strings.Contains(readPage(t, found[2]+"."+found[3]), "\n## "+found[1]+"\n") {
				t.Errorf("%s points to %s, which is no section there", page, found[0])
			}
		}
	}
}
