package login

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"

	"golang.org/x/text/encoding"
	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxFile is the most that EachLine reads.
const MaxFile = 1 << 20

// EachLine calls parse for each line of a file as people save it, leaving out
// blank lines and comments. Errors name the file and the line.
func EachLine(name string, r io.Reader, parse func(number int, line string) error) error {
	content, err := io.ReadAll(io.LimitReader(r, MaxFile+1))
	if err != nil {
		return fmt.Errorf("reading %s: %w", name, err)
	}
	if len(content) > MaxFile {
		return fmt.Errorf("%s is longer than the limit of 1 MiB", name)
	}
	content, _, err = transform.Bytes(utf.BOMOverride(encoding.Nop.NewDecoder()), content)
	if err != nil {
		return fmt.Errorf("decoding %s: %w", name, err)
	}
	content = bytes.ReplaceAll(content, []byte("\r\n"), []byte("\n"))
	content = bytes.ReplaceAll(content, []byte("\r"), []byte("\n"))

	const maxProblems = 20
	var problems []error
	for i, line := range strings.Split(string(content), "\n") {
		line, _, _ = strings.Cut(line, "#")
		// Files joined by cat have a byte-order mark in the middle.
		line = strings.TrimFunc(line, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' })
		if line == "" {
			continue
		}
		if err := parse(i+1, line); err != nil {
			problems = append(problems, fmt.Errorf("%s: line %d: %w", name, i+1, err))
		}
		if len(problems) == maxProblems {
			break
		}
	}
	return errors.Join(problems...)
}
