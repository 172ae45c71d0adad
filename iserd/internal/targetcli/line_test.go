package targetcli

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestParseLine(t *testing.T) {
	for text, want := range map[string]string{
		"":                           "{  [] []}",
		"  # it's a comment":         "{  [] []}",
		"luns/ create /a lun=3\r":    "{luns/ create [/a] [{lun 3}]}",
		"..":                         "{..  [] []}",
		`set auth password=a\b=c#`:   `{ set [auth] [{password a\b=c#}]}`,
		`create "a=b c" x="'" y=`:    "{ create [a=b c] [{x '} {y }]}",
		"/iscsi/t/portals/[::1]:1 x": "{/iscsi/t/portals/[::1]:1 x [] []}",
	} {
		if l, err := parseLine(text); err != nil || fmt.Sprint(l) != want {
			t.Errorf("%q: have %v, %v; want %s", text, l, err, want)
		}
	}
}

func FuzzQuotedTextIsOneValue(f *testing.F) {
	for _, seed := range []string{"a b", `"'"`, "it's\n", `\`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = "/" + text + "."
		l, err := parseLine("create " + quote(text))
		if isText := utf8.ValidString(text) && !strings.ContainsRune(text, 0); isText != (err == nil) || isText && (len(l.values) != 1 || l.values[0] != text) {
			t.Errorf("%q has become %q, %v", text, l.values, err)
		}
	})
}
