package db

import (
	"errors"
	"fmt"
	"strings"
)

// ErrNotFound is wrapped by the error for a record that does not exist.
var ErrNotFound = errors.New("no such record")

// An InvalidError refuses a key, value or name: open-iscsi's exit code 7.
type InvalidError struct {
	// Lines are for stderr, each after the program's name. They are
	// open-iscsi's words wherever it refuses the same thing.
	Lines []string
}

func (e *InvalidError) Error() string { return strings.Join(e.Lines, " ") }

func invalidf(format string, args ...any) *InvalidError {
	return &InvalidError{Lines: []string{fmt.Sprintf(format, args...)}}
}

// A DamagedError names a file that does not hold a usable record.
type DamagedError struct {
	Path string
	// Record holds only what the path says, which is enough to match the
	// record and delete it. It is nil if the path is not that of a record.
	Record *Record
	Err    error
}

func (e *DamagedError) Error() string {
	return fmt.Sprintf("damaged record %q: %v", e.Path, e.Err)
}

func (e *DamagedError) Unwrap() error { return e.Err }
