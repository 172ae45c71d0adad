package cli

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzSize(f *testing.F) {
	for _, seed := range []string{"0", " 4 KiB", "100gb", "7E", "8E", "9223372036854775808", "-1", "1.5G"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			return
		}
		shown := FormatSize(size)
		if again, err := ParseSize(shown); size < 0 || !strings.Contains(shown, ".") && (err != nil || again != size) {
			t.Errorf("%d is shown as %q, which is read as %d, %v", size, shown, again, err)
		}
	})
}

func FuzzTextIsMadePrintable(f *testing.F) {
	f.Add("plain \\ é\n\x1b[2J\u009b\u202e\xff\U000e0001\x7f")
	f.Fuzz(func(t *testing.T, text string) {
		shown := Printable(text)
		if !utf8.ValidString(shown) || strings.ContainsFunc(shown, func(r rune) bool { return !strconv.IsPrint(r) }) || Printable(shown) != shown {
			t.Errorf("it is shown as %q", shown)
		}
		if clipped := Clip(shown, 16); len(clipped) > 16 || !utf8.ValidString(clipped) {
			t.Errorf("it is clipped to %q", clipped)
		}
		document, _ := json.Marshal(text) // a string always can be
		var again string
		if err := json.Unmarshal([]byte(PrintableJSON(string(document))), &again); err != nil || utf8.ValidString(text) && again != text {
			t.Errorf("through JSON it becomes %q, %v", again, err)
		}
	})
}
