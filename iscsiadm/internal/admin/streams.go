package admin

import (
	"encoding/json"
	"fmt"
	"io"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/exit"
)

// JSONVersion is the "version" member of every JSON listing.
const JSONVersion = 1

// Streams is where a mode writes. Nothing may go to Err on success, since
// callers take any text there for a failure. The program checks Out for errors.
type Streams struct{ Out, Err io.Writer }

// Printf writes to standard output.
func (s Streams) Printf(format string, args ...any) { fmt.Fprintf(s.Out, format, args...) }

// Errorf writes one line to standard error, after the program's name.
func (s Streams) Errorf(format string, args ...any) {
	fmt.Fprintln(s.Err, "iscsiadm:", cli.Printable(fmt.Sprintf(format, args...)))
}

// Report prints err, unless it is nil or silent, and returns its status.
func (s Streams) Report(err error) exit.Code {
	if !exit.IsSilent(err) {
		s.Errorf("%v", err)
	}
	return exit.CodeOf(err)
}

// ReportDaemon prints open-iscsi's line for a request that the daemon failed.
func (s Streams) ReportDaemon(code exit.Code) {
	s.Errorf("initiator reported error (%d - %s)", int(code), code)
}

// JSON writes a listing, which has a "version" of [JSONVersion].
func (s Streams) JSON(listing any) error {
	encoder := json.NewEncoder(s.Out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(listing)
}
