package cli

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Printable makes text from a peer or a file safe to print on one line. Control
// characters, invisible ones and bytes that are not UTF-8 become Go escapes such
// as \n and \x1b. Backslashes are left alone, so applying it twice changes nothing.
func Printable(text string) string {
	var out strings.Builder
	out.Grow(len(text))
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, text[0])
		case strconv.IsPrint(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
		text = text[size:]
	}
	return out.String()
}

// PrintableJSON escapes the control and invisible characters that encoding/json
// lets through, such as U+009B, which a terminal may obey. The values stay the same.
func PrintableJSON(document string) string {
	var out strings.Builder
	for _, r := range document {
		if r <= '~' || strconv.IsPrint(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}

// Clip shortens text to at most limit bytes, marking the cut with "...". The
// limit is at least 3.
func Clip(text string, limit int) string {
	const mark = "..."
	if len(text) <= limit {
		return text
	}
	end := limit - len(mark)
	for end > 0 && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end] + mark
}
