package cli

import "strings"

const screenWidth = 80

// Wrap breaks a paragraph into lines of at most 80 columns. It adds no final newline.
func Wrap(paragraph string) string {
	var lines []string
	for word := range strings.FieldsSeq(paragraph) {
		if last := len(lines) - 1; last >= 0 && len(lines[last])+1+len(word) <= screenWidth {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return strings.Join(lines, "\n")
}
