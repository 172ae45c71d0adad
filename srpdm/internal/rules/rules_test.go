package rules

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"rdmastor/srpdm/internal/login"
)

const clean = `# storage
d dgid=fe80000000000000000000000000000a
a id_ext=abc,ioc_guid=def max_sect=4096,queue_size=64
a pkey=8001
probe dgid=fe80000000000000000000000000000b
d
`

func verdicts(t *testing.T, text string) string {
	t.Helper()
	set, err := Read("rules", strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	out := fmt.Sprintf("%v %x", set.ProbeAll, set.Probe)
	for _, l := range []login.Login{
		{IDExt: "abc", IOCGUID: 0xdef, DGID: [16]byte{0xfe, 0x80, 15: 0x0a}},
		{IDExt: "0000000000000ABC", IOCGUID: 0xdef},
		{IDExt: "abc", PKey: 0x8001},
		{IDExt: "abc"},
	} {
		v := set.Judge(l)
		out += fmt.Sprintf(" %v%v", v.Allow, v.Options)
	}
	return out
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const want = "false [fe80000000000000000000000000000b] false[] true[max_sect=4096 queue_size=64] true[] false[]"
	for name, text := range map[string]string{
		"clean":            clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":              "\ufeff" + clean,
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00",
		"blanks":           strings.ReplaceAll(clean, "\n", " \n \t\n\n  "),
		"no final newline": strings.TrimSpace(clean),
		"upper case":       strings.ToUpper(clean),
		"leading zero":     strings.ReplaceAll(clean, "=64", "=064"),
		"no blank":         strings.ReplaceAll(clean, "d dgid", "ddgid"),
	} {
		if got := verdicts(t, text); got != want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestNoMatchAllows(t *testing.T) {
	if got := verdicts(t, "probe\nd pkey=8001"); got != "true [] true[] true[] false[] true[]" {
		t.Error(got)
	}
}

func TestWrongLinesAreNamed(t *testing.T) {
	for line, want := range map[string]string{
		"allow":                      `"allow" starts no rule`,
		"x pkey=1":                   `"x" starts no rule`,
		"a bogus=1":                  `unknown key "bogus"`,
		"a pkey=0xffff":              `pkey is "0xffff"`,
		"a pkey":                     `"pkey" is not of the form`,
		"a id_ext=00000000000000001": "id_ext is",
		"a dgid=fe80::1":             "dgid is",
		"a queue_size=-1":            "queue_size is",
		"a tl_retry_count=x":         "tl_retry_count is",
		"a ioc_guid=":                "ioc_guid is",
		"d dgid=fe80":                "dgid is",
		"d pkey=1,pkey=8001":         "pkey has two values",
		"d max_sect=1":               "max_sect is an option",
		"probe pkey=1":               "probe takes only dgid",
	} {
		_, err := Read("rules", strings.NewReader("# one\r\n\r\n"+line+"\r\nd\r\n"))
		if err == nil || !strings.HasPrefix(err.Error(), "rules: line 3: "+want) {
			t.Errorf("%s: got %v", line, err)
		}
	}
	if _, err := Read("rules", strings.NewReader(strings.Repeat("\n", login.MaxFile+1))); err == nil {
		t.Error("a file past the limit was read")
	}
}

func TestTheLastOfARepeatedKeyCounts(t *testing.T) {
	if got := verdicts(t, "a pkey=1,pkey=8001\nd"); got != "false [] false[] false[] true[] false[]" {
		t.Error(got)
	}
}

func TestDoubtfulValuesAreTakenAndNamed(t *testing.T) {
	for line, want := range map[string][2]string{
		"d pkey=8001,pkey=":                  {"it matches every target", "false[] false[] false[] false[]"},
		"d dgid=fe80000000000000a":           {"as fe80000000000000000000000000000a", "false[] true[] true[] true[]"},
		"a dgid=fe80":                        {"as 000000000000fe800000000000000000", "true[] true[] true[] true[]"},
		"d pkey=00008001":                    {"as 8001", "true[] true[] false[] true[]"},
		"a pkey=8001,queue_size=,max_sect=8": {"it is left out", "true[] true[] true[max_sect=8] true[]"},
		"a tl_retry_count=8":                 {"it is left out", "true[] true[] true[] true[]"},
	} {
		if got := verdicts(t, line); got != "false [] "+want[1] {
			t.Errorf("%s: %s", line, got)
		}
		set, _ := Read("rules", strings.NewReader("\n"+line))
		if w := set.Warnings; len(w) != 1 || !strings.HasPrefix(w[0], "rules: line 2: ") || !strings.HasSuffix(w[0], want[0]) {
			t.Errorf("%s: warnings %q", line, w)
		}
	}
}

// FuzzRead checks that only decimal options get through, whatever the line endings.
func FuzzRead(f *testing.F) {
	f.Add(clean)
	f.Add("\ufeffA queue_size=064\r\nprobe\rd")
	f.Add("\xff\xfed\x00")
	option := regexp.MustCompile(`^[a-z_]+=(0|[1-9][0-9]*)$`)
	f.Fuzz(func(t *testing.T, text string) {
		set, err := Read("rules", strings.NewReader(text))
		if err != nil {
			return
		}
		for _, r := range set.rules {
			for _, item := range r.Options {
				if !r.Allow || !option.MatchString(item.String()) {
					t.Errorf("line %d passes on %q", r.Line, item)
				}
			}
		}
		if utf8.ValidString(text) && len(text) < login.MaxFile/2 && verdicts(t, strings.ReplaceAll(text, "\n", "\r\n")) != verdicts(t, text) {
			t.Error("CRLF changes the verdicts")
		}
	})
}
