package cli

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"rdmastor/internal/testkit/machine"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "512": 512, "512b": 512, "4K": 4096, "4k": 4096, "4KiB": 4096, "4kb": 4096, "4 KIB": 4096,
		"1M": 1 << 20, "100G": 100 << 30, "2t": 2 << 40, "7E": 7 << 60, "010": 10,
	} {
		if got, err := ParseSize(text); err != nil || got != want {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for want, texts := range map[string][]string{
		"not a size": {"", "K", "-1", "+1", "1.5G", "4Q", "4Ki", "4iB", "0x10", "1 0"},
		"too large":  {"8E", "9223372036854775808", "99999999999999999999K"},
	} {
		for _, text := range texts {
			if _, err := ParseSize(text); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("ParseSize(%q): %v; want %q", text, err, want)
			}
		}
	}
}

func TestFormatSize(t *testing.T) {
	for size, want := range map[int64]string{
		0: "0 B", 1023: "1023 B", 4096: "4 KiB", 4097: "4.0 KiB", 3 << 29: "1.5 GiB", 100 << 30: "100 GiB", 1<<63 - 1: "8.0 EiB",
	} {
		if got := FormatSize(size); got != want {
			t.Errorf("FormatSize(%d) = %q, want %q", size, got, want)
		}
	}
}

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		"iqn.2026-01.example:é 1": "iqn.2026-01.example:é 1",
		"a\r\nb\x1b[2J\x00":       `a\r\nb\x1b[2J\x00`,
		"\xff\u009b\u202e\u2028":  `\xff\u009b\u202e\u2028`,
	} {
		if got := Printable(text); got != want || Printable(got) != want {
			t.Errorf("Printable(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestClipKeepsWholeCharacters(t *testing.T) {
	for limit, want := range map[int]string{8: "éééé", 7: "éé...", 6: "é...", 3: "..."} {
		if got := Clip("éééé", limit); got != want {
			t.Errorf("Clip to %d = %q, want %q", limit, got, want)
		}
	}
}

func TestParse(t *testing.T) {
	tool := Tool{Name: "tool", Providers: []string{"iwarp", "verbs"}}
	var flags struct {
		Block Size `default:"4K"`
		Span  Size
	}
	if _, err := tool.Parse(&flags, []string{"--span", "1m"}); err != nil || flags.Block != 4096 || flags.Span != 1<<20 {
		t.Errorf("parsed %+v, %v", flags, err)
	}
	if _, err := tool.Parse(&flags, []string{"--span", "big"}); err == nil || !strings.Contains(err.Error(), `--span: "big" is not a size`) {
		t.Errorf("bad size: %v", err)
	}
	if got, want := tool.VersionText(), "tool (rdmastor) devel\nRDMA providers: iwarp, verbs"; got != want {
		t.Errorf("version %q, want %q", got, want)
	}
}

func TestColorOnlyOnAWillingTerminal(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		machine.Lacks(t, "no pseudo-terminal: %v", err)
	}
	defer terminal.Close()
	t.Setenv("TERM", "xterm")
	t.Setenv("NO_COLOR", "")
	if !UseColor(terminal) || UseColor(new(bytes.Buffer)) {
		t.Error("want colour on the terminal alone")
	}
	t.Setenv("NO_COLOR", "1")
	if UseColor(terminal) || !IsTerminal(terminal) {
		t.Error("NO_COLOR must turn off colour and nothing else")
	}
}
