package db

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A form is the syntax of a key's values.
type form int

const (
	formText form = iota
	formNumber
	formChoice
	formList    // several choices, separated by commas
	formIgnored // accepted, but neither stored nor shown
)

// A field describes one key.
type field struct {
	key       string
	form      form
	initial   string
	choices   []string
	maxLen    int
	bits      int  // width of an unsigned number; 0 for a signed one of 32 bits
	shownBits int  // width at which a signed number is printed unsigned
	identity  bool // users may not change it
}

// space is what C's isspace accepts. Other Unicode spaces may be part of a secret.
const space = " \t\r\n\v\f"

var errNotAChoice = errors.New("not one of the key's values")

func text(key string, maxLen int) field { return field{key: key, maxLen: maxLen} }

func number(key, initial string) field {
	return field{key: key, form: formNumber, initial: initial}
}

func unsigned(key string, bits int) field {
	return field{key: key, form: formNumber, initial: "0", bits: bits}
}

// choice makes a field whose default is the first choice.
func choice(key string, choices ...string) field {
	return field{key: key, form: formChoice, initial: choices[0], choices: choices}
}

func yesNo(key, initial string) field { return choice(key, "No", "Yes").initially(initial) }

func (f field) initially(value string) field { f.initial = value; return f }
func (f field) identifying() field           { f.identity = true; return f }
func (f field) shownUnsigned(bits int) field { f.shownBits = bits; return f }

func indexOf(fields []field, key string) int {
	return slices.IndexFunc(fields, func(f field) bool { return f.key == key })
}

// canonical returns value as it is stored. Its errors never quote the value,
// which may be a secret.
func (f *field) canonical(value string) (string, error) {
	if strings.ContainsAny(value, "\r\n\x00") {
		return "", errors.New("the value holds a line break or a NUL")
	}
	switch f.form {
	case formText:
		if len(value) > f.maxLen {
			return "", fmt.Errorf("the value has %d bytes and the limit is %d", len(value), f.maxLen)
		}
	case formNumber:
		n, _ := leadingNumber(value)
		if f.bits != 0 {
			return lowBits(n, f.bits), nil
		}
		return strconv.Itoa(int(int32(n))), nil
	case formChoice:
		if !slices.Contains(f.choices, value) {
			return "", errNotAChoice
		}
	case formList:
		var known []string
		for _, word := range listItems(value) {
			if slices.Contains(f.choices, word) && !slices.Contains(known, word) {
				known = append(known, word)
			}
		}
		return strings.Join(known, ","), nil
	case formIgnored:
		return "", nil
	}
	return value, nil
}

// fromFile is canonical for a value that a person may have typed: case does
// not matter, and a word is not taken for the number 0.
func (f *field) fromFile(value string) (string, error) {
	switch f.form {
	case formNumber:
		if _, ok := leadingNumber(value); !ok {
			return "", fmt.Errorf("%q is not a number", value)
		}
	case formChoice:
		i := slices.IndexFunc(f.choices, func(c string) bool { return strings.EqualFold(c, value) })
		if i < 0 {
			return "", fmt.Errorf("%q is not one of %q", value, f.choices)
		}
		value = f.choices[i]
	case formList:
		value = strings.ToUpper(value)
		// An empty list would be written as none, and come back as the default.
		if !slices.ContainsFunc(listItems(value), func(word string) bool { return slices.Contains(f.choices, word) }) {
			return "", fmt.Errorf("%q names none of %q", value, f.choices)
		}
	case formText, formIgnored:
	}
	return f.canonical(value)
}

func listItems(value string) []string {
	return strings.FieldsFunc(value, func(c rune) bool { return c == ',' || c == ' ' })
}

func lowBits(n uint64, bits int) string { return strconv.FormatUint(n&(1<<bits-1), 10) }

// leadingNumber reads s as C's strtoul does, and reports whether it met a digit.
func leadingNumber(s string) (uint64, bool) {
	s, negative := strings.CutPrefix(strings.TrimLeft(s, space), "-")
	if !negative {
		s = strings.TrimPrefix(s, "+")
	}
	digits := s[:len(s)-len(strings.TrimLeft(s, "0123456789"))]
	if digits == "" {
		return 0, false
	}
	n, err := strconv.ParseUint(digits, 10, 64)
	switch {
	case err != nil:
		return math.MaxUint64, true
	case negative:
		return -n, true
	}
	return n, true
}
