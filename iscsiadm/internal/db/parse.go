package db

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"strings"
	"syscall"
	"unicode/utf16"
)

// maxFileSize is far above any record or iscsid.conf.
const maxFileSize = 1 << 20

// readText returns a file's text without its byte order mark.
func readText(path string) (string, error) {
	// O_NONBLOCK keeps a stray FIFO from hanging the open.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer f.Close()
	info, err := f.Stat()
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", errors.New("not a regular file")
	case info.Size() > maxFileSize:
		return "", fmt.Errorf("the file has %d bytes and the limit is %d", info.Size(), maxFileSize)
	}
	buf := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if _, err := buf.ReadFrom(io.LimitReader(f, maxFileSize)); err != nil {
		return "", err
	}
	content := decodeUnicode(buf.Bytes())
	if strings.Contains(content, "\x00") {
		return "", errors.New("the file holds NUL bytes")
	}
	if strings.Contains(content, "\r") {
		content = strings.ReplaceAll(strings.ReplaceAll(content, "\r\n", "\n"), "\r", "\n")
	}
	return content, nil
}

func decodeUnicode(b []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(b, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(b, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return strings.TrimPrefix(string(b), "\ufeff")
	}
	var units []uint16
	for i := 2; i+1 < len(b); i += 2 {
		units = append(units, order.Uint16(b[i:]))
	}
	return string(utf16.Decode(units))
}

// assignments yields the number and setting of each line that is neither
// blank nor a comment. The key is empty if the line is not "key = value".
func assignments(content string) iter.Seq2[int, Setting] {
	return func(yield func(int, Setting) bool) {
		n := 0
		for line := range strings.Lines(content) {
			n++
			line = trim(line)
			if line == "" || line[0] == '#' {
				continue
			}
			key, value, ok := strings.Cut(line, "=")
			if !ok {
				key = ""
			}
			if !yield(n, Setting{strings.TrimSpace(key), trim(value)}) {
				return
			}
		}
	}
}

func trim(s string) string {
	return strings.TrimFunc(s, func(c rune) bool { return c == ' ' || '\t' <= c && c <= '\r' })
}

// load applies one line of a file, and reports whether its key is known.
func (r *Record) load(s Setting) (known bool, err error) {
	f := schemas[r.kind].find(s.Key)
	if f == nil {
		return false, nil
	}
	if s.Value == "" || s.Value == emptyMark {
		return true, nil
	}
	value := s.Value
	if value != f.initial {
		if value, err = f.fromFile(value); err != nil {
			return true, fmt.Errorf("%s: %w", f.key, err)
		}
	}
	r.put(f, value)
	return true, nil
}

// find looks a key up without regard to case.
func (s *schema) find(key string) *field {
	if f := s.byKey[key]; f != nil {
		return f
	}
	for name, f := range s.byKey {
		if strings.EqualFold(name, key) {
			return f
		}
	}
	return nil
}

func parseRecord(kind Kind, content string) (*Record, error) {
	// The oldest releases wrote neither mark.
	if strings.HasPrefix(content, beginMark) && !strings.Contains(content, endMark) {
		return nil, fmt.Errorf("cut short: no %q line", endMark)
	}
	r, empty := New(kind), true
	for n, s := range assignments(content) {
		if s.Key == "" {
			return nil, fmt.Errorf(`line %d is not "key = value"`, n)
		}
		known, err := r.load(s)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", n, err)
		}
		if !known {
			r.unknown = append(r.unknown, s)
		}
		empty = false
	}
	switch {
	case empty:
		return nil, errors.New("the file has no settings")
	case kind == Node && r.Target() == "":
		return nil, errors.New("no " + KeyTarget)
	case kind == Node && r.Address() == "":
		return nil, errors.New("no " + KeyAddress)
	}
	return r, nil
}
